"""Sums the kernels of a run's profiled steps, over those steps and the ranks."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ..details import Capture, KernelSums, known_sum
from ..process import Process
from ..step_series import StepSeries
from .gpus import stepping_gpus


@dataclass(frozen=True)
class Kernels:
    """What the profiler saw in a run. Each rank's steps count apart."""

    captures: list[Capture]
    by_name: dict[str, KernelSums]  # the longest first
    # With the kernels' shares, these add up to the energy of the steps that have shares.
    idle_energy_j: float | None
    copy_energy_j: float | None
    busy_share: float | None
    has_shared_gpus: bool

    @property
    def steps(self) -> int:
        return sum(one.steps for one in self.captures)

    @property
    def empty_steps(self) -> int:
        return sum(one.steps for one in self.captures if not (one.has_kernels or one.is_cut))

    @property
    def cut_steps(self) -> int:
        return sum(one.steps for one in self.captures if one.is_cut)

    @property
    def unapportioned_steps(self) -> int:
        return sum(one.steps for one in self.captures if one.has_kernels and one.idle_energy_j is None)

    @property
    def is_incomplete(self) -> bool:
        return any(one.is_incomplete for one in self.captures)

    @property
    def total_us(self) -> float | None:
        return known_sum(kernel.total_us for kernel in self.by_name.values())

    @property
    def traces(self) -> list[str]:
        return list(dict.fromkeys(capture.trace for capture in self.captures if capture.trace))


def kernels_of(processes: Sequence[Process], steps: StepSeries) -> Kernels | None:
    """Sums a run's kernels, or returns None if no step was profiled."""
    if not (profiled := [process for process in processes if process.kernels.captures]):
        return None
    ranks = _ranks_per_gpu(profiled, steps)
    sums: dict[str, KernelSums] = collections.defaultdict(KernelSums)
    for process in profiled:
        for name, kernel in process.kernels.by_name.items():
            joules = kernel.apportioned_energy_j
            sums[name].add(kernel.count, kernel.total_us, joules and joules / ranks[process])
    ordered = sorted(sums.items(), key=lambda item: (-(item[1].total_us or 0), -(item[1].apportioned_energy_j or 0)))
    # A capture of nothing at all is no evidence that the GPU was idle.
    seen = [
        (one, process) for process in profiled for one in process.kernels.captures if one.has_kernels or one.busy_us
    ]
    has_shared_gpus = any(count > 1 for count in ranks.values())
    return Kernels(
        captures=[capture for process in profiled for capture in process.kernels.captures],
        by_name=dict(ordered),
        idle_energy_j=known_sum(one.idle_energy_j and one.idle_energy_j / ranks[of] for one, of in seen),
        copy_energy_j=known_sum(one.copy_energy_j and one.copy_energy_j / ranks[of] for one, of in seen),
        busy_share=None if has_shared_gpus else _busy_share(seen),
        has_shared_gpus=has_shared_gpus,
    )


def _ranks_per_gpu(profiled: Sequence[Process], steps: StepSeries) -> dict[Process, int]:
    """Counts the profiled ranks on each one's GPUs. Every one of them has apportioned all of those GPUs' energy."""
    stretch = {rank: position for position, one in enumerate(steps.stretches) for rank in one.ranks}
    places = {process: (stretch.get(process, process), stepping_gpus(process)) for process in profiled}
    counts = collections.Counter(places.values())
    return {process: counts[place] for process, place in places.items()}


def _busy_share(seen: Sequence[tuple[Capture, Process]]) -> float | None:
    gpus = {process: len(stepping_gpus(process)) or 1 for process in {process for _, process in seen}}
    timed = [(one.busy_us / 1e6, one.duration_s * gpus[of]) for one, of in seen if one.busy_us and one.duration_s]
    return min(1.0, sum(busy for busy, _ in timed) / sum(whole for _, whole in timed)) if timed else None
