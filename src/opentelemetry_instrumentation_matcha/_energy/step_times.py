"""What timing by the host's clock can cost, when the GPU runs behind by an unknown amount.

A step's window then holds other steps' work, so its own could have taken as long or as short as any step near it.
A span inside a step could hold none of its work, or all of the step's.
"""

from __future__ import annotations

from bisect import bisect_left

from .timeline import Timeline

_NEIGHBOURS = 20  # on each side: the range of 40 values holds another 19 times in 20
_MOST_STEPS = 4096
_LAG_WITHOUT_STEPS_S = 1.0


class StepTimes:
    """How long the latest steps took."""

    def __init__(self) -> None:
        self._starts: list[float] = []
        self._lengths_s: list[float] = []
        self._periods_s: list[float] = []  # until the next step began, since the host may wait between the two
        self._last_count = 1

    def add(self, start: float, end: float, count: int) -> None:
        starts = self._starts
        if starts and start < starts[-1]:
            return
        if starts:
            self._periods_s[-1] = max(self._periods_s[-1], (start - starts[-1]) / self._last_count)
        starts.append(start)
        self._lengths_s.append((end - start) / count)
        self._periods_s.append(self._lengths_s[-1])
        self._last_count = count
        if len(starts) > 2 * _MOST_STEPS:
            del starts[:_MOST_STEPS], self._lengths_s[:_MOST_STEPS], self._periods_s[:_MOST_STEPS]

    def host_clock_error_j(self, timeline: Timeline, start: float, end: float, joules: float, steps: int) -> float:
        """How far a window's `joules` may be from those of its own work. It holds some steps, or none."""
        position = bisect_left(self._starts, start)
        first = max(0, min(position - _NEIGHBOURS, len(self._starts) - 2 * _NEIGHBOURS))
        near = slice(first, first + 2 * _NEIGHBOURS + 1)
        lengths_s, periods_s, seconds = self._lengths_s[near], self._periods_s[near], end - start
        longest_s = max(periods_s, default=_LAG_WITHOUT_STEPS_S)
        margin_s = longest_s / max(len(periods_s), 1)  # a few steps say little of how much steps differ
        beside_w = timeline.mean_power_w(start - longest_s, start), timeline.mean_power_w(end, end + longest_s)
        watts = [joules / seconds, *filter(None, beside_w)]
        if not steps:
            return (longest_s + margin_s * bool(periods_s)) * max(watts)
        most_j = steps * (longest_s + margin_s) * max(watts)
        least_j = steps * max(min(lengths_s, default=0.0) - margin_s, 0.0) * min(watts)
        return max(most_j - joules, joules - least_j)
