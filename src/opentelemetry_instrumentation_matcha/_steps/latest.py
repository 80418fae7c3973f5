"""The number of the job's latest step, known on the training thread and so seconds before the step is measured."""

from __future__ import annotations

from .optimizer import OptimizerSteps, Rounds, Update
from .tracker import StepTracker


class LatestStep:
    """Follows the steps of every source, from when the meter starts."""

    def __init__(self, tracker: StepTracker, optimizer: OptimizerSteps) -> None:
        self._tracker = tracker
        self._optimizer = optimizer
        self._rounds = Rounds()
        self._last = 0
        tracker.meter.on_start.append(self._follow)

    def number(self) -> int:
        """Return that of the job's own step if one is open, or else of the step that ended last."""
        return self._last + (self._tracker.values.open_steps > 0)

    def step_ended(self, start: float, end: float, number: int, count: int) -> None:
        """Take `count` steps, of which the last has a number."""
        self._last = number

    def optimizer_updated(self, update: Update) -> None:
        """Take an entry of the optimizer's log."""
        self._rounds.add(update)
        if self._rounds.open:
            self._last = self._rounds.open.number

    def _follow(self) -> None:
        self._rounds = self._optimizer.rounds_so_far()
        self._tracker.followers.append(self)
