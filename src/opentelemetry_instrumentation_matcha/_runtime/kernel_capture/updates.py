"""The optimizers' steps as they happen. Their spans are numbered later, on the settling task, by the same rule."""

from __future__ import annotations

from collections import deque

from ..._steps.optimizer import Rounds, Update
from ..._steps.tracker import StepTracker

_RECENT_STEPS = 16


class LiveRounds:
    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._rounds = Rounds()
        self._number = self._updates = self._fewest = 0
        self._recent: deque[int] = deque(maxlen=_RECENT_STEPS)  # how many updates each had

    def ended_by(self, entry: Update) -> int | None:
        """The step that an update seems to end, because a recent one had no more. A later one may yet join it."""
        time, _, context = entry
        if time < self._tracker.step_spans_since:
            self._rounds.add(entry)
        if context is None or not (latest := self._rounds.open) or latest.time != time:
            return None
        if latest.number != self._number:
            if self._updates:
                self._recent.append(self._updates)
            self._number, self._fewest, self._updates = latest.number, min(self._recent, default=0), 0
        self._updates += 1
        return self._number if self._updates >= self._fewest else None
