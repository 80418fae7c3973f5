"""How far two runs' energy per step could differ from step-to-step noise alone.

Neighbouring steps are alike, so they are no independent samples. The means of a few long batches nearly are, and
Welch's t compares those. What correlation is left makes a test too eager, so it is run at 99% rather than 95%.
"""

from __future__ import annotations

import itertools
import math

from .step_series import StepSeries

BATCHES = 5
MIN_STEPS = 50
_T_99 = {4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499, 8: 3.355}  # two-sided, by degrees of freedom
_FINEST_MARGIN = 0.001  # of the baseline: steps that never vary do not make every last digit meaningful


def noise_margin_j(baseline: StepSeries, candidate: StepSeries) -> float | None:
    """A difference in energy per step stands out if it is larger than this. None if there are too few steps to tell."""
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
