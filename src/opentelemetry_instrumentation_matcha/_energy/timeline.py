"""One sensor's books: power readings give the shape, the counter gives the scale, and settled figures never change."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from .attribution import Attribution, Redrawn
from .calibration import Calibration, CounterRead, Fault
from .curve import Curve, Periods
from .errors import Errors
from .shape import BRIDGE_S, Shape
from .tally import Tally

__all__ = ["BRIDGE_S", "PATIENCE_S", "Timeline"]

PATIENCE_S = 4.4
"""How long readings wait for the counter before they are settled without it."""

# A difference from the counter that staleness could explain is made up this slowly, so as not to put noise on steps.
_REPAYMENT_S = 20.0
_MOST_CORRECTION = 5.0
_INSTANT_S = 1e-6
_STRETCH_S = 1.0  # the least that is settled at once, since each costs a fit
_MOST_FORESIGHT_S = BRIDGE_S


class _Checkpoint(NamedTuple):
    read: CounterRead
    believed: bool


class Timeline:
    """Every figure is a difference of one rising curve, so adjoining periods add up and a part never exceeds the whole.

    Args:
        counter_age_s: The most that a value of the counter can be out of date.
    """

    def __init__(self, counter_age_s: float) -> None:
        self.began = math.inf
        """The earliest time that readings cover."""
        self.may_alias = False
        """Whether the power sensor looks only now and then, so that the counter deserves the benefit of the doubt."""
        self.attribution = Attribution()
        self._counter_age_s = counter_age_s
        self._calibration = Calibration()
        self._errors = Errors(counter_age_s)
        self._shape: Shape | None = None
        self._books = Curve(-math.inf)
        self._unknown = Periods()  # gaps in the readings
        self._lumped = Periods()  # gaps whose total the counter gave
        self._polled = Periods()
        self._raw_reads: deque[tuple[float, float]] = deque(maxlen=64)  # waiting for the shape to reach them
        self._checkpoints: deque[_Checkpoint] = deque()  # waiting for the next read to confirm them
        self._last_read_at = -math.inf
        self._baseline_j = 0.0  # the counter less the books, at a moment when the two agreed
        self._baseline_slack_j = 0.0

    @property
    def settled_until(self) -> float:
        return self._books.end

    @property
    def read_until(self) -> float:
        return self._shape.curve.end if self._shape else -math.inf

    @property
    def fault(self) -> Fault | None:
        return self._calibration.fault

    @property
    def _has_counter(self) -> bool:
        return bool(self._raw_reads) or self._last_read_at > -math.inf

    @property
    def _gain_deviation(self) -> float:
        """With no counter there is no scale but the readings', whose error is the sensor's own."""
        return self._calibration.gain_deviation if self._has_counter else 0.0

    def add_power(self, time: float, watts: float, since: float | None = None) -> None:
        """With `since`, the watts are the exact mean from then until `time`."""
        if since is not None:
            self._draw(since + _INSTANT_S, watts)
        self._draw(time, watts)
        self.attribution.readings.add(time, watts)

    def _draw(self, time: float, watts: float) -> None:
        if self._shape:
            self._shape.add(time, watts)
        else:
            self._shape = Shape(time, watts)
            self.began = self._shape.curve.start
            self._books = Curve(self.began)

    def add_counter(self, time: float, joules: float) -> None:
        self._raw_reads.append((time - self._counter_age_s / 2, joules))

    def distrust_counter(self, fault: Fault) -> None:
        self._calibration.distrust(fault, intervals=1)
        self._checkpoints = deque(_Checkpoint(c.read, believed=False) for c in self._checkpoints)

    def settle(self, now: float) -> None:
        """Settle whatever the counter has confirmed, and whatever has waited too long for it."""
        if not (shape := self._shape):
            return
        self._judge_reads(shape)
        overdue = now - PATIENCE_S
        while self._checkpoints and (
            len(self._checkpoints) > 1 or (self._checkpoints[0].believed and self.settled_until < overdue)
        ):
            self._book_checkpoint(shape, self._checkpoints.popleft())
        until = min(shape.curve.end, overdue) if self._has_counter else shape.curve.end
        if not self._has_counter and (wait_s := self.attribution.hindsight_s(now)):
            until = min(until, now - min(wait_s, PATIENCE_S - _STRETCH_S))
            if self.settled_until > max(until - _STRETCH_S, overdue):
                return
        # The counter may yet fill a gap, so do not stop inside one.
        until = min((start for start, _ in shape.gaps.touching(until, until)), default=until)
        self._book(self._redraw(shape, until))

    def settle_now(self, alive_at: float) -> None:
        """Settle everything up to `alive_at`, when the sensor last answered, with no wait for more evidence."""
        if not (shape := self._shape):
            return
        shape.hold(alive_at)
        self._judge_reads(shape)
        if self._calibration.looks_broken and not self.fault:
            self.distrust_counter(Fault.LOSING)
        while self._checkpoints:
            self._book_checkpoint(shape, self._checkpoints.popleft())
        self._book(self._redraw(shape, shape.curve.end))

    def tally(self, start: float, end: float) -> Tally:
        """The settled energy of a period, and how much of the period that accounts for."""
        books = self._books
        start, end = max(start, books.start), min(end, books.end)
        if start >= end:
            return Tally()
        joules = books.joules(start, end)
        known_s = end - start - self._unknown.overlap_s(start, end)
        for a, b in self._lumped.touching(start, end) if self._lumped.overlap_s(start, end) else ():
            if a < start or b > end:  # a lump cannot be divided
                known_s -= min(b, end) - max(a, start)
        fitted_s, variance, bias_j = self._errors.of(start, end, joules)
        peak_w = books.peak_w(start, end)
        if fitted_s and self._shape and end - start > 3 * (blur_s := self._errors.blur_s):  # the model smooths spikes
            peak_w = max(peak_w, self._calibration.gain * self._shape.curve.peak_w(start + 2 * blur_s, end - blur_s))
        return Tally(joules, peak_w, known_s, self._polled.overlap_s(start, end), fitted_s, variance, bias_j)

    def error_j(self, tally: Tally, start: float, end: float) -> float:
        """The half-width of the 95% interval of a whole period's tally."""
        if not (shape := self._shape):
            return 0.0
        reach_s = 2 * self._errors.blur_s  # beside a gap, a reading stands for time that it never saw
        unseen_s = min(reach_s, end - start) if shape.gaps.overlap_s(start - reach_s, end + reach_s) else 0.0
        unseen_j = unseen_s and unseen_s * shape.curve.peak_w(start - 1, end + 1)
        return math.hypot(self._errors.half_width_j(tally, shape.curve, start, end), unseen_j)

    def estimate_j(self, start: float, end: float) -> float:
        """The energy of a period by the readings so far, settled or not."""
        if not self._shape:
            return 0.0
        split = min(max(start, self.settled_until), end)
        return self._books.joules(start, split) + self._calibration.gain * self._shape.curve.joules(split, end)

    def foresee(self, start: float, end: float) -> Tally:
        """Like `tally`, but at once: unsettled readings count, and the latest are taken to go on a little longer."""
        if not (shape := self._shape) or end - shape.curve.end > _MOST_FORESIGHT_S:
            return self.tally(start, end)
        split = min(max(start, self.settled_until), end)
        read = min(max(split, shape.curve.end), end)
        gain, seconds = self._calibration.gain, end - split
        # Over a period of the same length, so that a load which repeats with it gives its mean.
        watts = self.recent_power_w(min(max(end - start, 1e-3), 1.0)) or 0.0
        unsettled = Tally(
            joules=gain * shape.curve.joules(split, read) + watts * (end - read),
            peak_w=max(gain * shape.curve.peak_w(split, read) * (split < read), watts * (read < end)),
            known_s=seconds - shape.gaps.overlap_s(split, end),
            polled_s=0.0 if self._calibration.vouches(end) else seconds,
            bias_j=self._errors.of_estimate(shape.curve, seconds, end - read, self._gain_deviation),
        )
        return self.tally(start, split).plus(unsettled)

    def recent_power_w(self, over_s: float) -> float | None:
        """The mean of the latest `over_s` seconds of unbroken readings."""
        if not (shape := self._shape):
            return None
        end = shape.curve.end
        start = max(end - over_s, shape.curve.start, *(b for _, b in shape.gaps.touching(end - over_s, end)))
        return self._calibration.gain * shape.curve.joules(start, end) / (end - start)

    def mean_power_w(self, start: float, end: float) -> float | None:
        """Of as much of a period as the readings cover, settled or not."""
        if not (shape := self._shape):
            return None
        start, end = max(start, shape.curve.start), min(end, shape.curve.end)
        return self.estimate_j(start, end) / (end - start) if end > start else None

    def forget(self, before: float) -> None:
        if self._shape:
            before = min(before, self.settled_until)
            self._shape.curve.forget(before)
            self._books.forget(before)
            self._errors.forget(before)

    def _judge_reads(self, shape: Shape) -> None:
        curve, age = shape.curve, self._counter_age_s
        while self._raw_reads and self._raw_reads[0][0] <= curve.end:
            time, joules = self._raw_reads.popleft()
            previous = self._last_read_at
            if time <= previous or time < curve.start or any(shape.gaps.touching(time, time)):
                continue
            unbroken = previous >= curve.start and not shape.gaps.overlap_s(previous, time)
            slack_j = max(curve.peak_w(time - age, time + age) * age / 2, 1e-3)
            swing_w = curve.deviation_w(previous, time) if unbroken else None
            read = CounterRead(time, joules, curve.joules_at(time), slack_j, swing_w)
            believed = self._calibration.add(read, may_alias=self.may_alias)
            if self.fault:  # it probably began during the interval before
                self._checkpoints = deque(_Checkpoint(c.read, believed=False) for c in self._checkpoints)
            self._checkpoints.append(_Checkpoint(read, believed))
            self._last_read_at = time

    def _book_checkpoint(self, shape: Shape, checkpoint: _Checkpoint) -> None:
        """Settle up to a counter read, steering the books' total towards the counter's."""
        read, gain = checkpoint.read, self._calibration.gain
        start = min(self.settled_until, read.time)
        redrawn = self._redraw(shape, read.time)
        expected_j = gain * redrawn.joules if redrawn else 0.0
        counter_lead_j = read.counter_j - self._books.joules_at(start) - expected_j
        owed_j = counter_lead_j - self._baseline_j
        if not checkpoint.believed or start < self._books.start:
            self._baseline_j, self._baseline_slack_j = counter_lead_j, read.slack_j
            self._book(redrawn)
        elif (gap_s := shape.gaps.overlap_s(start, read.time)) and owed_j > 0:
            self._book(redrawn, gap_w=owed_j / gap_s)
        elif expected_j > 0:
            slack_j = read.slack_j + self._baseline_slack_j
            explicable_j = min(max(owed_j, -slack_j), slack_j)
            repaid_j = owed_j - explicable_j + explicable_j * min(1.0, (read.time - start) / _REPAYMENT_S)
            correction = min(max(1 + repaid_j / expected_j, 1 / _MOST_CORRECTION), _MOST_CORRECTION)
            self._book(redrawn, correction)

    def _redraw(self, shape: Shape, until: float) -> Redrawn | None:
        """What is not yet settled up to a time, in the scale of the readings."""
        if until <= (start := self.settled_until):
            return None
        is_unbroken, has_counter = not shape.gaps.overlap_s(start, until), self._calibration.vouches(until)
        return self.attribution.redraw(shape.curve, start, until, is_unbroken=is_unbroken, has_counter=has_counter)

    def _book(self, redrawn: Redrawn | None, correction: float = 1.0, gap_w: float | None = None) -> None:
        if not redrawn:
            return
        start, until, scale = self.settled_until, redrawn.pieces[-1][1], self._calibration.gain * correction
        self._errors.add(start, until, redrawn.doubt, self._gain_deviation, correction * redrawn.correction)
        for a, b, watts in redrawn.pieces:
            if watts:
                self._books.extend(b, watts * scale)
            else:
                self._books.extend(b, gap_w or 0.0)
                (self._lumped if gap_w else self._unknown).add(a, b)
        if not gap_w and not self._calibration.vouches(until):
            self._polled.add(start, until)
