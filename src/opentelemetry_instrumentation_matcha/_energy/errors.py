"""The stated error of the books: what was in doubt when each stretch was settled, and the interval that follows."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple

from .attribution import Doubt
from .curve import Curve, Energy

_DEVIATIONS = 1.96
_LEAST_DEVIATION = 0.0035  # reading a counter can cost it about this part of its energy
_GAIN_WEIGHT, _CORRECTION_WEIGHT, _EDGE_WEIGHT, _STALENESS_WEIGHT = 0.6, 0.7, 0.15, 0.4
_LOOSE_S, _POLLED_LOOSE_S = 2.0, 4.0  # how long the books can stray before they are steered back
_USUAL_BLUR_S = 0.1
_LEAST_GUESS_DEVIATION = 0.03


class _Stretch(NamedTuple):
    start: float
    end: float
    doubt: Doubt
    scale_deviation: float


class Errors:
    def __init__(self, counter_age_s: float) -> None:
        self._counter_age_s = counter_age_s
        self._stretches: list[_Stretch] = []
        self.blur_s = _USUAL_BLUR_S
        """The least time that the sensor tells apart."""

    def add(self, start: float, end: float, doubt: Doubt, gain_deviation: float, correction: float) -> None:
        deviation = math.hypot(_GAIN_WEIGHT * gain_deviation, _CORRECTION_WEIGHT * (correction - 1))
        self._stretches.append(_Stretch(start, end, doubt, deviation))
        self.blur_s = doubt.blur_s

    def forget(self, before: float) -> None:
        del self._stretches[: bisect_right(self._stretches, before, key=itemgetter(1))]

    def of(self, start: float, end: float, joules: float) -> tuple[float, float, float]:
        """A settled period's `fitted_s`, `variance` and `bias_j`."""
        stretches, fitted_s, variance, bias_j = self._stretches, 0.0, 0.0, 0.0
        for i in range(bisect_right(stretches, start, key=itemgetter(1)), len(stretches)):
            a, b, doubt, scale_deviation = stretches[i]
            if a >= end:
                break
            a, b = max(a, start), min(b, end)
            its_fitted_s, its_variance, its_bias_j = doubt.of(a, b, end - start)
            fitted_s, variance = fitted_s + its_fitted_s, variance + its_variance
            bias_j += math.hypot(its_bias_j, scale_deviation * joules * (b - a) / (end - start))
        return fitted_s, variance, bias_j

    def of_estimate(self, readings: Curve, seconds: float, unread_s: float, gain_deviation: float) -> float:
        """The deviation of the latest `seconds`: how much such periods have differed, for the part not yet read."""
        span_s, end = min(max(seconds, 1e-3), 1.0), readings.end
        ends = [end - i * span_s for i in range(5) if end - (i + 1) * span_s >= readings.start]
        means = [readings.joules(b - span_s, b) / span_s for b in ends] or [readings.peak_w(readings.start, end)]
        spread_w = math.hypot(statistics.pstdev(means), _LEAST_GUESS_DEVIATION * means[0])
        return math.hypot(
            spread_w * min(seconds, unread_s + self.blur_s), _GAIN_WEIGHT * gain_deviation * means[0] * seconds
        )

    def half_width_j(self, tally: Energy, readings: Curve, start: float, end: float) -> float:
        """Of the 95% interval of a whole period's tally."""
        edges = 0.0
        if tally.fitted_s < tally.known_s / 2:  # a change of power near an edge may belong on the other side of it
            reach_s, slip_s = 0.75 * self.blur_s, _EDGE_WEIGHT * min(self.blur_s, 1.5 * (end - start))
            first = slip_s * readings.range_w(start - reach_s, start + reach_s)
            last = slip_s * readings.range_w(end - reach_s, end + reach_s)
            is_brief = self.blur_s < end - start < 3 * self.blur_s  # and so smeared the same way at both ends
            edges = first**2 + last**2 + 2 * first * last * is_brief
        # Steering keeps errors from adding up, at the price of the counter's staleness.
        seconds = max(tally.known_s, 1e-9)
        steered = (
            min(1.0, (_LOOSE_S + tally.polled_s) / seconds) * tally.variance
            + (min(1.0, (_POLLED_LOOSE_S if tally.polled_s else _LOOSE_S) / seconds) * tally.bias_j) ** 2
            + (_STALENESS_WEIGHT * tally.peak_w * self._counter_age_s) ** 2
        )
        variance = min(tally.variance + tally.bias_j**2, steered)
        # With no counter, nothing corrects polls that favour one phase.
        least = _LEAST_DEVIATION * (1 + min(tally.polled_s, tally.fitted_s) / seconds)
        return _DEVIATIONS * math.sqrt(variance + edges + (least * tally.joules) ** 2)
