"""Reads the job's output for steps, has them measured, and appends an estimate of their energy to their lines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .._messages import printable
from .._meter.window import Measurement
from .._runtime.run import Run
from .._steps.log_lines import LoggedSteps, LogReport
from .._steps.tracker import StepWindow
from .logs.parser import LogParser, LogStream
from .own_steps import OwnSteps

if TYPE_CHECKING:
    from .._outputs.usematcha import UsematchaOutput


class JobLog:
    """Connects the job's log to a run, and to usematcha's series if there are any."""

    def __init__(self, parser: LogParser, run: Run, own_steps: OwnSteps, series: UsematchaOutput | None) -> None:
        self._parser = parser
        self._tracker = run.tracker
        self._series = series
        self._own_steps = own_steps
        self._steps = LoggedSteps(run.tracker, self._publish)
        self._estimated: Measurement | None = None

    def new_listener(self) -> StepLines:
        """Makes the listener for one of the job's streams."""
        return StepLines(LogStream(self._parser), self._steps, self._suffix)

    def advice(self) -> str | None:
        """Says what to do if the job has neither logged steps nor counted any itself."""
        if self._steps.has_counted or self._own_steps.exist():
            return None
        if pattern := self._parser.step_pattern:
            return (
                f"no steps were found, so there is only a total; --step-pattern '{printable(pattern.pattern)}' "
                "must match lines whose number rises, and is case-sensitive"
            )
        return (
            "no steps were found, so there is only a total; print lines like `step 20`, "
            r"or describe yours with --step-pattern, as in 'tick (\d+)'"
        )

    def _suffix(self) -> bytes:
        """Gives the text for the latest step's line. It is an estimate, where a span waits for the settled figure."""
        if not (latest := self._steps.estimate()):
            return b""
        steps, estimate = latest
        if self._series and estimate is not self._estimated:
            self._series.add_estimate(steps, estimate)
        self._estimated = estimate
        return _format_suffix(estimate, steps.count)

    def _publish(self, window: StepWindow, measurement: Measurement) -> None:
        if self._own_steps.exist():  # the job records its steps, and knows them better
            self._tracker.publish_values(window.values, window.last, measurement.end)
            return
        self._tracker.publish_steps(window, measurement)
        if self._series:
            self._series.add_steps(window.steps(), measurement)


class StepLines:
    """The `output.Listener` of one stream, which passes each report on and appends a suffix to each step line."""

    def __init__(self, stream: LogStream, steps: LoggedSteps, suffix: Callable[[], bytes]) -> None:
        self._stream = stream
        self._steps = steps
        self._suffix = suffix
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
        return _insert(self._suffix(), chunk, ends) if ends else chunk

    def idle(self) -> None:
        self._report(self._stream.peek(), self._last_chunk_at)

    def end(self) -> None:
        self._report(self._stream.close(), self._last_chunk_at)

    def _report(self, report: LogReport | None, time: float) -> None:
        if report:
            self._steps.see(report, time)


def _format_suffix(estimate: Measurement, step_count: int) -> bytes:
    if estimate.energy_j is None:
        return b""
    joules = estimate.energy_j / step_count
    per_step = f"{joules:.1f}" if joules >= 0.05 else f"{joules:.6f}"  # never a rounded 0.0
    power = f"avg_power:{estimate.avg_power_w:.0f}W peak_power:{estimate.peak_power_w:.0f}W"
    return f" energy:{per_step}J/step {power}".encode()


def _insert(suffix: bytes, chunk: bytes, offsets: Sequence[int]) -> bytes:
    return suffix.join(chunk[start:end] for start, end in zip([0, *offsets], [*offsets, len(chunk)], strict=True))
