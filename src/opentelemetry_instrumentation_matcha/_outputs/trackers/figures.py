"""The figures that a tracker is given, and their names. Those that the callbacks log too have the same names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..._energy.tariff import Tariff
from ..._meter.window import Measurement
from ..pipeline import Steps, StepTotals
from ..work import per_unit

PREFIX = "matcha/"


class Point(NamedTuple):
    """Figures at one of the job's step numbers."""

    step: int
    time_s: float  # Unix time
    values: Mapping[str, float]


def of_steps(steps: Steps, used: Measurement) -> dict[str, float]:
    """Give a step's figures, or the means of the steps that share a span."""
    return _known(
        energy_step_j=per_unit(used.energy_j, steps.count),
        energy_per_token_j=per_unit(used.energy_j, steps.work.tokens),
        energy_per_sample_j=per_unit(used.energy_j, steps.work.samples),
        power_avg_w=used.avg_power_w,
        power_peak_w=used.peak_power_w,
    )


def of_run(steps: StepTotals, used: Measurement, tariff: Tariff) -> dict[str, float]:
    """Give the totals of one of the job's runs."""
    joules, tokens, samples = used.energy_j, steps.work.tokens, steps.work.samples
    return _known(
        total_energy_j=joules,
        total_duration_s=used.duration_s,
        total_steps=steps.steps or None,
        total_tokens=tokens.total,
        total_samples=samples.total,
        total_cost=joules and tariff.cost(joules),
        total_co2_g=joules and tariff.co2_g(joules),
        mean_energy_step_j=steps.energy_per_step_j,
        mean_energy_per_token_j=tokens.energy_per_unit_j,
        mean_energy_per_sample_j=samples.energy_per_unit_j,
        gpus=len(used.gpus) or None,
        incomplete=used.incomplete or None,
        simulated=used.backend == "simulated" or None,
    )


def _known(**figures: float | None) -> dict[str, float]:
    return {name: float(value) for name, value in figures.items() if value is not None}
