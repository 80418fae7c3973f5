"""Keeps the books for steps that were shed in a flood. Neighbours share a window, as an optimizer's fast steps do."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._meter.backlog import MOST_PENDING
from .._meter.devices import Scope
from .._meter.sensor import drain
from .._meter.window import Measurement, Timing, Window
from .._semconv import StepSource

if TYPE_CHECKING:
    from .tracker import StepTracker, StepWindow

_LONGEST_S = 0.1  # of a shared window; power changes little in less


class _Step(NamedTuple):
    """What is kept of a shed step."""

    number: int
    start: float
    end: float
    timing: Timing
    scope: Scope | None
    source: StepSource


class ShedSteps:
    """Takes shed steps from any thread, and gives the outputs their count, their energy and their values."""

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._steps: deque[_Step] = deque()
        tracker.meter.on_pass.append(self._gather)

    def add(self, window: Window, number: int, source: StepSource) -> None:
        """Take the window of one step."""
        if len(self._steps) < MOST_PENDING:
            self._steps.append(_Step(number, window.start, window.end, window.timing, window.scope, source))
        else:
            self._tracker.meter.dropped["record"] += 1

    def _gather(self, now: float, flushing: bool) -> None:
        run: list[_Step] = []
        for step in sorted(drain(self._steps), key=lambda step: step.start):
            if run and (step.number != run[-1].number + 1 or step.end - run[0].start > _LONGEST_S):
                self._close(run)
                run = []
            run.append(step)
        if run:
            self._close(run)

    def _close(self, steps: Sequence[_Step]) -> None:
        tracker, first, last = self._tracker, steps[0], max(step.number for step in steps)
        end, inside_s = max(step.end for step in steps), sum(max(step.end - step.start, 0.0) for step in steps)

        def publish(window: StepWindow, measurement: Measurement) -> None:
            """The time between the steps is left out, as it is when each is measured."""
            tracker.publish_steps(window, measurement.part(inside_s / (end - first.start)) if inside_s else measurement)

        window = tracker.open_steps(first.source, first.start, last - len(steps), scope=first.scope)
        window.timing, window.activity, window.on_settled = first.timing, None, publish
        tracker.time_steps(window, 1, (end - first.start) / len(steps))
        tracker.add_steps(window, end, last, len(steps), None, is_timed=False)
        tracker.close_steps(window)
