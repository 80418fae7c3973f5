"""The part of a process's run that a session or a callback measures, with totals and perhaps a run file of its own."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

from .._devices.base import Identity
from .._job.launchers import spans_hosts
from .._log import warn_once
from .._meter.accounts import RunAccount, RunTotals
from .._meter.devices import Scope
from .._meter.meter import LONGEST_END_S, STALL_S
from .._meter.sensor import Sensor, weakest_source
from .._meter.window import Measurement, Window
from .._outputs.pipeline import LoggedValues, MeasuredRun, MeasuredSpan, Output, StepTotals
from .._outputs.results import SessionResult, gpu_stats
from .._outputs.run_file import ProcessDescription, RunFileOutput
from .._outputs.summary import name_of
from .._records.destination import on_this_host
from .._steps.session import SessionStep
from .runtime import place_process, shared_runtime
from .settings import LEAST_INTERVAL_MS, read_settings

_FIRST_READING_WAIT_S = 0.3  # power from a counter takes two reads, and the counter moves every 100 ms
# These apply to a session even when something else began the run.
_OWN_SETTINGS = frozenset({"gpus", "output", "labels", "price_per_kwh", "co2_g_per_kwh", "pue"})


class SessionRun(Output):
    """Measures from now until `stop`, as one more output of the process's run, which it begins if there is none.

    With `whole_job`, it covers the GPUs of every rank on this host.
    """

    def __init__(self, keywords: Mapping[str, Any], interval_ms: float, *, whole_job: bool = False) -> None:
        self.latest: SessionStep | None = None
        self.steps_completed = 0
        self.result: SessionResult | None = None
        self._own = read_settings({name: value for name, value in keywords.items() if name in _OWN_SETTINGS}, {})
        # A descendant's part of a run has no totals, so its session gets a file of its own.
        shared = keywords if place_process(keywords)[1].starts_at_once else {**keywords, "output": None}
        self.runtime, began_run = shared_runtime.acquire(shared, for_host=whole_job)
        run = self._run = self.runtime.run
        run.has_session = True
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
        self._tokens_before = self.tracker.values.tokens
        began = meter.devices.began if began_run and not was_busy else meter.clock.now()
        self._began_ns = meter.wall.unix_ns(began)
        self._account = RunAccount(began, self._tariff, self.scope)
        self._whole = Window(began, scope=self.scope)
        self._so_far_j: float | None = None
        self._steps = StepTotals()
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

    def energy_so_far_j(self) -> float | None:
        """Return an estimate that never falls, until there is the settled total."""
        if self.result:
            return self.result.total_energy_j
        estimate_j = self._meter.estimate(self._whole, self._meter.clock.now()).energy_j
        reported_j = sum(report.energy_j or 0.0 for report in self._account.reports)  # which survives a gap
        self._so_far_j = max(self._so_far_j or 0.0, estimate_j or reported_j) or None
        return self._so_far_j

    def begin_step(self, start: float | None = None, *, is_published: bool) -> SessionStep:
        """Begin a step now, or at a boundary that has been marked already."""
        start = start or self._meter.boundaries.mark_step()
        return SessionStep(self.tracker, start, self.scope, self._tariff, self._run.flush, is_published=is_published)

    def end_step(self, step: SessionStep, number: int, count: int = 1, end: float | None = None) -> None:
        """End a step now, or at a boundary that has been marked already."""
        step.finish(end or self._meter.boundaries.mark_step(), number, count)
        self.latest, self.steps_completed = step, self.steps_completed + count

    def stop(self) -> SessionResult:
        """Settle everything and return the totals. The process's run ends too if nothing else is using it."""
        if self._run is self.runtime.run:  # and not in a forked child, whose parent will stop it
            if not shared_runtime.has_one_user(self.runtime):
                self._meter.close_account(self._account)
                self._conclude()
                self._run.span_queue.flush(LONGEST_END_S, STALL_S)
            shared_runtime.release(self.runtime)
        return self._conclude()

    def add_span(self, span: MeasuredSpan) -> None:
        if not self._overlaps(span):
            return
        span = self._as_ours(span)
        self._steps.add(span)
        if self._file:
            children = [self._as_ours(child) for child in span.children if self._overlaps(child)]
            self._file.add_span(dataclasses.replace(span, children=children))

    def add_values(self, logged: LoggedValues) -> None:
        if self._file and logged.time_ns >= self._began_ns:
            self._file.add_values(logged)

    def finish(self, run: MeasuredRun | None) -> None:
        self._conclude()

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
        if steps and ours - theirs:  # whose ranks have tokens of their own
            steps = dataclasses.replace(steps, tokens=None)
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
        file = RunFileOutput(output, self._run.process.run_id, self._meter, self._account, self._describe)
        file.start()
        return file

    def _describe(self) -> ProcessDescription:
        process = self._run.describe()
        labels, interval_ms = {**process.labels, **self._own.labels}, int(self._interval_ms)
        return process._replace(labels=labels, start_ns=self._began_ns, run_ids=None, interval_ms=interval_ms)

    def _warn_of_ignored(self, keywords: Mapping[str, Any]) -> None:
        asked, settings = read_settings(keywords, {}, quiet=True), self._run.settings
        shared = keywords.keys() - _OWN_SETTINGS
        if ignored := [n for n in sorted(shared) if not hasattr(asked, n) or getattr(asked, n) != getattr(settings, n)]:
            warn_once(
                "late session",
                f"this process's run has already begun, so the session's {', '.join(ignored)} is ignored",
            )

    def _conclude(self) -> SessionResult:
        if self.result:
            return self.result
        totals, steps = self._account.totals, self._steps
        measurement = totals.measurement if totals else Measurement(self._account.began, self._meter.clock.now())
        tokens, per_token_j = steps.tokens, steps.energy_per_token_j
        if not steps.steps and (tokens := self.tracker.values.tokens - self._tokens_before or None):
            per_token_j = measurement.energy_j and measurement.energy_j / tokens
        self.result = SessionResult(
            self.gpu_name,
            measurement.energy_j,
            measurement.duration_s,
            measurement.avg_power_w,
            measurement.peak_power_w,
            totals.readings if totals else 0,
            measurement.source or "unknown",
            self.backend,
            gpu_stats(measurement),
            total_steps=max(steps.steps, self.steps_completed),
            energy_per_step_j=steps.energy_per_step_j,
            total_tokens=tokens,
            energy_per_token_j=per_token_j,
            cost=self._tariff.cost(measurement.energy_j),
            co2_g=self._tariff.co2_g(measurement.energy_j),
            incomplete=measurement.incomplete,
            run_id=self._run.process.run_id,
            cpu_energy_j=measurement.cpu_energy_j,
            dram_energy_j=measurement.dram_energy_j,
            energy_error_j=measurement.error_j,
        )
        if self._file and not self._meter.is_abandoned:
            self._file.finish(MeasuredRun(totals, self._meter.wall.unix_ns(measurement.end)) if totals else None)
        self._run.pipeline.outputs.remove(self)
        self._meter.remove_scope(self.scope)
        return self.result
