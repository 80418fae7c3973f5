"""The round rule: a step is one round of optimizer updates, and an optimizer that updates again begins the next."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from opentelemetry.context import Context

from .._meter.progress import Progress
from .updates import INTERRUPTION, Entry, UpdateLog

_QUIET_S = 2.0  # a round that no optimizer has joined for this long is over
_MOST_OPTIMIZERS = 100_000  # one for each parameter is common


class Boundary(NamedTuple):
    """The end of a step: the last update of its round."""

    number: int
    time: float
    context: Context


class Interruption(NamedTuple):
    """The step after this begins afresh."""

    time: float


class Rounds:
    def __init__(self, log: UpdateLog, progress: Progress) -> None:
        self.first_built_at: float | None = None
        self.open: Boundary | None = None  # the current round so far, unless it has been given out
        self._log = log
        self._progress = progress
        self._read = 0
        self._number = 0
        self._is_fresh = True
        self._round: set[int] = set()  # the optimizers whose next update begins a step

    def boundaries(self, now: float, *, flushing: bool, until: float = math.inf) -> Iterator[Boundary | Interruption]:
        """The steps that have ended since the last call. Any that end after `until` are left for a later one."""
        for time, optimizer, context in self._entries(until):
            if optimizer == INTERRUPTION:
                yield from self._interrupt(time)
                continue
            if context is None:
                # A new optimizer, as for the next trial of a search, has no part in a round that began without it.
                if self._is_fresh:
                    self.first_built_at = self.first_built_at or time
            elif self._is_fresh or optimizer in self._round:
                if self.open:
                    yield self.open
                self._number, self._is_fresh = self._number + 1, False
                self._round.clear()
                self.open = Boundary(self._number, time, context)
            elif self.open:
                self.open = Boundary(self.open.number, time, context)
            if len(self._round) < _MOST_OPTIMIZERS:
                self._round.add(optimizer)
        if self.open and self.open.time <= until and (flushing or now - self.open.time >= _QUIET_S):
            last, self.open = self.open, None
            yield last

    def _interrupt(self, time: float) -> Iterator[Boundary | Interruption]:
        if self.open:
            yield self.open
        self.open, self.first_built_at, self._is_fresh = None, None, True
        yield Interruption(time)

    def _entries(self, until: float) -> Iterator[Entry]:
        count, entries = self._log.count, self._log.entries
        if (missed := count - self._read - len(entries)) > 0:  # we were held up, and the log overflowed
            self._read += missed
            self._number += missed // max(1, len(self._round))
        for _ in range(len(entries)):
            if self.open and self.open.time > until:
                return
            self._read += 1
            if (entry := entries.popleft())[0] < self._progress.step_spans_since:
                yield entry
