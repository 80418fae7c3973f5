"""What one process wrote, gathered from its records into arrays, so that a million steps fit in memory."""

from __future__ import annotations

import bisect
import collections
import math
import sys
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._energy.tariff import Tariff
from .._records.model import (
    MAX_AMOUNT,
    SHORTEST_UUID,
    EnergyRecord,
    GpuEnergy,
    GpuInfo,
    GpuReading,
    GpusRecord,
    KernelsRecord,
    MetricRecord,
    PhasesRecord,
    Record,
    RecordError,
    SessionEndRecord,
    SessionStartRecord,
    SpanRecord,
    StartRecord,
    StepRecord,
    wrong_value,
)

_WIDEST_INTERPOLATION_S = 5.0  # running totals come about a second apart, so a wider gap means that some are missing


class Gpu(NamedTuple):
    """One of a process's GPUs."""

    key: str  # equal for the same device in any process
    name: str


class GpuTotal(NamedTuple):
    """One GPU's part of a process's total."""

    energy_j: float
    avg_power_w: float | None = None
    peak_power_w: float | None = None


@dataclass(frozen=True)
class Total:
    """What a process's GPUs have used, from its `session_end` or else its last `energy` record."""

    energy_j: float | None
    duration_s: float
    avg_power_w: float | None
    peak_power_w: float | None
    gpus: dict[int, GpuTotal]
    incomplete: bool


class Process:
    """All that is known of one process of a run. Times are in Unix seconds.

    Args:
        start: Its first record.
        file: The file that this is in.
        detailed: Whether to keep the details too. A summary needs none of them, and they take much of the memory.
    """

    def __init__(self, start: StartRecord, file: Path, *, detailed: bool) -> None:
        self.file = file
        self.run_id = start.run_id or ""
        self.id = None if start.is_usematcha else start.process
        self.is_owner = isinstance(start, SessionStartRecord)
        self.owner_span_id = start.span_id
        self.hostname = start.hostname or ""
        self.rank = start.rank
        self.attempt = start.attempt or 0
        self.part = start.part or 1  # the latest that has been read
        self.command = start.cmd
        self.labels = start.labels
        self.energy_source = start.energy_source
        self.start = start.time_s
        self.gpus: dict[int, Gpu] = {}  # by index
        self.ever_listed: dict[int, Gpu] = {}  # with those that it has since given up
        self.steps = StepLog()
        self.metrics: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))
        # One row for each running total, and one for the final total.
        self.running_s = array("d")
        self.running_j = GpuColumns("d")
        self.total: Total | None = None
        # These are known once it has finished.
        self.finished = False
        self.tariff = Tariff()
        self.exit_code: int | None = None
        self.is_shared = False
        # The rest are the details. The first three have a row for each step record.
        self._detailed = detailed
        self.step_numbers, self.step_ends, self.step_seconds = array("d"), array("d"), array("d")
        self.warmup_j = 0.0
        self.loss_times: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))  # of its `metrics`
        self.states: dict[int, GpuState] = collections.defaultdict(GpuState)  # by GPU index
        self.spans: dict[int, SpanLog] = collections.defaultdict(SpanLog)  # by GPU index
        self.phases = PhaseTotals()
        self.kernels = KernelLog()
        self._set_gpus(start.gpus)

    @property
    def end(self) -> float:
        """The last moment that its records reach."""
        return max(self.start + (self.total.duration_s if self.total else 0.0), self.steps.end)

    def add(self, record: Record) -> None:
        """Take in the process's next record. Raises RecordError."""
        match record:
            case StepRecord():
                self._add_step(record)
            case EnergyRecord() if not self.finished:
                self._add_running_total(record)
            case SpanRecord() if self._detailed and record.role != "phase":  # `phases` records have those
                self._add_span(record)
            case MetricRecord() if record.name and record.value is not None:
                self._add_metrics({record.name: record.value}, record)
            case PhasesRecord() if self._detailed:
                self.phases = PhaseTotals.from_record(record)
            case KernelsRecord() if self._detailed:
                self.kernels.add(record)
            case GpusRecord():
                self._set_gpus(record.gpus)
            case SessionEndRecord():
                self._finish(record)

    def gpu_key(self, index: int) -> str:
        """Return the key by which every process knows the GPU of this index."""
        return self.ever_listed[index].key if index in self.ever_listed else f"{self.hostname}/{index}"

    def is_peer_of(self, other: Process) -> bool:
        """Say whether they are on different hosts or have different ranks, and so could belong to one launch."""
        return self.hostname != other.hostname or (None not in (self.rank, other.rank) and self.rank != other.rank)

    def energy_until(self, time: float) -> float | None:
        """Estimate what its GPUs had used when steps began, or None without running totals close on both sides."""
        elapsed_s, times = time - self.start, self.running_s
        if not self.id or not self.total:
            return None
        if elapsed_s <= 0:
            return 0.0
        after = bisect.bisect_left(times, elapsed_s)
        if after == len(times):
            return self.total.energy_j
        before_s = times[after - 1] if after else 0.0
        columns = [column for index, column in self.running_j.by_index().items() if index in self.total.gpus]
        if not columns or times[after] - before_s > _WIDEST_INTERPOLATION_S:
            return None

        def total_at(row: int) -> float:
            return sum(column[row] for column in columns if row >= 0 and not math.isnan(column[row]))

        before_j, after_j = total_at(after - 1), total_at(after)
        # Power jumps where the steps begin, so the rate that follows fits better than the mean across the jump.
        next_s = times[after + 1] - times[after] if after + 2 < len(times) else 0.0
        if 0 < next_s <= _WIDEST_INTERPOLATION_S:
            watts = max(0.0, total_at(after + 1) - after_j) / next_s
            return max(before_j, after_j - watts * (times[after] - elapsed_s))
        return before_j + (after_j - before_j) * (elapsed_s - before_s) / (times[after] - before_s)

    def _set_gpus(self, gpus: Iterable[GpuInfo]) -> None:
        self.gpus = {}
        for gpu in gpus:
            uuid = gpu.uuid or ""
            is_unique = len(uuid) >= SHORTEST_UUID and self.energy_source != "simulated"
            self.gpus[gpu.idx] = Gpu(uuid if is_unique else f"{self.hostname}/{uuid or gpu.idx}", gpu.name or "unknown")
        self.ever_listed |= self.gpus

    def _add_step(self, record: StepRecord) -> None:
        self.steps.add(record)
        if record.train_metrics:
            self._add_metrics(record.train_metrics, record)
        if self._detailed:
            self.step_numbers.append(math.nan if record.step is None or abs(record.step) > MAX_AMOUNT else record.step)
            self.step_ends.append(self.steps.end)
            self.step_seconds.append(_duration_s(record))
            if record.warmup:
                self.warmup_j += record.energy_j or 0.0

    def _add_metrics(self, values: Mapping[str, float], record: Record) -> None:
        for name, value in values.items():
            if not math.isfinite(value):  # it has no place in a median
                raise wrong_value(name, "a finite number", value)
            self.metrics[name].append(value)
            if self._detailed and "loss" in name.lower():
                self.loss_times[name].append(record.time_s)

    def _add_span(self, record: SpanRecord) -> None:
        start, end = record.start_s, record.time_s
        by_gpu = {gpu.idx: gpu.energy_j for gpu in record.gpus}
        if not by_gpu and record.energy_j:  # it is for all of the process's
            by_gpu = dict.fromkeys(self.gpus or [0], record.energy_j / max(1, len(self.gpus)))
        for index, joules in by_gpu.items():
            if joules:
                self.spans[index].add(record.name or "unnamed", start, end, joules)

    def _add_running_total(self, record: EnergyRecord) -> None:
        joules, share = record.running_energy_j, self._add_row(record)
        gpus = {gpu.idx: GpuTotal(gpu.energy_j, None, gpu.peak_power_w) for gpu in record.gpus if gpu.energy_j}
        self.total = Total(joules * share if joules else None, self.running_s[-1], None, None, gpus, incomplete=False)
        if self._detailed:
            for gpu in record.gpus:
                self.states[gpu.idx].add(self.start + self.total.duration_s, gpu)

    def _finish(self, record: SessionEndRecord) -> None:
        if self.finished:
            raise RecordError("a second session_end for one session_start")
        self.finished = True
        share = self._add_row(record)
        # usematcha writes 0 J where a counter was reset or cannot be read.
        self.total = Total(
            energy_j=record.total_energy_j * share if record.total_energy_j else None,
            duration_s=self.running_s[-1],
            avg_power_w=record.avg_power_w * share if record.avg_power_w else None,
            peak_power_w=record.peak_power_w if record.peak_power_w and share == 1 else None,
            gpus={
                gpu.idx: GpuTotal(gpu.energy_j, gpu.avg_power_w, gpu.peak_power_w)
                for gpu in record.gpus
                if gpu.energy_j
            },
            incomplete=record.incomplete,
        )
        self.tariff = Tariff(record.price_per_kwh, record.co2_g_per_kwh, record.pue)
        self.exit_code, self.is_shared = record.exit_code, bool(record.shared)

    def _add_row(self, record: EnergyRecord | SessionEndRecord) -> float:
        """Add to the running totals, and return the share of the record's energy that is no repeat."""
        self.running_s.append(max(0.0, record.time_s - self.start) if record.duration_s is None else record.duration_s)
        self.energy_source = record.energy_source or self.energy_source
        return self.running_j.add(record.gpus)


class GpuColumns:
    """A column of joules for each GPU index, with a row for each record. NaN is unknown."""

    def __init__(self, typecode: str) -> None:
        self._columns: dict[int, array[float]] = collections.defaultdict(lambda: array(typecode))
        self._rows = 0

    def add(self, gpus: Iterable[GpuEnergy | GpuReading]) -> float:
        """Add a row, and return the share of its energy that is no repeat, as it is after usematcha's `--gpus 0,0`."""
        row, listed_j, repeated_j = self._rows, 0.0, 0.0
        self._rows += 1
        for gpu in gpus:
            if (joules := gpu.energy_j) is None:
                continue
            listed_j += joules
            column = self._columns[gpu.idx]
            if len(column) == row:
                column.append(joules)
            elif len(column) > row:
                repeated_j += joules
            else:
                _pad(column, row).append(joules)
        return 1 - repeated_j / listed_j if repeated_j else 1.0

    def by_index(self) -> dict[int, array[float]]:
        """Return the columns, all of one length."""
        return {index: _pad(column, self._rows) for index, column in self._columns.items()}


class StepLog:
    """One process's step records, with a row for each. Times are in Unix seconds."""

    def __init__(self) -> None:
        self.counts = array("q")  # of the steps in each record
        self.energy_j = array("d")  # NaN for a warm-up, and where it is unknown
        self.gpu_energy_j = GpuColumns("f")  # only their ratios are used
        self.start = math.inf
        self.measured_from = math.inf  # the start of the first record that is no warm-up
        self.end = -math.inf

    def add(self, record: StepRecord) -> None:
        """Add a row. Raises RecordError."""
        self.end = record.time_s
        if (record.duration_s or 0.0) < 0 and record.step_source != "span":  # only a job's own can end before it starts
            raise wrong_value("duration_s", "a finite number that is not negative", record.duration_s)
        duration_s, joules, warmup = _duration_s(record), record.energy_j, record.warmup
        if self.measured_from == math.inf:
            self.start = min(self.start, self.end - duration_s)
            self.measured_from = math.inf if warmup else self.end - duration_s
        share = self.gpu_energy_j.add(() if warmup else record.gpus)
        self.energy_j.append(math.nan if warmup or joules is None else joules * share)
        self.counts.append(record.step_count)


def _duration_s(record: StepRecord) -> float:
    return max(0.0, record.duration_s or 0.0)


def _pad(column: array[float], length: int) -> array[float]:
    column.extend(array(column.typecode, [math.nan]) * (length - len(column)))
    return column


# The details, which only a report needs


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
