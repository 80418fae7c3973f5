"""A sensor's latest readings, timed as well as hindsight allows, for the fit to work on.

A buffered reading comes with its own time. A polled one is known only to have changed between two polls. But a sensor
updates like clockwork, so a straight line through the times of many changes dates each better than its own poll does.
"""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from .curve import HISTORY_S

SPARSE_S = 0.05
"""Readings further apart than this are sparse. It lies between the 20 ms and the 100 ms at which sensors update."""

USUAL_SPACING_S = 0.1
"""How often most NVIDIA sensors update, which is assumed until the readings show otherwise."""

CENTRING = 0.475
"""An average over a known time is dated back by this part of it: a half, less the delay allowed for in any reading."""

_MOST_KEPT = 4000  # bounds memory; readings 20 ms apart fill the history with 1,500
_LONGEST_UPDATE_S = 0.15  # a value that stands for longer shows a steady load, not a slow sensor
_QUICK_UPDATE_S = 0.04  # twice the fastest poll, so that a quicker sensor is polled less than twice for each update
_USUAL_WINDOW = 0.6  # of the spacing: sensors average from a quarter of it to all of it
_GRID_UPDATES = 60  # a sensor's clock is steady over this many
_LEAST_GRID_UPDATES = 10  # a line through fewer is little better than the polls' own times
_LONGEST_BREAK = 3.5  # updates with no change, beyond which they could be miscounted
_MOST_OFF_GRID = 0.3  # of an update: polls come three times in each, so a right line leaves less than this
_CHANGING = 0.6  # if fewer updates than this bring a new value, their grid cannot be found


def dot(a: Iterable[float], b: Iterable[float]) -> float:
    """Return the dot product of two vectors. NumPy is not ours to import into a job."""
    total: float = sum(map(mul, a, b))
    return total


class SensorWindow(NamedTuple):
    """What a reading is the mean of: `width_s` seconds, ending `delay_s` before its time."""

    width_s: float
    delay_s: float


class Samples(NamedTuple):
    """Readings in the order of their times."""

    times: list[float]
    watts: list[float]

    def between(self, start: float, end: float, margin: int = 0) -> Samples:
        """Return those of a period, and `margin` more on each side."""
        rows = slice(max(0, bisect_left(self.times, start) - margin), bisect_left(self.times, end) + margin)
        return Samples(self.times[rows], self.watts[rows])

    def only(self, rows: Sequence[int]) -> Samples:
        """Return those at the given positions."""
        return Samples([self.times[i] for i in rows], [self.watts[i] for i in rows])


class Roughness(NamedTuple):
    """How much readings vary, as the variances of white noise and of a random walk."""

    white: float  # of a reading about its neighbours
    walk: float  # added from one reading to the next


class Readings:
    """The last half minute of one sensor's readings."""

    def __init__(self) -> None:
        self.are_polled = False
        """Whether they are now found by polling, and so are timed only to within a poll."""
        self.average_s = 0.0
        """What the driver says that each averages over, if it does. Their times are then of the middle."""
        self._all = Samples([], [])
        self._changes = Samples([], [])  # the polled ones that differ from the one before

    def add(self, time: float, watts: float, *, is_polled: bool) -> None:
        """Add a reading, unless it is out of order."""
        times, values = self._all
        if times and time <= times[-1]:
            return
        if is_polled and values[-1:] != [watts]:
            self._changes.times.append(time)
            self._changes.watts.append(watts)
        times.append(time)
        values.append(watts)

    def forget(self, now: float) -> None:
        """Drop those that are too old to be of use."""
        for times, watts in self._all, self._changes:
            old = max(bisect_left(times, now - HISTORY_S), len(times) - _MOST_KEPT)
            del times[:old], watts[:old]

    @property
    def spacing_s(self) -> float:
        """The time between the sensor's updates."""
        if self.are_polled and len(gaps := _latest_gaps(self._changes)) >= 5:
            short, usual = gaps[len(gaps) // 5], gaps[len(gaps) // 2]
            spacing_s = short if short < usual / 2 else usual  # a steady load changes the value only now and then
            if spacing_s < _LONGEST_UPDATE_S:
                return spacing_s
        return statistics.median(_latest_gaps(self._all) or [USUAL_SPACING_S])

    @property
    def held_s(self) -> float:
        """How long a polled value often stands. The load may be steady, or the sensor slower than it seems."""
        gaps = _latest_gaps(self._changes)
        return min(gaps[-1 - len(gaps) // 5], USUAL_SPACING_S) if gaps else 0.0

    @property
    def are_loosely_timed(self) -> bool:
        """Whether polls are no quicker than the updates, so that their times err the same way for seconds on end."""
        return self.are_polled and self.spacing_s < _QUICK_UPDATE_S

    @property
    def expected_window(self) -> SensorWindow:
        """The best guess before any fit."""
        if self.average_s:
            return SensorWindow(self.average_s, -CENTRING * self.average_s)
        return SensorWindow(_USUAL_WINDOW * self.spacing_s, 0.0)

    def between(self, start: float, end: float) -> Samples:
        """Return the readings of a period, each with the best time that can be found for it."""
        if not self.are_polled:
            return self._all.between(start, end)
        spacing_s, changes = self.spacing_s, self._changes.between(start, end, margin=_GRID_UPDATES // 4)
        if changes.times and len(changes.times) > _CHANGING * (changes.times[-1] - changes.times[0]) / spacing_s:
            later = self._all.between(changes.times[-1] + 2 * spacing_s, end)
            times, watts = _on_grid(changes, spacing_s)
            return Samples(times + later.times, watts + later.watts).between(start, end)
        # When a value repeats, the time of its update is a guess, and just before a change it may be a wrong one.
        samples, changed_at = self._all.between(start, end), [*changes.times, math.inf]
        waits = [changed_at[bisect_left(changed_at, time)] - time for time in samples.times]
        return samples.only([i for i, wait_s in enumerate(waits) if not 0 < wait_s < 0.85 * spacing_s])

    def roughness(self, start: float, end: float) -> Roughness | None:
        """Return that of a period in square watts, from how much readings differ one and two apart."""
        watts = self.between(start, end).watts
        if len(watts) < 4:
            return None
        one, two = (math.dist(watts[:-lag], watts[lag:]) ** 2 / (len(watts) - lag) / 2 for lag in (1, 2))
        walk = min(max(two - one, 0.0), one)
        return Roughness(one - walk, 2 * walk)


def _latest_gaps(samples: Samples) -> list[float]:
    """Return the times from one reading to the next, shortest first."""
    return sorted(b - a for a, b in pairwise(samples.times[-_GRID_UPDATES:]))


def _on_grid(changes: Samples, spacing_s: float) -> Samples:
    """Move each change to the sensor's update that brought it."""
    gridded = Samples([], [])
    for rows in _unbroken_rows(changes.times, spacing_s):
        for time, watts in zip(_straightened(changes.times[rows], spacing_s), changes.watts[rows], strict=True):
            if gridded.times and time < gridded.times[-1] + spacing_s / 4:  # the poll before caught the update halfway
                gridded.watts[-1] = watts
            else:
                gridded.times.append(time)
                gridded.watts.append(watts)
    return gridded


def _unbroken_rows(times: Sequence[float], spacing_s: float) -> Iterator[slice]:
    """Split some times into parts that one line can serve."""
    breaks = [i for i, (a, b) in enumerate(pairwise(times), 1) if b - a > _LONGEST_BREAK * spacing_s]
    for first, stop in pairwise([0, *breaks, len(times)]):
        parts = math.ceil((stop - first) / _GRID_UPDATES)
        for a, b in pairwise(first + (stop - first) * part // parts for part in range(parts + 1)):
            yield slice(a, b)


def _straightened(times: Sequence[float], spacing_s: float) -> Sequence[float]:
    """Return the times on their least-squares line, if nine in ten lie near it."""
    ticks = list(accumulate((round((b - a) / spacing_s) for a, b in pairwise(times)), initial=0))
    if ticks[-1] < _LEAST_GRID_UPDATES:
        return times
    mean_tick, mean_time = statistics.fmean(ticks), statistics.fmean(times)
    centred = [tick - mean_tick for tick in ticks]
    period_s = dot(centred, [time - mean_time for time in times]) / dot(centred, centred)
    line = [mean_time + period_s * tick for tick in centred]
    off = sorted(abs(a - b) for a, b in zip(times, line, strict=True))
    return line if off[int(0.9 * len(off))] < _MOST_OFF_GRID * period_s else times
