"""A window is a period whose energy someone wants, and a measurement is the answer."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._devices.base import Identity
from .._energy.curve import Energy
from .._energy.schedule import Activity
from .._energy.uncertainty import StepTimes
from .devices import Scope, Selection
from .gpu_clock import NO_LAG, Lag
from .sensor import RunningTotal, Sensor, weakest_source

ROUNDING_S = 1e-6
"""Times that differ by less than this are the same moment, reached by different sums."""

_LEAST_KNOWN = 0.99  # of a window's time, so that a long one survives a short gap and is marked incomplete


class GpuUse(NamedTuple):
    """One GPU's part of a measurement."""

    identity: Identity
    energy_j: float
    avg_power_w: float
    peak_power_w: float

    @classmethod
    def of(cls, sensor: Sensor, energy: Energy) -> GpuUse:
        """Describe a sensor's energy over a period."""
        return cls(sensor.identity, energy.joules, energy.joules / energy.known_s, energy.peak_w)


@dataclass(frozen=True, slots=True)
class Measurement:
    """What some GPUs used from `start` to `end`, on the meter's clock. None means unknown."""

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
    def duration_s(self) -> float:
        return self.end - self.start

    @property
    def backend(self) -> str | None:
        return self.gpus[0].identity.backend if self.gpus else None

    @property
    def covers_cpu(self) -> bool:
        return any(gpu.identity.covers_cpu for gpu in self.gpus)

    def part(self, share: float) -> Measurement:
        """Return a share of the time, at the same mean power. The error allows for the rest having had another."""
        return dataclasses.replace(
            self,
            end=self.start + share * self.duration_s,
            energy_j=self.energy_j and share * self.energy_j,
            gpus=tuple(gpu._replace(energy_j=share * gpu.energy_j) for gpu in self.gpus),
            cpu_energy_j=self.cpu_energy_j and share * self.cpu_energy_j,
            dram_energy_j=self.dram_energy_j and share * self.dram_energy_j,
            error_j=self.error_j and math.hypot(self.error_j, min(share, 1 - share) * (self.energy_j or 0.0)),
        )


class Timing(enum.Enum):
    """What a window's start and end stand for."""

    GIVEN = enum.auto()  # just those moments
    MARKED = enum.auto()  # boundaries of the job's work, which the GPU may reach later
    HOST = enum.auto()  # the same, but where the GPU cannot be followed: in a log, on another thread or in the past


class Window:
    """A period to measure, by the host's clock. A subclass says in `settled` what becomes of the measurement."""

    __slots__ = (
        "__weakref__",
        "activity",
        "carried",
        "end",
        "end_lag",
        "may_be_shed",
        "scope",
        "start",
        "start_lag",
        "step_count",
        "timing",
    )

    is_warmup = False
    """Whether it holds a loop's first step. That has no natural start, so it may begin where the readings do."""

    def __init__(self, start: float, timing: Timing = Timing.GIVEN, scope: Scope | None = None) -> None:
        self.start = start
        self.end = math.inf
        self.timing = timing
        self.scope = scope  # None for the process's own GPUs
        self.start_lag = self.end_lag = NO_LAG
        self.step_count = 0
        self.may_be_shed = False  # in a flood, if the subclass has a `shed`
        self.activity: Activity | None = None  # what the job was doing, if that has a name to learn the power of
        self.carried: dict[Sensor, RunningTotal] | None = None  # only for a window that outlasts the sensors' history

    @property
    def gpu_start(self) -> float:
        return self.start + self.start_lag.seconds

    @property
    def gpu_end(self) -> float:
        return self.end + self.end_lag.seconds

    def settled(self, measurement: Measurement) -> None:
        """Take the final measurement. It is called once after the window is closed, normally on the settling task."""
        raise NotImplementedError

    def shed(self) -> None:
        """Go on with no measurement. It is called in place of `settled`, on any thread, and must be quick."""
        raise NotImplementedError

    def carry(self, sensors: Iterable[Sensor], until: float) -> None:
        """Add up the energy so far, before the sensors forget it."""
        self.carried = self.carried or {}
        for sensor in sensors:
            total = self.carried.setdefault(sensor, RunningTotal(sensor, self.gpu_start))
            total.advance(min(sensor.last_known(until), self.gpu_end))

    def measure(
        self, selection: Selection, step_times: StepTimes, end: float, lags: tuple[Lag, Lag], *, estimated: bool
    ) -> Measurement:
        """Measure up to `end`, given how much later the GPU reached each end. An estimate uses unsettled readings."""
        sensors, (start_lag, end_lag) = selection.of(self.scope), lags
        start, end = self.start + start_lag.seconds, end + end_lag.seconds
        if self.is_warmup and start < (began := max((sensor.began for sensor in sensors), default=start)) < end:
            start = began
        if (seconds := end - start) <= 0:
            return Measurement(start, end)
        gpus, sources, host, has_gap = [], set(), {}, False
        joules = peak_w = fitted_j = error_j = timing_error_j = 0.0
        for sensor in sensors:
            energy = self._energy(sensor, start, end, estimated)
            has_gap |= energy.known_s < seconds - ROUNDING_S
            if energy.known_s < _LEAST_KNOWN * seconds:
                continue
            gpus.append(GpuUse.of(sensor, energy))
            sources.add(sensor.source_of(energy))
            joules += energy.joules
            peak_w += energy.peak_w
            fitted_j += energy.joules * energy.fitted_s / energy.known_s
            error_j += sensor.error_j(energy, start, end)
            if start_lag.error_s is not None and end_lag.error_s is not None:
                timing_error_j += (start_lag.error_s + end_lag.error_s) * energy.peak_w
            else:
                steps = 0 if self.is_warmup else self.step_count
                timing_error_j += step_times.host_clock_error_j(sensor, start, end, energy.joules, steps)
        for sensor in selection.host:
            if (energy := self._energy(sensor, start, end, estimated)).known_s >= _LEAST_KNOWN * seconds:
                host[sensor] = energy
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
            incomplete=bool(gpus) and has_gap,
            shared=selection.is_shared(sensors) if gpus else None,
            cpu_energy_j=host_energy_j("cpu", selection.host, host) if host else None,
            dram_energy_j=host_energy_j("dram", selection.host, host) if host else None,
            error_j=total_j and math.hypot(error_j, timing_error_j),
            attribution=None if not gpus else "fitted" if fitted_j > joules / 2 else "integrated",
        )

    def _energy(self, sensor: Sensor, start: float, end: float, estimated: bool) -> Energy:
        if self.carried and (total := self.carried.get(sensor)):
            return total.over(start, end, estimated=estimated)
        return sensor.estimate(start, end) if estimated else sensor.energy(start, end)


def host_energy_j(kind: str, host: Iterable[Sensor], known: Mapping[Sensor, Energy]) -> float | None:
    """Return the energy of all the host's CPU packages, or of all its DRAM, or None if any is unknown."""
    zones = [known.get(sensor) for sensor in host if sensor.identity.kind == kind]
    return sum(zone.joules for zone in zones if zone) if zones and all(zones) else None
