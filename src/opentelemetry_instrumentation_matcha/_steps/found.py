"""The steps that a session does not mark, but finds: those of an optimizer, a framework or the job's spans."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from .._meter.window import Timing, Window
from .._outputs.pipeline import MeasuredSpan, Steps
from .counts import Tally
from .optimizer import Rounds, Update
from .session import EndedStep, Measuring


class _Step(NamedTuple):
    """A step by the host's clock."""

    start: float
    end: float
    number: int
    size: int  # more than 1 if a framework reported several at once
    before: Tally
    after: Tally


class FoundSteps:
    """Counts steps as they end, on the training thread, so that the job need not wait seconds for their spans.

    Args:
        rounds: The optimizer's rounds so far, which it carries on.
    """

    def __init__(self, how: Measuring, began: float, rounds: Rounds) -> None:
        self.count = 0
        self._how = how
        self._began = self._boundary = began
        self._rounds = rounds
        self._tally = how.tracker.counts.tally
        self._last: _Step | None = None
        self._latest: EndedStep | None = None  # made only on request
        self._unsettled: weakref.WeakValueDictionary[int, EndedStep] = weakref.WeakValueDictionary()
        self._last_settled: tuple[MeasuredSpan, Steps] | None = None

    def step_ended(self, start: float, end: float, number: int, count: int) -> None:
        """Take `count` steps, of which the last has a number."""
        before = self._last.before if self._last and not count else self._tally
        self._tally = self._how.tracker.counts.tally
        self._last, self._latest = _Step(max(start, self._began), end, number, count, before, self._tally), None
        self.count += count

    def optimizer_updated(self, update: Update) -> None:
        """Take an entry of the optimizer's log. A step counts from its first update, and ends at its last."""
        before = self._rounds.open
        self._rounds.add(update)
        if (after := self._rounds.open) and after is not before:
            if not (before and before.number == after.number):
                self.step_ended(self._boundary, after.time, after.number, 1)
            elif self._last:
                self.step_ended(self._last.start, after.time, after.number, 0)
        self._boundary = update[0]

    def latest(self) -> EndedStep | None:
        """Return the step that ended last."""
        if (last := self._last) and not self._latest:
            window = Window(last.start, Timing.MARKED, self._how.scope)
            window.end, window.step_count = last.end, max(last.size, 1)
            work = last.after.since(last.before)
            self._latest = self._unsettled[last.number] = EndedStep(self._how, window, last.number, work)
            if self._last_settled:
                self._settle(*self._last_settled)
        return self._latest

    def settle(self, span: MeasuredSpan, steps: Steps) -> None:
        """Give a span's figures to those of its steps that have been asked for."""
        self._last_settled = span, steps
        self._settle(span, steps)

    def _settle(self, span: MeasuredSpan, steps: Steps) -> None:
        for number in range(steps.last - steps.count + 1, steps.last + 1) if self._unsettled else ():
            step = self._unsettled.get(number)
            if step and step.start <= span.measurement.end:  # or the number is an earlier loop's
                step.settle(span.measurement, steps.count, steps.work)
                self._unsettled.pop(number, None)
