"""Notices when the whole process has not run, so that nothing else is blamed for that time.

A scheduler's suspend, a frozen cgroup, a debugger and a long hold of the GIL all look alike from inside: a thread of
ours wakes long after it was due to. A thread that is stuck in a driver is not asleep, and so is never taken for one.
"""

from __future__ import annotations

import math
from collections.abc import Callable

_SHORTEST_S = 0.5  # a busy host or job can keep a thread waiting for less
_COUNTED_S = 0.1  # of each, as time that ran, so that a bounded wait ends even if pauses never do
_MOST_KEPT = 256  # bounds memory


class Pauses:
    """The latest periods in which the process did not run. Any thread may use it, and none waits.

    Args:
        now: Gives the monotonic time.
        next_due: Gives the earliest time at which a sleeping task is due. After a pause, whoever asks first may be
            running before that task is.
    """

    def __init__(self, now: Callable[[], float], next_due: Callable[[], float]) -> None:
        self._now = now
        self._next_due = next_due
        self._periods: tuple[tuple[float, float], ...] = ((-math.inf, -math.inf),)  # the latest first

    def note(self, due: float) -> None:
        """Note that something which was due at a time has not run until now."""
        now, periods = self._now(), self._periods
        if now - (start := max(due, periods[0][1])) > _SHORTEST_S:
            self._periods = ((start + _COUNTED_S, now), *periods[:_MOST_KEPT])

    def ago(self, seconds: float, now: float, *, least_run_s: float = 0.0) -> float:
        """Return the time from which the process has run for `seconds`, in stretches of at least `least_run_s`."""
        self.note(self._next_due())
        time, next_start = now - seconds, math.inf
        for start, resumed in self._periods:
            end = next_start if next_start - resumed < least_run_s else resumed
            if end <= time:
                break
            time -= max(min(end, now) - start, 0.0)
            next_start = start
        return time

    def within(self, start: float, end: float) -> float:
        """Return for how much of a period the process did not run."""
        self.note(self._next_due())
        seconds = 0.0
        for a, b in self._periods:
            if b <= start:
                break
            seconds += max(min(b, end) - max(a, start), 0.0)
        return seconds
