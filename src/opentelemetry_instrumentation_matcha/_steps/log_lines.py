"""A program's log as a source of steps, under `matcha wrap`.

A line's arrival is all that is known of its step's time. Lines that arrive together, as from a program that buffers
its output, therefore share the window that ends with the last of them.

A bare progress bar may turn out to have gone over data. Its steps are measured like any others, and then held back
until the log, or a GPU that works while the bar moves, shows what they were.
"""

from __future__ import annotations

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .._meter.accounts import BUSY_UTILIZATION
from .._meter.sampler import Sampler
from .._meter.window import Measurement, Window
from .._outputs.pipeline import Steps
from .._semconv import MOST_VALUES, StepSource
from .rate import TokenBucket
from .tracker import StepTracker, StepWindow

_TOGETHER_S = 0.005  # lines closer than this arrived together
_LONGEST_BURST_S = 0.1  # a run of lines that are each together with the next is cut at this length
_QUIET_S = 0.25  # how long a step waits for values that are printed on a line of their own
_BUSY_DOUBT_S = 3.5  # while a GPU works; steps that are held back are lost to SIGKILL, which may cost 5 s of them
_LONGEST_DOUBT_S = 300.0  # while none does; most data is prepared sooner


@dataclass
class Guess:
    """Whether a progress bar with no label and no loss counts training steps. Later lines revise it."""

    trains: bool = False
    is_final: bool = False

    @property
    def surely_trains(self) -> bool:
        return self.trains and self.is_final


class LogReport(NamedTuple):
    """What one line of a log says about training."""

    step: int | None  # as printed; None for a line that is no training step but has scores worth recording
    advance: int | None  # steps since the last report: 0 for a repeat, None if it cannot be known
    metrics: Mapping[str, float]
    annotate: bool  # whether text may be appended to the line
    pause: bool = False  # the line shows evaluation or a checkpoint, and training may go on from here
    resumed: bool = False  # the steps of `advance` all ran after the last line with `pause`
    guess: Guess | None = None  # if the count is a bare bar's


class LoggedSteps:
    """Turns the reports of a log into steps.

    Args:
        on_settled: Called in place of `StepTracker.publish_steps`, since the job may report the same steps itself.
    """

    def __init__(self, tracker: StepTracker, on_settled: Callable[[StepWindow, Measurement], object]) -> None:
        self._tracker = tracker
        self._on_settled = on_settled
        self._spans = TokenBucket(tracker.step_spans_per_second, most=tracker.step_spans_per_second)
        self._lock = threading.Lock()
        self._guess: Guess | None = None  # about the count that moved last
        self._guessed_at = -math.inf
        self._is_sure = False  # that some step so far was training
        self._held: deque[tuple[Guess | None, StepWindow, Measurement]] = deque()  # belongs to the settling task
        self._has_advanced = self._has_published = self._is_ending = False
        self._window = self._open(tracker.meter.devices.began, last=0, is_warmup=True)
        self._unestimated = Window(-math.inf)  # the steps since the last estimate, which may lie in many windows
        self._estimate: tuple[Steps, Measurement] | None = None
        # These replace the two windows if the next report shows that its steps began at the pause.
        self._after_pause: tuple[StepWindow, Window] | None = None
        self._values: dict[str, float] = {}  # all that have been logged for the latest step
        self._seen_at = self._burst_began = -math.inf
        tracker.meter.boundaries.gpu_may_lag = True  # there is no telling what the job is written in
        tracker.meter.on_pass.append(self._on_pass)

    @property
    def has_counted(self) -> bool:
        """Whether the log has given any step of training. One line alone gives none."""
        return self._has_published or (self._has_advanced and self._has_seen_a_step)

    @property
    def _has_seen_a_step(self) -> bool:
        """Whether it has seen one that is training, as far as is known."""
        return self._is_sure or bool(self._guess and self._guess.trains)

    def see(self, report: LogReport, time: float) -> None:
        """Take the report of a line that arrived at a time."""
        with self._lock:
            if report.step is None:
                if report.metrics:
                    last_step = self._window.last if self._has_seen_a_step else None
                    self._tracker.publish_values(report.metrics, last_step, time)
            elif report.advance != 0:
                self._advance(report.step, report, max(time, self._seen_at))
            elif report.step == self._window.last:
                self._repeat(report, time)
            if report.pause:
                self._after_pause = self._open(time, self._window.last), self._open_unestimated(time)

    def estimate(self) -> tuple[Steps, Measurement] | None:
        """Estimate at once the steps since the last estimate, or repeat that if there are too few to measure.

        It is for the thread that calls `see`, and returns None while nothing is known of the latest step.
        """
        window = self._unestimated
        if window.step_count and self._seen_at - window.start > _TOGETHER_S:
            steps = Steps(self._window.last, window.step_count, StepSource.LOG)
            self._estimate = steps, self._tracker.meter.estimate(window, self._seen_at)
            self._unestimated = self._open_unestimated(self._seen_at)
        return self._estimate

    def _on_pass(self, now: float, flushing: bool) -> None:
        with self._lock:
            if flushing or now - self._seen_at >= _QUIET_S:
                self._close()
        self._is_ending |= flushing  # the wrapper flushes only once
        self._release(now)

    def _hold(self, guess: Guess | None, window: StepWindow, measurement: Measurement) -> None:
        self._held.append((guess, window, measurement))
        self._release(measurement.end)

    def _release(self, now: float) -> None:
        """Pass on or drop the settled steps, in order, as far as it is known whether they were training."""
        while self._held:
            guess, window, measurement = self._held[0]
            if guess and not guess.is_final:
                is_superseded = self._guess and self._guess.surely_trains
                if not (self._is_ending or is_superseded) and now - measurement.end < _LONGEST_DOUBT_S:
                    return
                guess.is_final = guess.trains  # so that the bar's later steps need not wait
            self._held.popleft()
            if not guess or guess.trains:
                self._has_published = True
                self._on_settled(window, measurement)

    def _advance(self, step: int, report: LogReport, time: float) -> None:
        count, values = report.advance, dict(report.metrics)
        if report.guess is not self._guess:
            self._change_count(report.guess, time)
        if (guess := report.guess) and guess.trains and not guess.is_final:
            guess.is_final = time - self._guessed_at >= _BUSY_DOUBT_S and not self._gpus_are_idle()
        if is_first := self._seen_at == -math.inf:
            count = None  # whatever the count rose from was not training
        self._is_sure |= not report.guess or report.guess.surely_trains
        self._has_advanced |= bool(count)
        if time - self._seen_at > _TOGETHER_S or time - self._burst_began > _LONGEST_BURST_S:
            self._begin_burst(report, time)
        self._after_pause = None
        if count is None and not is_first:
            self._close()
        window, self._seen_at, self._values = self._window, time, values
        if count and not window.is_warmup and window.start < self._burst_began:
            window.step_count += count
            self._unestimated.step_count += count
        else:  # nothing says when these steps began
            self._unestimated, self._estimate = self._open_unestimated(time), None
            if not (window.is_warmup and (is_first or count)):
                window = self._window = self._open(time, step)
            elif count:
                window.step_count = (window.step_count or 1) + count  # the first line's step is inside it too
        window.last, window.reached, window.values = step, time, values
        if not window.step_count:
            self._tracker.publish_values(values, step, time)

    def _change_count(self, guess: Guess | None, time: float) -> None:
        """Keep apart the steps of two counts that are not equally sure. If none so far was training, begin anew."""
        self._close()
        if not self._has_seen_a_step and self._seen_at > -math.inf:
            self._window = self._open(self._seen_at, last=0, is_warmup=True)
            self._seen_at, self._has_advanced = -math.inf, False
        self._guess, self._guessed_at, self._after_pause = guess, time, None
        if guess:
            for sampler in self._samplers():
                sampler.refresh_status()  # the latest may be of what the job did before

    def _gpus_are_idle(self) -> bool:
        """Whether they all say so. A GPU that gives no utilisation may be at work."""
        uses = [sampler.status.utilization if sampler.status else None for sampler in self._samplers()]
        return bool(uses) and all(use is not None and use < BUSY_UTILIZATION for use in uses)

    def _samplers(self) -> list[Sampler]:
        selection = self._tracker.meter.devices.selection
        return [sensor.sampler for sensor in selection.own] if selection else []

    def _begin_burst(self, report: LogReport, time: float) -> None:
        """End the window at the burst before, unless that would exceed the rate of spans."""
        can_close = report.advance is None or self._spans.take(1, time - self._burst_began) or self._window.is_warmup
        self._burst_began = time
        if can_close:
            self._close()
        # A pause that arrives together with the report says nothing: both may have been printed after the work.
        if self._after_pause and report.resumed and self._seen_at < self._after_pause[0].start < time - _TOGETHER_S:
            window, self._unestimated = self._after_pause
            if can_close:
                self._window = window

    def _repeat(self, report: LogReport, time: float) -> None:
        """A redrawn bar corrects its values. Another rank's line only adds to them."""
        news = {
            name: value
            for name, value in report.metrics.items()
            if name not in self._values or (not report.annotate and value != self._values[name])
        }
        if len(self._values.keys() | news) <= MOST_VALUES:
            self._values = self._values | news
            if self._window.step_count:
                self._window.values = self._values
            else:
                self._tracker.publish_values(news, report.step, time)

    def _close(self) -> None:
        window = self._window
        if window.step_count:
            self._tracker.time_steps(window, window.step_count, window.reached - window.start)
            window.on_settled = functools.partial(self._hold, self._guess)
            self._tracker.close_steps(window)
        # A first line alone only opens a window.
        if window.step_count or (window.is_warmup and self._seen_at > -math.inf):
            self._window = self._open(window.reached, window.last)

    def _open(self, start: float, last: int, *, is_warmup: bool = False) -> StepWindow:
        return self._tracker.open_steps(StepSource.LOG, start, last, is_warmup=is_warmup)

    def _open_unestimated(self, start: float) -> Window:
        window = Window(start)
        self._tracker.meter.open(window)  # never closed, and so never settled
        return window
