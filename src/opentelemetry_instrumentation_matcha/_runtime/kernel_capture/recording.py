"""One window of steps, from when the profiler is prepared until its kernels have been reported."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..._devices.base import Identity
from ..._meter.sensor import Sensor
from ..._outputs.pipeline import MeasuredSpan
from .schedule import Wanted

ROUNDING_S = 1e-5
_POWER_INTERVAL_S = 0.02  # NVIDIA's finest
_MOST_LAG_US = 30_000_000


class StepEnd(NamedTuple):
    time: float
    number: int
    held: int
    mark: str  # the scope that stands for it in the trace
    marked_at: float


class Profiled(NamedTuple):
    """The profiled steps of one span. That is all of them, unless they are so short that several share it."""

    period: MeasuredSpan
    start: float  # of their launches, by the host's clock
    end: float
    seconds: float  # that their energy is of
    number: int
    held: int
    energy_j: float | None


class Recording:
    """Launches go by the host's clock. A period goes by the GPU's, which runs behind by `lag_s`."""

    def __init__(self, wanted: Wanted, lag_s: Callable[[float], float]) -> None:
        self.wanted = wanted
        self.ends: list[StepEnd] = []
        """The first is of the step before the window."""
        self.overdue_at = self.stopped_at = math.inf
        self.export: Callable[[str], None] | None = None
        self.lacks_kernels = False
        """Whether the GPU had yet to finish when the profiler stopped."""
        self.cut_by: str | None = None
        self.until = self.busy_until = math.inf
        """When the window ended for the host, and for the GPU."""
        # These belong to the settling task.
        self.power: dict[Identity, list[tuple[float, float]]] = {}
        self._lag_s = lag_s
        self._lags_s: dict[float, float] = {}
        self._powered_until: dict[Identity, float] = {}
        self._periods: list[tuple[MeasuredSpan, float, float]] = []  # each with its start and end on the host

    @property
    def is_met(self) -> bool:
        first, *ends = self.ends
        steps, last = sum(end.held for end in ends), self.ends[-1]
        return bool(ends) and self.wanted.is_met(last.number, steps, last.time - first.time)

    @property
    def is_settled(self) -> bool:
        last = self._reached(self.until) + (ROUNDING_S if self.cut_by else -ROUNDING_S)
        has_steps = not self.ends or any(period.measurement.end > last for period, _, _ in self._periods)
        return has_steps and all(time >= self.busy_until for time in self._powered_until.copy().values())

    def add_period(self, period: MeasuredSpan) -> None:
        start, end = period.measurement.start, period.measurement.end
        if period.steps and self.ends and end > self._reached(self.ends[0].time) and start <= self._reached(self.until):
            self._periods.append((period, self._asked_at(start), self._asked_at(end)))

    def follow(self, sensors: Iterable[Sensor]) -> None:
        """Keep the lags and the power as they become known, since the meter forgets both."""
        if not self.ends:
            return
        for time in (*(end.time for end in self.ends.copy()), self.until):
            self._lags_s[time] = max(self._lags_s.get(time, 0.0), self._lag_s(time))
        for sensor in sensors:
            gpu, timeline, until = sensor.identity, sensor, self.busy_until
            time = self._powered_until.setdefault(gpu, self.ends[0].time)
            while time < until and (end := min(time + _POWER_INTERVAL_S, until)) <= timeline.settled_until:
                if (tally := timeline.energy(time, end)).known_s > (end - time) / 2:
                    self.power.setdefault(gpu, []).append((time, tally.joules / tally.known_s))
                time = self._powered_until[gpu] = end

    def whole_steps(self) -> Iterator[Profiled]:
        for period, host_start, host_end in self._periods.copy() if len(self.ends) > 1 else ():
            measurement, first = period.measurement, self.ends[0]
            began, ended = self._reached(first.time), self._reached(self.ends[-1].time)
            inside = [
                end
                for end in self.ends[1:]
                if measurement.start < self._reached(end.time) - ROUNDING_S <= measurement.end
            ]
            if began - ROUNDING_S <= measurement.start and measurement.end <= ended + ROUNDING_S:
                yield self._whole(period, host_start, host_end)
            elif inside and period.steps and period.steps.count > 1:
                start, last = max(first.time, self._on_host(measurement.start, host_start)), inside[-1]
                seconds = self._reached(last.time) - max(began, measurement.start)
                joules = measurement.avg_power_w and measurement.avg_power_w * seconds
                yield Profiled(period, start, last.time, seconds, last.number, sum(end.held for end in inside), joules)

    def cut_step(self) -> Profiled | None:
        """The one that the profiler had to stop in."""
        for period, host_start, host_end in self._periods.copy() if self.cut_by else ():
            start, end = period.measurement.start, period.measurement.end
            if self._reached(self.ends[-1].time) - ROUNDING_S <= start <= self._reached(self.until) < end:
                return self._whole(period, host_start, host_end)
        return None

    def _whole(self, period: MeasuredSpan, host_start: float, host_end: float) -> Profiled:
        measurement, steps = period.measurement, period.steps
        assert steps
        start, end = self._on_host(measurement.start, host_start), self._on_host(measurement.end, host_end)
        seconds = measurement.end - measurement.start
        return Profiled(period, start, end, seconds, steps.last, steps.count, measurement.energy_j)

    def _reached(self, host_time: float) -> float:
        """When the GPU got to a step's end, or the window's."""
        return host_time + self._lags_s.get(host_time, 0.0)

    def _on_host(self, time: float, otherwise: float) -> float:
        ends = (end.time for end in reversed(self.ends) if abs(self._reached(end.time) - time) < ROUNDING_S)
        return next(ends, otherwise)

    def _asked_at(self, time: float) -> float:
        """When the host had queued all that the GPU did before `time`, to the microsecond."""

        def is_too_early(back_us: int) -> bool:
            host_time = time - back_us / 1e6
            return host_time + self._lag_s(host_time) < time - 1e-7

        return time - (bisect_left(range(_MOST_LAG_US), True, key=is_too_early) - 1) / 1e6
