"""Follows a run's energy per step, and finds its outliers and its drift."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..step_series import StepSeries
from .curves import Curve, batches

# An outlier is far above the batch of records that it is in, and above its nearest neighbours. The manual states this.
_BATCH_RECORDS = 200
_NEIGHBOURS = 10  # on each side
_LEAST_RECORDS = 10  # fewer have no 90th percentile to judge the spread by
_OUTLIER_RATIO, _OUTLIER_SIGMAS = 1.5, 6.0
_SIGMAS_TO_P90 = 1.2816  # of a normal distribution
_DRIFT_BATCHES = 10  # so that the last two are the last fifth
_DRIFT_RECORDS = 2 * _DRIFT_BATCHES
_DRIFT_SIGMAS = 4.0  # strict, since a run that is only noisy must have no finding


class Outlier(NamedTuple):
    """A record whose steps used far more energy than their neighbours."""

    step: float
    step_count: int  # that share its record
    energy_per_step_j: float
    usual_j: float
    seconds_per_step: float

    @property
    def excess_j(self) -> float:
        return (self.energy_per_step_j - self.usual_j) * self.step_count


class Drift(NamedTuple):
    """The mean energy and time of a step in the first fifth of a run and in the last."""

    first_j: float
    last_j: float
    first_s: float
    last_s: float


class Steps:
    """A run's steps over time, with a point for each record that every rank measured, and none for the warm-up."""

    def __init__(self, series: StepSeries) -> None:
        self._counts = series.counts
        numbers, counted, seconds = array("d"), array("d"), array("d")
        self._first_rows: set[int] = set()  # of each process, which may be a warm-up that is not marked as one
        before = 0
        for stretch in series.stretches:
            lead = stretch.ranks[0]
            totals = array("d", itertools.accumulate(lead.steps.counts, initial=before))[1:]
            self._first_rows.add(len(numbers))
            for column, values in ((numbers, lead.step_numbers), (counted, totals), (seconds, lead.step_seconds)):
                column.extend(map(values.__getitem__, stretch.rows))
            before = int(totals[-1])
        # The job's own numbers are what its logs show, but they may start again with each epoch.
        rises = not math.isnan(sum(numbers)) and all(map(operator.lt, numbers, numbers[1:]))
        self.curve = Curve(
            numbers if rises else counted, array("d", map(operator.truediv, series.energy_j, self._counts))
        )
        self._seconds = array("d", map(operator.truediv, seconds, self._counts))
        self.seconds_per_step = (sum(seconds) / sum(self._counts) or None) if seconds else None
        self.median_j = statistics.median(self.curve.y) if seconds else None
        found = dict(self._outliers())
        self.outliers = sorted(found.values(), key=lambda outlier: -outlier.excess_j)
        self.drift = self._drift(self._first_rows | found.keys())

    def _outliers(self) -> Iterator[tuple[int, Outlier]]:
        joules = self.curve.y
        if len(joules) < _LEAST_RECORDS:
            return
        for start, end in batches(len(joules), max(1, len(joules) // _BATCH_RECORDS)):
            ordered = sorted(joules[start:end])
            median, p90 = ordered[len(ordered) // 2], ordered[(len(ordered) - 1) * 9 // 10]
            limit = max(median * _OUTLIER_RATIO, median + _OUTLIER_SIGMAS * (p90 - median) / _SIGMAS_TO_P90)
            if ordered[-1] <= limit:
                continue
            for row in range(start, end):
                if joules[row] > limit and row not in self._first_rows:
                    # The start of a new level is no outlier, and 0 J is a counter that had not ticked.
                    usual = statistics.median_high(joules[max(0, row - _NEIGHBOURS) : row + _NEIGHBOURS + 1])
                    if joules[row] > usual * _OUTLIER_RATIO > 0:
                        yield row, Outlier(self.curve.x[row], self._counts[row], joules[row], usual, self._seconds[row])

    def _drift(self, left_out: set[int]) -> Drift | None:
        """Returns a drift only if the level has moved and stayed, by more than noise would move it."""
        keep = [row not in left_out for row in range(len(self._counts))]
        joules, seconds = (array("d", itertools.compress(column, keep)) for column in (self.curve.y, self._seconds))
        if len(joules) < _DRIFT_RECORDS:
            return None
        means = [statistics.fmean(joules[start:end]) for start, end in batches(len(joules), _DRIFT_BATCHES)]
        fifth = len(joules) // 5
        first, last = joules[:fifth], joules[-fifth:]
        drift = Drift(*map(statistics.fmean, (first, last, seconds[:fifth], seconds[-fifth:])))
        has_stayed = max(means[:3]) < min(means[-2:]) or min(means[:3]) > max(means[-2:])
        noise_j = math.sqrt((_scatter(first) + _scatter(last)) / fifth)
        is_real = has_stayed and abs(drift.last_j - drift.first_j) > _DRIFT_SIGMAS * noise_j
        return drift if is_real and drift.first_j and drift.last_j else None


def _scatter(values: Sequence[float]) -> float:
    """Estimates a variance from the differences between neighbours, to which a trend adds little."""
    return math.dist(values[1:], values[:-1]) ** 2 / (2 * (len(values) - 1))
