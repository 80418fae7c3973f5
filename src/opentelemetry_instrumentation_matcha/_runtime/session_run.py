"""The part of a process's run that a session or a callback measures, with totals and perhaps a run file of its own."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from .._devices.base import Identity
from .._job.launchers import spans_hosts
from .._log import Contained, warn_once
from .._meter.accounts import RunAccount, RunTotals
from .._meter.devices import Scope
from .._meter.meter import LONGEST_END_S, STALL_S
from .._meter.sensor import Sensor, weakest_source
from .._meter.window import Measurement, Window
from .._outputs.pipeline import LoggedValues, MeasuredRun, MeasuredSpan, Output, StepTotals
from .._outputs.results import SessionResult, StepResult, add_up, gpu_stats
from .._outputs.run_file import ProcessDescription, RunFileOutput
from .._outputs.summary import name_of
from .._outputs.work import UNKNOWN, UnitTotals, WorkTotals
from .._records.destination import on_this_host
from .._semconv import StepSource
from .._steps.found import FoundSteps
from .._steps.session import EndedStep, Measuring, SessionStep
from .._steps.spans import is_in_step_span
from . import interrupts
from .runtime import NextPart, place_process, shared_runtime
from .settings import LEAST_INTERVAL_MS, read_settings

_FIRST_READING_WAIT_S = 0.3  # power from a counter takes two reads, and the counter moves every 100 ms
# These apply to a session even when something else began the run.
_OWN_SETTINGS = frozenset({"gpus", "output", "labels", "price_per_kwh", "co2_g_per_kwh", "pue"})


class Earlier(NamedTuple):
    """What a session's earlier parts came to, and where the next goes on."""

    result: SessionResult
    steps: StepTotals
    steps_completed: int
    last_step: StepResult | None
    marks_steps: bool
    next_part: NextPart


class SessionRun(Output):
    """Measures from now until `stop`, as one more output of the process's run, which it begins if there is none.

    Args:
        whole_job: Whether it covers the GPUs of every rank on this host.
        earlier: What its result and its count of steps begin with.
    """

    def __init__(
        self,
        keywords: Mapping[str, Any],
        interval_ms: float,
        *,
        whole_job: bool = False,
        earlier: Earlier | None = None,
    ) -> None:
        self.result: SessionResult | None = None
        self.work = WorkTotals()  # once there is a result
        self.own_step: SessionStep | None = None  # that the job has begun, and not yet ended
        self.is_stopped = False
        self._earlier, part = earlier, earlier.next_part if earlier else None
        self._marks_steps = self._is_muting = self._is_watching = False
        self._latest: EndedStep | None = None  # of the steps that it or its callback has marked
        self._marked = 0
        self._own = read_settings({name: value for name, value in keywords.items() if name in _OWN_SETTINGS}, {})
        # A descendant's part of a run has no totals, so its session gets a file of its own.
        shared = keywords if place_process(keywords)[1].starts_at_once else {**keywords, "output": None}
        self.runtime, began_run = shared_runtime.acquire(shared, for_session=True, for_host=whole_job, part=part)
        run = self._run = self.runtime.run
        run.has_session = True
        self._run_id = part.run_id if part else run.process.run_id
        self._attempt = part.attempt if part else run.attributes.attempt
        self.tracker, meter = run.tracker, run.meter
        self._meter = meter
        if not began_run:
            self._warn_of_ignored(keywords)
        factors = {name: factor for name, factor in self._own.tariff._asdict().items() if factor is not None}
        self._tariff = run.settings.tariff._replace(**factors)
        self._interval_ms = max(interval_ms, LEAST_INTERVAL_MS)
        self.scope = Scope(self._own.gpus, whole_job, self._interval_ms / 1e3)
        try:
            self._sensors = meter.add_scope(self.scope, self._has_first_reading)  # so that a first step has an estimate
            meter.boundaries.mark(is_step=False)
            if was_busy := not meter.boundaries.catch_up():  # with work that is not this session's
                meter.wait_for_gpu()
        except BaseException:  # Ctrl-C, while it waits for the driver
            meter.remove_scope(self.scope)
            shared_runtime.release(self.runtime)
            raise
        self.tracker.values.begin_loop(meter.clock.now())
        self._tally = self.tracker.counts.tally
        began = meter.devices.began if began_run and not was_busy else meter.clock.now()
        self._began_ns = meter.wall.unix_ns(began)
        self._account = RunAccount(began, self._tariff, self.scope)
        self._whole = Window(began, scope=self.scope)
        self._so_far_j: float | None = None
        self._steps = self._earlier_steps()
        self._how = Measuring(self.tracker, self.scope, self._tariff, run.flush)
        self._found = FoundSteps(self._how, began, run.optimizer_steps.rounds_so_far())
        self.tracker.followers.append(self._found)
        self._file = self._open_own_file()
        meter.open(self._whole)
        meter.open_account(self._account)
        run.pipeline.outputs.append(self)

    @property
    def gpus(self) -> list[Identity]:
        if not self.result and (selection := self._meter.devices.selection):
            self._sensors = selection.of(self.scope)
        return [sensor.identity for sensor in self._sensors]

    @property
    def gpu_name(self) -> str:
        return name_of(self.gpus)

    @property
    def backend(self) -> str:
        return gpus[0].backend if (gpus := self.gpus) else "unknown"

    @property
    def energy_source(self) -> str:
        if self.result:
            return self.result.energy_source
        return weakest_source(sensor.expected_source() for sensor in self._sensors) or "unknown"

    @property
    def totals(self) -> RunTotals | None:
        return self._account.totals

    @property
    def steps_completed(self) -> int:
        count = self._marked if self._marks_steps else max(self._marked, self._found.count)
        return count + (self._earlier.steps_completed if self._earlier else 0)

    @property
    def last_step(self) -> StepResult | None:
        """The latest step: settled if it is by now, and otherwise the estimate."""
        steps = [self._latest] if self._marks_steps else [self._latest, self._found.latest()]
        if latest := max(filter(None, steps), key=lambda step: step.end, default=None):
            return latest.result()
        return self._earlier.last_step if self._earlier else None

    def energy_so_far_j(self) -> float | None:
        """Return an estimate of this part that never falls, until there is the settled total."""
        if self.result:
            return self.totals.measurement.energy_j if self.totals else None
        estimate_j = self._meter.estimate(self._whole, self._meter.clock.now()).energy_j
        reported_j = sum(report.energy_j or 0.0 for report in self._account.reports)  # which survives a gap
        self._so_far_j = max(self._so_far_j or 0.0, estimate_j or reported_j) or None
        return self._so_far_j

    def find_steps(self) -> None:
        """Find steps as the instrumentor does, unless an earlier part has marked its own."""
        self._is_watching = True
        with Contained("watching for steps"):
            self.runtime.watch_for_steps()
        if self._earlier and self._earlier.marks_steps:
            self._count_only_marked_steps()

    def begin_own_step(self) -> None:
        """Begin a step that the job marks itself. Inside another step, it is no step of the run's."""
        if not self._marks_steps:
            self._count_only_marked_steps()
        start = self._meter.boundaries.mark_step()
        if is_in_step_span():
            self.own_step = SessionStep(self._how, start)
        else:
            self.own_step = SessionStep(self._how, start, self._count, is_published=not self.tracker.in_session_step)
        self.tracker.begin_session_step(start)

    def leave_own_step(self) -> None:
        """Be done with the job's step, which is dropped unless it has been ended."""
        step, self.own_step = self.own_step, None
        if step:
            self.tracker.end_session_step(step.reached)

    def end_marking(self) -> None:
        """Drop any step that is open, and let the other sources of steps count again."""
        self.leave_own_step()
        if self._is_muting:
            self._is_muting = False
            self.tracker.unmute_optimizer()

    def begin_loop_step(self, start: float | None = None) -> SessionStep:
        """Follow a step of a framework's loop from now, or from a boundary that has been marked already."""
        return SessionStep(self._how, start or self._meter.boundaries.mark_step())

    def end_step(self, step: SessionStep, number: int, count: int = 1, end: float | None = None) -> EndedStep:
        """End a step now, or at a boundary that has been marked already."""
        ended = self._latest = step.finish(end or self._meter.boundaries.mark_step(), number, count)
        self._marked += count
        return ended

    def stop(self) -> SessionResult:
        """Settle everything and return the totals. The process's run ends too if nothing else is using it."""
        with interrupts.held():
            is_first, self.is_stopped = not self.is_stopped, True
            if is_first and not self._meter.is_abandoned:  # as it is in a forked child, whose parent will stop it
                self._stop_watching()
                self.end_marking()
                self._leave_run()
            return self._conclude()

    def as_earlier(self) -> Earlier:
        """Stop, and return what the session's next part is to begin with."""
        result, count, last = self.stop(), self.steps_completed, self.last_step
        part = NextPart(self._run_id, (self._attempt or 0) + 1, count)
        return Earlier(result, self._steps, count, last, self._marks_steps, part)

    def add_span(self, span: MeasuredSpan) -> None:
        # The steps that it marks come straight from their windows, since another session may be marking some too.
        if not (self._marks_steps and span.steps and span.steps.source is not StepSource.SPAN):
            self._count(span)

    def add_values(self, logged: LoggedValues) -> None:
        if self._file and logged.time_ns >= self._began_ns:
            self._file.add_values(logged)

    def finish(self, run: MeasuredRun | None) -> None:
        self._conclude(run.ended_by if run else None)

    def _leave_run(self) -> None:
        if not shared_runtime.release_if_last(self.runtime):
            try:
                self._meter.close_account(self._account)
                self._conclude()
                self._run.span_queue.flush(LONGEST_END_S, STALL_S)
            finally:  # a second Ctrl-C cuts the waiting short
                shared_runtime.release(self.runtime)

    def _count(self, span: MeasuredSpan) -> None:
        if self.result or not self._overlaps(span):
            return
        span = self._as_ours(span)
        self._steps.add(span)
        if span.steps:
            self._found.settle(span, span.steps)
            if self._latest and not self._marks_steps:
                self._latest.recount_from(span.steps)
        if self._file:
            children = [self._as_ours(child) for child in span.children if self._overlaps(child)]
            self._file.add_span(dataclasses.replace(span, children=children))

    def _count_only_marked_steps(self) -> None:
        """What it has found so far was only a lead-in, such as a few updates to warm up."""
        self._marks_steps = self._is_muting = True
        self._steps = self._earlier_steps()
        self.tracker.mute_optimizer()
        if not self._run.settings.phases:  # which need the hooks
            self._stop_watching()
        if not self.runtime.watchers:
            self._run.optimizer_steps.withdraw()

    def _stop_watching(self) -> None:
        if self._is_watching:
            self._is_watching = False
            with Contained("watching for steps"):
                self.runtime.stop_watching()

    def _earlier_steps(self) -> StepTotals:
        return copy.copy(self._earlier.steps) if self._earlier else StepTotals()

    def _overlaps(self, span: MeasuredSpan) -> bool:
        return span.end_ns > self._began_ns and span.measurement.start < self._account.end

    def _as_ours(self, span: MeasuredSpan) -> MeasuredSpan:
        """The process's steps can begin before we did, and be measured on other GPUs than ours."""
        measurement, steps, began = span.measurement, span.steps, self._account.began
        theirs, ours = {gpu.identity for gpu in measurement.gpus}, set(self.gpus)
        if steps and measurement.start < began:
            steps = dataclasses.replace(steps, is_warmup=True)
        elif theirs == ours or not theirs:
            return span
        if steps and ours - theirs:  # whose ranks have batches of their own
            steps = dataclasses.replace(steps, work=UNKNOWN)
        measurement = self._meter.estimate(Window(max(measurement.start, began), scope=self.scope), measurement.end)
        start_ns = max(span.start_ns, self._began_ns)
        return dataclasses.replace(span, measurement=measurement, start_ns=start_ns, steps=steps)

    def _has_first_reading(self, sensor: Sensor) -> bool:
        sampler = sensor.sampler
        has_waited = self._meter.clock.now() - sampler.started_at > _FIRST_READING_WAIT_S
        return sampler.passed_at > -math.inf and (sampler.alive_at > -math.inf or has_waited)

    def _open_own_file(self) -> RunFileOutput | None:
        output = self._own.output and on_this_host(self._own.output, shared_by_hosts=spans_hosts(os.environ, []))
        if not output or output == self._run.process.output:
            return None
        file = RunFileOutput(output, self._run_id, self._meter, self._account, self._describe)
        file.start()
        return file

    def _describe(self) -> ProcessDescription:
        process = self._run.describe()
        labels, interval_ms = {**process.labels, **self._own.labels}, int(self._interval_ms)
        return process._replace(
            labels=labels, interval_ms=interval_ms, attempt=self._attempt, start_ns=self._began_ns, run_ids=None
        )

    def _warn_of_ignored(self, keywords: Mapping[str, Any]) -> None:
        asked, settings = read_settings(keywords, {}, quiet=True), self._run.settings
        shared = keywords.keys() - _OWN_SETTINGS
        if ignored := [n for n in sorted(shared) if not hasattr(asked, n) or getattr(asked, n) != getattr(settings, n)]:
            warn_once(
                f"late session {ignored}",
                f"this process's run has already begun, so the session's {', '.join(ignored)} is ignored",
            )

    def _conclude(self, ended_by: str | None = None) -> SessionResult:
        if self.result:
            return self.result
        totals, steps = self._account.totals, self._steps
        recorded = self.tracker.counts.tally.since(self._tally)
        measurement = totals.measurement if totals else Measurement(self._account.began, self._meter.clock.now())
        result = SessionResult(
            self.gpu_name,
            measurement.energy_j,
            measurement.duration_s,
            measurement.avg_power_w,
            measurement.peak_power_w,
            totals.readings if totals else 0,
            measurement.source or "unknown",
            self.backend,
            gpu_stats(measurement),
            total_tokens=recorded.tokens,
            total_train_samples=recorded.samples,
            cost=self._tariff.cost(measurement.energy_j),
            co2_g=self._tariff.co2_g(measurement.energy_j),
            incomplete=measurement.incomplete,
            run_id=self._run_id,
            cpu_energy_j=measurement.cpu_energy_j,
            dram_energy_j=measurement.dram_energy_j,
            energy_error_j=measurement.error_j,
        )
        if self._earlier:
            result = add_up(self._earlier.result, result)
        result.total_steps = max(steps.steps, self.steps_completed) if self._marks_steps else self.steps_completed
        self.work = steps.work if steps.steps else _as_one_step(result)
        result = dataclasses.replace(result, energy_per_step_j=steps.energy_per_step_j, **self.work.fields())
        self.result = result
        if self._file and not self._meter.is_abandoned:
            end_ns = self._meter.wall.unix_ns(measurement.end)
            self._file.finish(MeasuredRun(totals, end_ns, ended_by=ended_by, work=steps.work) if totals else None)
        self._run.pipeline.outputs.remove(self)
        self.tracker.followers.remove(self._found)
        self._meter.remove_scope(self.scope)
        return self.result


def _as_one_step(result: SessionResult) -> WorkTotals:
    """Return the work of a session that has no steps, and has spent all of its energy and time on that."""
    used = result.total_duration_s, result.total_energy_j or 0.0

    def totals(count: int | None) -> UnitTotals:
        return UnitTotals(count, 1, count or 0, used[0], count or 0, used[1])

    return WorkTotals(totals(result.total_tokens), totals(result.total_train_samples))
