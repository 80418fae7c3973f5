"""Phases wait here for the step that holds them, which is settled after they are."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .._meter.period import PhaseName, PhaseUse
from .._meter.window import Measurement

MOST_PHASE_NAMES = 32
OTHER_PHASES = "other"

_MOST_WAITING = 10_000
_LONGEST_NAME = 256
_ROUNDING_S = 1e-6
_SAVED_S = 10.0  # a long step with many passes may use this much of the span rate


class _Waiting(NamedTuple):
    start: float
    end: float
    name: str
    watts: float
    error_w: float


class PhaseShares:
    """Each step's energy by phase. The outermost phase counts, so that nothing counts twice."""

    def __init__(self) -> None:
        self.dropped = 0
        self._names: set[str] = set()
        self._waiting: list[_Waiting] = []

    def add(self, name: object, measurement: Measurement) -> None:
        start, end, waiting = measurement.start, measurement.end, self._waiting
        if not measurement.avg_power_w:
            return
        while waiting and start <= waiting[-1].start and waiting[-1].end <= end:  # a child, settled before its parent
            waiting.pop()
        if len(waiting) >= _MOST_WAITING:
            self.dropped += 1
        else:
            error_w = (measurement.error_j or 0.0) / (end - start)
            waiting.append(_Waiting(start, end, str(name)[:_LONGEST_NAME], measurement.avg_power_w, error_w))

    def take(self, step: Measurement) -> list[PhaseUse]:
        if not self._waiting:
            return []
        waiting, counted_until = sorted(self._waiting, key=lambda phase: (phase.start, -phase.end)), step.start
        uses: dict[str, PhaseUse] = {}
        self._waiting = [phase for phase in waiting if phase.start >= step.end]
        for start, end, name, watts, error_w in waiting:
            if (seconds := min(end, step.end) - max(start, counted_until)) > _ROUNDING_S:
                counted_until = min(end, step.end)
                use = PhaseUse(self._bounded(name), watts * seconds, error_w * seconds, seconds, 1)
                uses[use.name] = uses[use.name].plus(use) if use.name in uses else use
        return list(uses.values())

    def _bounded(self, name: str) -> str:
        if len(self._names) < MOST_PHASE_NAMES:
            self._names.add(name)
        return name if name in self._names else OTHER_PHASES


class AutomaticPhases:
    """They share the span rate with the steps, which come first. A step has all of its phases as spans, or none."""

    def __init__(self, most_per_second: float) -> None:
        self._per_second = self._left = most_per_second
        self._counted_at = math.inf
        self.dropped = 0
        self._waiting: deque[tuple[PhaseName, Measurement]] = deque(maxlen=_MOST_WAITING)

    def add(self, name: PhaseName, measurement: Measurement) -> None:
        self.dropped += len(self._waiting) == _MOST_WAITING
        self._waiting.append((name, measurement))

    def take(
        self, step: Measurement, measure: Callable[[float, float], Measurement]
    ) -> list[tuple[PhaseName, Measurement]]:
        """Those of a step, cut to it and measured on its GPUs."""
        waiting, phases, gpus = self._waiting, [], [gpu.identity for gpu in step.gpus]
        while waiting and waiting[0][1].start < step.end:
            name, phase = waiting.popleft()
            start, end = max(phase.start, step.start), min(phase.end, step.end)
            if end - start > _ROUNDING_S:
                fits = (start, end) == (phase.start, phase.end) and [gpu.identity for gpu in phase.gpus] == gpus
                phases.append((name, phase if fits else measure(start, end)))
        return phases

    def allowed(
        self, phases: list[tuple[PhaseName, Measurement]], step: Measurement, steps: int
    ) -> list[tuple[PhaseName, Measurement]]:
        """Those that get spans. Where steps share a span, only the last step's do."""
        since, self._counted_at = min(self._counted_at, step.end), step.end
        self._left = min(self._left + self._per_second * (step.end - since), _SAVED_S * self._per_second)
        self._left = max(self._left - 1, 0.0)
        phases = phases[len(phases) - math.ceil(len(phases) / steps) :]
        if len(phases) > self._left:
            return []
        self._left -= len(phases)
        return phases
