"""A run that the job has opened in a tracker: what each tracker's module implements, and whom its hooks tell."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from .figures import Point


class Ending(enum.Enum):
    """Why a run gets no more figures."""

    FINISHED = enum.auto()  # the job closed it, or is exiting
    INTERRUPTED = enum.auto()  # by an error or a signal, so it may be resumed
    STILL_OPEN = enum.auto()  # we have stopped measuring for it, and the job may go on using it


class JobRun:
    """A subclass writes to one run. Only the tracker's own task calls `write` and `end`, so they may be slow."""

    parent: Hashable = None
    """The key of the run that it is nested in, whose totals include it."""

    def write(self, points: Sequence[Point]) -> None:
        """Log the figures of some steps."""
        raise NotImplementedError

    def end(self, totals: Point, ending: Ending) -> None:
        """Log the totals, which are the last figures."""
        self.write([totals])


class Activity:
    """What the job has done with a run, for choosing among several that are open."""

    def __init__(self, run: JobRun, opened_at: float) -> None:
        self.run = run
        self.opened_at = opened_at
        self.used_at = -math.inf  # when the job last logged to it, or took its first step in it
        self.logs = 0


Choice = Callable[[Sequence[Activity], Activity | None], Activity | None]
"""Picks the run for a step, given those that were open then, in order, and the one that got the last step."""


class JobRuns(Protocol):
    """What a tracker's hooks tell of the job's runs, on the job's threads. A key is whatever names a run."""

    choose: Choice

    def find(self, key: Hashable) -> JobRun | None:
        """Return a run that the job has not closed."""

    def keys(self) -> list[Hashable]:
        """List the runs that the job has not closed."""

    def opened(self, key: Hashable, run: JobRun) -> None:
        """Take a run that the job has opened, unless it is known."""

    def logged(self, key: Hashable, names: Collection[str], step: object) -> None:
        """Note that the job logs some values to a run."""

    def closing(self, key: Hashable, ending: Ending = Ending.FINISHED) -> None:
        """Give a run its last steps and its totals, and wait briefly for that."""

    def is_own_call(self) -> bool:
        """Say whether it is we who are calling the tracker."""
