"""The job's own spans as a source of steps and phases, and as windows to measure.

A span ends on time, as far as the job can tell. Only the news of its end is held back from the job's processors,
until its energy is settled. They are then given a copy that carries it.
"""

from __future__ import annotations

import contextvars
import fnmatch
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .. import _sdk_internals
from .._energy.schedule import Activity
from .._log import report_bug, warn_once
from .._meter.window import Measurement, Timing, Window
from .._outputs.pipeline import MeasuredSpan, Steps
from .._outputs.span_queue import SpanQueue
from .._semconv import GEN_AI_USAGE, SCOPE, StepSource
from .shed_steps import ShedStep
from .tracker import StepTracker

# Looking up an enum's member is slow, and these are needed for every span.
_INTERNAL, _HOST, _MARKED = trace.SpanKind.INTERNAL, Timing.HOST, Timing.MARKED
_JUST_NOW_S = 0.05  # ten of Python's turns at the GIL; a time further from now is one that the job has set
_TIMED_EVERY = 16  # in a hurry, since the histograms are a third of what a step costs


class JobSpans(SpanProcessor):
    """Opens a window for each of the job's spans that should carry energy.

    Args:
        step_names: Patterns for the names of the spans that are steps.
        other_names: Patterns for spans that are measured although they are not INTERNAL.
        retimes_all: Whether every span that is marked on the GPU takes its times, and not only those of steps.
    """

    tracker: StepTracker
    queue: SpanQueue

    def __init__(self, step_names: Sequence[str], other_names: Sequence[str], *, retimes_all: bool) -> None:
        self.retimes_all = retimes_all
        self._is_step = _matcher(step_names)
        self._is_selected = _matcher(other_names)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            tracker, scope = self.tracker, span.instrumentation_scope
            if tracker.meter.closed or (scope and scope.name == SCOPE):
                return
            processor = _sdk_internals.processor_of(span)
            if processor is None:
                warn_once(
                    "holding spans", "this OpenTelemetry SDK does not let spans be held, so yours carry no energy"
                )
            elif span.kind is _INTERNAL or self._is_selected(span.name):
                in_step = tracker.in_session_step or (span.parent is not None and is_in_step_span(parent_context))
                is_step = not in_step and self._is_step(span.name) and not tracker.is_paused
                window = _SpanWindow(self, span, processor, is_step, in_step)
                _sdk_internals.set_processor(span, window)
                tracker.meter.open(window)
        except Exception as error:  # noqa: BLE001
            report_bug("opening a span", error)


def is_in_step_span(context: Context | None = None) -> bool:
    """Say whether a context's current span is one of the job's steps, or inside one."""
    current = _sdk_internals.processor_of(trace.get_current_span(context))
    return isinstance(current, _SpanWindow) and (current.in_step or current.step > 0)


class _SpanWindow(Window, _sdk_internals.ProcessorProxy):
    """The window of one span, which hears of the span's end in place of its processor. It is a `PendingSpan`."""

    __slots__ = (
        "_framework_step",
        "_is_marked",
        "_is_settled",
        "_processor",
        "_queue",
        "_retimes",
        "_tracker",
        "in_step",
        "is_told",
        "span",
        "step",
        "variables",
    )
    span: Any
    variables: contextvars.Context | None

    def __init__(self, spans: JobSpans, span: Span, processor: SpanProcessor, is_step: bool, in_step: bool) -> None:
        self._processor, self._queue = processor, spans.queue
        tracker = self._tracker = spans.tracker
        meter = tracker.meter
        super().__init__(meter.wall.monotonic(span.start_time), _HOST)
        self.in_step = in_step
        self.step_count = int(is_step)
        self.may_be_shed = True
        self._is_marked = self._is_settled = self.is_told = False
        self._retimes = is_step or in_step or spans.retimes_all
        self._framework_step = tracker.framework_step
        if meter.boundaries.follows_span(is_step):
            self.timing = _MARKED
            self.start = self._marked(self.start)
        self.step = tracker.begin_step_span(self.start) if is_step else 0  # its number
        self.activity = Activity(str(span.name), threading.get_ident(), is_step)

    def on_end(self, span: ReadableSpan) -> None:
        """Close the window, on the thread that ended the span."""
        tracker, meter = self._tracker, self._tracker.meter
        if meter.run.end < math.inf:  # the run is over, though the job goes on
            self._processor.on_end(span)
            return
        self.span = span
        self._queue.hold(self)
        try:
            end = meter.wall.monotonic(span.end_time)
            if self.timing is _MARKED:
                end = self._marked(end)
            if self.step:
                tracker.end_own_step(end, _tokens_used(span))
            elif end >= meter.devices.torch.thread_due and threading.current_thread() is threading.main_thread():
                tracker.look_at_thread(end)
            meter.close(self, end)
            if self.step and tracker.on_step_end:
                tracker.on_step_end(end, self.step, 1)
        except Exception as error:  # noqa: BLE001
            report_bug("closing a span", error)
            self._queue.release(self)

    def settled(self, measurement: Measurement) -> None:
        self._is_settled = True
        try:
            self._tracker.publish(self._describe(measurement), self)
        finally:
            self._queue.release(self)

    def shed(self) -> None:
        self._is_settled, meter = True, self._tracker.meter
        if self.step:
            self._tracker.shed_steps.add(
                ShedStep(StepSource.SPAN, self.step, self.step, self.start, self.end, self.timing)
            )
        elif self.in_step:
            meter.dropped["phase"] += 1
        if meter.is_settling_thread():
            self._queue.release(self)
        else:
            self._queue.release_at_once(self)

    def tell(self) -> None:
        if not self._is_settled:
            self._tracker.meter.dropped["span_energy"] += 1
            warn_once("unmeasured span", "a span's measurement did not come in time, so it goes on without energy")
        self._processor.on_end(self.span)

    def _marked(self, time: float) -> float:
        """Mark a time of the span's on the GPU. One that the job has set to some other moment stands as it is."""
        meter = self._tracker.meter
        if abs(meter.clock.now() - time) > _JUST_NOW_S:
            self.timing, self._is_marked = _HOST, False
        elif mark := meter.boundaries.mark(is_step=self.step_count > 0):
            self._is_marked = True
            return mark
        return time

    def _describe(self, measurement: Measurement) -> MeasuredSpan:
        own = self.span
        if self._is_marked and self._retimes:  # so that its times are those that its energy is of
            span = self._tracker.new_span(own.name, self._role(), measurement)
            span.host_duration_s = round(self.end - self.start, 6)
        else:
            span = MeasuredSpan(own.name, self._role(), measurement, own.start_time, own.end_time)
        span.pending = self
        if self.step:
            span.steps, meter = Steps(self.step, 1, StepSource.SPAN), self._tracker.meter
            if meter.is_hurried and self.may_be_shed and self.step % _TIMED_EVERY:
                meter.dropped["step_timing"] += 1
            else:
                span.steps.durations_s = [measurement.duration_s]
        return span

    def _role(self) -> str:
        if self.step:
            return "step"
        in_step = self.in_step or (self._framework_step and self._framework_step.end >= self.end)
        return "phase" if in_step or self._tracker.is_inside_optimizer_step(self.start, self.end) else "other"


def _tokens_used(span: ReadableSpan) -> int | None:
    """Add up the input and output tokens that a span has by OpenTelemetry's conventions for generative AI."""
    if not (attributes := span.attributes):
        return None
    found = [attributes.get(name, attributes.get(old_name)) for name, old_name in GEN_AI_USAGE]
    counts = [int(count) for count in found if isinstance(count, int | float) and 0 <= count < 2**52]
    return sum(counts) if counts else None


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    @functools.lru_cache(maxsize=1024)
    def matches(name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(str(name), pattern) for pattern in patterns)

    return matches
