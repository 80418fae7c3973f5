"""Turns the steps that log lines report into windows.

A line's arrival is all that is known of its step's time. Lines that arrive together, as from a program that buffers
its output, therefore share the window that ends with the last of them.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping

from .._meter.meter import Meter
from .._meter.progress import StepSource
from .._meter.values import MOST_VALUES
from .._meter.window import Window
from .group import Allowance, Record, Steps, histogram_allowance
from .log_lines import LogReport as Report

TOGETHER_S = 0.005
"""Lines closer than this arrived together."""

LONGEST_BURST_S = 0.1
"""A run of lines that are each together with the next is cut at this length."""

_QUIET_S = 0.25  # how long a step waits for values that are printed on a line of their own


def resumes(window: Window, report: Report, reached: float, time: float) -> bool:
    """Whether a window opened at a pause holds all of a report's steps. The step before them ended at `reached`.

    A pause that arrives together with the report says nothing: both may have been printed after the work.
    """
    return report.resumed and reached < window.start < time - TOGETHER_S


class LoggedSteps:
    def __init__(
        self,
        meter: Meter,
        most_per_second: float,
        record: Record,
        record_values: Callable[[Mapping[str, float], int | None, float], None],
    ) -> None:
        self._meter = meter
        meter.boundaries.gpu_may_lag = True  # there is no telling what the job is written in
        self._record = record
        self._record_values = record_values
        self._spans = Allowance(most_per_second, most=most_per_second)
        self._timings = histogram_allowance()
        self._lock = threading.Lock()
        self._steps = self._open(meter.roster.began, last=0, warmup=True)
        self._after_pause: Steps | None = None  # takes over if the next report shows that its steps began there
        self._values: dict[str, float] = {}  # all that have been logged for the latest step
        self._seen_at = self._burst_began = -math.inf

    def see(self, report: Report, time: float) -> None:
        with self._lock:
            if report.step is None:
                if report.metrics:
                    self._record_values(report.metrics, self._steps.last if self._seen_at > -math.inf else None, time)
            elif report.advance != 0:
                self._advance(report.step, report, max(time, self._seen_at))
            elif report.step == self._steps.last:
                self._repeat(report, time)
            if report.pause:
                self._after_pause = self._open(time, self._steps.last)

    def feed(self, now: float, flushing: bool) -> None:
        with self._lock:
            if flushing or now - self._seen_at >= _QUIET_S:
                self._close()

    def _advance(self, step: int, report: Report, time: float) -> None:
        count, values = report.advance, dict(report.metrics)
        after_pause, self._after_pause = self._after_pause, None
        is_first = self._seen_at == -math.inf
        if time - self._seen_at > TOGETHER_S or time - self._burst_began > LONGEST_BURST_S:
            if count is None or self._spans.take(1, time - self._burst_began) or self._steps.elastic:
                self._close()
                if after_pause and resumes(after_pause, report, self._seen_at, time):
                    self._steps = after_pause
            self._burst_began = time
        if count is None and not is_first:
            self._close()
        steps, self._seen_at, self._values = self._steps, time, values
        if steps.elastic and (is_first or count):
            steps.count += count + (not steps.count) if count else 0  # the first line's step is inside it too
        elif count and steps.start < self._burst_began:
            steps.count += count
        else:  # nothing says when these steps began
            steps = self._steps = self._open(time, step)
        steps.last, steps.reached, steps.values = step, time, values
        if not steps.count:
            self._record_values(values, step, time)

    def _repeat(self, report: Report, time: float) -> None:
        """A redrawn bar corrects its values. Another rank's line only adds to them."""
        news = {
            name: value
            for name, value in report.metrics.items()
            if name not in self._values or (not report.annotate and value != self._values[name])
        }
        if len(self._values.keys() | news) <= MOST_VALUES:
            self._values = self._values | news
            if self._steps.count:
                self._steps.values = self._values
            else:
                self._record_values(news, report.step, time)

    def _close(self) -> None:
        steps = self._steps
        if steps.count:
            seconds = steps.reached - steps.start
            steps.durations_s = [seconds / steps.count] * self._timings.take(steps.count, seconds)
            self._meter.dropped["step_timing"] += steps.count - len(steps.durations_s)
            self._meter.close(steps, steps.reached)
        if steps.count or (steps.elastic and self._seen_at > -math.inf):  # a first line alone only opens a window
            self._steps = self._open(steps.reached, steps.last)

    def _open(self, start: float, last: int, *, warmup: bool = False) -> Steps:
        steps = Steps(start, last, StepSource.LOG, self._record, warmup=warmup)
        self._meter.open(steps)
        return steps
