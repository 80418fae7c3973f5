"""Turns a finished window into records, spans and a saved trace, away from the training thread."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from opentelemetry import trace
from opentelemetry.context import Context

from ... import _semconv as names
from ..._job.lineage import Lineage
from ..._kernels.errors import KernelFileError
from ..._kernels.traces import read_trace
from ..._log import warn_once
from ..._meter.period import SpanIds
from ..._outputs.attributes import kernel_attributes
from ..._outputs.recorder import Recorder
from ..._outputs.records import Fields
from ..._outputs.run_file import RunFile
from .aggregates import TraceClock, aggregates
from .archive import Archive
from .recording import Profiled, Recording

MOST_TRACE_BYTES = 250_000_000
_PATIENCE_S = 1.5


class Output:
    """Where a window's kernels go.

    Args:
        tracer: Gives the job's, which may be installed late.
        has_room: Whether the job's span queues can take more.
    """

    def __init__(
        self,
        recorder: Recorder,
        lineage: Lineage,
        run_file: RunFile | None,
        tracer: Callable[[], trace.Tracer | None],
        has_room: Callable[[], bool],
    ) -> None:
        self.recorder = recorder
        self._archive = Archive(lineage.output, lineage.run_id)
        self._run_file = run_file
        self._tracer = tracer
        self._has_room = has_room
        self._scratch: str | None = None

    def report(self, recording: Recording) -> None:
        steps = list(recording.whole_steps())
        records = list(zip(steps, self._read(recording, steps), strict=True)) if steps else []
        if cut := recording.cut_step():
            records.append((cut, {"kernels": [], "cut_by": recording.cut_by}))
        spans = [begun for step, fields in records for begun in self._begin_spans(step, fields["kernels"])]
        for step, fields in records:
            self._write(step, {"trigger": recording.wanted.trigger} | fields)
        # Last, since they may have to wait, and the job may be ending.
        stuck_at = self.recorder.meter.clock.now() + _PATIENCE_S
        for span, end_ns in spans:
            stuck_at = self._wait_for_room(stuck_at)
            span.end(end_ns)

    def abandon(self) -> None:
        """The process is ending in the middle of `report`, whose thread will get no chance to clean up."""
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _read(self, recording: Recording, steps: Sequence[Profiled]) -> list[Fields]:
        try:
            # On the local disk, since torch holds the GIL while it writes.
            with tempfile.TemporaryDirectory(prefix="matcha-", ignore_cleanup_errors=True) as folder:
                self._scratch = folder
                return self._read_from(Path(folder, "trace.json"), recording, steps)
        except (KernelFileError, OSError) as error:
            warn_once("kernel trace", f"the kernels of step {steps[-1].number} cannot be read: {error}")
            return [{"kernels": [], "cut_by": "error"} for _ in steps]

    def _read_from(self, raw: Path, recording: Recording, steps: Sequence[Profiled]) -> list[Fields]:
        export, recording.export = recording.export, None
        if not export:
            raise KernelFileError("the profiler did not stop as it should")
        export(str(raw))
        del export  # and with it, torch's copy of the events
        if raw.stat().st_size > MOST_TRACE_BYTES:
            raise KernelFileError(f"the trace is over {MOST_TRACE_BYTES // 10**6} MB; profile fewer steps")
        found = read_trace(raw)
        try:
            clock = TraceClock(found, recording.ends)
        except KeyError:
            raise KernelFileError("another profiler has emptied the trace") from None
        path = self._archive.save(raw, clock, recording, steps)
        if not found.activities:
            warn_once(
                "no kernels",
                f"the kernel capture that ended at step {steps[-1].number} is empty: "
                "PyTorch ran nothing on a GPU, or another tool holds CUPTI",
            )
        common = {"trace": path, "incomplete": recording.lacks_kernels or None}
        return [common | fields for fields in aggregates(found, clock, steps)]

    def _write(self, step: Profiled, fields: Fields) -> None:
        ids, meter = step.period.ids, self.recorder.meter
        record = {
            "rank": meter.roster.rank,
            "step": step.number,
            "step_gap": step.held,
            "trace_id": ids and f"{ids.trace_id:032x}",
            "span_id": ids and f"{ids.span_id:016x}",
            "duration_s": round(step.seconds, 6),
            "energy_j": step.energy_j and round(step.energy_j, 9),
            "energy_source": step.period.measurement.source,
        }
        if self._run_file:
            self._run_file.add_record("kernels", meter.wall.unix_ns(step.end), record | fields)

    def _wait_for_room(self, stuck_at: float) -> float:
        """A window has more spans than the SDK's queue holds. One that is stuck drops them, as it would the job's."""
        clock = self.recorder.meter.clock
        while not self._has_room():
            if clock.now() > stuck_at:
                return stuck_at
            clock.sleep(0.01)
        return clock.now() + _PATIENCE_S

    def _begin_spans(self, step: Profiled, kernels: Sequence[Fields]) -> Iterator[tuple[trace.Span, int]]:
        """Each with its end. A kernel's row is given its span's id."""
        tracer, ids = self._tracer(), step.period.ids
        if not (tracer and ids and ids.is_sampled):
            return
        for kernel in kernels:
            attributes = self.recorder.identity() | kernel_attributes(kernel, step.period.measurement.source)
            span = tracer.start_span(
                names.KERNEL_SPAN, _within(ids), attributes=attributes, start_time=kernel["start_ns"]
            )
            kernel["span_id"] = f"{span.get_span_context().span_id:016x}"
            yield span, kernel["end_ns"]


def _within(ids: SpanIds) -> Context:
    parent = trace.SpanContext(ids.trace_id, ids.span_id, False, trace.TraceFlags(trace.TraceFlags.SAMPLED))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())
