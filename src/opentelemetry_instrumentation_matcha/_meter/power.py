"""Gets the best power readings that a device offers: its buffered samples while they flow, else polled power."""

from __future__ import annotations

import math
from collections import deque

from .._devices import Device, DeviceError, LostError, UnsupportedError
from .._energy.calibration import Fault
from .clock import Clock

Reading = tuple[float, float] | tuple[float, float, float]
"""The monotonic time and the watts; and for the exact mean of a period, when that began."""

MOST_WATTS = 5000.0
_DRAIN_S = 0.8
_SAMPLES_PER_DRAIN = 40  # the driver keeps about 120
SPARSE_SPACING_S = 0.5
_SPARSE_S = 3 * SPARSE_SPACING_S  # the buffer is no use while its last three samples take longer than this
FASTEST_POLL_S, _SLOWEST_POLL_S = 0.02, 0.25
_LONGEST_UPDATE_S = 0.11
_RETRY_S = 0.1


class PowerReader:
    def __init__(self, device: Device, clock: Clock) -> None:
        self.is_polling = False
        self.average_s = 0.0
        """What each reading averages over, if the driver says."""
        self.counter_fault: Fault | None = None
        """As a reader of the counter itself has found."""
        self.cpu_share = 0.02
        """The part of a core that polling may use."""
        self.interval_s = math.inf
        """Read at least this often, whatever it costs, if the sensor has more to give."""
        self.alive_at = -math.inf
        """When the device last showed that its readings are current."""
        self.due = -math.inf
        self._device = device
        self._clock = clock
        self._has_buffer = self._can_poll = True
        self._drain_due = -math.inf
        self._sample_times = deque([-math.inf] * 3, maxlen=3)
        self._updates = _Updates()
        self._cpu_s = math.inf
        self._cpu_per_poll_s = 0.0

    @property
    def supported(self) -> bool:
        return self._has_buffer or self._can_poll

    @property
    def may_alias(self) -> bool:
        """Whether the readings are occasional glances, which can miss part of a periodic load for seconds on end."""
        return self.is_polling and not self.average_s

    def read(self, *, hurried: bool) -> list[Reading]:
        """The readings since the last call. Raises DeviceError if the device gave none because of one."""
        now = self._clock.now()
        self.due = now + _RETRY_S
        readings: list[Reading] = []
        failure = None
        if self._has_buffer and (hurried or now >= self._drain_due):
            try:
                readings = self._drain()
            except UnsupportedError:
                self._has_buffer = False
            except LostError:
                raise
            except DeviceError as error:
                failure = error
        if self._can_poll and not (self._has_buffer and now - self._sample_times[0] < _SPARSE_S):
            return readings + self._poll()
        if failure:
            raise failure
        self.is_polling, self.average_s = False, 0.0
        self.due = self._drain_due if self._has_buffer else math.inf
        return readings

    def _drain(self) -> list[Reading]:
        samples = self._device.read_power_samples()
        now = self._clock.now()
        offset = _unix_offset(self._clock)
        newest = self._sample_times[-1] + 1e-3
        readings: list[Reading] = [
            (time, watts)
            for stamp, watts in samples
            if newest < (time := stamp - offset) < now + 1e-2 and 0 < watts < MOST_WATTS
        ]
        self._sample_times.extend(reading[0] for reading in readings[-3:])
        if now - self._sample_times[-1] < _SPARSE_S:
            self.alive_at = now
        spacing = (readings[-1][0] - readings[0][0]) / len(readings) if len(readings) > 10 else math.inf
        self._drain_due = now + min(self.interval_s, _DRAIN_S, max(_RETRY_S, _SAMPLES_PER_DRAIN * spacing))
        return readings

    def _poll(self) -> list[Reading]:
        now = self._clock.now()
        try:
            watts, average_s = self._device.read_power()
        except UnsupportedError:
            self._can_poll = False
            return []
        if not 0 < watts < MOST_WATTS:
            raise DeviceError(f"the driver reports a power of {watts:g} W")
        if (answered := self._clock.now()) - now > _SLOWEST_POLL_S:  # the value could be from any moment of the call
            return []
        self.alive_at = answered
        self.is_polling, self.average_s = True, average_s
        self.due = now + self._affordable(max(self._updates.period_s / 3, FASTEST_POLL_S))  # three for each update
        delay_s = 0.475 * average_s  # to its centre, less the delay that is allowed for in any reading
        return [(time - delay_s, value) for time, value in self._updates.observe(now, watts)]

    def _affordable(self, wanted_s: float) -> float:
        """The time until the next read: as wanted, unless the driver makes that too costly."""
        before, self._cpu_s = self._cpu_s, self._clock.cpu_s()
        self._cpu_per_poll_s += (min(max(self._cpu_s - before, 0.0), 0.01) - self._cpu_per_poll_s) / 50
        return max(wanted_s, min(self._cpu_per_poll_s / self.cpu_share, _SLOWEST_POLL_S, self.interval_s))


class _Updates:
    """Recovers a sensor's own updates from polls, which see each value several times and all of them late."""

    def __init__(self) -> None:
        self.period_s = _LONGEST_UPDATE_S
        self._intervals: deque[float] = deque(maxlen=25)
        self._polled_at = self._changed_at = self._updated_at = -math.inf
        self._watts = math.nan

    def observe(self, now: float, watts: float) -> list[tuple[float, float]]:
        since_poll, self._polled_at = now - self._polled_at, now
        missed = []
        if since_poll > 2 * _SLOWEST_POLL_S:
            self._changed_at, self._updated_at = -math.inf, now - self.period_s / 2
        elif watts != self._watts:
            before, self._updated_at = self._updated_at, now - min(since_poll, self.period_s) / 2
            if self._updated_at - before > 1.75 * self.period_s > since_poll:  # else the change would be drawn early
                missed = [(self._updated_at - self.period_s, self._watts)]
            self._intervals.append(min(now - self._changed_at, _LONGEST_UPDATE_S))
            self._changed_at = now
            self.period_s = min(self._intervals)
        elif since_poll > 0.9 * self.period_s:  # every poll finds an update, if only to the same value
            self._updated_at = now - min(since_poll, self.period_s) / 2
        elif now - self._updated_at > 1.5 * self.period_s:  # updated to the same value
            self._updated_at = max(self._updated_at + self.period_s, now - self.period_s)
        else:
            return []
        self._watts = watts
        return [*missed, (self._updated_at, watts)]


def _unix_offset(clock: Clock) -> float:
    """Unix time less monotonic time. Of two tries, at most one is likely to be parted by a thread switch."""
    return max(clock.time_ns() / 1e9 - clock.now() for _ in range(2))
