"""Keeps the books for steps that were shed in a flood. Neighbours share a window, as an optimizer's fast steps do."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from .._meter.backlog import MOST_PENDING
from .._meter.devices import Scope
from .._meter.sensor import drain
from .._meter.window import Measurement, Timing
from .._outputs.pipeline import MeasuredSpan
from .._semconv import StepSource

if TYPE_CHECKING:
    from .tracker import StepTracker, StepWindow

_LONGEST_S = 0.1  # of a shared window; power changes little in less


class ShedStep(NamedTuple):
    """What is kept of a step that was shed."""

    source: StepSource
    number: int
    position: int  # among its source's steps, whose numbers may be the job's own
    start: float
    end: float
    timing: Timing
    scope: Scope | None = None
    count_in: Callable[[MeasuredSpan], None] | None = None  # adds it to its session


class ShedSteps:
    """Takes shed steps from any thread, and gives the outputs their count, their energy and their values."""

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._steps: deque[ShedStep] = deque()
        tracker.meter.on_pass.append(self._gather)

    def add(self, step: ShedStep) -> None:
        """Keep a step until the next pass."""
        if len(self._steps) < MOST_PENDING:
            self._steps.append(step)
        else:
            self._tracker.meter.dropped["record"] += 1

    def _gather(self, now: float, flushing: bool) -> None:
        run: list[ShedStep] = []
        for step in sorted(drain(self._steps), key=attrgetter("start")):
            if run and not (_are_neighbours(run[-1], step) and step.end - run[0].start <= _LONGEST_S):
                self._close(run)
                run = []
            run.append(step)
        if run:
            self._close(run)

    def _close(self, steps: Sequence[ShedStep]) -> None:
        tracker, first, last, count = self._tracker, steps[0], steps[-1].number, len(steps)
        end, inside_s = max(step.end for step in steps), sum(max(step.end - step.start, 0.0) for step in steps)

        def publish(window: StepWindow, measurement: Measurement) -> None:
            if end > first.start:  # the time between the steps is left out, as it is when each is measured
                measurement = measurement.part(inside_s / (end - first.start))
            tracker.publish(span := tracker.span_of_steps(window, measurement), window)
            if first.count_in:
                first.count_in(span)

        window = tracker.open_steps(first.source, first.start, last - count, scope=first.scope)
        window.timing, window.activity, window.on_settled = first.timing, None, publish
        tracker.time_steps(window, 1, (end - first.start) / count)
        tracker.add_steps(window, end, last, count, None, is_timed=False)
        tracker.close_steps(window)


def _are_neighbours(earlier: ShedStep, later: ShedStep) -> bool:
    return later.position == earlier.position + 1 and later.scope is earlier.scope
