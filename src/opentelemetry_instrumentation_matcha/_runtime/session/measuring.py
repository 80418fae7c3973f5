"""A stretch of the process's run with books of its own: what a session or a callback measures."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Mapping
from typing import Any

from ... import _semconv as names
from ..._devices import Identity
from ..._job.launchers import spans_hosts
from ..._job.lineage import Lineage
from ..._log import warn_once
from ..._meter.period import Period
from ..._meter.reports import Books, RunTotals
from ..._meter.roster import Scope
from ..._meter.sensor import Sensor, weakest_source
from ..._meter.window import Measurement, Window
from ..._outputs.records import Process, StepTotals, known
from ..._outputs.run_file import RunFile
from ..._outputs.summary import name_of
from ..._records.destination import on_this_host
from .. import holds as _holds
from ..settings import LEAST_INTERVAL_MS, read_settings
from .results import SessionResult
from .step import MarkedStep, gpu_stats

_DRIVER_WAIT_S = 3.0
_FIRST_READING_WAIT_S = 0.3
# These apply to a session even when something else began the run.
_OWN_SETTINGS = frozenset({"gpus", "output", "labels", "price_per_kwh", "co2_g_per_kwh", "pue"})


class Measuring:
    """With `whole_job`, it covers the GPUs of every rank on this host."""

    def __init__(self, keywords: Mapping[str, Any], interval_ms: float, *, whole_job: bool = False) -> None:
        self._given = read_settings({k: v for k, v in keywords.items() if k in _OWN_SETTINGS}, {})
        is_first = Lineage.find(
            read_settings(keywords, os.environ, quiet=True).run_id, os.environ, sys.orig_argv
        ).starts_at_once
        # A descendant's part of a run has no totals, so its session gets a file of its own.
        self.runtime, self.began_run = _holds.hold(
            keywords if is_first else {**keywords, "output": None}, for_host=whole_job
        )
        self.recorder = self.runtime.recorder
        self._meter = meter = self.recorder.meter
        if not self.began_run:
            self._warn_of_ignored(keywords)
        self._tariff = self.runtime.settings.tariff._replace(**known(self._given.tariff._asdict()))
        self._interval_ms = max(interval_ms, LEAST_INTERVAL_MS)
        self.scope = Scope(self._given.gpus, whole_job, self._interval_ms / 1e3)
        self.latest: MarkedStep | None = None
        self.steps_completed = 0
        self.result: SessionResult | None = None
        self.recorder.progress.has_session = True
        try:
            self._find_gpus()
            meter.boundaries.mark(is_step=False)
            if was_busy := not meter.boundaries.catch_up():  # with work that is not this session's
                meter.wait_for_gpu()
        except BaseException:  # Ctrl-C, while it waits for the driver
            meter.roster.scopes.remove(self.scope)
            _holds.release(self.runtime)
            raise
        self.recorder.value_log.begin_loop(meter.clock.now())
        self._tokens_before = self.recorder.value_log.tokens
        began = meter.roster.began if self.began_run and not was_busy else meter.clock.now()
        self._began_ns = meter.wall.unix_ns(began)
        self._books = Books(began, self._tariff, self.scope)
        self._whole = Window(began)
        self._whole.scope = self.scope
        self._so_far_j: float | None = None
        self._steps = StepTotals()
        self._file = self._own_file()
        meter.open(self._whole)
        meter.open_books(self._books)
        self.recorder.observers.append(self)
        self.runtime.on_finish.append(self._conclude)

    @property
    def gpus(self) -> list[Identity]:
        if not self.result and (selection := self._meter.roster.selection):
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
        return self._books.totals

    def energy_so_far_j(self) -> float | None:
        """An estimate that never falls, until there is the settled total."""
        if self.result:
            return self.result.total_energy_j
        estimate_j = self._meter.estimate(self._whole, self._meter.clock.now()).energy_j
        reported_j = sum(report.energy_j or 0.0 for report in self._books.reports)  # which survives a gap
        self._so_far_j = max(self._so_far_j or 0.0, estimate_j or reported_j) or None
        return self._so_far_j

    def mark_step(self) -> float:
        return self._meter.boundaries.mark_step()

    def begin_step(self, start: float, *, exported: bool) -> MarkedStep:
        return MarkedStep(self.recorder, start, self.scope, self._tariff, exported=exported)

    def end_step(self, step: MarkedStep, end: float, number: int, count: int = 1) -> None:
        step.finish(end, number, count)
        self.latest, self.steps_completed = step, self.steps_completed + count

    def stop(self) -> SessionResult:
        if self.recorder is self.runtime.recorder:  # and not in a forked child, whose parent holds it
            if not _holds.is_last(self.runtime):
                self._meter.close_books(self._books)
                self._conclude()
            _holds.release(self.runtime)
        return self._conclude()

    def add_period(self, period: Period) -> None:
        if period.end_ns > self._began_ns and period.measurement.start < self._books.end:
            period = self._as_ours(period)
            self._steps.add(period)
            if self._file:
                self._file.add_period(period)

    def add_values(self, values: Mapping[str, float], step: int | None, time_ns: int) -> None:
        if self._file and time_ns >= self._began_ns:
            self._file.add_values(values, step, time_ns)

    def _as_ours(self, period: Period) -> Period:
        """The process's steps can begin before we did, and be measured on other GPUs than ours."""
        measurement, steps = period.measurement, period.steps
        theirs, ours = {gpu.identity for gpu in measurement.gpus}, set(self.gpus)
        if steps and measurement.start < self._books.began:
            steps = steps._replace(warmup=True)
        elif theirs == ours or not theirs:
            return period
        window = Window(max(measurement.start, self._books.began))
        window.scope = self.scope
        if steps and ours - theirs:  # whose ranks have tokens of their own
            steps = steps._replace(tokens=None)
        start_ns = max(period.start_ns, self._began_ns)
        return period._replace(
            measurement=self._meter.estimate(window, measurement.end), start_ns=start_ns, steps=steps
        )

    def _find_gpus(self) -> None:
        """Wait for their first readings, so that a first step has an estimate and the GPUs have names."""
        meter, roster = self._meter, self._meter.roster
        roster.scopes.append(self.scope)
        meter.start()
        roster.hurry()
        deadline, self._sensors = meter.clock.now() + _DRIVER_WAIT_S, ()
        while meter.clock.now() < deadline and not meter.closed:
            if (selection := roster.selection) and self.scope in selection.scopes:
                self._sensors = selection.of(self.scope)
                if all(_has_begun(sensor, meter.clock.now()) for sensor in self._sensors):
                    return
            meter.clock.sleep(0.002)

    def _own_file(self) -> RunFile | None:
        output = self._given.output and on_this_host(self._given.output, shared_by_hosts=spans_hosts(os.environ, []))
        if not output or output == self.runtime.lineage.output:
            return None
        file = RunFile(output, self.runtime.lineage.run_id, self._meter, self._books, self._describe)
        file.start()
        return file

    def _describe(self) -> Process:
        process = self.runtime.describe()
        labels = {**process.labels, **self._given.labels}
        return process._replace(
            labels=labels, start_ns=self._began_ns, run_ids=None, interval_ms=int(self._interval_ms)
        )

    def _warn_of_ignored(self, keywords: Mapping[str, Any]) -> None:
        asked, settings = read_settings(keywords, {}, quiet=True), self.runtime.settings
        shared = keywords.keys() - _OWN_SETTINGS
        if ignored := [n for n in sorted(shared) if not hasattr(asked, n) or getattr(asked, n) != getattr(settings, n)]:
            warn_once(
                "settings", f"this process's run has already begun, so the session's {', '.join(ignored)} is ignored"
            )

    def _conclude(self) -> SessionResult:
        if self.result:
            return self.result
        totals, steps = self._books.totals, self._steps
        measurement = totals.measurement if totals else Measurement(self._books.began, self._meter.clock.now())
        tokens, per_token_j = steps.tokens, steps.energy_per_token_j
        if not steps.steps and (tokens := self.recorder.value_log.tokens - self._tokens_before or None):
            per_token_j = measurement.energy_j and measurement.energy_j / tokens
        self.result = SessionResult(
            self.gpu_name,
            measurement.energy_j,
            measurement.end - measurement.start,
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
            run_id=self.runtime.lineage.run_id,
            cpu_energy_j=measurement.cpu_energy_j,
            dram_energy_j=measurement.dram_energy_j,
            energy_error_j=measurement.error_j,
        )
        if self._file and not self._meter.is_abandoned:
            end_ns = self._meter.wall.unix_ns(measurement.end)
            self._file.close(Period(names.RUN_SPAN, "run", measurement, self._began_ns, end_ns, None))
        self.recorder.observers.remove(self)
        self._meter.roster.scopes.remove(self.scope)
        self.runtime.on_finish[:] = [notify for notify in self.runtime.on_finish if notify != self._conclude]
        return self.result


def _has_begun(sensor: Sensor, now: float) -> bool:
    """Power from a counter takes two reads."""
    sampler = sensor.sampler
    return sampler.passed_at > -math.inf and (
        sampler.alive_at > -math.inf or now - sampler.started_at > _FIRST_READING_WAIT_S
    )
