"""The figures of a run: its total energy with each GPU counted once, its steps, and the split between them."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._records.reader import Warn
from .process import GpuTotal, Process
from .runs import Run, read_runs
from .step_series import StepSeries, merge_steps

# Steps and totals are measured separately, so the steps may come out a little higher. Beyond this, one is wrong.
_MOST_STEP_EXCESS = 0.02

Interval = tuple[float, float]


@dataclass(frozen=True)
class Split:
    """A run's total in three parts that add up to it. Where the start-up is not known, it is in the rest."""

    startup_j: float | None
    steps_j: float
    rest_j: float


@dataclass(frozen=True)
class RunSummary:
    """The figures of one run, which docs/diff.md defines. None is unknown."""

    path: Path  # the first of the paths given that has some of it
    file: Path  # where it begins
    run_id: str
    hostnames: tuple[str, ...]
    gpu_names: tuple[str, ...]  # one for each GPU
    labels: dict[str, str]
    energy_source: str | None
    finished: bool
    duration_s: float | None
    total_energy_j: float | None
    total_is_from_steps: bool
    total_has_gaps: bool
    avg_power_w: float | None
    peak_power_w: float | None
    steps: StepSeries
    energy_per_step_j: float | None
    split: Split | None
    metric_medians: dict[str, float]

    @property
    def total_is_lower_bound(self) -> bool:
        return self.total_energy_j is not None and (self.total_has_gaps or not self.finished)


def summarize_runs(paths: Sequence[Path], warn: Warn) -> list[RunSummary]:
    """Summarise each run in some files and folders, in the order of `read_runs`. Raises RunFileError."""
    return [summarize(run) for run in read_runs(paths, warn, detailed=False)]


def summarize(run: Run) -> RunSummary:
    """Work out the figures of one run."""
    processes = run.processes
    medians = _metric_medians(processes)  # first, so that its sorting and the series are not in memory at once
    total, steps = RunTotal(processes), merge_steps(processes)
    return RunSummary(
        path=run.path,
        file=processes[0].file,
        run_id=processes[0].run_id,
        hostnames=tuple(sorted({process.hostname for process in processes if process.hostname})),
        gpu_names=tuple({gpu.key: gpu.name for process in processes for gpu in process.gpus.values()}.values()),
        labels={key: value for process in reversed(processes) for key, value in process.labels.items()},
        energy_source=_energy_source(processes),
        finished=total.finished,
        duration_s=total.duration_s,
        total_energy_j=total.energy_j,
        total_is_from_steps=total.is_from_steps,
        total_has_gaps=total.has_gaps,
        avg_power_w=total.avg_power_w,
        peak_power_w=total.peak_power_w,
        steps=steps,
        energy_per_step_j=steps.energy_per_step_j,
        split=_split(total, steps),
        metric_medians=medians,
    )


class _GpuUse(NamedTuple):
    """What one process says that one GPU used."""

    process: Process
    interval: Interval
    energy_j: float
    peak_power_w: float | None


class RunTotal:
    """A run's total energy: the sum over its processes, with each GPU counted once."""

    def __init__(self, processes: Sequence[Process]) -> None:
        # Descendants report only steps, which stand in for the total if their owner's file is missing.
        hosts_with_owner = {process.hostname for process in processes if process.is_owner}
        self._reporters = [one for one in processes if one.is_owner or one.hostname not in hosts_with_owner]
        self._only_total = self._reporters[0].total if len(self._reporters) == 1 else None
        self._uses: dict[str, list[_GpuUse]] = collections.defaultdict(list)
        for process in self._reporters:
            for key, use in _gpu_uses(process):
                self._uses[key].append(use)
        self.counted_j: dict[Process, float] = collections.defaultdict(float)  # what each adds to the total
        self.gpu_energy_j = {key: self._count_once(uses) for key, uses in self._uses.items()}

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
        """Whether some process has no total, so that the sum of its steps stands in."""
        return any(not process.total for process in self.counted_j)

    @property
    def has_gaps(self) -> bool:
        """Whether a GPU went unmeasured for some or all of the run."""
        return any(
            (process.total and process.total.incomplete)
            or any(gpu.key not in self._uses for gpu in process.gpus.values())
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
        for key, uses in self._uses.items():
            for process, _, _, peak_w in uses:
                if not peak_w:
                    return None
                peaks[process.attempt][key] = max(peak_w, peaks[process.attempt].get(key, 0.0))
        return max((sum(by_gpu.values()) for by_gpu in peaks.values()), default=None)

    def peak_power_of(self, gpu_key: str) -> float | None:
        """Return the highest power that any process saw on one GPU."""
        return max((use.peak_power_w or 0.0 for use in self._uses.get(gpu_key, ())), default=0.0) or None

    def energy_until(self, time: float) -> float | None:
        """Estimate what the run had used when steps began, or None if that is unknown for some process."""
        joules = 0.0
        for process, counted_j in self.counted_j.items():
            so_far_j = process.energy_until(time)
            if so_far_j is None or not process.total or not process.total.energy_j:
                return None
            joules += so_far_j * counted_j / process.total.energy_j
        return joules

    def _count_once(self, uses: list[_GpuUse]) -> float:
        """Return a GPU's energy: its longest use in full, and of each other the share of time not yet covered."""
        covered: list[Interval] = []
        gpu_j = 0.0
        for process, (start, end), joules, _ in sorted(uses, key=lambda use: use.interval[0] - use.interval[1]):
            if covered:
                joules *= (_length([*covered, (start, end)]) - _length(covered)) / (end - start) if end > start else 0
            covered.append((start, end))
            if joules:
                self.counted_j[process] += joules
                gpu_j += joules
        return gpu_j


def _duration_s(process: Process) -> float:
    return process.total.duration_s if process.total else process.end - process.start


def _gpu_uses(process: Process) -> Iterable[tuple[str, _GpuUse]]:
    """Yield the process's total GPU by GPU, with each one's key."""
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
        use = _GpuUse(process, (since, end), joules * (gpu.energy_j / listed_j), gpu.peak_power_w)
        yield process.gpu_key(index), use


def _length(intervals: Iterable[Interval]) -> float:
    """Return the length of their union."""
    length, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        length += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return length


def _energy_source(processes: Sequence[Process]) -> str | None:
    """Return the weakest source. A process without a total only says what it expected."""
    sources = [process.energy_source for process in [one for one in processes if one.total] or processes]
    return next((weak for weak in ("simulated", "polled") if weak in sources), sources[0])


def _split(total: RunTotal, steps: StepSeries) -> Split | None:
    """Divide the total into start-up, steps and the rest, unless the figures are missing or contradict each other."""
    total_j, steps_j = total.energy_j, steps.total_j
    if not total_j or not steps_j or total.is_from_steps:
        return None
    if total.finished and steps_j > total_j * (1 + _MOST_STEP_EXCESS):
        return None
    startup_j = total.energy_until(steps.measured_from)
    # A killed run's last steps may lie beyond its last running total.
    steps_j = max(0.0, min(steps_j, total_j if total.finished else total_j - (startup_j or 0.0)))
    if startup_j is not None:  # being interpolated, it gives way to the steps
        startup_j = min(startup_j, total_j - steps_j)
    return Split(startup_j, steps_j, total_j - steps_j - (startup_j or 0.0))


def _metric_medians(processes: Sequence[Process]) -> dict[str, float]:
    medians = {}
    for name in sorted({name for process in processes for name in process.metrics}):
        values = sorted(itertools.chain.from_iterable(process.metrics.get(name, ()) for process in processes))
        medians[name] = values[(len(values) - 1) // 2] / 2 + values[len(values) // 2] / 2
        del values  # before the next is built, which halves the peak of memory
    return medians
