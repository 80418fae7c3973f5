"""What timing by the host's clock can cost, when the GPU runs behind by an unknown amount."""

from __future__ import annotations

from bisect import bisect_left
from operator import itemgetter
from typing import NamedTuple, Protocol

_NEIGHBOURS = 20  # on each side: the range of 40 values holds another 19 times in 20
_MOST_STEPS = 4096  # bounds memory
_LAG_WITHOUT_STEPS_S = 1.0  # a guess, for a job that has shown no step to go by


class PowerHistory(Protocol):
    """Whatever knows a device's past power."""

    def mean_power_w(self, start: float, end: float) -> float | None:
        """Return the mean power over as much of a period as is known."""


class _StepTime(NamedTuple):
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
