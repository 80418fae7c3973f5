"""A sensor's latest readings, timed as well as hindsight allows."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .layout import Lens
from .linear import dot

SPARSE_S = 0.05
"""A sensor whose readings are further apart than this looks seldom."""

_HISTORY_S, _MOST_KEPT = 30.0, 4000
_QUICK_UPDATE_S, _USUAL_SPACING_S, _LONGEST_UPDATE_S = 0.04, 0.1, 0.15
_GRID_UPDATES = 60  # a sensor's clock is steady over this many
_LONGEST_BREAK = 3.5  # updates, beyond which their number is in doubt
_MOST_OFF_GRID = 0.3
_CHANGING = 0.6  # if fewer updates than this bring a new value, their grid cannot be found


class Sample(NamedTuple):
    times: list[float]
    watts: list[float]

    def between(self, start: float, end: float, margin: int = 0) -> Sample:
        rows = slice(max(0, bisect_left(self.times, start) - margin), bisect_left(self.times, end) + margin)
        return Sample(self.times[rows], self.watts[rows])

    def only(self, rows: Sequence[int]) -> Sample:
        return Sample([self.times[i] for i in rows], [self.watts[i] for i in rows])


class Roughness(NamedTuple):
    """Two variances."""

    white: float  # of a reading about its neighbours
    walk: float  # added from one reading to the next


class Readings:
    def __init__(self) -> None:
        self.are_polled = False
        """Whether each was found by polling, and so is timed only to within a poll."""
        self.average_s = 0.0
        """What the driver says that each averages over, if it does. Their times are then of the middle."""
        self._all = Sample([], [])
        self._changes = Sample([], [])  # those that differ from the one before

    def add(self, time: float, watts: float, *, is_polled: bool) -> None:
        times, values = self._all
        if times and time <= times[-1]:
            return
        if is_polled and values[-1:] != [watts]:
            self._changes.times.append(time)
            self._changes.watts.append(watts)
        times.append(time)
        values.append(watts)

    def forget(self, now: float) -> None:
        for times, watts in self._all, self._changes:
            old = max(bisect_left(times, now - _HISTORY_S), len(times) - _MOST_KEPT)
            del times[:old], watts[:old]

    @property
    def spacing_s(self) -> float:
        if self.are_polled and len(self._changes.times) > 5:
            gaps = sorted(b - a for a, b in pairwise(self._changes.times[-_GRID_UPDATES:]))
            short, usual = gaps[len(gaps) // 5], gaps[len(gaps) // 2]
            spacing_s = short if short < usual / 2 else usual  # a steady load changes the value only now and then
            if spacing_s < _LONGEST_UPDATE_S:
                return spacing_s
        return statistics.median([b - a for a, b in pairwise(self._all.times[-_GRID_UPDATES:])] or [_USUAL_SPACING_S])

    @property
    def held_s(self) -> float:
        """How long a polled value often stands. The load may be steady, or the sensor slower than it seems."""
        gaps = sorted(b - a for a, b in pairwise(self._changes.times[-_GRID_UPDATES:]))
        return min(gaps[-1 - len(gaps) // 5], _USUAL_SPACING_S) if gaps else 0.0

    @property
    def are_loosely_timed(self) -> bool:
        """Polls that are no quicker than the updates cannot time them, and err the same way for seconds on end."""
        return self.are_polled and self.spacing_s < _QUICK_UPDATE_S

    def usual_lens(self, spacing_s: float) -> Lens:
        return Lens(self.average_s, -0.475 * self.average_s) if self.average_s else Lens(0.6 * spacing_s, 0.0)

    def between(self, start: float, end: float) -> Sample:
        if not self.are_polled:
            return self._all.between(start, end)
        spacing_s, changes = self.spacing_s, self._changes.between(start, end, margin=_GRID_UPDATES // 4)
        if changes.times and len(changes.times) > _CHANGING * (changes.times[-1] - changes.times[0]) / spacing_s:
            later = self._all.between(changes.times[-1] + 2 * spacing_s, end)
            times, watts = _on_grid(changes, spacing_s)
            return Sample(times + later.times, watts + later.watts).between(start, end)
        # When a value repeats, the time of its update is a guess, and just before a change it may be a wrong one.
        sample, changed_at = self._all.between(start, end), [*changes.times, math.inf]
        waits = [changed_at[bisect_left(changed_at, time)] - time for time in sample.times]
        return sample.only([i for i, wait_s in enumerate(waits) if not 0 < wait_s < 0.85 * spacing_s])

    def roughness(self, start: float, end: float) -> Roughness | None:
        """In square watts, from how much readings differ one and two apart."""
        watts = self.between(start, end).watts
        if len(watts) < 4:
            return None
        one, two = (math.dist(watts[:-lag], watts[lag:]) ** 2 / (len(watts) - lag) / 2 for lag in (1, 2))
        walk = min(max(two - one, 0.0), one)
        return Roughness(one - walk, 2 * walk)


def _on_grid(changes: Sample, spacing_s: float) -> Sample:
    """A sensor updates like clockwork, so a line through many polled times is better than any one of them."""
    gridded = Sample([], [])
    for first, stop in _runs(changes.times, spacing_s):
        for time, watts in zip(
            _straightened(changes.times[first:stop], spacing_s), changes.watts[first:stop], strict=True
        ):
            if gridded.times and time < gridded.times[-1] + spacing_s / 4:  # the poll before caught the update halfway
                gridded.watts[-1] = watts
            else:
                gridded.times.append(time)
                gridded.watts.append(watts)
    return gridded


def _runs(times: Sequence[float], spacing_s: float) -> Iterator[tuple[int, int]]:
    """The rows of each stretch that one line can serve."""
    breaks = [i for i, (a, b) in enumerate(pairwise(times), 1) if b - a > _LONGEST_BREAK * spacing_s]
    for first, stop in pairwise([0, *breaks, len(times)]):
        pieces = math.ceil((stop - first) / _GRID_UPDATES)
        yield from pairwise(first + (stop - first) * piece // pieces for piece in range(pieces + 1))


def _straightened(times: Sequence[float], spacing_s: float) -> Sequence[float]:
    ticks = list(accumulate((round((b - a) / spacing_s) for a, b in pairwise(times)), initial=0))
    if ticks[-1] < 10:
        return times
    mean_tick, mean_time = statistics.fmean(ticks), statistics.fmean(times)
    centred = [tick - mean_tick for tick in ticks]
    period_s = dot(centred, [time - mean_time for time in times]) / dot(centred, centred)
    line = [mean_time + period_s * tick for tick in centred]
    off = sorted(abs(a - b) for a, b in zip(times, line, strict=True))
    return line if off[int(0.9 * len(off))] < _MOST_OFF_GRID * period_s else times
