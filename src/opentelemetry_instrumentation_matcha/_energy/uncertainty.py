"""The stated error: how far a period's energy may be from the truth, 19 times in 20.

Each settled stretch keeps what it was drawn from. From that, a period gets a variance for the errors that average
out, such as power that varies between readings, and a bias for those that do not, such as a wrong power for its name
or a wrong scale. Both add up over stretches. `Uncertainty.half_width_j` then caps the sum, since the counter keeps a
long period's total right, and adds what belongs to the period's two ends.

The terms follow from the method, but how much each counts does not. That is in `Weights`. `StepTimes` gives a
separate error, for spans that are timed by the host's clock.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter, mul, sub
from typing import NamedTuple, Protocol

from .curve import Curve, Energy, ReadingCurve
from .model import POWER_SPREAD, Model
from .readings import SPARSE_S, USUAL_SPACING_S, Roughness, dot
from .schedule import Layout

DEVIATIONS = 1.96
"""Of a normal distribution, which hold 95% of it."""

_NEIGHBOURS = 20  # on each side: the range of 40 values holds another 19 times in 20
_MOST_STEPS = 4096  # bounds memory
_LAG_WITHOUT_STEPS_S = 1.0  # a guess, for a job that has shown no step to go by


class Weights(NamedTuple):
    """How much each term of the stated error counts. Raising any of them widens it, and none affects the energy.

    They were set on simulated sensors and on recordings of real ones. benchmarks/error_weights.py finds the least
    value of each that covers the truth on the simulated boards, and lists the loads on which the error falls short.
    Those marked as margins can each be 0 there with no loss, so it cannot determine them.
    """

    # Power that varies between readings, as multiples of the readings' roughness or of a fit's residuals.
    white: float = 0.9
    walk: float = 0.02
    fitted_white: float = 1.2
    fitted_walk: float = 0.25  # (margin)
    averaged_walk: float = 0.1  # for each further reading that the sensor's window reaches over (margin)
    sparse_variance: float = 1.4  # a factor on all of these, for a sensor that looks seldom
    most_unseen: float = 10.0  # how many times more a brief span's power may vary than the readings show

    # The power of a name.
    resolved: float = 1.5  # a span this many resolutions long leaves its whole mark on the readings
    brief: float = 5.0  # how spans of fewer resolutions than this vary is lost among their neighbours (margin)
    rare_share: float = 0.2  # of the time, below which a name counts as rare (margin)
    rare_spread: float = 0.03  # how much a rare, brief name's power varies (margin)
    sparse_bias: float = 2.5  # a factor on the variance of the fitted powers, for a sensor that looks seldom
    sparse_shared: float = 0.015  # the error that so few readings leave in all of a run's spans

    # Timing.
    edge: float = 0.15  # in resolutions, how far an integrated change of power may be misplaced
    fitted_edge: float = 3.0  # the sensor sees only some edges, and the fit hides part of what it does see
    poll_timing: float = 1.0  # the part of a brief span's contrast that loosely timed polls may misplace (margin)
    poll_shared: float = 0.011  # the error that they leave in all spans (margin)

    # The scale.
    gain: float = 0.6  # of the calibration's own deviation
    correction: float = 0.7  # of the correction that steering made (margin)
    staleness: float = 0.4  # of the energy at peak power over the counter's age
    steering_s: float = 2.0  # how long the total can stray before the counter steers it back
    polled_steering_s: float = 4.0  # the same, when only the readings' integral does (margin)
    least: float = 0.0035  # of any figure: reading a counter can cost it about this part of its energy
    least_estimate: float = 0.03  # of the part of an estimate that no reading covers yet


WEIGHTS = Weights()


class Basis(NamedTuple):
    """What a stretch's power was drawn from."""

    model: Model
    layout: Layout | None
    mean_w: float
    spacing_s: float
    roughness: Roughness  # of the readings, in square watts
    residual: Roughness | None = None  # of what the model leaves of them, relative; None if it was not used
    is_loosely_timed: bool = False


class Uncertainty:
    """The errors of one device's settled stretches.

    Args:
        counter_age_s: The most that a value of the counter can be out of date.
        weights: Other than the usual only for deriving them.
    """

    def __init__(self, counter_age_s: float, weights: Weights = WEIGHTS) -> None:
        self.resolution_s = USUAL_SPACING_S
        """The least time that the sensor tells apart."""
        self._counter_age_s = counter_age_s
        self._weights = weights
        self._stretches: list[tuple[float, float, _StretchError, float]] = []  # the last is the scale's deviation

    def add(self, start: float, end: float, basis: Basis, gain_deviation: float, correction: float) -> None:
        """Note how the next stretch was settled."""
        weights, error = self._weights, _StretchError(basis, self._weights)
        scale_deviation = math.hypot(weights.gain * gain_deviation, weights.correction * (correction - 1))
        self._stretches.append((start, end, error, scale_deviation))
        self.resolution_s = error.resolution_s

    def forget(self, before: float) -> None:
        """Drop the stretches that ended before a time."""
        del self._stretches[: bisect_right(self._stretches, before, key=itemgetter(1))]

    def of_settled(self, start: float, end: float, joules: float) -> tuple[float, float, float]:
        """Return a settled period's `fitted_s`, `variance` and `bias_j`."""
        stretches, fitted_s, variance, bias_j = self._stretches, 0.0, 0.0, 0.0
        for i in range(bisect_right(stretches, start, key=itemgetter(1)), len(stretches)):
            a, b, error, scale_deviation = stretches[i]
            if a >= end:
                break
            a, b = max(a, start), min(b, end)
            its_fitted_s, its_variance, its_bias_j = error.of(a, b, end - start)
            fitted_s, variance = fitted_s + its_fitted_s, variance + its_variance
            bias_j += math.hypot(its_bias_j, scale_deviation * joules * (b - a) / (end - start))
        return fitted_s, variance, bias_j

    def of_estimate(self, readings: Curve, seconds: float, unread_s: float, gain_deviation: float) -> float:
        """Return the `bias_j` of the latest `seconds`, from how much the last five such periods have differed."""
        weights, length_s, end = self._weights, min(max(seconds, 1e-3), 1.0), readings.end
        ends = [end - i * length_s for i in range(5) if end - (i + 1) * length_s >= readings.start]
        means = [readings.joules(b - length_s, b) / length_s for b in ends] or [readings.peak_w(readings.start, end)]
        deviation_w = math.dist(means, [sum(means) / len(means)] * len(means)) / len(means) ** 0.5  # pstdev is slow
        spread_w = math.hypot(deviation_w, weights.least_estimate * means[0])
        guessed_s = min(seconds, unread_s + self.resolution_s)
        return math.hypot(spread_w * guessed_s, weights.gain * gain_deviation * means[0] * seconds)

    def half_width_j(self, energy: Energy, readings: ReadingCurve, start: float, end: float) -> float:
        """Return the half-width of the 95% interval of a whole period's energy."""
        weights, seconds = self._weights, max(energy.known_s, 1e-9)
        # Steering keeps errors from adding up, at the price of the counter's staleness.
        steering_s = weights.polled_steering_s if energy.polled_s else weights.steering_s
        steered = (
            min(1.0, (weights.steering_s + energy.polled_s) / seconds) * energy.variance
            + (min(1.0, steering_s / seconds) * energy.bias_j) ** 2
            + (weights.staleness * energy.peak_w * self._counter_age_s) ** 2
        )
        variance = min(energy.variance + energy.bias_j**2, steered)
        if energy.fitted_s < energy.known_s / 2:
            variance += self._edge_variance(readings, start, end)
        # With no counter, nothing corrects polls that favour one phase.
        least = weights.least * (1 + min(energy.polled_s, energy.fitted_s) / seconds)
        half_width_j = DEVIATIONS * math.sqrt(variance + (least * energy.joules) ** 2)
        reach_s = 2 * self.resolution_s
        if readings.gaps.overlap_s(start - reach_s, end + reach_s):  # a reading there stands for time it never saw
            return math.hypot(half_width_j, min(reach_s, end - start) * readings.peak_w(start - 1, end + 1))
        return half_width_j

    def _edge_variance(self, readings: Curve, start: float, end: float) -> float:
        """Allow for a change of power near an end of an integrated period, which may belong on its other side."""
        resolution_s = self.resolution_s
        reach_s, misplaced_s = 0.75 * resolution_s, self._weights.edge * min(resolution_s, 1.5 * (end - start))
        first = misplaced_s * readings.range_w(start - reach_s, start + reach_s)
        last = misplaced_s * readings.range_w(end - reach_s, end + reach_s)
        is_brief = resolution_s < end - start < 3 * resolution_s  # and so smeared the same way at both ends
        return first**2 + last**2 + 2 * first * last * is_brief


class _Mix(NamedTuple):
    """What follows from a period's mix of names, for each second of it. Powers are parts of the mean."""

    power_variance: float  # from the uncertainty of their powers
    departure: float  # from the usual mix, squared
    unusual_power: float  # what that departure adds
    rare_deviation: float  # from the rare names in it
    residual_variance: float  # against a steady reading's


class _StretchError:
    """The errors of one stretch. Every span comes through here, so what does not depend on it is worked out once."""

    def __init__(self, basis: Basis, weights: Weights) -> None:
        self.resolution_s = max(basis.model.window.width_s, basis.spacing_s)
        self._basis, self._weights = basis, weights
        self._residuals = basis.model.residuals if basis.residual else None
        self._resolved_s = weights.resolved * basis.model.window.width_s
        self._noise = self._weighted(basis.roughness, weights.white, weights.walk)
        self._fitted_noise = (
            self._weighted(basis.residual, weights.fitted_white, weights.fitted_walk) if basis.residual else 0.0
        )
        self._pure_mixes: dict[int, _Mix] = {}

    def of(self, start: float, end: float, whole_s: float) -> tuple[float, float, float]:
        """Return `fitted_s`, `variance` and `bias_j` for this stretch's part of a period that lasts `whole_s`."""
        basis, weights, resolution_s, resolved_s = self._basis, self._weights, self.resolution_s, self._resolved_s
        unresolved = max(0.0, 1 - whole_s / (weights.resolved * resolution_s))
        # Variation that is quicker than the sensor's window is larger than the readings show.
        unseen_s = min(max(resolution_s, resolved_s), max(whole_s, min(resolved_s, weights.most_unseen * whole_s)))
        if not (unresolved or self._residuals):  # as for most steps, whose figures do not depend on the names
            return 0.0, self._noise * unseen_s * (end - start), 0.0

        *named, other_s = basis.layout.seconds(start, end) if basis.layout else [0.0]
        named_s, mean_w = sum(named), basis.mean_w
        bias = (unresolved * POWER_SPREAD * other_s) ** 2
        mix = self._mix(named, named_s) if named_s else None
        if not (mix and self._residuals):  # integrated, though its names may differ from their neighbours
            bias += unresolved * (mix.power_variance + mix.unusual_power**2) * named_s**2 if mix else 0.0
            return 0.0, self._noise * unseen_s * (end - start), mean_w * math.sqrt(bias)

        _, misfit, shared_misfit, edge_s = self._residuals
        bias += mix.power_variance * named_s**2
        variance = self._fitted_noise * unseen_s * mix.residual_variance * named_s
        if basis.spacing_s > SPARSE_S:
            bias = weights.sparse_bias * bias + (weights.sparse_shared * named_s) ** 2
        elif basis.is_loosely_timed:
            bias += ((weights.poll_timing * unresolved * mix.unusual_power) ** 2 + weights.poll_shared**2) * named_s**2
        else:  # the readings are well timed, so it is the work that starts and stops a little off its span's edges
            variance += (weights.fitted_edge * edge_s) ** 2 * named_s / whole_s
        brevity = max(0.0, 1 - whole_s / (weights.brief * resolution_s))
        bias += (misfit**2 * mix.departure + shared_misfit**2 + (brevity * mix.rare_deviation) ** 2) * named_s**2
        return named_s, mean_w**2 * variance + self._noise * unseen_s * other_s, mean_w * math.sqrt(bias)

    def _mix(self, named: list[float], named_s: float) -> _Mix:
        """Describe a mix of names. Most spans have only their own name, so those mixes are kept."""
        if named_s not in named:
            return self._mix_of([seconds / named_s for seconds in named])
        if (column := named.index(named_s)) not in self._pure_mixes:
            self._pure_mixes[column] = self._mix_of([seconds / named_s for seconds in named])
        return self._pure_mixes[column]

    def _mix_of(self, shares: Sequence[float]) -> _Mix:
        model, weights = self._basis.model, self._weights
        # The level follows the usual mix of names, so only a period's departure from that mix is uncertain.
        unusual = list(map(sub, shares, model.usual_shares))
        energies = list(map(mul, shares, model.power))
        rarities = [max(0.0, 1 - share / weights.rare_share) for share in model.usual_shares]
        return _Mix(
            max(0.0, dot(unusual, [dot(row, unusual) for row in model.covariance])),
            dot(unusual, unusual),
            dot(unusual, model.power),
            weights.rare_spread * dot(energies, rarities),
            sum(energies) * dot(energies, self._residuals.variances) if self._residuals else 0.0,
        )

    def _weighted(self, roughness: Roughness, white: float, walk: float) -> float:
        """Return the variance of the power that the readings miss."""
        weights, spacing_s = self._weights, self._basis.spacing_s
        averaged = roughness.walk * weights.averaged_walk * (self.resolution_s / spacing_s - 1)
        return (dot(roughness, (white, walk)) + averaged) * (weights.sparse_variance if spacing_s > SPARSE_S else 1.0)


class PowerHistory(Protocol):
    """Whatever knows a device's past power."""

    def mean_power_w(self, start: float, end: float) -> float | None:
        """Return the mean power over as much of a period as is known."""


class _StepTime(NamedTuple):
    """When a step began, and how long it took."""

    start: float
    length_s: float
    period_s: float  # until the next step began, since the host may wait between the two


class StepTimes:
    """How long the latest steps took, which bounds the error of timing a span by the host's clock.

    When the GPU runs behind by an unknown amount, a step's window holds other steps' work, so its own could have
    taken as long or as short as any step near it. A span inside a step could hold none of its work, or all of the
    step's. One thread may add steps while others ask.
    """

    def __init__(self) -> None:
        self._steps: list[_StepTime] = []
        self._last_count = 1

    def add(self, start: float, end: float, count: int) -> None:
        """Note a window that holds `count` steps."""
        steps = self._steps
        if steps:
            last = steps[-1]
            if start < last.start:
                return
            period_s = max(last.period_s, (start - last.start) / self._last_count)
            steps[-1] = _StepTime(last.start, last.length_s, period_s)
        length_s, self._last_count = (end - start) / count, count
        steps.append(_StepTime(start, length_s, length_s))
        if len(steps) > 2 * _MOST_STEPS:
            self._steps = steps[_MOST_STEPS:]  # a new list, as another thread may be searching the old one

    def host_clock_error_j(self, power: PowerHistory, start: float, end: float, joules: float, steps: int) -> float:
        """Return how far a window's `joules` may be from those of its own work. It holds some `steps`, or none."""
        known = self._steps
        position = bisect_left(known, start, key=itemgetter(0))
        first = max(0, min(position - _NEIGHBOURS, len(known) - 2 * _NEIGHBOURS))
        near = known[first : first + 2 * _NEIGHBOURS + 1]
        longest_s = max(map(itemgetter(2), near), default=_LAG_WITHOUT_STEPS_S)
        margin_s = longest_s / max(len(near), 1)  # a few steps say little of how much steps differ
        beside_w = power.mean_power_w(start - longest_s, start), power.mean_power_w(end, end + longest_s)
        watts = [joules / (end - start), *filter(None, beside_w)]
        if not steps:
            return (longest_s + margin_s * bool(near)) * max(watts)
        shortest_s = min(map(itemgetter(1), near), default=0.0)
        most_j = steps * (longest_s + margin_s) * max(watts)
        least_j = steps * max(shortest_s - margin_s, 0.0) * min(watts)
        return max(most_j - joules, joules - least_j)
