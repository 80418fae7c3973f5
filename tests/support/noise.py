"""Simulates pairs of noisy runs, to see how often `matcha diff` says that their difference stands out."""

import math
import random
from array import array

from opentelemetry_instrumentation_matcha._analysis.comparison import noise_margin_j
from opentelemetry_instrumentation_matcha._analysis.step_series import StepSeries

FALSE_ALARM_LIMITS = {  # by records, the steps in each, and the correlation of neighbouring steps
    (6, 10, 0): 0.02,
    (6, 10, 0.5): 0.02,
    (6, 10, 0.8): 0.05,
    (50, 1, 0.8): 0.05,
    (50, 1, 0.95): 0.3,
    (500, 1, 0.95): 0.03,
}


def share_that_stands_out(records, gap, correlation, *, trials, change_j=0.0):
    """For steps of 100 J with a standard deviation of 5 J, each correlated with the one before."""
    noise = random.Random(0)

    def series(mean_j):
        deviation = noise.gauss(0, 5)
        energy_j = array("d", [0] * records)
        for step in range(records * gap):
            deviation = correlation * deviation + noise.gauss(0, 5 * math.sqrt(1 - correlation**2))
            energy_j[step // gap] += mean_j + deviation
        return StepSeries(counts=array("q", [gap] * records), energy_j=energy_j)

    pairs = ((series(100), series(100 + change_j)) for _ in range(trials))
    return sum(abs(a.energy_per_step_j - b.energy_per_step_j) > noise_margin_j(a, b) for a, b in pairs) / trials
