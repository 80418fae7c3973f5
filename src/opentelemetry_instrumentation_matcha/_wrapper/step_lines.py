"""Reads the job's output for steps, has them measured, and appends an estimate of their energy to their lines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._job.notices import Notices
from .._meter.meter import Meter
from .._meter.window import Measurement, Window
from .._outputs.pipeline import Steps
from .._runtime.run import Run
from .._semconv import StepSource
from .._steps.log_lines import LONGEST_BURST_S, TOGETHER_S, LoggedSteps, LogReport, resumes
from .._steps.tracker import StepWindow
from .logs.parser import LogParser, LogStream

if TYPE_CHECKING:
    from .._outputs.usematcha import UsematchaOutput


class JobLog:
    """Connects the job's log to a run, and to usematcha's series if there are any."""

    def __init__(self, parser: LogParser, run: Run, series: UsematchaOutput | None) -> None:
        self._parser = parser
        self._tracker = run.tracker
        self._series = series
        self._own_steps = Notices(run.process, "steps")  # an instrumented process of the job says that it has some
        self._steps = LoggedSteps(run.tracker, self._publish)
        self._suffixes = Suffixes(run.meter, series.add_estimate if series else None)

    def new_listener(self) -> StepLines:
        """Makes the listener for one of the job's streams."""
        return StepLines(self._parser, self._suffixes, self._steps.see)

    def has_steps(self) -> bool:
        """Whether the job has logged a step, or reported one itself."""
        return self._suffixes.has_seen_a_step or self._own_steps.has_one()

    def _publish(self, window: StepWindow, measurement: Measurement) -> None:
        if self._own_steps.has_one():  # the job records its steps, and knows them better
            self._tracker.publish_values(window.values, window.last, measurement.end)
        else:
            self._tracker.publish_steps(window, measurement)
        if self._series:
            self._series.add_steps(window.steps(), measurement)


class StepLines:
    """The `output.Listener` of one stream, which passes each report on and appends a suffix to each step line."""

    def __init__(self, parser: LogParser, suffixes: Suffixes, on_report: Callable[[LogReport, float], None]) -> None:
        self._stream = LogStream(parser)
        self._suffixes = suffixes
        self._on_report = on_report
        self._last_chunk_at = -math.inf

    def annotate(self, chunk: bytes, time: float) -> bytes:
        before, self._last_chunk_at = self._last_chunk_at, time
        reports = self._stream.feed(chunk)
        for offset, report in reports:
            self._report(report, time if offset else before)  # a line is timed by its text, not its ending
        ends = [
            offset
            for offset, report in reports
            if report.annotate and report.step is not None and chunk.startswith((b"\n", b"\r\n"), offset)
        ]
        return _insert(self._suffixes.current(), chunk, ends) if ends else chunk

    def idle(self) -> None:
        self._report(self._stream.peek(), self._last_chunk_at)

    def end(self) -> None:
        self._report(self._stream.close(), self._last_chunk_at)

    def _report(self, report: LogReport | None, time: float) -> None:
        if report:
            self._on_report(report, time)
            self._suffixes.see(report, time)


class Suffixes:
    """Estimates the energy per step at once, where a span waits for the settled figure.

    A suffix covers the steps since the one before, which can be many, as a progress bar's steps get none.
    """

    def __init__(self, meter: Meter, on_estimate: Callable[[Steps, Measurement], None] | None = None) -> None:
        self._meter = meter
        self._on_estimate = on_estimate
        self._window = Window(-math.inf)  # from the last suffix
        self._after_pause: Window | None = None  # takes over if the next report shows that its steps began there
        self._last_step = self._step_count = 0
        self._last_step_at = self._burst_began = -math.inf
        self._latest = b""

    @property
    def has_seen_a_step(self) -> bool:
        return self._last_step_at > -math.inf

    def see(self, report: LogReport, time: float) -> None:
        """Takes the report of a line that arrived at a time."""
        if report.step is not None and report.advance != 0:
            self._last_step = report.step
            self._advance(report, time)
        if report.pause:
            self._after_pause = self._open(time)

    def current(self) -> bytes:
        """Gives the suffix for the latest step, which is empty while nothing is known."""
        if self._step_count and self._last_step_at - self._window.start > TOGETHER_S:
            estimate = self._meter.estimate(self._window, self._last_step_at)
            if self._on_estimate:
                self._on_estimate(Steps(self._last_step, self._step_count, StepSource.LOG), estimate)
            self._restart(_format_suffix(estimate, self._step_count))
        return self._latest

    def _advance(self, report: LogReport, time: float) -> None:
        after_pause, self._after_pause = self._after_pause, None
        if after_pause and resumes(after_pause, report, self._last_step_at, time):
            self._window, self._step_count = after_pause, 0
        if report.advance is None or time - self._last_step_at > TOGETHER_S:
            self._burst_began = time
        self._last_step_at = time
        # The steps of the first burst ran before its first line arrived, unless it goes on and on.
        in_first_burst = not self._latest and time - self._burst_began <= LONGEST_BURST_S
        if report.advance is None or (in_first_burst and time - self._window.start <= TOGETHER_S):
            self._restart(b"")
        else:
            self._step_count += report.advance

    def _restart(self, latest: bytes) -> None:
        self._window, self._step_count, self._latest = self._open(self._last_step_at), 0, latest

    def _open(self, start: float) -> Window:
        window = Window(start)
        self._meter.open(window)  # never closed, and so never settled
        return window


def _format_suffix(estimate: Measurement, step_count: int) -> bytes:
    if estimate.energy_j is None:
        return b""
    joules = estimate.energy_j / step_count
    per_step = f"{joules:.1f}" if joules >= 0.05 else f"{joules:.6f}"  # never a rounded 0.0
    power = f"avg_power:{estimate.avg_power_w:.0f}W peak_power:{estimate.peak_power_w:.0f}W"
    return f" energy:{per_step}J/step {power}".encode()


def _insert(suffix: bytes, chunk: bytes, offsets: Sequence[int]) -> bytes:
    return suffix.join(chunk[start:end] for start, end in zip([0, *offsets], [*offsets, len(chunk)], strict=True))
