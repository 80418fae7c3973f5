"""Decides what to give up when spans come faster than the background tasks can finish them.

Those tasks get only their share of the GIL, so no fixed number of spans is safe. Each times itself, and the backlog is
judged by how long it would take them. As it grows, first spans are measured early and roughly, then the briefest go on
without energy, and then the briefest steps.
"""

from __future__ import annotations

import math
from collections.abc import Sized

from .._energy.timeline import COUNTER_WAIT_S
from .window import Window

MOST_PENDING = 50_000
"""However quick the tasks are, no more windows than this wait, so that memory is bounded."""

_WORK_S = 0.7  # the backlog's proper size; exporting it takes as long again, and the exit has 3 s for both
_LARGE = 1000  # with fewer spans there is no flood, so an ordinary job loses nothing to a busy host or a slow exporter
_LEAST_CAPACITY = 200  # once there is one
_PLAIN_LOAD, _STEP_LOAD = 1.25, 1.5  # multiples of the capacity, beyond which each kind of span is shed
_HOPELESS = 1.5  # times those, beyond which windows that are waiting already are shed too
_SHEDDING_S = 0.1  # at least, so that shed steps come in runs that can share a record
_EARLY_AGE_S = 0.15  # about how long a window waits when it is measured early
# A span this long, or a step this long after the last, is no part of a flood. Only so many of them can be spared.
_BRIEF_S, _SPARED_PER_SECOND, _SPARED_BURST = 0.03, 50, 250
_PACE_SPANS = 500  # the pace follows about this many of the latest


class Pace:
    """How long a task has lately taken over each span, with its waits for the GIL."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def add(self, seconds: float, spans: int) -> None:
        """Note how long some spans took together."""
        if spans:
            self.seconds += (seconds - self.seconds * spans) / (spans + _PACE_SPANS)


class Backlog:
    """The spans that have ended, and that the job's processors have yet to be told of."""

    def __init__(self) -> None:
        self.queues: list[Sized] = []
        """Wherever they wait."""
        # Until they have timed themselves, as on an ordinary server.
        self.measuring, self.telling = Pace(180e-6), Pace(20e-6)
        self.is_crowded = False
        """Whether windows are being measured early, since they cannot all wait for their readings to settle."""
        self._shed_until = {_PLAIN_LOAD: -math.inf, _STEP_LOAD: -math.inf}
        self._last_step_end = self._spared_until = -math.inf

    def __len__(self) -> int:
        return sum(map(len, self.queues))

    @property
    def capacity(self) -> float:
        """How many spans may wait."""
        seconds = max(self.measuring.seconds + self.telling.seconds, _STEP_LOAD * _WORK_S / MOST_PENDING)
        return max(_WORK_S / seconds, _LEAST_CAPACITY if self.is_crowded else _LARGE)

    @property
    def is_large(self) -> bool:
        """Whether there are enough spans for their number to be why any is late."""
        return self.is_crowded or len(self) > _LARGE

    def review(self) -> None:
        """Begin to measure early when the backlog is full, and go on for as long as it would fill again."""
        self.is_crowded = len(self) > self.capacity * (_EARLY_AGE_S / COUNTER_WAIT_S if self.is_crowded else 1.0)

    def refuses(self, window: Window, now: float) -> bool:
        """Say whether a window that has just been closed is to be shed. One that is spared now is so for good."""
        load, since = _load_for(window), window.start
        if window.step_count:
            since, self._last_step_end = min(since, self._last_step_end), window.end
        if window.end - since >= _BRIEF_S and self._spared_until < now + _SPARED_BURST / _SPARED_PER_SECOND:
            self._spared_until = max(self._spared_until, now) + 1 / _SPARED_PER_SECOND
            window.may_be_shed = False
            return False
        if now >= self._shed_until[load] and len(self) > load * self.capacity:
            self._shed_until[load], self.is_crowded = now + _SHEDDING_S, True
        return now < self._shed_until[load]

    def is_hopeless(self, window: Window, waiting: int) -> bool:
        """Say whether so many windows are waiting to be measured that this one should make way."""
        return waiting > _HOPELESS * _load_for(window) * self.capacity


def _load_for(window: Window) -> float:
    return _STEP_LOAD if window.step_count else _PLAIN_LOAD
