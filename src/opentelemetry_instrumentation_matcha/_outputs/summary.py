"""The run's totals as one line that greps well, in usematcha's format."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Sequence

from .._devices.base import Identity
from .._meter.accounts import RunTotals
from .pipeline import MeasuredRun, Output


class SummaryOutput(Output):
    """Prints the summary line on stderr when the run ends."""

    def finish(self, run: MeasuredRun | None) -> None:
        if run and run.is_worth_reporting and (line := summary_line(run.totals)):
            sys.stderr.write(line + "\n")


def summary_line(totals: RunTotals) -> str | None:
    """Return the line, or None if no energy is known."""
    run, gpus = totals.measurement, [gpu.identity for gpu in totals.measurement.gpus]
    if run.energy_j is None:
        return None
    cost, co2_g = totals.tariff.cost(run.energy_j), totals.tariff.co2_g(run.energy_j)
    extras = [
        "" if cost is None else f" cost:{plain_decimal(cost)}",
        "" if co2_g is None else f" co2:{plain_decimal(co2_g)}g",
        " incomplete:true" if run.incomplete else "",
    ]
    return (
        f"matcha_energy gpus:{name_of(gpus)} total:{run.energy_j:.0f}J ({run.energy_j / 3600:.2f}Wh) "
        f"duration:{run.duration_s:.1f}s avg_power:{run.avg_power_w:.0f}W peak_power:{run.peak_power_w:.0f}W "
        f"samples:{totals.readings}" + "".join(extras)
    )


def name_of(gpus: Sequence[Identity]) -> str:
    """Name some GPUs by their models, as in "8x H100"."""
    if len(gpus) == 1:
        return gpus[0].model
    return " + ".join(f"{count}x {model}" for model, count in Counter(gpu.model for gpu in gpus).items())


def plain_decimal(value: float) -> str:
    """Write a number with at least three significant digits, and no exponent."""
    return f"{value:.{max(2, 2 - math.floor(math.log10(value or 1)))}f}"
