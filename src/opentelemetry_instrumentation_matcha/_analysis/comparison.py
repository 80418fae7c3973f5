"""Compares runs: it names them, finds how each differs from the baseline, and decides `--fail-above`."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .step_series import StepSeries
from .summary import RunSummary

# benchmarks/noise.py gives the rate of false alarms that follows from these.
BATCHES, MIN_STEPS = 5, 50
_T_99 = {4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 8: 3.355}  # two-sided, by degrees of freedom
_FINEST_MARGIN = 0.001  # of the baseline: steps that never vary do not make every last digit meaningful

_NAMING_LABELS = ("config", "name", "variant")
_ROUNDING_PCT = 1e-9  # so that exactly 5% more is not more than 5%


def named(runs: Sequence[RunSummary]) -> dict[str, RunSummary]:
    """Names each run by a label, else by its file. Runs that would have the same name get their position too."""
    runs_in = collections.Counter(run.path for run in runs)
    names = [_name(run, run.path if runs_in[run.path] == 1 else run.file) for run in runs]
    while repeated := {name for name, uses in collections.Counter(names).items() if uses > 1}:
        names = [f"{name}#{position}" if name in repeated else name for position, name in enumerate(names, 1)]
    return dict(zip(names, runs, strict=True))


def _name(run: RunSummary, source: Path) -> str:
    stem = source.name.removesuffix(".gz").removesuffix(".jsonl")
    if not stem or source.is_fifo() or stem.startswith(f"{run.run_id}."):  # the user did not choose it
        stem = run.run_id
    return next(filter(None, map(run.labels.get, _NAMING_LABELS)), stem)


@dataclass(frozen=True)
class Change:
    """How a run differs from the baseline, in percent of the baseline. None is unknown."""

    total_energy_pct: float | None
    energy_per_step_pct: float | None
    noise_pct: float | None  # the smallest change per step that would stand out

    @classmethod
    def between(cls, baseline: RunSummary, run: RunSummary) -> Change:
        """Compares a run with the baseline."""
        is_exact = not (baseline.total_is_lower_bound or run.total_is_lower_bound)
        margin_j, step_j = noise_margin_j(baseline.steps, run.steps), baseline.energy_per_step_j
        if baseline.missing_ranks != run.missing_ranks:
            step_j = None
        return cls(
            percent_change(baseline.total_energy_j, run.total_energy_j) if is_exact else None,
            percent_change(step_j, run.energy_per_step_j),
            percent_change(step_j, step_j + margin_j) if step_j and margin_j is not None else None,
        )

    @property
    def stands_out(self) -> bool | None:
        """Whether the change per step is more than noise, or None if there are too few steps to tell."""
        if self.energy_per_step_pct is None or self.noise_pct is None:
            return None
        return abs(self.energy_per_step_pct) > self.noise_pct


def noise_margin_j(baseline: StepSeries, candidate: StepSeries) -> float | None:
    """Returns how far two runs' energy per step could differ from noise alone, or None if there are too few steps.

    Neighbouring steps are alike, so they are no independent samples. The means of a few long batches nearly are, and
    Welch's t compares those. What correlation is left makes a test too eager, so it is run at 99% rather than 95%.
    """
    one, other = _variance_of_mean(baseline), _variance_of_mean(candidate)
    if one is None or other is None:
        return None
    share = one / (one + other) if one else 0.0
    freedom = max(BATCHES - 1, int((BATCHES - 1) / (share**2 + (1 - share) ** 2)))
    return max(_T_99[freedom] * math.sqrt(one + other), _FINEST_MARGIN * (baseline.energy_per_step_j or 0.0))


def _variance_of_mean(series: StepSeries) -> float | None:
    records, steps, mean_j = len(series.counts), sum(series.counts), series.energy_per_step_j
    if records < BATCHES or steps < MIN_STEPS or mean_j is None:
        return None
    edges = [records * batch // BATCHES for batch in range(BATCHES + 1)]
    # As a ratio estimate, since batches can hold different numbers of steps.
    residuals = [
        math.fsum(series.energy_j[start:end]) - mean_j * sum(series.counts[start:end])
        for start, end in itertools.pairwise(edges)
    ]
    return sum(residual**2 for residual in residuals) * BATCHES / (BATCHES - 1) / steps**2


def percent_change(before: float | None, after: float | None) -> float | None:
    """Returns the change in percent of `before`, or None where that has no meaning."""
    if not before or after is None:
        return None
    change = (after - before) / abs(before) * 100
    return change if math.isfinite(change) else None


def gate_failures(runs: Mapping[str, RunSummary], limit_pct: float) -> list[str]:
    """Returns a reason for each run that is not known to be within `limit_pct` above the first."""
    (_, baseline), *others = runs.items()
    return [f"{name} {failure}" for name, run in others if (failure := _gate_failure(baseline, run, limit_pct))]


def _gate_failure(baseline: RunSummary, run: RunSummary, limit_pct: float) -> str | None:
    if baseline.steps.total_steps or run.steps.total_steps:
        figure, before, after = "energy per step", baseline.energy_per_step_j, run.energy_per_step_j
        before_is_bound = bool(baseline.missing_ranks - run.missing_ranks)
        after_is_bound = bool(run.missing_ranks - baseline.missing_ranks)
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
