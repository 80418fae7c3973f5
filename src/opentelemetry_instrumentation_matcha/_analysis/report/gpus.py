"""Works out the figures of each of a run's GPUs and ranks, and how each GPU compares with the others."""

from __future__ import annotations

import bisect
import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..details import GpuState
from ..peers import IDLE_UTILIZATION, median_gpu
from ..process import Process
from ..step_series import StepSeries
from ..summary import Interval, RunTotal
from .power import GpuPower, power_by_gpu

# The manual states these three rules.
_IDLE_SHARE = 0.9  # of its readings, for a GPU to be idle throughout
_SILENT_SHARE, _SILENT_READINGS = 0.01, 3  # a reading or two that failed is not a lost sensor
_IDLE_POWER = 0.25  # of the busiest GPU's, where utilisation is not known
# The others are settings, or like a power cap are how a busy GPU normally runs.
_FAULTY_THROTTLING = frozenset({"hardware_slowdown", "software_thermal", "hardware_thermal", "power_brake"})


@dataclass
class Gpu:
    """One GPU of a run. Its power and utilisation are over the working time, without start-up and end."""

    key: str
    label: str
    hostname: str
    index: int
    name: str
    power: GpuPower | None  # over time
    energy_j: float | None
    peak_power_w: float | None
    power_w: float | None
    ranks: list[int] = field(default_factory=list)
    median_power_w: float | None = None  # of the GPUs of its model that were not idle
    utilization: float | None = None
    idle_share: float | None = None  # of its readings of utilisation
    is_idle: bool = False  # for all or nearly all of the time
    max_temperature_c: float | None = None
    power_limit_w: float | None = None
    silent_share: float = 0.0  # of its readings, unless it missed only a few
    throttled_share: float = 0.0
    throttled_readings: int = 0
    throttle_reasons: list[str] = field(default_factory=list)

    @property
    def deviation(self) -> float | None:
        """How far its power is from the median GPU's, as a fraction."""
        return self.power_w / self.median_power_w - 1 if self.power_w and self.median_power_w else None


@dataclass(frozen=True)
class Rank:
    """One rank of a run, over all its attempts."""

    rank: int
    hostname: str
    gpu_keys: tuple[str, ...]
    steps: int
    energy_per_step_j: float | None
    seconds_per_step: float | None


def working_time(processes: Sequence[Process], steps: StepSeries) -> list[Interval]:
    """Returns when every rank was stepping or, without steps, from the first to the last busy moment of any GPU."""
    windows = []
    for stretch in steps.stretches:
        logs = [rank.steps for rank in stretch.ranks]
        start, end = max(log.measured_from for log in logs), min(log.end for log in logs)
        windows.append((start, end) if start < end else (logs[0].measured_from, logs[0].end))
    if windows := [(start, end) for start, end in windows if start < end]:
        return windows
    start, end = math.inf, -math.inf
    for state in (state for process in processes for state in process.states.values()):
        if busy := [time for time, use in zip(state.times, state.utilization, strict=True) if use >= IDLE_UTILIZATION]:
            start, end = min(start, busy[0]), max(end, busy[-1])
    return [(start, end) if start < end else (min(one.start for one in processes), max(one.end for one in processes))]


def gpus_of(
    processes: Sequence[Process], ranks: Sequence[Rank], total: RunTotal, working: Sequence[Interval]
) -> list[Gpu]:
    """Lists each GPU of a run once, in order of host and index."""
    powers = power_by_gpu(processes)
    states: dict[str, list[GpuState]] = collections.defaultdict(list)
    found: dict[str, Gpu] = {}
    has_hosts = len({process.hostname for process in processes}) > 1
    for process in processes:
        for index, (key, name) in process.ever_listed.items():
            if index in process.states:
                states[key].append(process.states[index])
            if key not in found and (index in process.gpus or total.gpu_energy_j.get(key)):
                power = powers.get(key)
                found[key] = Gpu(
                    key=key,
                    label=f"{process.hostname} GPU {index}" if has_hosts else f"GPU {index}",
                    hostname=process.hostname,
                    index=index,
                    name=name,
                    power=power,
                    energy_j=total.gpu_energy_j.get(key) or None,
                    peak_power_w=total.peak_power_of(key),
                    power_w=power.mean_w(working) if power else None,
                )
    for rank in ranks:
        for key in found.keys() & rank.gpu_keys:
            found[key].ranks.append(rank.rank)
    for key, gpu in found.items():
        _add_state(gpu, states[key], working)
    for peers in by_model(found.values()):
        _compare(peers)
    return sorted(found.values(), key=lambda gpu: (gpu.hostname, gpu.index))


def _compare(peers: Sequence[Gpu]) -> None:
    busiest_w = max(gpu.power_w or 0.0 for gpu in peers)
    for gpu in peers:
        draws_little = gpu.power_w is not None and gpu.power_w < _IDLE_POWER * busiest_w
        gpu.is_idle = draws_little if gpu.idle_share is None else gpu.idle_share >= _IDLE_SHARE
    median_w = median_gpu(gpu.power_w for gpu in peers if not gpu.is_idle)
    for gpu in peers:
        gpu.median_power_w = median_w


def by_model(gpus: Iterable[Gpu]) -> list[list[Gpu]]:
    """Groups GPUs by their model, since only those of one model can be compared."""
    models = collections.defaultdict(list)
    for gpu in gpus:
        models[gpu.name].append(gpu)
    return list(models.values())


def ranks_of(processes: Sequence[Process]) -> list[Rank]:
    """Lists each rank of a run once, in order."""
    attempts: dict[int, list[Process]] = collections.defaultdict(list)
    for process in processes:
        if process.rank is not None:
            attempts[process.rank].append(process)
    return [_rank(number, attempts[number]) for number in sorted(attempts)]


def stepping_gpus(process: Process) -> tuple[str, ...]:
    """Returns the keys of the GPUs on which a process's steps were measured."""
    return tuple(map(process.gpu_key, sorted(process.steps.gpu_energy_j.by_index() or process.gpus)))


def _rank(number: int, attempts: Sequence[Process]) -> Rank:
    attempts = [process for process in attempts if process.steps.counts] or attempts
    measured, joules, seconds = 0, 0.0, 0.0
    for process in attempts:
        log = process.steps
        for count, step_j, step_s in zip(log.counts, log.energy_j, process.step_seconds, strict=True):
            if step_j >= 0:
                measured, joules, seconds = measured + count, joules + step_j, seconds + step_s
    last = attempts[-1]
    return Rank(
        rank=number,
        hostname=last.hostname,
        gpu_keys=stepping_gpus(last),
        steps=sum(sum(process.steps.counts) for process in attempts),
        energy_per_step_j=joules / measured if measured and joules else None,
        seconds_per_step=seconds / measured if measured and seconds else None,
    )


def _add_state(gpu: Gpu, states: Sequence[GpuState], working: Sequence[Interval]) -> None:
    uses = [
        use
        for state in states
        for start, end in working
        for use in state.utilization[bisect.bisect_left(state.times, start) : bisect.bisect_right(state.times, end)]
    ]
    if uses:
        gpu.utilization = statistics.fmean(uses)
        gpu.idle_share = sum(use < IDLE_UTILIZATION for use in uses) / len(uses)
    gpu.max_temperature_c = max((s.max_temperature_c for s in states if s.max_temperature_c is not None), default=None)
    gpu.power_limit_w = next((state.power_limit_w for state in reversed(states) if state.power_limit_w), None)
    all_readings, silent = sum(state.readings for state in states), sum(len(state.silent_times) for state in states)
    if silent >= max(_SILENT_READINGS, _SILENT_SHARE * all_readings):
        gpu.silent_share = silent / all_readings
    reasons: set[str] = set()
    for state in states:
        for given, readings in state.throttled.items():
            if faults := _FAULTY_THROTTLING.intersection(given):
                gpu.throttled_readings += readings
                reasons |= faults
    if reasons:
        gpu.throttled_share = gpu.throttled_readings / all_readings
        gpu.throttle_reasons = sorted(reasons)
