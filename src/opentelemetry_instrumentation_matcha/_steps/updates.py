"""The training thread's whole share of the work: noting when each optimizer was built or updated."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from opentelemetry.context import Context, get_current

from .._meter.meter import Meter
from .._meter.progress import Progress

Entry = tuple[float, int, Context | None]
"""The time, the optimizer's id, and the job's current context, or None if the optimizer was only built."""
INTERRUPTION = 0
"""In place of an id: another source of steps has taken over, or has handed back."""

_MOST_ENTRIES = 100_000
_LOOK_INTERVAL_S = 1.0


class UpdateLog:
    def __init__(self, meter: Meter, progress: Progress) -> None:
        self.entries: deque[Entry] = deque(maxlen=_MOST_ENTRIES)
        self.count = 0  # shows the reader how many it has missed
        self.listener: Callable[[float | None], None] | None = None
        """Told the time of each update, and None for each new optimizer, even while muted."""
        self._meter = meter
        self._progress = progress
        self._now, self._mark = meter.clock.now, meter.boundaries.mark
        self._look_due = -math.inf
        self._mutes = 0

    def mute(self) -> None:
        self._mutes += 1
        self._note(INTERRUPTION)

    def unmute(self) -> None:
        self._mutes -= 1
        self._note(INTERRUPTION)

    def built(self, optimizer: object) -> None:
        if self.listener:
            self.listener(None)
        if not self._mutes:
            self._progress.begin_loop()
            self._note(id(optimizer))

    def updated(self, optimizer: object) -> None:
        now = ((self.listener or not self._mutes) and self._mark(is_step=True)) or self._now()
        if self.listener:
            self.listener(now)
        if not self._mutes:
            self.entries.append(entry := (now, id(optimizer), get_current()))
            self.count += 1
            if self._progress.listener:
                self._progress.listener.optimizer_noted(entry)
            if now < self._progress.step_spans_since:
                self._progress.last_end = now
        if now >= self._look_due:
            self._look_due = now + _LOOK_INTERVAL_S
            self._progress.has_stepped = True
            self._meter.roster.torch.look_at_optimizer(optimizer, now)
            self._meter.start()

    def _note(self, optimizer_id: int) -> None:
        self.entries.append(entry := (self._now(), optimizer_id, None))
        self.count += 1
        if self._progress.listener:
            self._progress.listener.optimizer_noted(entry)
