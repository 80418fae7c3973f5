"""Finds the scale of the power readings from the energy counter, and notices when the counter is not to be believed.

Power readings are off by a few per cent, by a factor that belongs to the board. The counter has the true scale, but
any one read of it may be 100 ms stale. So the gain is the slope of the counter against the readings' integral over
the last minute of reads. A counter that stands still, or keeps falling further short of the readings than any gain
explains, is distrusted until it recovers.
"""

from __future__ import annotations

import enum
import math
from collections import deque
from typing import NamedTuple

MOST_WATTS = 5000.0
"""No device draws this much, so a reading that says so is wrong."""

MOST_GAIN = 5.0
"""The most that counter and readings can differ by: a sensor that looks part of the time can miss most of a load."""

_GAIN_SPREAD = 0.05  # before any evidence: power readings are typically within this of the counter
_FITTED_INTERVALS = 32  # about a minute
_VALID_S = 10.0  # after its last read, so that a few failed reads do not make its figures "polled"

# The counter's rise as a part of the readings' integral. Readings run up to 11% high, and a counter that another
# program reads at 10 Hz can lose as much again.
_LEAST_GAIN = 0.885  # below this over several intervals, the counter is losing
_SHORT_GAIN = 0.92  # and each of them must be below this, so that one bad interval does not condemn the rest
_RECOVERED_GAIN = _LEAST_GAIN + 0.02  # a little above, so that the verdict does not flicker
_BROKEN_GAIN = 0.8  # so far below that one interval is enough, when there will be no other
_LOSING_INTERVALS, _ALIASED_LOSING_INTERVALS = 2, 12  # readings that alias can run high for many seconds
_RECOVERY_INTERVALS = 5  # more than it takes to condemn it, as the readings are a safe fallback
_CHECKED_INTERVALS = 16  # enough for the longest of these


class Fault(enum.Enum):
    """What is wrong with a counter."""

    FROZEN = enum.auto()
    LOSING = enum.auto()


class CounterRead(NamedTuple):
    """One read of the counter, beside what the power readings make of the same moment."""

    time: float
    counter_j: float
    readings_j: float  # the integral of the power readings
    slack_j: float  # how far either way staleness can put the two apart
    swing_w: float | None  # the deviation of power since the previous read; None if the readings have a gap


class _Interval(NamedTuple):
    """What the counter and the readings make of the time between two reads."""

    counter_j: float
    readings_j: float
    start_variance: float  # of the reads at its two ends, from staleness
    end_variance: float
    unseen_variance: float  # from what the power sensor did not see


class Calibration:
    """The gain of one device's power readings, and the state of its counter."""

    def __init__(self) -> None:
        self.gain = 1.0
        """Counter joules per joule of integrated power readings."""
        self.gain_deviation = _GAIN_SPREAD
        self.fault: Fault | None = None
        self.looks_broken = False
        """Whether the latest interval alone would condemn the counter, if there could be no other."""
        self._is_suspect = False
        self._last: CounterRead | None = None
        self._fitted: deque[_Interval] = deque(maxlen=_FITTED_INTERVALS)
        self._checked: deque[_Interval] = deque(maxlen=_CHECKED_INTERVALS)

    def is_working(self, time: float) -> bool:
        """Say whether the gain rests on a counter that was working around `time`."""
        return bool(self._fitted) and not self.fault and self._last is not None and time < self._last.time + _VALID_S

    def add(self, read: CounterRead, *, may_alias: bool) -> bool:
        """Take a read, and say whether the counter's rise since the previous one can be believed."""
        last, self._last = self._last, read
        self.looks_broken = False
        if last is None:
            return False
        rise, seen = read.counter_j - last.counter_j, read.readings_j - last.readings_j
        slack = read.slack_j + last.slack_j
        most = MOST_WATTS * (read.time - last.time) if read.swing_w is None else MOST_GAIN * seen
        if not 0 <= rise <= most + slack:  # a reset or a jump: this read is a new baseline
            return False
        if rise == 0 and (seen > 2 * slack or read.swing_w is None):
            self.distrust(Fault.FROZEN, intervals=1)
            return False
        if read.swing_w is None:
            return not self.fault
        # Readings can alias with a periodic load, so count them as only four independent looks.
        unseen = read.swing_w * (read.time - last.time) / 2
        # An error that is uniform within the slack has a third of its square for a variance.
        interval = _Interval(rise, seen, last.slack_j**2 / 3, read.slack_j**2 / 3, unseen**2)
        self._checked.append(interval)
        if self.fault:
            self._consider_recovery()
            return False
        if losing := self._losing_intervals(_ALIASED_LOSING_INTERVALS if may_alias else _LOSING_INTERVALS):
            self.distrust(Fault.LOSING, intervals=losing)
            return False
        self._fitted.append(interval)
        # A sudden shortfall may be the start of a fault, so it moves the gain only once the next read is in.
        self._is_suspect = not self._is_suspect and rise + slack < self.gain * seen
        self.looks_broken = not may_alias and rise + slack < _BROKEN_GAIN * seen
        if not self._is_suspect:
            self._fit()
        return True

    def _losing_intervals(self, least: int) -> int:
        """Return the fewest latest intervals over which the counter is clearly short, and short in each; or 0."""
        rise = seen = unseen_variance = 0.0
        for count, interval in enumerate(reversed(self._checked), 1):
            if interval.counter_j > _SHORT_GAIN * interval.readings_j:
                break
            rise += interval.counter_j
            seen += interval.readings_j
            unseen_variance += interval.unseen_variance
            margin = 3 * math.sqrt(self._checked[-1].end_variance + interval.start_variance + unseen_variance)
            if count >= least and rise + margin < _LEAST_GAIN * seen:
                return count
        return 0

    def distrust(self, fault: Fault, intervals: int) -> None:
        """Stop believing the counter, and take the last `intervals` out of the gain, since a fault starts midway."""
        if not self.fault:
            for _ in range(min(intervals, len(self._fitted))):
                self._fitted.pop()
            self._fit()
        self.fault = fault
        self._checked.clear()

    def _consider_recovery(self) -> None:
        latest = list(self._checked)[-_RECOVERY_INTERVALS:]
        rise, seen = sum(i.counter_j for i in latest), sum(i.readings_j for i in latest)
        if len(latest) == _RECOVERY_INTERVALS and rise >= _RECOVERED_GAIN * seen:
            self.fault = None
            self._checked.clear()

    def _fit(self) -> None:
        """Fit the slope of the counter against the readings' integral, by weighted least squares with a prior of 1.

        Fitting running totals, not single rises, lets each read's staleness cancel instead of adding up.
        """
        if not self._fitted:
            self.gain, self.gain_deviation = 1.0, _GAIN_SPREAD
            return
        x = y = 0.0
        points = [(x, y, 1 / self._fitted[0].start_variance)]
        for interval in self._fitted:
            x += interval.readings_j
            y += interval.counter_j
            points.append((x, y, 1 / interval.end_variance))
        total = sum(weight for _, _, weight in points)
        mean_x = sum(weight * x for x, _, weight in points) / total
        mean_y = sum(weight * y for _, y, weight in points) / total
        prior = 1 / _GAIN_SPREAD**2
        covariance = sum(weight * (x - mean_x) * (y - mean_y) for x, y, weight in points)
        variance = sum(weight * (x - mean_x) ** 2 for x, _, weight in points)
        self.gain, self.gain_deviation = (covariance + prior) / (variance + prior), (variance + prior) ** -0.5
