"""A period whose energy someone wants, and the answer."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._devices import Identity
from .._energy import Activity, StepTimes, Tally
from .boundaries import NO_LAG, Lag
from .roster import Scope, Selection
from .sensor import Account, Sensor, weakest_source

_MOST_UNKNOWN = 0.01  # a long window survives a short gap, marked incomplete
_ROUNDING_S = 1e-6


class GpuUse(NamedTuple):
    identity: Identity
    energy_j: float
    avg_power_w: float
    peak_power_w: float

    @classmethod
    def of(cls, sensor: Sensor, tally: Tally) -> GpuUse:
        return cls(sensor.identity, tally.joules, tally.joules / tally.known_s, tally.peak_w)


@dataclass(frozen=True, slots=True)
class Measurement:
    """What the process's GPUs used from `start` to `end`. None is unknown."""

    start: float
    end: float
    energy_j: float | None = None
    avg_power_w: float | None = None
    peak_power_w: float | None = None
    gpus: tuple[GpuUse, ...] = ()  # those whose energy is known
    source: str | None = None
    incomplete: bool = False
    shared: bool | None = None
    cpu_energy_j: float | None = None  # of the whole host, and no part of `energy_j`
    dram_energy_j: float | None = None
    error_j: float | None = None  # the half-width of the 95% interval of `energy_j`
    attribution: str | None = None

    @property
    def backend(self) -> str | None:
        return self.gpus[0].identity.backend if self.gpus else None

    @property
    def covers_cpu(self) -> bool:
        return any(gpu.identity.covers_cpu for gpu in self.gpus)


class Timing(enum.Enum):
    """What a window's start and end stand for."""

    GIVEN = enum.auto()  # just those moments
    MARKED = enum.auto()  # boundaries of the job's work, which the GPU may reach later
    HOST = enum.auto()  # the same, but where the GPU cannot be followed: in a log, on another thread or in the past


class Window:
    """Subclasses say what becomes of the measurement."""

    __slots__ = (
        "__weakref__",
        "accounts",
        "activity",
        "count",
        "end",
        "end_lag",
        "scope",
        "start",
        "start_lag",
        "timing",
    )

    elastic = False
    """Whether it has no natural start, and may begin where the readings do."""

    def __init__(self, start: float, timing: Timing = Timing.GIVEN) -> None:
        self.start = start
        self.end = math.inf
        self.timing = timing
        self.start_lag = self.end_lag = NO_LAG
        self.count = 0  # of the steps that it holds
        self.scope: Scope | None = None  # None for the process's own GPUs
        self.accounts: dict[Sensor, Account] | None = None  # only for a window that stays open long
        self.activity: Activity | None = None  # what it tells of the job, if it has a name to learn the power of

    @property
    def gpu_start(self) -> float:
        return self.start + self.start_lag.seconds

    @property
    def gpu_end(self) -> float:
        return self.end + self.end_lag.seconds

    def settled(self, measurement: Measurement) -> None:
        """Called once, normally on the settling thread."""
        raise NotImplementedError

    def carry(self, sensors: Iterable[Sensor], until: float) -> None:
        if self.accounts is None:
            self.accounts = {}
        for sensor in sensors:
            self.accounts.setdefault(sensor, Account(sensor, self.gpu_start)).advance(min(until, self.gpu_end))

    def measure(
        self, selection: Selection, step_times: StepTimes, estimate_until: tuple[float, Lag] | None = None
    ) -> Measurement:
        """From the settled figures, or else an estimate up to a given time."""
        sensors = selection.of(self.scope)
        end, end_lag = estimate_until or (self.end, self.end_lag)
        start, end = self.gpu_start, end + end_lag.seconds
        if self.elastic and start < (began := max((s.timeline.began for s in sensors), default=start)) < end:
            start = began
        if (seconds := end - start) <= 0:
            return Measurement(start, end)
        is_timed = self.start_lag.error_s is not None and end_lag.error_s is not None
        lag_error_s = (self.start_lag.error_s or 0.0) + (end_lag.error_s or 0.0)
        steps = 0 if self.elastic else self.count
        is_settled, least_known_s = not estimate_until, (1 - _MOST_UNKNOWN) * seconds
        gpus, sources, incomplete = [], set(), False
        joules = peak_w = error_j = timing_j = fitted_j = 0.0
        for sensor in sensors:
            tally = self._tally(sensor, start, end, is_settled)
            incomplete |= tally.known_s < seconds - _ROUNDING_S
            if tally.known_s < least_known_s:
                continue
            gpus.append(GpuUse.of(sensor, tally))
            sources.add(sensor.source_of(tally))
            joules += tally.joules
            peak_w += tally.peak_w
            fitted_j += tally.joules * tally.fitted_s / tally.known_s
            error_j += sensor.timeline.error_j(tally, start, end)
            if is_timed:
                timing_j += lag_error_s * tally.peak_w
            else:
                timing_j += step_times.host_clock_error_j(sensor.timeline, start, end, tally.joules, steps)
        host = {s: t for s in selection.host if (t := self._tally(s, start, end, is_settled)).known_s >= least_known_s}
        # A sum that lacks a GPU would pass for a cheap step, so then only the other GPUs' own figures are given.
        total_j = joules if gpus and len(gpus) == len(sensors) else None
        return Measurement(
            start,
            end,
            energy_j=total_j,
            avg_power_w=total_j and total_j / seconds,
            peak_power_w=total_j and max(total_j / seconds, peak_w),
            gpus=tuple(gpus),
            source=weakest_source(sources),
            incomplete=bool(gpus) and incomplete,
            shared=selection.is_shared(sensors) if gpus else None,
            cpu_energy_j=host_energy_j("cpu", selection.host, host) if host else None,
            dram_energy_j=host_energy_j("dram", selection.host, host) if host else None,
            error_j=total_j and math.hypot(error_j, timing_j),
            attribution=None if not gpus else "fitted" if fitted_j > joules / 2 else "integrated",
        )

    def _tally(self, sensor: Sensor, start: float, end: float, is_settled: bool) -> Tally:
        tally = sensor.timeline.tally if is_settled else sensor.timeline.foresee
        account = self.accounts.get(sensor) if self.accounts else None
        if account is None or account.until <= start:
            return tally(start, end)
        if account.until > end:  # ended with a time long past
            return Tally()
        return account.tally.plus(tally(account.until, end))


def host_energy_j(kind: str, host: Iterable[Sensor], known: Mapping[Sensor, Tally]) -> float | None:
    """Of all the zones of a kind, or None if one is unknown."""
    zones = [known.get(sensor) for sensor in host if sensor.identity.kind == kind]
    return sum(zone.joules for zone in zones if zone) if zones and all(zones) else None
