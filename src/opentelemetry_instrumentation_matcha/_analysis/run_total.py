"""A run's total energy: the sum over its processes, with each GPU counted once."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .process import GpuTotal, Process

Interval = tuple[float, float]


class _Claim(NamedTuple):
    """What one process says that one GPU used."""

    process: Process
    interval: Interval
    energy_j: float
    peak_power_w: float | None


class RunTotal:
    def __init__(self, processes: Sequence[Process]) -> None:
        # Descendants report only steps, which stand in for the total if their owner's file is missing.
        hosts_with_owner = {process.hostname for process in processes if process.is_owner}
        self._reporters = [one for one in processes if one.is_owner or one.hostname not in hosts_with_owner]
        self._only_total = self._reporters[0].total if len(self._reporters) == 1 else None
        self._claims: dict[str, list[_Claim]] = collections.defaultdict(list)
        for process in self._reporters:
            for key, claim in _claims_of(process):
                self._claims[key].append(claim)
        self.counted_j: dict[Process, float] = collections.defaultdict(float)
        self.gpu_energy_j = {key: self._count_once(claims) for key, claims in self._claims.items()}

    @property
    def energy_j(self) -> float | None:
        return math.fsum(self.counted_j.values()) or None

    @property
    def finished(self) -> bool:
        return all(process.finished for process in self._reporters)

    @property
    def duration_s(self) -> float | None:
        """The time that any of its processes ran, which leaves out the wait before a restart."""
        origin = self._reporters[0].start  # small numbers keep a recorded duration exact
        spans = [(one.start - origin, one.start - origin + _duration_s(one)) for one in self._reporters]
        return round(_length(spans), 6) or None

    @property
    def is_from_steps(self) -> bool:
        return any(not process.total for process in self.counted_j)

    @property
    def has_gaps(self) -> bool:
        """Whether a GPU went unmeasured for some or all of the run."""
        return any(
            (process.total and process.total.incomplete)
            or any(gpu.key not in self._claims for gpu in process.gpus.values())
            for process in self._reporters
        )

    @property
    def avg_power_w(self) -> float | None:
        joules, duration_s = self.energy_j, self.duration_s
        if not joules or not duration_s or self.is_from_steps or self.has_gaps:
            return None
        return (self._only_total and self._only_total.avg_power_w) or joules / duration_s

    @property
    def peak_power_w(self) -> float | None:
        """The sum of each GPU's peak, in the attempt where that is highest."""
        if self._only_total and self._only_total.peak_power_w:
            return self._only_total.peak_power_w
        peaks: dict[int, dict[str, float]] = collections.defaultdict(dict)
        for key, claims in self._claims.items():
            for process, _, _, peak_w in claims:
                if not peak_w:
                    return None
                peaks[process.attempt][key] = max(peak_w, peaks[process.attempt].get(key, 0.0))
        return max((sum(by_gpu.values()) for by_gpu in peaks.values()), default=None)

    def peak_power_of(self, gpu_key: str) -> float | None:
        return max((claim.peak_power_w or 0.0 for claim in self._claims.get(gpu_key, ())), default=0.0) or None

    def energy_until(self, time: float) -> float | None:
        joules = 0.0
        for process, counted_j in self.counted_j.items():
            so_far_j = process.energy_until(time)
            if so_far_j is None or not process.total or not process.total.energy_j:
                return None
            joules += so_far_j * counted_j / process.total.energy_j
        return joules

    def _count_once(self, claims: list[_Claim]) -> float:
        """The longest claim counts in full, and each other one for the share of its time that is not yet covered."""
        covered: list[Interval] = []
        gpu_j = 0.0
        for process, (start, end), joules, _ in sorted(claims, key=lambda claim: claim.interval[0] - claim.interval[1]):
            if covered:
                joules *= (_length([*covered, (start, end)]) - _length(covered)) / (end - start) if end > start else 0
            covered.append((start, end))
            if joules:
                self.counted_j[process] += joules
                gpu_j += joules
        return gpu_j


def _duration_s(process: Process) -> float:
    return process.total.duration_s if process.total else process.end - process.start


def _claims_of(process: Process) -> Iterable[tuple[str, _Claim]]:
    if process.total:
        joules, gpus = process.total.energy_j, process.total.gpus
        start, end = process.start, process.start + process.total.duration_s
    else:
        log = process.steps
        joules = math.fsum(filter(math.isfinite, log.energy_j))
        sums = {index: sum(filter(math.isfinite, column)) for index, column in log.gpu_energy_j.by_index().items()}
        gpus = {index: GpuTotal(gpu_j) for index, gpu_j in sums.items() if gpu_j}
        start, end = log.measured_from, log.end
    if not joules:
        return
    gpus = gpus or dict.fromkeys(process.gpus or [0], GpuTotal(1.0))
    listed_j = sum(gpu.energy_j for gpu in gpus.values())
    for index, gpu in gpus.items():
        # A process that took a GPU over from another has measured it for less than its own life.
        since = max(start, end - gpu.energy_j / gpu.avg_power_w) if process.id and gpu.avg_power_w else start
        claim = _Claim(process, (since, end), joules * (gpu.energy_j / listed_j), gpu.peak_power_w)
        yield process.gpu_key(index), claim


def _length(intervals: Iterable[Interval]) -> float:
    """Of their union."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length
