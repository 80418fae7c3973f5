"""Turns the optimizers' step boundaries into windows, on the settling task. Steps that come too fast share one."""

from __future__ import annotations

from .._meter.meter import Meter
from .._meter.progress import Progress, StepSource
from .group import Record, Steps, histogram_allowance
from .rounds import Boundary, Interruption, Rounds
from .updates import UpdateLog


class StepWindows:
    def __init__(
        self, log: UpdateLog, meter: Meter, progress: Progress, most_per_second: float, record: Record
    ) -> None:
        self._rounds = Rounds(log, progress)
        self._meter = meter
        self._progress = progress
        self._shortest_s = 1 / most_per_second
        self._record = record
        self._open: Steps | None = None
        self._last = 0
        self._fresh_since = meter.roster.began
        self._timings = histogram_allowance()

    def feed(self, now: float, flushing: bool) -> None:
        rounds = self._rounds
        for boundary in rounds.boundaries(now, flushing=flushing, until=self._meter.known_until):
            if isinstance(boundary, Interruption):
                self._interrupt(boundary.time)
            else:
                self._add(self._open or self._begin_first(), boundary)
        if rounds.open:
            self._progress.reach(rounds.open.time)
        elif self._open and self._open.count:  # training has paused
            self._close(self._open)
        if rounds.first_built_at and not self._open:  # open at once, since compiling can outlast the timeline
            self._begin_first()

    def _add(self, steps: Steps, boundary: Boundary) -> None:
        self._progress.add_boundary(boundary.time)
        seconds = boundary.time - steps.reached
        if self._timings.take(1, seconds) and boundary.number == steps.last + 1:
            steps.durations_s.append(seconds)
        steps.count += boundary.number - steps.last
        steps.last, steps.reached, steps.context = boundary
        lag = self._meter.boundaries.lag  # the host can queue long steps in a moment
        gpu_s = steps.reached + lag(steps.reached).seconds - steps.start - lag(steps.start).seconds
        if steps.elastic or gpu_s >= self._shortest_s:
            self._close(steps)

    def _begin_first(self) -> Steps:
        return self._begin(self._rounds.first_built_at or self._fresh_since, warmup=True)

    def _begin(self, start: float, *, warmup: bool) -> Steps:
        self._open = Steps(start, self._last, StepSource.OPTIMIZER, self._record, warmup=warmup)
        self._meter.open(self._open)
        return self._open

    def _close(self, steps: Steps) -> None:
        self._meter.dropped["step_timing"] += steps.count - len(steps.durations_s)
        self._meter.close(steps, steps.reached)
        self._last = steps.last
        self._begin(steps.reached, warmup=False)

    def _interrupt(self, time: float) -> None:
        if self._open and self._open.count:
            self._close(self._open)
        self._open, self._fresh_since = None, time
