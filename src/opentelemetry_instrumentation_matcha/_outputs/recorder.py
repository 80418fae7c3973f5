"""One process's part of a run, as telemetry: who it is, its automatic step spans, and its run span."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Protocol

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .. import _semconv as names
from .._job.launchers import attempt
from .._job.lineage import Lineage, Role
from .._meter.meter import Meter
from .._meter.period import Observer, Period, PhaseUse, SpanIds, StepTally
from .._meter.progress import Progress
from .._meter.reports import RunTotals
from .._meter.roster import Scope
from .._meter.values import MOST_VALUES, TOKENS, ValueLog
from .._meter.window import Measurement, Window
from .._runtime.settings import Settings
from .attributes import Attributes, energy_attributes, step_attributes, total_attributes
from .phases import AutomaticPhases, PhaseShares
from .sdk_internals import set_valid_attributes

_PROPAGATOR = TraceContextTextMapPropagator()
_ASIDE_SPANS = {"eval": names.EVAL_SPAN, "checkpoint": names.CHECKPOINT_SPAN}


class StepGroup(Protocol):
    durations_s: list[float]
    context: Context | None
    scope: Scope | None
    start: float
    end: float

    @property
    def tally(self) -> StepTally: ...


class StepMetrics(Protocol):
    def record_step(self, seconds: float, joules: float | None, attributes: Attributes) -> None: ...

    def add_tokens(self, tokens: int, attributes: Attributes) -> None: ...

    def add_phases(self, uses: Sequence[PhaseUse], attributes: Attributes) -> None: ...

    def add_gauge(self, key: str) -> None: ...


class Recorder:
    def __init__(self, settings: Settings, lineage: Lineage, meter: Meter, progress: Progress) -> None:
        self.meter = meter
        self.progress = progress
        self.metrics: StepMetrics | None = None
        self.observers: list[Observer] = []
        self.value_log = ValueLog(progress)
        self.phase_shares = PhaseShares()
        self.automatic_phases = AutomaticPhases(settings.max_spans_per_second)
        self.values: dict[str, float] = {}
        """The latest of each value that the job has logged."""
        self.run_attributes: Attributes = {names.RUN_ID: lineage.run_id}
        self.run_attributes |= {names.LABEL_PREFIX + key: value for key, value in lineage.labels.items()}
        self._settings = settings
        self._lineage = lineage
        self._last_step: int | None = None
        self._attempt = attempt(os.environ)
        self._tracer: trace.Tracer = trace.NoOpTracer()
        self._run_span: trace.Span = trace.INVALID_SPAN
        self._run_context = _span_context(_PROPAGATOR.extract({"traceparent": lineage.traceparent or ""}, Context()))
        carrier = {name: os.environ.get(name.upper(), "").strip() for name in ("traceparent", "tracestate")}
        self._run_parent = _PROPAGATOR.extract(carrier, Context())
        self.began_ns = meter.wall.unix_ns(meter.roster.began)

    def use_tracer(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        if self._lineage.role is not Role.DESCENDANT:  # begun now so that steps can link to it; exported only if ended
            self._run_span = self._start_run_span()
            self._run_context = self._run_span.get_span_context()

    @property
    def traceparent(self) -> str | None:
        carrier: dict[str, str] = {}
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(trace.NonRecordingSpan(self._run_context), Context()))
        return carrier.get("traceparent")

    @property
    def run_ids(self) -> SpanIds | None:
        return span_ids(self._run_context, _span_context(self._run_parent))

    def identity(self) -> Attributes:
        attributes = dict(self.run_attributes)
        if (rank := self.meter.roster.rank) is not None:
            attributes[names.RANK] = rank
        if self._attempt is not None:
            attributes[names.ATTEMPT] = self._attempt
        return attributes

    def count_steps(self, measurement: Measurement, durations_s: Sequence[float]) -> None:
        """Steps that share a window are too short for any sensor to tell apart, and get its mean power."""
        if not self.metrics:
            return
        attributes, watts = self._energy_identity(), measurement.avg_power_w
        for seconds in durations_s:
            if seconds >= 0:
                self.metrics.record_step(seconds, watts and watts * seconds, attributes)

    def record_steps(self, group: StepGroup, measurement: Measurement) -> StepTally:
        steps = self.with_values(group.tally, group.end)
        if not steps.warmup:
            host_s = group.end - group.start  # by which the durations were taken
            stretch = (measurement.end - measurement.start) / host_s if host_s > 0 else 1.0
            self.count_steps(measurement, [seconds * stretch for seconds in group.durations_s])
        period, span = self._emit(names.STEP_SPAN, "step", measurement, steps, group.context)
        self._publish(period._replace(phases=self.record_phases(measurement, steps, span, group.scope)))
        return steps

    def record_phases(
        self, step: Measurement, steps: StepTally, parent: trace.SpanContext | None, scope: Scope | None
    ) -> Sequence[PhaseUse]:
        """Give a settled step its automatic child spans, and count its energy by phase."""
        if self._settings.phases:
            phases = self.automatic_phases.take(step, functools.partial(self._measure, scope))
            for name, measurement in phases:
                self.phase_shares.add(name.value, measurement)
            for name, measurement in self.automatic_phases.allowed(phases, step, steps.held):
                self._publish(self._emit(name.value, "phase", measurement, parent=parent)[0])
        uses = self.phase_shares.take(step)
        if steps.warmup:
            return ()
        if uses and self.metrics:
            self.metrics.add_phases(uses, self._energy_identity())
        return uses

    def record_aside(self, kind: str, measurement: Measurement, *, inside_step: bool) -> None:
        if inside_step:
            self.phase_shares.add(_ASIDE_SPANS[kind], measurement)
        self._publish(self._emit(_ASIDE_SPANS[kind], "phase" if inside_step else "other", measurement)[0])

    def with_values(self, steps: StepTally, end: float) -> StepTally:
        """Add what the job recorded for the steps that ended then."""
        self._keep_values(steps.values)
        self._take_in_values()
        self._last_step = steps.last
        if not (values := self.value_log.take(end)):
            return steps
        tokens = values.pop(TOKENS, None)
        return steps._replace(values=values, tokens=None if tokens is None else int(tokens))

    def feed(self, now: float, flushing: bool) -> None:
        """The counter and the gauges need not wait for a step."""
        self._take_in_values()
        self.value_log.gather_overdue(now, self.meter.known_until)

    def _take_in_values(self) -> None:
        for values, time, anchor in self.value_log.arrivals():
            if TOKENS in values and self.metrics:
                self.metrics.add_tokens(int(values[TOKENS]), self.identity())
            values = {name: value for name, value in values.items() if name != TOKENS}
            if anchor is None:
                self.record_values(values, self._last_step, time)
            else:
                self._keep_values(values)

    def record_values(self, values: Mapping[str, float], step: int | None, time: float) -> None:
        """For values that belong to no step span."""
        self._keep_values(values)
        for observer in self.observers:
            observer.add_values(values, step, self.meter.wall.unix_ns(time))

    def has_run(self, totals: RunTotals) -> bool:
        """Whether there is anything to report. Every Python program that is instrumented gets this far."""
        if self._lineage.role is Role.DESCENDANT:
            return bool(totals.measurement.gpus)
        progress = self.progress
        return progress.has_stepped or progress.has_session or totals.saw_activity or self._lineage.only_starts_the_job

    def record_run(self, totals: RunTotals) -> Period:
        measurement, end_ns = totals.measurement, self.meter.wall.unix_ns(totals.measurement.end)
        left_over = {name: value for name, value in self.value_log.take(math.inf).items() if name != TOKENS}
        self.record_values(left_over, self._last_step, measurement.end)
        span = self._start_run_span() if self._lineage.role is Role.DESCENDANT else self._run_span
        if self.has_run(totals):
            span.set_attributes(self.identity() | total_attributes(totals) | {names.ROLE: "run"})
            span.end(end_ns)
        ids = span_ids(span.get_span_context(), _span_context(self._run_parent))
        return Period(names.RUN_SPAN, "run", measurement, self.began_ns, end_ns, ids)

    def _emit(
        self,
        name: str,
        role: str,
        measurement: Measurement,
        steps: StepTally | None = None,
        context: Context | None = None,
        parent: trace.SpanContext | None = None,
    ) -> tuple[Period, trace.SpanContext | None]:
        """A span with no parent is a trace of its own, so that none grows without end, and has links instead."""
        wall = self.meter.wall
        start_ns, end_ns = wall.unix_ns(measurement.start), wall.unix_ns(measurement.end)
        if not self._settings.emits_step_spans(self.meter.roster.rank):
            return Period(name, role, measurement, start_ns, end_ns, None, steps), None
        attributes = self.identity() | energy_attributes(measurement) | {names.ROLE: role}
        related = () if parent else (self._run_context, _span_context(context) if context else None)
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(trace.NonRecordingSpan(parent), Context()) if parent else Context(),
            links=[trace.Link(context) for context in related if context and context.is_valid],
            start_time=start_ns,
        )
        set_valid_attributes(span, attributes | step_attributes(measurement, steps) if steps else attributes)
        span.end(end_ns)
        ids = span_ids(span.get_span_context(), parent) if self.observers else None
        return Period(name, role, measurement, start_ns, end_ns, ids, steps), span.get_span_context()

    def _publish(self, period: Period) -> None:
        for observer in self.observers.copy():
            observer.add_period(period)

    def _measure(self, scope: Scope | None, start: float, end: float) -> Measurement:
        window = Window(start)
        window.scope = scope
        return self.meter.estimate(window, end)

    def _energy_identity(self) -> Attributes:
        is_simulated = self.meter.roster.backend == "simulated"
        return self.identity() | {names.BACKEND: "simulated"} if is_simulated else self.identity()

    def _keep_values(self, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            if key in self.values or len(self.values) < MOST_VALUES:
                self.values[key] = value
                if self.metrics:
                    self.metrics.add_gauge(key)

    def _start_run_span(self) -> trace.Span:
        return self._tracer.start_span(names.RUN_SPAN, self._run_parent, start_time=self.began_ns)


def span_ids(span: trace.SpanContext | None, parent: trace.SpanContext | None) -> SpanIds | None:
    """None for the span of a tracer that does nothing, which is invalid or stands for its parent."""
    parent_id = parent.span_id if parent and parent.is_valid else None
    if span is None or not span.is_valid or span.span_id == parent_id:
        return None
    return SpanIds(span.trace_id, span.span_id, parent_id, span.trace_flags.sampled)


def _span_context(context: Context) -> trace.SpanContext:
    return trace.get_current_span(context).get_span_context()
