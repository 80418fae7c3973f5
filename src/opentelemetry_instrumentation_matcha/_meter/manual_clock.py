"""Provides the clock of tests, on which hours pass in seconds."""

from __future__ import annotations

import math
import os
from operator import attrgetter

from .clock import Task, Work
from .pauses import Pauses

# Arbitrary, but far from 0, so that no time passes for an unset one.
_START_S = 1000.0
_START_UNIX_NS = 1_700_000_000 * 10**9


class ManualClock:
    """A clock that moves only in `sleep`, which runs the tasks that fall due on the caller's thread."""

    def __init__(self) -> None:
        self.world = str(os.getpid())
        self.unix_shift_ns = 0
        """Change this to set the wall clock."""
        self._now = _START_S
        self._tasks: list[_ManualTask] = []
        self.pauses = Pauses(self.now, lambda: min((task.due for task in self._tasks), default=math.inf))

    def now(self) -> float:
        return self._now

    def time_ns(self) -> int:
        return _START_UNIX_NS + self.unix_shift_ns + round((self._now - _START_S) * 1e9)

    def cpu_s(self) -> float:
        return 0.0

    def sleep(self, seconds: float, /) -> None:
        until = self._now + seconds
        while (task := min(self._tasks, key=attrgetter("due"), default=None)) and task.due <= until:
            self._now = max(self._now, task.due)
            if not task.run():
                self._tasks.remove(task)
        self._now = max(self._now, until)

    def pause(self, seconds: float) -> None:
        """Let time pass while nothing runs, as in a process that is suspended."""
        self._now += seconds

    def repeat(self, name: str, work: Work) -> Task:
        self._tasks.append(task := _ManualTask(self, work))
        return task


class _ManualTask:
    """A task of the manual clock."""

    def __init__(self, clock: ManualClock, work: Work) -> None:
        self.due = clock.now()
        self._clock = clock
        self._work = work
        self._running = self._stopped = False

    def wake(self) -> None:
        if not self._running:
            self.due = self._clock.now()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def is_current(self) -> bool:
        return self._running

    def run(self) -> bool:
        """Run one pass, and say whether there will be another."""
        self._clock.pauses.note(self.due)
        self.due, self._running = math.inf, True
        try:
            delay = None if self._stopped else self._work()
        finally:
            self._running = False
        self.due = self._clock.now() + max(delay or 0.0, 1e-6)
        return delay is not None
