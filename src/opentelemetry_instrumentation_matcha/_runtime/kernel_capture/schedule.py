"""Which steps to profile."""

from __future__ import annotations

import math
import statistics
from collections import deque
from typing import NamedTuple

from ..._log import warn_once
from ..._outputs.pipeline import MeasuredSpan
from ..settings import KernelSteps

MOST_WINDOWS = 8
MOST_STEPS = 50
MOST_SECONDS = 30.0
COOL_DOWN_S = 300.0

_ENOUGH_STEPS, _ENOUGH_SECONDS = 3, 1.0
_STEPS_TO_SETTLE = 3
_LEAST_HISTORY, _MOST_HISTORY = 10, 50
_DEVIATIONS = 7  # median absolute ones, or nearly five standard deviations


class Wanted(NamedTuple):
    trigger: str
    steps: range | None = None  # None for the next few

    def is_met(self, number: int, steps: int, seconds: float) -> bool:
        """By a window of `steps` that has reached step `number`."""
        if self.steps and number >= self.steps[-1]:
            return True
        if steps >= MOST_STEPS or seconds >= MOST_SECONDS:
            if self.steps:
                limits = f"{MOST_STEPS} steps or {MOST_SECONDS:.0f} s"
                warn_once("kernel window", f"a window of KERNELS is at most {limits}, so it ends at step {number}")
            return True
        return not self.steps and steps >= _ENOUGH_STEPS and seconds >= _ENOUGH_SECONDS


class Schedule:
    def __init__(self, plan: KernelSteps) -> None:
        self.taken = 0
        self._waiting = [Wanted("step", steps) for steps in plan.ranges]
        self._waiting += [Wanted("step")] if plan.early else []
        self._rise = plan.jump
        self._steps_seen = 0
        self._jumped = False
        self._disturbed_until = self._cool_at = -math.inf
        self._history_j: deque[float] = deque(maxlen=_MOST_HISTORY)

    @property
    def missed_all(self) -> bool:
        return bool(self._waiting and self._steps_seen) and not self.taken

    def due(self, number: int, count: int) -> Wanted | None:
        """At the end of a step: a window that begins within the next two, so that there is one to prepare in."""
        self._steps_seen += 1
        if self.taken >= MOST_WINDOWS:
            return None
        for wanted in self._waiting:
            if wanted.steps and wanted.steps.start - 2 * count <= number < wanted.steps[-1]:
                return wanted
            if not wanted.steps and self._steps_seen >= _STEPS_TO_SETTLE:
                return wanted
        jumped, self._jumped = self._jumped, False
        return Wanted("jump") if jumped else None

    def take(self, wanted: Wanted) -> None:
        self.taken += 1
        self._disturbed_until = math.inf
        if wanted in self._waiting:
            self._waiting.remove(wanted)

    def put_back(self, wanted: Wanted, *, has_steps: bool) -> None:
        """After a window that was cut short, so that another takes the steps that are left."""
        if wanted.steps or not has_steps:
            self._waiting.append(wanted)

    def note_quiet(self, time: float) -> None:
        """Profiling slows steps, which must not pass for a jump."""
        self._disturbed_until = time

    def note_benchmark(self, time: float) -> None:
        """Nor must a benchmark that ran inside one."""
        self._disturbed_until = max(self._disturbed_until, time)

    def note_steps(self, period: MeasuredSpan) -> None:
        """On the settling task."""
        steps, measurement, history = period.steps, period.measurement, self._history_j
        if self._rise is None or not steps or steps.is_warmup or measurement.energy_j is None:
            return
        if measurement.start < self._disturbed_until:
            return
        joules = measurement.energy_j / steps.count
        if len(history) >= _LEAST_HISTORY and measurement.end >= self._cool_at and self._is_jump(joules, self._rise):
            self._jumped, self._cool_at = True, measurement.end + COOL_DOWN_S
        history.append(joules)

    def _is_jump(self, joules: float, rise: float) -> bool:
        usual = statistics.median(self._history_j)
        if joules <= usual * (1 + rise):
            return False
        return joules - usual > _DEVIATIONS * statistics.median(abs(earlier - usual) for earlier in self._history_j)
