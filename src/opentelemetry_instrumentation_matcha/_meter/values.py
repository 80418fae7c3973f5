"""The values that a job records, kept until the step that they belong to is settled."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .progress import Progress
from .sensor import drain

TOKENS = "tokens"
"""The one value that adds up within a step. Of any other, the last counts."""
MOST_VALUES = 64

_MOST_WAITING = 100_000
_PATIENCE_S = 10.0  # after which a value can only belong to a step that is still open
_NEW_LOOP: Mapping[str, float] = {}


class Recorded(NamedTuple):
    values: Mapping[str, float]
    time: float
    anchor: float | None  # a moment of its step, or None if it has none


class ValueLog:
    def __init__(self, progress: Progress) -> None:
        self.dropped = 0
        self.tokens = 0
        """All that have been recorded so far."""
        self._progress = progress
        self._new: deque[Recorded] = deque()
        self._led_at = -math.inf
        # The rest belongs to the settling task.
        self._waiting: list[tuple[float, int, Mapping[str, float]]] = []  # a heap
        self._order = itertools.count()
        self._reached: deque[tuple[float, float]] = deque()
        self._overdue: dict[str, float] = {}
        self._taken_until = -math.inf

    def begin_loop(self, now: float) -> None:
        """What is still waiting belongs to none of its steps."""
        self._progress.begin_loop()
        if len(self._new) < _MOST_WAITING:
            self._new.append(Recorded(_NEW_LOOP, now, now))

    def add_to_current_step(self, values: Mapping[str, float], now: float) -> None:
        """A name that was first recorded just after a step's end goes on belonging to the step that has just ended."""
        progress = self._progress
        if progress.own_steps_open:
            self.add(values, now, anchor=now)
            return
        leading = progress.leading_values
        if progress.last_end == -math.inf or any(map(leading.get, values)):
            self._led_at = now
        has_begun = self._led_at > progress.last_end  # the next step, as far as its values show
        if len(leading) <= MOST_VALUES:
            for name in values:
                leading.setdefault(name, has_begun)
        for leads, anchor in ((True, now), (False, progress.last_end)):
            if part := {name: value for name, value in values.items() if leading.get(name, has_begun) is leads}:
                self.add(part, now, anchor)

    def add(self, values: Mapping[str, float], now: float, anchor: float | None) -> None:
        if len(self._new) + len(self._waiting) >= _MOST_WAITING:
            self.dropped += 1
        elif values:
            self.tokens += int(values.get(TOKENS, 0))
            self._new.append(Recorded(values, now, anchor))

    def arrivals(self) -> Iterator[Recorded]:
        """What was recorded since the last call. Those that come too late for their step lose their anchor."""
        for recorded in drain(self._new):
            if recorded.anchor is None or recorded.anchor <= self._taken_until:
                yield recorded._replace(anchor=None)
            else:
                heapq.heappush(self._waiting, (recorded.anchor, next(self._order), recorded.values))
                yield recorded

    def gather_overdue(self, now: float, reached: float) -> None:
        """Keep memory flat in a long step. The GPU has `reached` the boundaries up to that host time."""
        self._reached.append((now, min(now, reached)))
        while self._reached[0][0] <= now - _PATIENCE_S:
            self._gather(self._reached.popleft()[1])

    def take(self, until: float) -> dict[str, float]:
        """The values of the step that ends then."""
        self._taken_until = max(self._taken_until, until)
        self._gather(until)
        taken, self._overdue = self._overdue, {}
        return taken

    def _gather(self, until: float) -> None:
        gathered = self._overdue
        while self._waiting and self._waiting[0][0] <= until:
            if (values := heapq.heappop(self._waiting)[2]) is _NEW_LOOP:
                gathered.clear()
            for name, value in values.items():
                if name == TOKENS:
                    gathered[name] = gathered.get(name, 0) + value
                elif name in gathered or len(gathered) - (TOKENS in gathered) < MOST_VALUES:
                    gathered[name] = value
