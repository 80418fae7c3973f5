"""Compares GPUs that should be doing the same work, so that the monitor and the report name the same ones."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

IDLE_UTILIZATION = 0.05  # above 0, so that a stray kernel does not make a GPU busy
_STRAGGLING = 0.15  # sensors differ by up to a tenth from board to board


def median_gpu(figures: Iterable[float | None]) -> float | None:
    """Returns the median of two or more GPUs' figures: the higher in the middle, so that of two only one is off."""
    known = [figure for figure in figures if figure is not None]
    return (statistics.median_high(known) or None) if len(known) > 1 else None


def straggles(deviation: float | None) -> bool:
    """Tells whether a GPU's power is far enough from the median, in either direction, to call it a straggler.

    A GPU that is slowed or starved draws less than the others, and one that they all wait for draws more.
    """
    return abs(deviation or 0.0) >= _STRAGGLING
