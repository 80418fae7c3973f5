"""Builds the result of `matcha report`: all that is known of one run."""

from __future__ import annotations

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from ..._energy.tariff import Tariff
from ..comparison import named
from ..details import known_sum
from ..process import Process
from ..runs import Run
from ..summary import Interval, RunSummary, RunTotal, summarize
from .curves import Curve
from .gpus import Gpu, Rank, gpus_of, ranks_of, working_time
from .kernels import Kernels, kernels_of
from .parts import Part, parts_of
from .power import GpuPower
from .steps import Steps

_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)
_PLAIN_LOSS = re.compile(r"((train|training|val|valid|validation|eval|test|lm)[_/. ])?loss(_step)?", re.IGNORECASE)
_LOSS_SETTING = re.compile(r"loss[_/. ]?(scale|weight|coef)", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    """All that a report says of one run. None is unknown."""

    name: str
    run: RunSummary
    command: list[str]
    exit_code: int | None
    is_shared: bool  # other jobs used its GPUs too
    span: Interval  # in Unix seconds
    working: list[Interval]  # without its start-up and its end
    warmup_j: float
    tariff: Tariff
    cost: float | None
    co2_g: float | None
    parts: list[Part]
    gpus: list[Gpu]
    ranks: list[Rank]
    steps: Steps
    losses: dict[str, Curve]  # against Unix time: one of training, then one of validation
    kernels: Kernels | None

    @property
    def powers(self) -> list[GpuPower]:
        """The power over time of each GPU for which it is known."""
        return [gpu.power for gpu in self.gpus if gpu.power]

    @property
    def working_s(self) -> float:
        return sum(end - start for start, end in self.working)

    def joules_until(self, time: float) -> float:
        """Returns the energy that the run had used by a Unix time."""
        return sum(gpu.power.joules_until(time) for gpu in self.gpus if gpu.power)

    def against_energy(self, curve: Curve) -> Curve:
        """Replaces each time of a curve by the energy that the run had used by then."""
        return Curve([self.joules_until(time) for time in curve.x], curve.y)


def build_reports(runs: Sequence[Run], given: Tariff, default: Tariff) -> list[Report]:
    """Analyses each run. A factor for cost or carbon is the one `given`, else the one recorded, else the `default`."""
    summaries = named([summarize(run) for run in runs])
    return [
        _report(name, summary, run.processes, given, default)
        for (name, summary), run in zip(summaries.items(), runs, strict=True)
    ]


def _report(name: str, run: RunSummary, processes: Sequence[Process], given: Tariff, default: Tariff) -> Report:
    total = RunTotal(processes)
    working = working_time(processes, run.steps)
    ranks = ranks_of(processes)
    gpus = gpus_of(processes, ranks, total, working)
    tariff = _first_known(given, *(process.tariff for process in processes), default)
    priced = [(_first_known(given, one.tariff, tariff), total.counted_j.get(one)) for one in processes]
    return Report(
        name=name,
        run=run,
        command=processes[0].command,
        exit_code=next((one.exit_code for one in reversed(processes) if one.exit_code is not None), None),
        is_shared=any(process.is_shared for process in processes),
        span=(min(process.start for process in processes), max(process.end for process in processes)),
        working=working,
        warmup_j=sum(process.warmup_j for process in processes),
        tariff=tariff,
        cost=known_sum(own.cost(joules) for own, joules in priced),
        co2_g=known_sum(own.co2_g(joules) for own, joules in priced),
        parts=parts_of(run, processes, gpus),
        gpus=gpus,
        ranks=ranks,
        steps=Steps(run.steps),
        losses=_losses(processes) if any(gpu.power for gpu in gpus) else {},
        kernels=kernels_of(processes, run.steps),
    )


def _first_known(*tariffs: Tariff) -> Tariff:
    return Tariff(*(next((one for one in factors if one is not None), None) for factors in zip(*tariffs, strict=True)))


def _losses(processes: Sequence[Process]) -> dict[str, Curve]:
    """Picks one training loss and one validation loss from the logged values."""
    lengths: dict[str, int] = {}
    for process in processes:
        for name, times in process.loss_times.items():
            lengths[name] = max(len(times), lengths.get(name, 0))
    # A framework's closing `train_loss` is one mean of the whole run, and its `loss` is the curve.
    names = sorted(lengths, key=lambda name: (not _PLAIN_LOSS.fullmatch(name), -lengths[name], name))
    names = [name for name in names if not _LOSS_SETTING.search(name)]
    training, held_out = ([name for name in names if bool(_HELD_OUT.search(name)) == side] for side in (False, True))
    return {name: _loss(name, processes) for name in training[:1] + held_out[:1]}


def _loss(name: str, processes: Sequence[Process]) -> Curve:
    """Takes a loss from one rank, and one process at a time, since ranks log the same steps."""
    loggers = [process for process in processes if name in process.loss_times]
    rank = max(loggers, key=lambda process: (len(process.loss_times[name]), -(process.rank or 0))).rank
    times, values = array("d"), array("d")
    for process in sorted(loggers, key=lambda process: process.loss_times[name][0]):
        if process.rank == rank and (not times or process.loss_times[name][0] > times[-1]):
            times += process.loss_times[name]
            values += process.metrics[name]
    return Curve(times, values)
