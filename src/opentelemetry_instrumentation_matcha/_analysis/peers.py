"""How the monitor and the report compare GPUs that should be doing the same work, so that they name the same ones."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

IDLE_UTILIZATION = 0.05
_STRAGGLING = 0.15  # sensors differ by up to a tenth from board to board


def median_gpu(figures: Iterable[float | None]) -> float | None:
    """The higher of two middle ones, so that of two GPUs only one is off."""
    known = [figure for figure in figures if figure is not None]
    return (statistics.median_high(known) or None) if len(known) > 1 else None


def straggles(deviation: float | None) -> bool:
    """A GPU that is slowed or starved draws less than the others, and one that they all wait for draws more."""
    return abs(deviation or 0.0) >= _STRAGGLING
