"""Makes the calls to one tracker, in batches and on a task of its own, so that a slow one holds up nothing else."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..._log import warn_once
from ..._meter.clock import Task
from ..._meter.meter import Meter, wait_while_progressing
from .figures import Point
from .job_run import Ending, JobRun

_INTERVAL_S = 2.0  # between batches, so that the calls do not grow with the rate of steps
_MOST_QUEUED = 10_000  # over three minutes of steps, at the most spans that automatic steps get by default
_WAIT_S = 0.8  # when a run closes; it comes out of the 3 s that we may add to the exit


class _Queued(NamedTuple):
    """Figures on their way to a run."""

    run: JobRun
    point: Point
    ending: Ending = Ending.STILL_OPEN  # of totals


class Writer:
    """The bounded queue of one tracker, and the task that empties it."""

    def __init__(self, name: str, meter: Meter) -> None:
        self._name = name
        self._meter = meter
        self._points: deque[_Queued] = deque()
        self._totals: deque[_Queued] = deque()  # apart, so that no backlog of steps costs a run its totals
        self._task: Task | None = None
        self._busy_since = math.inf
        self._writing = 0  # how many have left the queues, and are not yet in the tracker
        meter.dropped["tracker"] = 0

    def start(self) -> None:
        """Start the task, unless it is running."""
        self._task = self._task or self._meter.clock.repeat(self._name, self._write)

    def is_calling(self) -> bool:
        """Say whether the caller is inside one of its calls."""
        return bool(self._task and self._task.is_current())

    def add(self, run: JobRun, point: Point) -> None:
        """Queue the figures of a step."""
        self._queue(self._points, _Queued(run, point))

    def add_totals(self, run: JobRun, totals: Point, ending: Ending) -> None:
        """Queue a run's totals, and write them at once, after its steps."""
        self._queue(self._totals, _Queued(run, totals, ending))
        if self._task:
            self._task.wake()

    def wait(self, *, since: float) -> None:
        """Wait briefly for all that is queued. A call that has already taken that long is not waited for again."""
        if self._task:
            self._task.wake()
            since = min(since, self._busy_since)
            wait_while_progressing(self._meter.clock, self._is_idle, stall_s=_WAIT_S, since=since)

    def stop(self) -> None:
        """Give up on whatever is left."""
        if self._task:
            self._task.stop()
        if left := len(self._points) + len(self._totals) + self._writing:
            self._drop(left, "did not take the last figures in time")

    def _is_idle(self) -> bool:
        return not (self._points or self._totals) and self._busy_since == math.inf

    def _queue(self, queue: deque[_Queued], queued: _Queued) -> None:
        if len(queue) < _MOST_QUEUED:
            queue.append(queued)
        else:
            self._drop(1, "takes figures more slowly than they come")

    def _write(self) -> float:
        self._busy_since = self._meter.clock.now()
        totals = [self._totals.popleft() for _ in range(len(self._totals))]  # first, so that all their steps are taken
        points = [self._points.popleft() for _ in range(len(self._points))]
        self._writing = len(totals) + len(points)
        for run, group in itertools.groupby(points, operator.attrgetter("run")):
            batch = [queued.point for queued in group]
            self._call(functools.partial(run.write, batch), len(batch))
        for run, point, ending in totals:
            self._call(functools.partial(run.end, point, ending), 1)
        self._busy_since = math.inf
        return _INTERVAL_S

    def _call(self, call: Callable[[], None], count: int) -> None:
        try:
            call()
        except Exception as error:  # noqa: BLE001
            self._drop(count, f"refused figures ({type(error).__name__}: {error!s:.200})")
        self._writing -= count

    def _drop(self, count: int, why: str) -> None:
        self._meter.dropped["tracker"] += count
        warn_once(f"tracker {self._name}", f"{self._name} {why}, so some are missing there; matcha.dropped counts them")
