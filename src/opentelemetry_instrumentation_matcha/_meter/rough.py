"""Measures brief windows several times more cheaply than `Window.measure` does, for when there are too many.

A window's energy is still a difference of each sensor's curve, so figures add up as before. All else about it, which
no sensor can tell from one millisecond to the next, comes from one full measurement of the period around it.
"""

from __future__ import annotations

import math

from .._energy.model import POWER_SPREAD
from .._energy.uncertainty import DEVIATIONS, StepTimes
from .devices import Selection
from .gpu_clock import NO_LAG, UNKNOWN_LAG
from .window import GpuUse, Measurement, Window

_REACH_S = 0.1  # on each side of the first window that needs it; as often as most sensors update
_RESOLVED_S = 1.5 * _REACH_S  # a briefer window's own power may differ from what the readings show


class RoughMeasurer:
    """Measures windows in the order of their ends, from readings that need not be settled but reach `until`."""

    def __init__(self, selection: Selection, step_times: StepTimes, until: float) -> None:
        self._selection = selection
        self._step_times = step_times
        self._until = until
        self._around: dict[object, Measurement] = {}

    def measure(self, window: Window) -> Measurement:
        """Measure a window. One that is long, or near a gap in the readings, is estimated in full."""
        start, end, lags = window.gpu_start, window.gpu_end, (window.start_lag, window.end_lag)
        is_followed = lags[0].error_s is not None and lags[1].error_s is not None
        around = self._period_around(window, is_followed=is_followed) if 0 < end - start <= _REACH_S else None
        if not (around and around.energy_j and around.error_j and not around.incomplete):
            return window.measure(self._selection, self._step_times, window.end, lags, estimated=True)
        seconds, gpus, joules = end - start, [], 0.0
        for sensor in self._selection.of(window.scope):
            joules += (own_j := sensor.joules_so_far(start, end))
            gpus.append(GpuUse(sensor.identity, own_j, own_j / seconds, own_j / seconds))
        share = seconds / around.duration_s
        unseen_j = (1 - seconds / _RESOLVED_S) * DEVIATIONS * POWER_SPREAD * max(joules, share * around.energy_j)
        error_j = around.error_j  # which covers the GPU's lag, however brief the window
        if is_followed:
            lag_s = (lags[0].error_s or 0.0) + (lags[1].error_s or 0.0)
            error_j = math.hypot(share * error_j, lag_s * (around.peak_power_w or 0.0))
        return Measurement(
            start,
            end,
            energy_j=joules,
            avg_power_w=joules / seconds,
            peak_power_w=joules / seconds,
            gpus=tuple(gpus),
            source=around.source,
            shared=around.shared,
            cpu_energy_j=around.cpu_energy_j and share * around.cpu_energy_j,
            dram_energy_j=around.dram_energy_j and share * around.dram_energy_j,
            error_j=math.hypot(error_j, unseen_j),
            attribution=around.attribution,
        )

    def _period_around(self, window: Window, *, is_followed: bool) -> Measurement | None:
        if window.gpu_end > self._until:
            return None
        key = window.scope, is_followed
        around = self._around.get(key)
        if not (around and around.start <= window.gpu_start and window.gpu_end <= around.end):
            period, lag = Window(window.gpu_end - _REACH_S, scope=window.scope), NO_LAG if is_followed else UNKNOWN_LAG
            end = min(window.gpu_end + _REACH_S, self._until)
            around = period.measure(self._selection, self._step_times, end, (lag, lag), estimated=True)
            self._around[key] = around
        return around
