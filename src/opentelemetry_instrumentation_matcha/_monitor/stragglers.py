"""Finds the device that works much less, or much harder, than those which should be doing the same work."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence

from .._analysis.peers import IDLE_UTILIZATION, median_gpu, straggles
from .snapshot import Gpu, Series, mean, share

_IDLE_POWER = 0.25  # of the limit, where utilisation is not known
_IDLE_S = 3  # short, so that a GPU whose work has ended soon stops being compared


def compare(gpus: Sequence[Gpu], utilization: Mapping[int, Series], in_run: set[int]) -> list[Gpu]:
    """Fills in `idle`, `deviation` and `straggler`.

    Args:
        utilization: Of each GPU over the last ten seconds.
        in_run: The GPUs that a run file lists.
    """
    idle = {gpu.index: _is_idle(gpu, mean(utilization[gpu.index][-_IDLE_S:])) for gpu in gpus}
    groups: dict[Hashable, dict[int, float]] = collections.defaultdict(dict)
    for gpu in gpus:
        job = ("run",) if gpu.index in in_run else _job(gpu)
        effort = mean(utilization[gpu.index]) if gpu.kind == "TPU" else gpu.sustained_power_w
        if gpu.identity and not gpu.problem and effort is not None and (job or not idle[gpu.index]):
            groups[job, gpu.identity.model][gpu.index] = effort
    deviations: dict[int, float] = {}
    for peers in groups.values():
        median = median_gpu(peers.values())
        if median and sum(idle[index] for index in peers) <= len(peers) / 2:
            deviations |= {index: effort / median - 1 for index, effort in peers.items()}
    return [
        dataclasses.replace(
            gpu,
            idle=idle[gpu.index],
            deviation=deviations.get(gpu.index),
            straggler=straggles(deviations.get(gpu.index)),
        )
        for gpu in gpus
    ]


def _is_idle(gpu: Gpu, utilization: float | None) -> bool:
    if utilization is not None and not gpu.problem:
        return utilization < IDLE_UTILIZATION
    load = share(gpu.sustained_power_w, gpu.status.power_limit_w)
    return load is not None and load < _IDLE_POWER


def _job(gpu: Gpu) -> tuple[str | None, ...] | None:
    """The ranks of a job have one user, and commands that differ at most in their numbers and folders."""
    computing = [process for process in gpu.processes if process.pid in (gpu.status.pids or ())]
    if not computing:
        return None
    main = max(computing, key=lambda process: process.gpu_memory_bytes or 0)  # the others may be stray contexts
    return main.user, re.sub(r"\S*/|[0-9.]+", "", main.command or "")
