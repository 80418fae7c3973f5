"""Finds the step lines in the child's output, and appends the estimate of their energy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .._meter.meter import Meter
from .._meter.window import Measurement, Window
from .._outputs.pipeline import Steps
from .._semconv import StepSource
from .._steps.log_lines import LONGEST_BURST_S, TOGETHER_S, resumes
from .._steps.log_lines import LogReport as Report
from .logs.parser import LogParser, LogStream


class Suffixes:
    """A suffix covers the steps since the one before, which can be many: a progress bar's steps get none."""

    def __init__(self, meter: Meter) -> None:
        self.on_estimate: Callable[[Steps, Measurement], None] = lambda steps, estimate: None
        self._meter = meter
        self._step = 0
        self._window = Window(-math.inf)
        self._after_pause: Window | None = None
        self._count = 0
        self._reached = self._burst_began = -math.inf
        self._latest = b""

    @property
    def has_seen_a_step(self) -> bool:
        return self._reached > -math.inf

    def see(self, report: Report, time: float) -> None:
        if report.step is not None and report.advance != 0:
            self._step = report.step
            self._advance(report, time)
        if report.pause:
            self._after_pause = self._open(time)

    def current(self) -> bytes:
        if self._count and self._reached - self._window.start > TOGETHER_S:
            estimate = self._meter.estimate(self._window, self._reached)
            self.on_estimate(Steps(self._step, self._count, StepSource.LOG), estimate)
            self._restart(_suffix(estimate, self._count))
        return self._latest

    def _advance(self, report: Report, time: float) -> None:
        after_pause, self._after_pause = self._after_pause, None
        if after_pause and resumes(after_pause, report, self._reached, time):
            self._window, self._count = after_pause, 0
        if report.advance is None or time - self._reached > TOGETHER_S:
            self._burst_began = time
        self._reached = time
        # The steps of the first burst ran before its first line arrived, unless it goes on and on.
        in_first_burst = not self._latest and time - self._burst_began <= LONGEST_BURST_S
        if report.advance is None or (in_first_burst and time - self._window.start <= TOGETHER_S):
            self._restart(b"")
        else:
            self._count += report.advance

    def _restart(self, latest: bytes) -> None:
        self._window, self._count, self._latest = self._open(self._reached), 0, latest

    def _open(self, start: float) -> Window:
        window = Window(start)
        self._meter.open(window)  # never closed, and so never settled
        return window


class StepLines:
    """Listens to one of the child's streams."""

    def __init__(self, parser: LogParser, suffixes: Suffixes, see: Callable[[Report, float], None]) -> None:
        self._stream = LogStream(parser)
        self._suffixes = suffixes
        self._see = see
        self._heard_at = -math.inf
        self.is_mid_line = False

    def annotate(self, chunk: bytes, time: float) -> bytes:
        before, self._heard_at = self._heard_at, time
        self.is_mid_line = not chunk.endswith(b"\n")
        reports = self._stream.feed(chunk)
        for offset, report in reports:
            self._report(report, time if offset else before)  # a line is timed by its text, not its ending
        ends = [
            offset
            for offset, report in reports
            if report.annotate and report.step is not None and chunk.startswith((b"\n", b"\r\n"), offset)
        ]
        return _insert(self._suffixes.current(), chunk, ends) if ends else chunk

    def pause(self) -> None:
        self._report(self._stream.peek(), self._heard_at)

    def end(self) -> None:
        self._report(self._stream.close(), self._heard_at)

    def _report(self, report: Report | None, time: float) -> None:
        if report:
            self._see(report, time)
            self._suffixes.see(report, time)


def _suffix(estimate: Measurement, steps: int) -> bytes:
    if estimate.energy_j is None:
        return b""
    joules = estimate.energy_j / steps
    per_step = f"{joules:.1f}" if joules >= 0.05 else f"{joules:.6f}"
    power = f"avg_power:{estimate.avg_power_w:.0f}W peak_power:{estimate.peak_power_w:.0f}W"
    return f" energy:{per_step}J/step {power}".encode()


def _insert(suffix: bytes, chunk: bytes, offsets: Sequence[int]) -> bytes:
    return suffix.join(chunk[start:end] for start, end in zip([0, *offsets], [*offsets, len(chunk)], strict=True))
