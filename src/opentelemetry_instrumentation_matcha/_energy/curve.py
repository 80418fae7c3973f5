"""Functions of time: a power curve with its integral, and a set of periods."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator

Piece = tuple[float, float, float]
"""A start, an end, and the watts between them."""


class Curve:
    """Piecewise-constant power that grows at its end and is forgotten at its start."""

    def __init__(self, start: float) -> None:
        self._times = [start]
        self._joules = [0.0]  # the integral up to each time
        self._watts: list[float] = []  # from each time to the next

    @property
    def start(self) -> float:
        return self._times[0]

    @property
    def end(self) -> float:
        return self._times[-1]

    def extend(self, until: float, watts: float) -> None:
        """Continue at `watts` up to `until`. The past never changes."""
        times, joules = self._times, self._joules
        if until <= times[-1]:
            return
        if self._watts and self._watts[-1] == watts:
            del times[-1], joules[-1]
        else:
            self._watts.append(watts)
        joules.append(joules[-1] + watts * (until - times[-1]))
        times.append(until)

    def joules_at(self, time: float) -> float:
        """The integral up to `time`, level beyond either end. It never falls."""
        i = bisect_right(self._times, time) - 1
        if i < 0:
            return self._joules[0]
        if i == len(self._watts):
            return self._joules[-1]
        return self._joules[i] + self._watts[i] * (time - self._times[i])

    def joules(self, start: float, end: float) -> float:
        return self.joules_at(end) - self.joules_at(start)

    def peak_w(self, start: float, end: float) -> float:
        watts = self._watts_within(start, end)
        return max(watts) if watts else 0.0

    def range_w(self, start: float, end: float) -> float:
        watts = self._watts_within(start, end)
        return max(watts) - min(watts) if watts else 0.0

    def deviation_w(self, start: float, end: float) -> float:
        """The standard deviation of power over a period."""
        mean = self.joules(start, end) / (end - start)
        squares = sum((watts - mean) ** 2 * (b - a) for a, b, watts in self.pieces(start, end))
        return math.sqrt(squares / (end - start))

    def pieces(self, start: float, end: float) -> Iterator[Piece]:
        """Each stretch of constant power within a period."""
        times = self._times
        first, watts = bisect_right(times, start) or 1, self._watts_within(start, end)
        if not watts:
            return iter(())
        edges = times[first - 1 : first + len(watts)]
        edges[0], edges[-1] = max(start, edges[0]), min(end, edges[-1])
        return zip(edges, edges[1:], watts, strict=False)

    def forget(self, before: float) -> None:
        count = min(bisect_right(self._times, before), len(self._watts)) - 1
        if count > 0:
            del self._times[:count], self._joules[:count], self._watts[:count]

    def _watts_within(self, start: float, end: float) -> list[float]:
        return self._watts[(bisect_right(self._times, start) or 1) - 1 : bisect_left(self._times, end)]


class Periods:
    """The most recent of a series of disjoint periods, added in order."""

    def __init__(self) -> None:
        self._periods: deque[tuple[float, float]] = deque(maxlen=256)

    def add(self, start: float, end: float) -> None:
        if self._periods and self._periods[-1][1] >= start:
            start = self._periods.pop()[0]
        self._periods.append((start, end))

    def touching(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """The whole of each period that overlaps the given one, latest first."""
        for a, b in reversed(self._periods):
            if b <= start:
                return
            if a < end:
                yield a, b

    def overlap_s(self, start: float, end: float) -> float:
        if not self._periods or self._periods[-1][1] <= start:
            return 0.0
        return sum(min(b, end) - max(a, start) for a, b in self.touching(start, end))
