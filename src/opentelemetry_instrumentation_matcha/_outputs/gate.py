"""Puts energy on the job's own spans.

A span ends on time, as far as the job can tell. Only the news of its end is held back from the other processors,
until its energy is settled; they are then given a copy that carries it.
"""

from __future__ import annotations

import fnmatch
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from .. import _semconv as names
from .._energy import Activity
from .._log import Contained, report_bug, warn_once
from .._meter.period import Period, StepTally
from .._meter.progress import StepSource
from .._meter.window import Measurement, Timing, Window
from .._runtime.settings import Settings
from . import sdk_internals
from .attributes import energy_attributes, step_attributes
from .recorder import Recorder, span_ids

_INTERNAL = trace.SpanKind.INTERNAL
_MARKED, _HOST = Timing.MARKED, Timing.HOST
_JUST_NOW_S = 0.05
_enriching = Contained("adding energy to a span")


class Gate(SpanProcessor):
    def __init__(self, settings: Settings, recorder: Recorder) -> None:
        self.recorder = recorder
        self._is_step = _matcher(settings.step_spans)
        self._is_selected = _matcher(settings.spans)
        self._retimes_all = settings.clock != "auto"

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        try:
            recorder, scope = self.recorder, span.instrumentation_scope
            if recorder.meter.closed or (scope and scope.name == names.SCOPE):
                return
            downstream = sdk_internals.processor_of(span)
            if downstream is None:
                warn_once("gate", "this OpenTelemetry SDK does not let spans be held, so yours carry no energy")
            elif span.kind is _INTERNAL or self._is_selected(span.name):
                self._hold(span, downstream, parent_context)
        except Exception as error:  # noqa: BLE001
            report_bug("opening a span", error)

    def _hold(self, span: Span, downstream: SpanProcessor, parent_context: Context | None) -> None:
        recorder = self.recorder
        held = _HeldSpan(recorder, downstream, span.start_time, self._retimes_all)
        held.in_step = recorder.progress.in_session_step or (
            span.parent is not None and is_in_step_span(parent_context)
        )
        is_step = not held.in_step and self._is_step(span.name) and not recorder.progress.is_paused
        held.count = 1 if is_step else 0
        if recorder.meter.boundaries.follows_span(is_step):
            held.timing = _MARKED
            held.start = held.marked(held.start)
        if is_step:
            held.step = recorder.progress.begin_step_span(held.start)
        held.activity = Activity(str(span.name), threading.get_ident(), held.step > 0)
        sdk_internals.divert(span, held)
        recorder.meter.open(held)


def is_in_step_span(context: Context | None = None) -> bool:
    current = sdk_internals.processor_of(trace.get_current_span(context))
    return isinstance(current, _HeldSpan) and (current.in_step or current.step > 0)


class _HeldSpan(Window):
    """Stands in for one span's processor."""

    __slots__ = ("_downstream", "_framework_step", "_recorder", "_retimes_all", "_span", "in_step", "is_marked", "step")

    def __init__(
        self, recorder: Recorder, downstream: SpanProcessor, start_time: int | None, retimes_all: bool
    ) -> None:
        super().__init__(recorder.meter.wall.monotonic(start_time), _HOST)
        self.step = 0  # its number, if it is a step
        self.in_step = self.is_marked = False
        self._recorder = recorder
        self._downstream = downstream
        self._retimes_all = retimes_all
        self._framework_step = recorder.progress.framework_step

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_downstream"), name)

    def marked(self, time: float) -> float:
        """A time of the span's, by the chosen clock. One that the job has set to some other moment stands."""
        meter = self._recorder.meter
        if abs(meter.clock.now() - time) > _JUST_NOW_S:
            self.timing, self.is_marked = _HOST, False
        elif mark := meter.boundaries.mark(is_step=self.count > 0):
            self.is_marked = True
            return mark
        return time

    def _on_ending(self, span: Span) -> None:
        self._downstream._on_ending(span)

    def on_end(self, span: ReadableSpan) -> None:
        recorder = self._recorder
        try:
            self._span = span
            end = recorder.meter.wall.monotonic(span.end_time)
            if self.timing is _MARKED:
                end = self.marked(end)
            if self.step:
                recorder.progress.end_own_step(end)
            torch = recorder.meter.roster.torch
            if end >= torch.thread_due and (self.step or threading.current_thread() is threading.main_thread()):
                torch.look_at_thread(end)
        except Exception as error:  # noqa: BLE001
            report_bug("closing a span", error)
            self._downstream.on_end(span)
        else:
            recorder.meter.close(self, end)
            if self.step and recorder.progress.listener:
                recorder.progress.listener.step_ended(end, self.step)

    def settled(self, measurement: Measurement) -> None:
        span, recorder = self._span, self._recorder
        with _enriching:
            role, steps = self._role(), StepTally(self.step, 1, StepSource.SPAN) if self.step else None
            attributes = recorder.identity() | energy_attributes(measurement) | {names.ROLE: role}
            if steps:
                steps = recorder.with_values(steps, self.end)
                attributes |= step_attributes(measurement, steps)
                recorder.count_steps(measurement, [measurement.end - measurement.start])
            host_s = None
            if self.is_marked and (self.step or self.in_step or self._retimes_all):
                host_s = attributes[names.HOST_DURATION_S] = round(self.end - self.start, 6)
            span = sdk_internals.enriched(span, attributes)
            if host_s is not None:  # so that its times are those that its energy is of
                sdk_internals.retime(span, *map(recorder.meter.wall.unix_ns, (measurement.start, measurement.end)))
            if role == "phase":
                recorder.phase_shares.add(span.name, measurement)
            phases = recorder.record_phases(measurement, steps, span.context, None) if steps else ()
            for observer in recorder.observers.copy():
                observer.add_period(
                    _period(span, role, measurement, steps)._replace(phases=phases, host_duration_s=host_s)
                )
        self._downstream.on_end(span)

    def _role(self) -> str:
        if self.step:
            return "step"
        if self._framework_step and self._framework_step.holds(self.end):
            return "phase"
        in_step = self.in_step or self._recorder.progress.is_inside_automatic_step(self.start, self.end)
        return "phase" if in_step else "other"


def _period(span: ReadableSpan, role: str, measurement: Measurement, steps: StepTally | None) -> Period:
    times, ids = (span.start_time or 0, span.end_time or 0), span_ids(span.context, span.parent)
    scope = str(span.instrumentation_scope.name) if span.instrumentation_scope else ""
    kind = None if span.kind is _INTERNAL else span.kind.name
    return Period(span.name, role, measurement, *times, ids, steps, scope, kind)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    @functools.lru_cache(maxsize=1024)
    def matches(name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(str(name), pattern) for pattern in patterns)

    return matches
