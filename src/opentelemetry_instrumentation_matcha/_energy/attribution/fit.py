"""One explanation of the readings, improved by Gauss-Newton steps: a power for each name, and the sensor's lens."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from .layout import Layout, Lens
from .level import Level, Noise, Series
from .linear import Matrix, dot, invert
from .naming import Naming
from .readings import Sample

SPREAD = 0.45
"""Before any evidence, the deviation of a name's power as a part of the mean."""

_DELAY_SPREAD_S = 0.015
_LOG_WIDTH_SPREAD = 1.0
_LEAST_POWER = 0.03  # of the mean
_LEAST_WIDTH_S = 1e-3
_MOST_SLIP_S = 0.008
_FIXED_NOISE = 0.15  # the part of a reading's variance that does not shrink with the power
_MOST_DRIFT = 0.08**2  # for each second
_GAUGE = 1e4


class Problem(NamedTuple):
    layout: Layout
    sample: Sample
    spacing_s: float
    usual_lens: Lens
    cycle_s: float = math.inf  # how often the commonest name comes round
    naming: Naming = Naming()

    @property
    def may_beat(self) -> bool:
        """Whether the sensor looks so seldom that it can see the same part of the cycle for seconds on end."""
        return self.cycle_s < 3 * self.spacing_s

    @property
    def most_drift(self) -> float:
        """A freer level would pass such a beat off as drift."""
        return _MOST_DRIFT if self.may_beat else math.inf


class Posterior(NamedTuple):
    step: list[float]  # for each name's power as a part of the mean, then the lens's log width and delay
    covariance: Matrix
    occam: float  # twice the log of the factor by which the readings narrowed the prior
    shares: Matrix  # of each name in each reading


class Fit:
    def __init__(self, problem: Problem, watts: Sequence[float], lens: Lens, noise: Noise) -> None:
        self.problem, self.lens = problem, lens
        (times, readings), (width, delay) = problem.sample, lens
        self.mean_w = mean = statistics.fmean(readings)
        slip = min(problem.spacing_s / 2.5, problem.cycle_s / 12, _MOST_SLIP_S)
        around_start, around_end = Lens(2 * slip, delay + width - slip), Lens(2 * slip, delay - slip)
        columns = problem.layout.means(watts, statistics.fmean(watts), times, lens, around_start, around_end)
        scale = sum(readings) / sum(columns[0])
        self.watts = [scale * w for w in watts]
        self.predicted, self._first_w, self._last_w = ([scale * w for w in column] for column in columns)
        reach = min(2 * slip / width, 1.0)
        fixed = 1.0 if problem.naming.cuts_steps else _FIXED_NOISE
        self.series = Series(
            times,
            [w / p for w, p in zip(readings, self.predicted, strict=True)],
            [1 - fixed + fixed * (mean / p) ** 2 for p in self.predicted],
            [(reach * (b - a) / p) ** 2 for p, a, b in zip(self.predicted, self._first_w, self._last_w, strict=True)],
            problem.most_drift,
        )
        self.level = Level(self.series, noise)

    @cached_property
    def _offsets(self) -> list[float]:
        """How far each unknown is from what was expected of it, in deviations."""
        usual, centre = self.problem.usual_lens, statistics.fmean(self.watts)
        return [
            *((w - centre) / self.mean_w / SPREAD for w in self.watts),
            math.log(self.lens.width_s / usual.width_s) / _LOG_WIDTH_SPREAD,
            (self.lens.delay_s - usual.delay_s) / _DELAY_SPREAD_S,
        ]

    @property
    def cost(self) -> float:
        """Twice the negative log of its posterior density."""
        return self.level.cost + 2 * sum(map(math.log, self.predicted[1:])) + dot(self._offsets, self._offsets)

    @property
    def evidence(self) -> float:
        """The log likelihood of the readings under any fit near this one, which charges it for its freedom."""
        return -(self.cost + self.posterior.occam) / 2

    @cached_property
    def posterior(self) -> Posterior:
        layout, times = self.problem.layout, self.problem.sample.times
        predicted, width, names = self.predicted, self.lens.width_s, len(self.watts)
        shares = layout.shares(times, self.lens)
        slopes = [[self.mean_w * s / p for s, p in zip(share, predicted, strict=True)] for share in shares]
        if not self.problem.naming.cuts_steps:  # whose parts could make up for any lens
            ends = list(zip(predicted, self._first_w, self._last_w, strict=True))
            slopes += [[a / p - 1 for p, a, _ in ends], [(a - b) / width / p for p, a, b in ends]]
        spreads = [*[SPREAD] * names, _LOG_WIDTH_SPREAD, _DELAY_SPREAD_S][: len(slopes)]
        white, errors = [self.level.whiten(column) for column in slopes], self.level.whiten(self.series.ratios)
        variance = self.variance
        # The level would take up any common factor, so the mean of the readings is held where it is.
        seen = [statistics.fmean(share) for share in shares]
        gauge = [*seen, 0.0, 0.0]
        precision = [[0.0] * len(slopes) for _ in slopes]
        for i, column in enumerate(white):
            for j in range(i + 1):
                precision[i][j] = precision[j][i] = dot(column, white[j]) / variance + _GAUGE**2 * gauge[i] * gauge[j]
            precision[i][i] += spreads[i] ** -2
        pull = [dot(column, errors) / variance - self._offsets[i] / spreads[i] for i, column in enumerate(white)]
        covariance, log_determinant = invert(precision)
        gauged = math.log1p((_GAUGE * SPREAD) ** 2 * dot(seen, seen))
        occam = log_determinant + 2 * sum(map(math.log, spreads)) - gauged
        return Posterior([dot(row, pull) for row in covariance], covariance, occam, shares)

    @property
    def variance(self) -> float:
        """Of a calm reading, allowing for what was fitted."""
        count = len(self.predicted)
        return self.level.variance * count / max(count - len(self.watts) - 4, 2)

    def strays_w(self, levels: Sequence[float]) -> list[float]:
        """What the fit leaves of each reading."""
        return [p * (r - level) for p, r, level in zip(self.predicted, self.series.ratios, levels, strict=True)]

    def improved(self, rounds: int) -> Fit:
        # While the names are alike, a level that was tuned first would chase all that they have to explain.
        fit = self.stepped() if len(set(self.watts)) == 1 else self
        for _ in range(rounds):
            before = fit.cost
            fit.level = fit.level.tuned()
            vars(fit).pop("posterior", None)
            fit = fit.stepped()
            if before - fit.cost < 1:
                break
        return fit

    def stepped(self) -> Fit:
        names, step = len(self.watts), [*self.posterior.step, 0.0, 0.0]
        widen, shift = step[names], step[names + 1]
        longest = min(1.0, 0.4 / max(abs(widen), abs(shift) / self.lens.width_s, 1e-9))
        for part in (longest, longest / 3):
            least = _LEAST_POWER * self.mean_w
            watts = [
                max(w + part * move * self.mean_w, least, w / 4) for w, move in zip(self.watts, step, strict=False)
            ]
            width = max(self.lens.width_s * math.exp(part * widen), _LEAST_WIDTH_S)
            tried = Fit(self.problem, watts, Lens(width, self.lens.delay_s + part * shift), self.level.noise)
            if tried.cost < self.cost:
                return tried
        return self
