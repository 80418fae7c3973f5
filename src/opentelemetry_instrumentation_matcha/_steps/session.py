"""A session as a source of steps, whose results are also wanted in Python."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry.context import get_current

from .._energy.tariff import Tariff
from .._meter.devices import Scope
from .._meter.window import Measurement
from .._outputs.results import StepResult, gpu_stats
from .._semconv import StepSource
from .tracker import StepTracker, StepWindow


class SessionStep(StepWindow):
    """A step that begins now, and can give its result as soon as it has ended.

    Args:
        flush: Settles what has ended and hands it to the job's processors, within some seconds.
        is_published: False if a framework's loop or a step span already tells the outputs of it.
    """

    def __init__(
        self,
        tracker: StepTracker,
        start: float,
        scope: Scope,
        tariff: Tariff,
        flush: Callable[[float], bool],
        *,
        is_published: bool,
    ) -> None:
        super().__init__(tracker, StepSource.SESSION, start, 0, scope, is_warmup=False)
        if not is_published:
            self.activity = None
        self._tracker = tracker
        self._tariff = tariff
        self._flush = flush
        self._is_published = is_published
        self._tokens_before = tracker.values.tokens
        self._tokens: int | None = None
        self._estimate: StepResult | None = None
        self._final: StepResult | None = None
        tracker.meter.open(self)

    def finish(self, end: float, number: int, count: int) -> None:
        """End it, as `count` steps of which the last has a number."""
        tracker = self._tracker
        tracker.add_steps(self, end, number, count, get_current(), is_timed=False)
        self.durations_s = [end - self.start]
        self._tokens = (tracker.values.tokens - self._tokens_before or None) if self._is_published else None
        tracker.meter.close(self, end)
        if self._is_published and tracker.on_step_end:
            tracker.on_step_end(end, number, count)

    def result(self) -> StepResult:
        """Return the settled result if there is one by now, and otherwise the estimate."""
        if not (result := self._final or self._estimate):
            result = self._estimate = self._result(self._tracker.meter.estimate(self, self.reached), settled=False)
            result._settle = self._wait
        return self._final or result

    def settled(self, measurement: Measurement) -> None:
        if self._is_published and not self._tracker.meter.is_abandoned:
            self._tokens = self._tracker.publish_steps(self, measurement).tokens
        self._final = self._result(measurement, settled=True)

    def _wait(self, timeout_s: float) -> StepResult | None:
        if not self._final and self._tracker.meter.boundaries.catch_up(timeout_s):  # or a flush would cut it short
            self._flush(timeout_s)
        return self._final

    def _result(self, measurement: Measurement, *, settled: bool) -> StepResult:
        """Describe the mean step, where a framework reports several at once."""
        count = self.step_count
        joules = measurement.energy_j and measurement.energy_j / count
        return StepResult(
            self.last,
            joules,
            measurement.duration_s / count,
            measurement.avg_power_w,
            measurement.peak_power_w,
            gpu_stats(measurement, count),
            settled=settled,
            tokens=self._tokens,
            cost=self._tariff.cost(joules),
            co2_g=self._tariff.co2_g(joules),
            energy_source=measurement.source,
            energy_error_j=measurement.error_j and measurement.error_j / count,
            attribution=measurement.attribution,
        )
