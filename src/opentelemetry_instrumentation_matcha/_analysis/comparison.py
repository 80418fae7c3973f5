"""How a run differs from the baseline, and whether that passes `--fail-above`."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .noise import noise_margin_j
from .summary import RunSummary

_ROUNDING_PCT = 1e-9  # so that exactly 5% more is not more than 5%


@dataclass(frozen=True)
class Change:
    """In percent of the baseline."""

    total_energy_pct: float | None
    energy_per_step_pct: float | None
    noise_pct: float | None

    @classmethod
    def between(cls, baseline: RunSummary, run: RunSummary) -> Change:
        is_exact = not (baseline.total_is_lower_bound or run.total_is_lower_bound)
        margin_j, step_j = noise_margin_j(baseline.steps, run.steps), baseline.energy_per_step_j
        return cls(
            percent_change(baseline.total_energy_j, run.total_energy_j) if is_exact else None,
            percent_change(step_j, run.energy_per_step_j),
            percent_change(step_j, step_j + margin_j) if step_j and margin_j is not None else None,
        )

    @property
    def stands_out(self) -> bool | None:
        if self.energy_per_step_pct is None or self.noise_pct is None:
            return None
        return abs(self.energy_per_step_pct) > self.noise_pct


def percent_change(before: float | None, after: float | None) -> float | None:
    if not before or after is None:
        return None
    change = (after - before) / abs(before) * 100
    return change if math.isfinite(change) else None


def gate_failure(baseline: RunSummary, run: RunSummary, limit_pct: float) -> str | None:
    """Why the run fails, or None if it is known to be within the limit."""
    if baseline.steps.total_steps or run.steps.total_steps:
        figure, before, after = "energy per step", baseline.energy_per_step_j, run.energy_per_step_j
        before_is_bound = after_is_bound = False
    else:
        figure, before, after = "total energy", baseline.total_energy_j, run.total_energy_j
        before_is_bound, after_is_bound = baseline.total_is_lower_bound, run.total_is_lower_bound
    if not before or not after:
        whose, unknown = ("its", run) if before else ("the baseline's", baseline)
        cause = "it has no steps" if figure != "total energy" and not unknown.steps.total_steps else "none was measured"
        return f"cannot be checked: {whose} {figure} is unknown, since {cause}"
    change = (after / before - 1) * 100
    if change <= limit_pct + _ROUNDING_PCT:
        return f"cannot be checked: its {figure} is only a lower bound" if after_is_bound else None
    if before_is_bound:
        return f"cannot be checked: the baseline's {figure} is only a lower bound"
    digits = next((digits for digits in range(1, 9) if round(change, digits) > limit_pct), 9)
    amount = f"{'at least ' if after_is_bound else ''}{change:+.{digits}f}%"
    return f"fails: its {figure} is {amount} against the baseline, and the limit is {limit_pct:g}%"
