"""A step whose result someone wants in Python."""

from __future__ import annotations

from ..._energy.tariff import Tariff
from ..._meter.progress import StepSource
from ..._meter.roster import Scope
from ..._meter.window import Measurement
from ..._outputs.recorder import Recorder
from ..._steps.group import Steps
from .results import GpuStats, StepResult


class MarkedStep(Steps):
    """One that is not `exported` is only measured, since a framework's loop or a step span already tells of it."""

    def __init__(self, recorder: Recorder, start: float, scope: Scope, tariff: Tariff, *, exported: bool) -> None:
        super().__init__(start, 0, StepSource.SESSION, recorder.record_steps)
        self.scope = scope
        self.exported = exported
        if not exported:
            self.activity = None
        self._recorder = recorder
        self._tariff = tariff
        self._tokens_before = recorder.value_log.tokens
        self._tokens: int | None = None
        self._estimate: StepResult | None = None
        self._final: StepResult | None = None
        recorder.meter.open(self)

    def finish(self, end: float, number: int, count: int) -> None:
        self.last, self.count, self.reached = number, count, end
        self.durations_s = [self.reached - self.start]
        self._tokens = (self._recorder.value_log.tokens - self._tokens_before or None) if self.exported else None
        self.note_context()
        self._recorder.meter.close(self, self.reached)
        if self.exported and self._recorder.progress.listener:
            self._recorder.progress.listener.step_ended(self.reached, number, count)

    def result(self) -> StepResult:
        if not (self._final or self._estimate):
            self._estimate = self._result(self._recorder.meter.estimate(self, self.reached), settled=False)
            self._estimate._settle = self._wait
        result = self._final or self._estimate
        assert result
        return result

    def settled(self, measurement: Measurement) -> None:
        if self.exported and not self._recorder.meter.is_abandoned:
            self._tokens = self._recorder.record_steps(self, measurement).tokens
        self._final = self._result(measurement, settled=True)

    def _wait(self, timeout_s: float) -> StepResult | None:
        meter = self._recorder.meter
        if not self._final and meter.boundaries.catch_up(timeout_s):  # a flush would cut a longer step short
            meter.flush(timeout_s)
        return self._final

    def _result(self, measurement: Measurement, *, settled: bool) -> StepResult:
        """Of the mean step, where a framework reports several at once."""
        joules = measurement.energy_j and measurement.energy_j / self.count
        return StepResult(
            self.last,
            joules,
            (measurement.end - measurement.start) / self.count,
            measurement.avg_power_w,
            measurement.peak_power_w,
            gpu_stats(measurement, self.count),
            settled=settled,
            tokens=self._tokens,
            cost=self._tariff.cost(joules),
            co2_g=self._tariff.co2_g(joules),
            energy_source=measurement.source,
            energy_error_j=measurement.error_j and measurement.error_j / self.count,
            attribution=measurement.attribution,
        )


def gpu_stats(measurement: Measurement, steps: int = 1) -> list[GpuStats]:
    return [GpuStats(g.identity.index, g.energy_j / steps, g.avg_power_w, g.peak_power_w) for g in measurement.gpus]
