"""The run's totals as one line that greps well, in usematcha's format."""

from __future__ import annotations

import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from .._devices.base import Identity
from .._energy.tariff import Tariff
from .._job.commands import script_within
from .._job.launchers import placement
from .._job.process import JobProcess, Role
from .._job.run_ids import launch_id
from .._log import Contained
from .._meter.accounts import RunTotals
from .._meter.clock import Clock, Task
from .._meter.meter import wait_while_progressing
from .._records.destination import file_safe
from . import rank_totals
from .pipeline import MeasuredRun, Output
from .rank_totals import Figures, GpuFigures
from .work import NO_WORK, WorkTotals

_ADDING_WAIT_S = 0.5  # for a slow file system; it comes out of the 3 s by which we may delay the exit
_IDLE_S = 3600.0  # the task that adds up has nothing to do until it is woken


class Summary:
    """Words a process's summary. If it is one of several ranks, the last of them to end gives their total too.

    Args:
        command: The job's command line.
    """

    def __init__(self, process: JobProcess, command: Sequence[str], clock: Clock, tariff: Tariff) -> None:
        place = placement(os.environ) if process.role is Role.SIBLING else None
        self._place = place if place and place.size != 1 else None
        self._clock, self._tariff, self._output = clock, tariff, process.output
        self._own: Figures | None = None
        self._totals: list[Figures] = []
        self._is_added = False
        self._task: Task | None = None
        if self._place:
            with Contained("preparing the summary"):
                # A rank may run one script after another, and each has its own total.
                script = [PurePath(path).name for path in script_within(command)[1:2]]
                self._launch = f"{process.run_id} {launch_id(os.environ)} {script}"
                self._task = clock.repeat("summary", self._add_up)  # now, since Python 3.12 starts no thread at exit

    def own_line(self, totals: RunTotals, work: WorkTotals = NO_WORK) -> str | None:
        """Return this process's line, or None if no energy is known."""
        return summary_line(totals, work, f" rank:{self._place.rank}" if self._place else "")

    def total_lines(
        self, totals: RunTotals | None, work: WorkTotals = NO_WORK, *, is_worth_reporting: bool = True
    ) -> list[str]:
        """Give the other ranks what this one reports for the run, and return the totals that were waiting for it."""
        if not (self._task and self._place):
            return []
        self._own = _figures(totals, work, is_worth_reporting=is_worth_reporting)
        self._task.wake()
        wait_while_progressing(self._clock, lambda: self._is_added, stall_s=_ADDING_WAIT_S)
        lines = []
        for total in self._totals.copy():
            if total.gpus and total.is_worth_reporting and total.ranks > 1:
                scope = "job" if total.ranks == self._place.size else f"host host:{file_safe(socket.gethostname())}"
                lines.append(_line(total, self._tariff, f" scope:{scope} ranks:{total.ranks}"))
        return lines

    def _add_up(self) -> float | None:
        if not (self._own and self._place):
            return _IDLE_S
        with Contained("adding up the ranks"):
            for total in rank_totals.totals(self._own, self._place, self._launch, self._output):
                self._totals.append(total)  # at once, since the next may never come
        self._is_added = True
        return None


class SummaryOutput(Summary, Output):
    """Prints the summary on stderr when the run ends."""

    def finish(self, run: MeasuredRun | None) -> None:
        is_worth_reporting = bool(run and run.is_worth_reporting)
        own = self.own_line(run.totals, run.work) if run and is_worth_reporting else None
        reported, work = (run.totals, run.work) if run else (None, NO_WORK)
        totals = self.total_lines(reported, work, is_worth_reporting=is_worth_reporting)
        for line in filter(None, [own, *totals]):
            sys.stderr.write(line + "\n")


def summary_line(totals: RunTotals, work: WorkTotals, whose: str = "") -> str | None:
    """Return the line, or None if no energy is known."""
    return None if totals.measurement.energy_j is None else _line(_figures(totals, work), totals.tariff, whose)


def name_of(gpus: Sequence[Identity | GpuFigures]) -> str:
    """Name some GPUs by their models, as in "8x H100"."""
    if len(gpus) == 1:
        return gpus[0].model
    return " + ".join(f"{count}x {model}" for model, count in Counter(gpu.model for gpu in gpus).items())


def plain_decimal(value: float) -> str:
    """Write a number with at least three significant digits, and no exponent."""
    return f"{value:.{max(2, 2 - math.floor(math.log10(value or 1)))}f}"


def _figures(totals: RunTotals | None, work: WorkTotals, *, is_worth_reporting: bool = True) -> Figures:
    if not totals:
        return Figures(1, {}, 0.0, 0, time.time(), True, is_worth_reporting)
    run, host = totals.measurement, socket.gethostname()
    gpus = {f"{host} {gpu.identity.uuid}": GpuFigures(gpu.identity.model, *gpu[1:]) for gpu in run.gpus}
    return Figures(1, gpus, run.duration_s, totals.readings, time.time(), run.incomplete, is_worth_reporting, work)


def _line(figures: Figures, tariff: Tariff, whose: str) -> str:
    gpus = list(figures.gpus.values())
    energy_j = sum(gpu.energy_j for gpu in gpus)
    mean_w, peak_w = sum(gpu.avg_power_w for gpu in gpus), sum(gpu.peak_power_w for gpu in gpus)
    cost, co2_g = tariff.cost(energy_j), tariff.co2_g(energy_j)
    extras = [
        "" if cost is None else f" cost:{plain_decimal(cost)}",
        "" if co2_g is None else f" co2:{plain_decimal(co2_g)}g",
        " incomplete:true" if figures.is_incomplete else "",
        whose,
        *_work_fields(figures.work),
    ]
    return (
        f"matcha_energy gpus:{name_of(gpus)} total:{energy_j:.0f}J ({energy_j / 3600:.2f}Wh) "
        f"duration:{figures.duration_s:.1f}s avg_power:{mean_w:.0f}W peak_power:{peak_w:.0f}W "
        f"samples:{figures.readings}" + "".join(extras)
    )


def _work_fields(work: WorkTotals) -> Iterator[str]:
    """No name ends in `samples`, since scripts look for that to find usematcha's count of power readings."""
    for unit, totals in ("token", work.tokens), ("sample", work.samples):
        if joules := totals.energy_per_unit_j:
            yield f" energy_per_{unit}:{plain_decimal(joules)}J"
        if rate := totals.units_per_s:
            yield f" {unit}s_per_s:{plain_decimal(rate)}"
    if work.token_kind and work.tokens.units:
        yield f" token_kind:{work.token_kind}"
