"""Power from an energy counter that is quick and harmless to read, for as long as it keeps up with polled power."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from .._devices import Device, DeviceError, LostError, UnsupportedError
from .._energy.calibration import Fault
from .clock import Clock
from .power import MOST_WATTS, PowerReader, Reading

_CHECK_INTERVAL_S = 0.2
_CHECKS = 21
_LONGEST_RISE_S = 1.0  # after standing still for longer, a counter may leap
_NEARLY_NOTHING_W = 1e-9  # the timeline takes 0 W for a gap
# The counter's rise as a part of what polled power makes of it. Polls are few, and can miss much of a bursty load.
_FROZEN, _SHORT, _RECOVERED = 0.1, 0.6, 0.8


class _Check(NamedTuple):
    time: float
    counter_j: float
    polled_j: float  # the integral of polled power
    watts: float


class FastCounterReader(PowerReader):
    def __init__(self, device: Device, clock: Clock, interval_s: float) -> None:
        super().__init__(device, clock)
        self._counter_interval_s = interval_s
        self._has_counter = True
        self._last: tuple[float, float] | None = None  # the time and value of the read that saw the last rise
        self._checks: deque[_Check] = deque(maxlen=_CHECKS)

    @property
    def supported(self) -> bool:
        return self._has_counter or super().supported

    def read(self, *, hurried: bool) -> list[Reading]:
        now = self._clock.now()
        if self._has_counter and (not self.counter_fault or self._is_check_due(now)):
            self.due = now + self._affordable(self._counter_interval_s)
            try:
                readings = self._read_counter()
                if not self.counter_fault:
                    self.is_polling, self.average_s = False, 0.0
                    return readings
            except UnsupportedError:
                self._has_counter = False
            except DeviceError as error:
                if isinstance(error, LostError) or not super().supported:
                    raise
        return super().read(hurried=hurried)

    def _read_counter(self) -> list[Reading]:
        before, joules, after = self._clock.now(), self._device.read_energy_j(), self._clock.now()
        if after - before > self._counter_interval_s + 0.05:  # we cannot say when the value held
            return []
        now = (before + after) / 2
        if self._can_poll and self._is_check_due(now):
            self._check(now, joules)
        since, earlier_j = self._last = self._last or (now, joules)
        if now <= since or (joules == earlier_j and not getattr(self._device, "can_draw_nothing", False)):
            return []
        self._last = (now, joules)
        watts = (joules - earlier_j) / (now - since)
        least_w = _FROZEN * min((check.watts for check in self._checks), default=0.0)
        if not (least_w <= watts < MOST_WATTS and now - since < _LONGEST_RISE_S):
            return []
        self.alive_at = now
        return [(now, watts or _NEARLY_NOTHING_W, since)]

    def _is_check_due(self, now: float) -> bool:
        return not self._checks or now - self._checks[-1].time >= _CHECK_INTERVAL_S

    def _check(self, now: float, joules: float) -> None:
        try:
            watts = self._device.read_power().watts
        except DeviceError as error:
            self._can_poll = not isinstance(error, UnsupportedError)
            return
        checks = self._checks
        if checks and (joules < checks[-1].counter_j or now - checks[-1].time > _LONGEST_RISE_S):  # a reset or a gap
            checks.clear()
        last = checks[-1] if checks else _Check(now, joules, 0.0, watts)
        checks.append(_Check(now, joules, last.polled_j + (last.watts + watts) / 2 * (now - last.time), watts))
        overall = _ratio(checks[0], checks[-1])
        if not self.counter_fault:
            is_short = len(checks) > _CHECKS // 2 and overall < _SHORT
            self.counter_fault = (
                Fault.FROZEN if _ratio(last, checks[-1]) < _FROZEN else Fault.LOSING if is_short else None
            )
            if self.counter_fault:
                self._checks = deque([checks[-1]], maxlen=_CHECKS)
        elif len(checks) == _CHECKS and _RECOVERED <= overall <= 1 / _RECOVERED:
            self.counter_fault = None


def _ratio(first: _Check, last: _Check) -> float:
    polled_j = last.polled_j - first.polled_j
    return (last.counter_j - first.counter_j) / polled_j if polled_j > 0 else math.inf
