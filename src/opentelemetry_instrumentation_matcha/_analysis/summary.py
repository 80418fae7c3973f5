"""The figures of each run in some run files. None is unknown."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from .collecting import read_processes
from .grouping import group_into_runs
from .process import Process
from .run_total import RunTotal
from .step_series import StepSeries, merge_steps

_BOOKS_TOLERANCE = 0.02

P = TypeVar("P", bound=Process)


@dataclass(frozen=True)
class Split:
    """Its parts add up to the total. Where the start-up is not known, it is in the rest."""

    startup_j: float | None
    steps_j: float
    rest_j: float


@dataclass(frozen=True)
class RunSummary:
    path: Path  # the first of the paths given that holds some of it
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


def summarize_runs(paths: Sequence[Path], warn: Callable[[str], None]) -> list[RunSummary]:
    """In the order of the paths, and within one path in order of their start. Raises RunFileError."""
    return [summarize(processes, path) for processes, path in read_runs(paths, warn, Process)]


def read_runs(paths: Sequence[Path], warn: Callable[[str], None], kind: type[P]) -> list[tuple[list[P], Path]]:
    """Each run's processes, with the first path that holds some of it."""
    positions = read_processes(paths, warn, kind)
    runs = group_into_runs(positions)
    return [(cast("list[P]", run), paths[min(positions[process] for process in run)]) for run in runs]


def summarize(processes: Sequence[Process], path: Path) -> RunSummary:
    total, steps = RunTotal(processes), merge_steps(processes)
    return RunSummary(
        path=path,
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
        metric_medians=_metric_medians(processes),
    )


def _energy_source(processes: Sequence[Process]) -> str | None:
    """The weakest. A process without a total only says what it expected."""
    sources = [process.energy_source for process in [one for one in processes if one.total] or processes]
    return next((weak for weak in ("simulated", "polled") if weak in sources), sources[0])


def _split(total: RunTotal, steps: StepSeries) -> Split | None:
    total_j, steps_j = total.energy_j, steps.total_j
    if not total_j or not steps_j or total.is_from_steps:
        return None
    if total.finished and steps_j > total_j * (1 + _BOOKS_TOLERANCE):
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
