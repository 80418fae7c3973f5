"""What a process recorded beyond its totals and steps: its GPUs' state, its spans, its phases and its kernels."""

from __future__ import annotations

import collections
import math
import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._records.model import GpuReading, KernelsRecord, PhasesRecord


@dataclass
class GpuState:
    """The history of one GPU's entries in the `energy` records."""

    times: array[float] = field(default_factory=lambda: array("d"))  # of each utilisation
    utilization: array[float] = field(default_factory=lambda: array("f"))
    readings: int = 0
    has_had_power: bool = False
    silent_times: array[float] = field(default_factory=lambda: array("d"))  # of the later entries that have none
    throttled: collections.Counter[tuple[str, ...]] = field(default_factory=collections.Counter)  # readings, by reasons
    max_temperature_c: float | None = None
    power_limit_w: float | None = None

    def add(self, time: float, gpu: GpuReading) -> None:
        """Add the reading of a Unix time."""
        self.readings += 1
        if gpu.power_w is not None:
            self.has_had_power = True
        elif self.has_had_power:
            self.silent_times.append(time)
        if gpu.utilization is not None:
            self.times.append(time)
            self.utilization.append(gpu.utilization)
        if gpu.throttled:
            self.throttled[tuple(gpu.throttled)] += 1
        celsius = gpu.temperature_c
        if celsius is not None and (self.max_temperature_c is None or celsius > self.max_temperature_c):
            self.max_temperature_c = celsius
        self.power_limit_w = gpu.power_limit_w or self.power_limit_w


class SpanLog:
    """The spans on one GPU that are neither steps nor their phases."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.starts, self.ends, self.energy_j = array("d"), array("d"), array("d")

    def add(self, name: str, start: float, end: float, joules: float) -> None:
        """Add a span between two Unix times."""
        self.names.append(sys.intern(name))  # so that spans of one name share one string
        self.starts.append(start)
        self.ends.append(end)
        self.energy_j.append(joules)


@dataclass(frozen=True)
class PhaseTotals:
    """A process's latest running totals by phase. They cover every step, which the phases' spans may not."""

    energy_j: dict[str, float] = field(default_factory=dict)
    relative_errors: dict[str, float] = field(default_factory=dict)
    until: float = -math.inf  # the end of the last step that they cover

    @classmethod
    def from_record(cls, record: PhasesRecord) -> PhaseTotals:
        """Take the phases whose energy is known."""
        totals = cls(until=record.time_s)
        for phase in record.phases:
            if phase.energy_j:
                totals.energy_j[name := phase.name or "unnamed"] = phase.energy_j
                if phase.energy_error_j is not None:
                    totals.relative_errors[name] = phase.energy_error_j / phase.energy_j
        return totals


@dataclass
class KernelSums:
    """The sums over one kernel's launches. A sum to which no record gave a figure is None."""

    count: float | None = None
    total_us: float | None = None
    apportioned_energy_j: float | None = None

    def add(self, count: float | None, total_us: float | None, joules: float | None) -> None:
        """Add the figures that are known."""
        self.count = known_sum((self.count, count))
        self.total_us = known_sum((self.total_us, total_us))
        self.apportioned_energy_j = known_sum((self.apportioned_energy_j, joules))


@dataclass(frozen=True)
class Capture:
    """One `kernels` record without its kernels: a profiled step, or several that share a span."""

    steps: int
    has_kernels: bool
    is_cut: bool  # short, so that its kernels are unknown
    is_incomplete: bool
    duration_s: float | None
    busy_us: float | None
    idle_energy_j: float | None
    copy_energy_j: float | None
    trace: str | None


class KernelLog:
    """A process's profiled steps, and their kernels summed by name."""

    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self.by_name: dict[str, KernelSums] = collections.defaultdict(KernelSums)

    def add(self, record: KernelsRecord) -> None:
        """Add one profiled step."""
        capture = Capture(
            steps=record.step_gap or 1,
            has_kernels=bool(record.kernels),
            is_cut=bool(record.cut_by),
            is_incomplete=record.incomplete,
            duration_s=record.duration_s,
            busy_us=record.busy_us,
            idle_energy_j=record.idle_energy_j,
            copy_energy_j=record.copy_energy_j,
            trace=record.trace,
        )
        self.captures.append(capture)
        for kernel in record.kernels:
            self.by_name[kernel.name or "unnamed"].add(kernel.count, kernel.total_us, kernel.apportioned_energy_j)


def known_sum(values: Iterable[float | None]) -> float | None:
    """Return the sum of the values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    return sum(known) if known else None
