"""A framework's training loop, as its callbacks tell of it.

A step runs from one boundary to the next, so it includes loading its data. Evaluating and saving are set aside.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping
from typing import Protocol

from .._energy import Activity
from .._meter.meter import Meter
from .._meter.progress import Progress, StepSource
from .._meter.roster import Scope
from .._meter.values import ValueLog
from .._meter.window import Measurement, Timing, Window
from .group import Allowance, Steps, histogram_allowance
from .numbers import plain_values
from .updates import UpdateLog

_IDLE_S = 0.5  # after which steps stop waiting for others to share their span


class Output(Protocol):
    meter: Meter
    progress: Progress
    value_log: ValueLog

    def record_steps(self, group: Steps, measurement: Measurement) -> object: ...

    def record_aside(self, kind: str, measurement: Measurement, *, inside_step: bool) -> None: ...


class Loops:
    """A process's loops. The innermost counts, as when a Trainer drives DeepSpeed, and the optimizer is not heard."""

    def __init__(self, output: Output, updates: UpdateLog, most_per_second: float) -> None:
        self.output = output
        self.updates = updates
        self.most_per_second = most_per_second
        self.running: list[Loop] = []

    def feed(self, now: float, flushing: bool) -> None:
        for loop in self.running.copy():
            loop.close_if_idle(math.inf if flushing else now)


class Loop:
    """Its first step, which follows step number `last`, is a warm-up."""

    def __init__(self, loops: Loops, source: StepSource, last: int, scope: Scope | None = None) -> None:
        self._loops = loops
        self._output = loops.output
        self._meter, self._progress = loops.output.meter, loops.output.progress
        self._mark = self._meter.boundaries.mark_step
        self._source = source
        self._scope = scope
        self._lock = threading.RLock()  # Keras reports from a pool of threads
        self._timings = histogram_allowance()
        self._spans = Allowance(loops.most_per_second, most=loops.most_per_second)
        self.counts_tokens = False
        """Whether the framework does, so that the job's own count would be a second."""
        self._meter.roster.torch.look_at_thread(self._meter.clock.now())
        self._began = self.ended_at = self._mark()
        self._is_warm = False
        self._aside: _Aside | None = None
        loops.updates.mute()
        self._output.value_log.begin_loop(self._began)
        with self._lock:
            loops.running.append(self)
            self._steps = self._open(self._began, last)

    @property
    def is_for_host(self) -> bool:
        return bool(self._scope and self._scope.whole_job)

    @property
    def is_aside(self) -> bool:
        return self._aside is not None

    @property
    def stands_for_other_ranks(self) -> bool:
        selection = self._meter.roster.selection
        has_ranks = self.is_for_host and self._meter.roster.rank is not None
        return bool(has_ranks and selection and selection.of(self._scope)[1:])

    def mark_ahead(self) -> float | None:
        """For a step whose end will be reported late, from another thread. None if the GPU is not being followed."""
        return self._meter.boundaries.mark(is_step=True)

    def end_step(self, number: int, count: int, values: Mapping[str, object], marked_at: float | None = None) -> None:
        with self._lock:
            steps = self._steps
            now = max(marked_at, steps.reached) if marked_at else self._mark()
            seconds, self._is_warm, self.ended_at = now - steps.reached, True, now
            if self._aside and not self._aside.inside_step:  # reported late; the evaluation had to wait for it
                self._aside.start = now
            if not self._counts():
                self._restart(now, number)
                return
            self._progress.has_stepped, self._progress.last_end = True, now
            if now >= (torch := self._meter.roster.torch).thread_due:
                torch.look_at_thread(now)
            steps.durations_s += [seconds / count] * self._timings.take(count, seconds)
            steps.last, steps.reached, steps.count = number, now, steps.count + count
            steps.note_context()
            self.add_values(values)
            if self._spans.take(1, seconds) or steps.elastic:
                self._restart(now, number)
        if self._progress.listener:
            self._progress.listener.step_ended(now, number, count)

    def add_values(self, values: Mapping[str, object], *, to_last_step: bool = True) -> None:
        if values and self._counts():
            anchor = self.ended_at if to_last_step and self._is_warm else None
            self._output.value_log.add(plain_values(values, warn=False), self._meter.clock.now(), anchor)

    def restart(self) -> None:
        """The time since the last step belongs to none."""
        with self._lock:
            self._restart(self._mark(), self._steps.last)

    def begin_aside(self, *, inside_step: bool = False) -> None:
        with self._lock:
            self._aside = _Aside(self._mark(), self._output, self._scope, inside_step=inside_step)
            self._meter.open(self._aside)
            if not inside_step:
                self._progress.framework_step = None

    def end_aside(self, kind: str) -> None:
        """One that was not begun takes all the time since the last boundary."""
        with self._lock:
            now, steps, aside, self._aside = self._mark(), self._steps, self._aside, None
            if aside is None:
                aside = _Aside(steps.reached, self._output, self._scope, inside_step=False)
                if not steps.count:
                    aside.accounts, aside.start_lag = steps.accounts, steps.start_lag
            if not aside.inside_step:
                self._restart(now, steps.last)
            if self._is_innermost():
                aside.kind, aside.activity = kind, Activity(f"train.{kind}", None, is_step=False)
                self._meter.close(aside, now)

    def end(self) -> None:
        with self._lock:
            if self in self._loops.running:
                self._close(self._steps)
                self._loops.running.remove(self)
                self._loops.updates.unmute()
                self._progress.framework_step = None

    def close_if_idle(self, now: float) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._steps.count and now - self._steps.reached > _IDLE_S and self in self._loops.running:
                    self._restart(self._steps.reached, self._steps.last)
            finally:
                self._lock.release()

    def _counts(self) -> bool:
        progress = self._progress
        is_overruled = progress.own_step_began >= self._began or progress.in_session_step or progress.is_paused
        return self._is_innermost() and not is_overruled

    def _is_innermost(self) -> bool:
        return self._loops.running[-1:] == [self]

    def _restart(self, time: float, last: int) -> None:
        self._close(self._steps)
        self._steps = self._open(time, last)

    def _open(self, start: float, last: int) -> Steps:
        steps = Steps(start, last, self._source, self._output.record_steps, warmup=not self._is_warm)
        steps.scope = self._scope
        self._meter.open(steps)
        if self._counts() and not self._aside:
            self._progress.framework_step = steps
        return steps

    def _close(self, steps: Steps) -> None:
        if steps.count:
            self._meter.dropped["step_timing"] += steps.count - len(steps.durations_s)
            self._meter.close(steps, steps.reached)
        else:
            steps.end = steps.start


class _Aside(Window):
    def __init__(self, start: float, output: Output, scope: Scope | None, *, inside_step: bool) -> None:
        super().__init__(start, Timing.MARKED)
        self.scope = scope
        self.kind = ""
        self.inside_step = inside_step
        self._output = output

    def settled(self, measurement: Measurement) -> None:
        self._output.record_aside(self.kind, measurement, inside_step=self.inside_step)
