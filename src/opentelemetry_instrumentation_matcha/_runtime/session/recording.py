from __future__ import annotations

import sys
from collections.abc import Mapping

from opentelemetry import trace

from ..._log import Contained, warn_once
from ..._meter.values import TOKENS
from ..._steps.loop import Loop
from ..._steps.numbers import plain_values
from .. import holds as _holds

_recording = Contained("recording a value")


def record(*, tokens: object = None, **values: object) -> None:
    """Add values to the current step. Tokens add up, and give joules per token. Of any other name, the last counts.

    Call it at the same point of each step: before the step ends, or just after. It does nothing unless the
    instrumentor, a session or a callback is running, nor inside a function that ``torch.compile`` compiles.

    It never waits for a device. It takes numbers, NumPy scalars, tensors on the CPU and JAX arrays that are ready.
    A tensor on a GPU is left out, with one warning: pass ``loss.item()`` where you already read it.

    Example::

        matcha.record(tokens=batch.numel(), loss=loss.item())
    """
    compiler = sys.modules.get("torch.compiler")
    if not (compiler and hasattr(compiler, "is_compiling") and compiler.is_compiling()):  # or we would break its graph
        record_all({**values, TOKENS: tokens})


def record_all(values: Mapping[str, object]) -> None:
    with _recording:
        if not (runtime := _holds.current()) or runtime.recorder.progress.is_paused:
            return
        recorder, context = runtime.recorder, trace.get_current_span().get_span_context()
        plain, now = plain_values(values, warn=True), recorder.meter.clock.now()
        recorder.meter.start()
        if recorder.progress.in_session_step:
            has_step = True
        elif loop := next(reversed(runtime.loops.running), None):
            has_step = not loop.is_aside
            if TOKENS in plain and not _takes_tokens(loop):
                del plain[TOKENS]
        else:  # those of a step span that is not sampled would pile up on the next one that is
            has_step = not context.is_valid or context.trace_flags.sampled
        if has_step:
            recorder.value_log.add_to_current_step(plain, now)
        else:
            recorder.value_log.add(plain, now, anchor=None)


def _takes_tokens(loop: Loop) -> bool:
    if loop.stands_for_other_ranks and not loop.counts_tokens:
        warn_once(
            "tokens",
            "record() leaves out tokens, since this rank's steps stand for every GPU of its host; "
            "run the job under opentelemetry-instrument, and each rank counts its own",
        )
    return not (loop.counts_tokens or loop.is_aside or loop.stands_for_other_ranks)
