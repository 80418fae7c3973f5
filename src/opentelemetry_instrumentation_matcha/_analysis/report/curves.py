"""Holds long series, and makes them short enough to draw."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Curve(NamedTuple):
    """A series of points."""

    x: Sequence[float]  # rising
    y: Sequence[float]

    def thinned(self, points: int) -> Curve:
        """Keeps its ends, and the lowest and highest point of each batch between them, so that no spike is lost."""
        if len(self.y) <= points:
            return self
        kept = {0, len(self.y) - 1}
        for start, end in batches(len(self.y), max(1, points // 2 - 1)):
            values = self.y[start:end]
            kept.update((start + values.index(min(values)), start + values.index(max(values))))
        rows = sorted(kept)
        return Curve([self.x[row] for row in rows], [self.y[row] for row in rows])

    def averaged(self, points: int) -> Curve:
        """Replaces each of so many batches of its points by their mean."""
        bounds = list(batches(len(self.y), points))
        return Curve(
            [self.x[(start + end) // 2] for start, end in bounds],
            [sum(y / (end - start) for y in self.y[start:end]) for start, end in bounds],
        )

    def at(self, x: float) -> float:
        """Returns its value at `x`: interpolated between its points, and level beyond its ends."""
        after = bisect.bisect_right(self.x, x)
        if after in (0, len(self.x)):
            return self.y[max(0, after - 1)]
        share = (x - self.x[after - 1]) / (self.x[after] - self.x[after - 1])
        return (1 - share) * self.y[after - 1] + share * self.y[after]


def batches(length: int, most: int) -> Iterator[tuple[int, int]]:
    """Yields the bounds of consecutive batches that are nearly equal, and not empty."""
    count = min(length, most)
    return itertools.pairwise(length * batch // max(1, count) for batch in range(count + 1))


def windows_of(start: float, end: float, count: int) -> list[tuple[float, float]]:
    """Cuts a stretch of time into so many equal windows."""
    return list(itertools.pairwise(start + (end - start) * edge / max(1, count) for edge in range(count + 1)))
