"""Where this process's steps come from, and how far they have got.

One source counts at a time: the job's own steps (spans or a session's), else a framework's, else the optimizer's.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left
from typing import Any, Protocol

from .._semconv import StepSource as StepSource  # MOVED

_HISTORY_S = 10.0


class OpenStep(Protocol):
    def holds(self, time: float) -> bool:
        """Whether it is a step still, or was until `time`."""


class StepListener(Protocol):
    """Called on the training thread. It must not raise."""

    def step_ended(self, time: float, number: int, count: int = 1) -> None: ...

    def optimizer_noted(self, entry: tuple[float, int, Any]) -> None: ...


class Progress:
    def __init__(self) -> None:
        self.listener: StepListener | None = None
        self.has_stepped = self.has_session = self.in_session_step = False
        self.is_paused = False
        """While a benchmark runs, nothing is a step and no value is recorded."""
        self.step_spans_since = math.inf
        self.own_step_began = -math.inf
        """When the job last began a step of its own."""
        self.own_steps_open = 0
        self.framework_step: OpenStep | None = None
        self.last_end = -math.inf
        """Of the latest step in the current loop, from any source."""
        self.leading_values: dict[str, bool] = {}
        """For each name, whether the loop records it before the end of its step."""
        self._span_numbers = itertools.count(1)
        # Of the optimizer's steps, for the settling task alone:
        self._boundaries: list[float] = []
        self._reached = -math.inf

    def begin_loop(self) -> None:
        self.last_end, self.leading_values = -math.inf, {}

    def begin_own_step(self, time: float) -> None:
        self.has_stepped, self.own_step_began = True, time
        self.own_steps_open += 1

    def end_own_step(self, time: float) -> None:
        self.own_steps_open, self.last_end = max(0, self.own_steps_open - 1), time

    def begin_step_span(self, time: float) -> int:
        """Returns the step's number."""
        self.begin_own_step(time)
        if (number := next(self._span_numbers)) == 1:
            self.step_spans_since = time
        return number

    def add_boundary(self, time: float) -> None:
        times = self._boundaries
        times.append(time)
        if len(times) > 4 and times[len(times) // 2] < time - _HISTORY_S:
            del times[: len(times) // 2 - 1]

    def reach(self, time: float) -> None:
        """Note an update in a step that is not yet known to be over."""
        self._reached = time

    def is_inside_automatic_step(self, start: float, end: float) -> bool:
        """Whether a period lies between two boundaries, or after one with another to be expected."""
        times = self._boundaries
        following = bisect_left(times, end - 1e-6)
        if not following or times[following - 1] > start + 1e-6 or end > self.step_spans_since:
            return False
        if following < len(times) or self._reached > end:
            return True
        return following > 1 and end - times[-1] < 1.5 * (times[-1] - times[-2])
