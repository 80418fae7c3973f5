"""This module decides which steps to profile, and collects what the meter knows of them while they are."""

from __future__ import annotations

import math
import statistics
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..._devices.base import Identity
from ..._log import warn_once
from ..._meter.sensor import Sensor
from ..._outputs.pipeline import MeasuredSpan
from ..settings import KernelSteps

# A window slows the job and holds its events in memory, so these bound the cost.
MAX_WINDOWS = 8
MAX_STEPS = 50
MAX_SECONDS = 30.0
SAME_MOMENT_S = 1e-5  # wide enough for times that were worked out to the microsecond

_ENOUGH_STEPS, _ENOUGH_SECONDS = 3, 1.0  # where no steps are named; twice the time that apportioning needs
_WARMUP_STEPS = 3  # the first steps compile and allocate, so they are not typical
_MIN_HISTORY, _MAX_HISTORY = 10, 50  # steps, whose median a jump is measured against
_JUMP_DEVIATIONS = 7  # median absolute ones, or nearly five standard deviations
_JUMP_COOL_DOWN_S = 300.0  # so that one lasting change does not use up all the windows
_POWER_INTERVAL_S = 0.02  # that of NVIDIA's fastest sensors
_MAX_LAG_US = 30_000_000  # of the GPU behind the host; it only bounds a binary search


class Request(NamedTuple):
    """A request asks for one window."""

    trigger: str  # "step" or "jump"
    steps: range | None = None  # None for the next few


class Schedule:
    """A schedule says when a window is due: at the steps that were named, or after a jump in the steps' energy."""

    def __init__(self, plan: KernelSteps) -> None:
        self._requests = [Request("step", steps) for steps in plan.ranges]
        self._requests += [Request("step")] if plan.early else []
        self._windows = self._steps_seen = 0
        self._min_rise = plan.jump
        self._has_jumped = False
        self._disturbed_until = self._cool_down_until = -math.inf
        self._history_j: deque[float] = deque(maxlen=_MAX_HISTORY)

    @property
    def missed_all(self) -> bool:
        return bool(self._requests and self._steps_seen) and not self._windows

    def due(self, number: int, count: int) -> Request | None:
        """At the end of a step, return a window that begins within the next two. That leaves one to prepare in."""
        self._steps_seen += 1
        if self._windows >= MAX_WINDOWS:
            return None
        for request in self._requests:
            if request.steps and request.steps.start - 2 * count <= number < request.steps[-1]:
                return request
            if not request.steps and self._steps_seen >= _WARMUP_STEPS:
                return request
        has_jumped, self._has_jumped = self._has_jumped, False
        return Request("jump") if has_jumped else None

    def take(self, request: Request) -> None:
        """Note that a window is being opened for a request."""
        self._windows += 1
        self._disturbed_until = math.inf  # profiling slows steps, which must not pass for a jump
        if request in self._requests:
            self._requests.remove(request)

    def put_back(self, request: Request, *, had_steps: bool) -> None:
        """Note that a window was cut short, so that another takes the steps that are left."""
        if request.steps or not had_steps:
            self._requests.append(request)

    def note_all_reported(self, time: float) -> None:
        """Note that profiling no longer slows the job, so that later steps may count as a jump."""
        self._disturbed_until = time

    def note_benchmark(self, time: float) -> None:
        """Note that a benchmark is running, so that a step which contains it is no jump."""
        self._disturbed_until = max(self._disturbed_until, time)

    def add_span(self, span: MeasuredSpan) -> None:
        """Look for a jump in a settled span's energy per step."""
        steps, measurement = span.steps, span.measurement
        if self._min_rise is None or not steps or steps.is_warmup or measurement.energy_j is None:
            return
        if measurement.start < self._disturbed_until:
            return
        joules = measurement.energy_j / steps.count
        if measurement.end >= self._cool_down_until and self._is_jump(joules, self._min_rise):
            self._has_jumped, self._cool_down_until = True, measurement.end + _JUMP_COOL_DOWN_S
        self._history_j.append(joules)

    def _is_jump(self, joules: float, min_rise: float) -> bool:
        history = self._history_j
        if len(history) < _MIN_HISTORY or joules <= (usual := statistics.median(history)) * (1 + min_rise):
            return False
        return joules - usual > _JUMP_DEVIATIONS * statistics.median(abs(earlier - usual) for earlier in history)


class StepEnd(NamedTuple):
    """This is the end of a step, or of several that were reported at once, by the host's clock."""

    time: float
    number: int
    step_count: int
    mark: str  # the name of the scope that stands for it in the trace
    marked_at: float


class ProfiledSteps(NamedTuple):
    """These are the profiled steps of one span. That is all of its steps, unless several share it."""

    span: MeasuredSpan
    start: float  # of their launches, by the host's clock
    end: float
    duration_s: float  # that their energy is of
    number: int  # of the last
    step_count: int
    energy_j: float | None


class _SettledSpan(NamedTuple):
    """This is a span of steps, with its start and end by the host's clock."""

    span: MeasuredSpan
    host_start: float
    host_end: float


class ProfileWindow:
    """A window lasts from when the profiler is prepared until its kernels have been reported.

    Kernels are launched by the host's clock, but spans may go by the GPU's.

    Args:
        lag_s: Gives how far the GPU was behind the host at a moment.
    """

    def __init__(self, request: Request, lag_s: Callable[[float], float]) -> None:
        self.request = request
        self.ends: list[StepEnd] = []  # the first is of the step before the window
        self.overdue_at = math.inf  # when it is to be cut short, unless another step ends
        # These are set as it stops.
        self.host_end = self.gpu_end = self.stopped_at = math.inf
        self.cut_by: str | None = None
        self.is_incomplete = False  # if the GPU had yet to finish
        self.export: Callable[[str], None] | None = None  # writes the trace to a path
        # These belong to the settling task.
        self.power: dict[Identity, list[tuple[float, float]]] = {}  # times and watts
        self._power_until: dict[Identity, float] = {}
        self._lag_s = lag_s
        self._lags_s: dict[float, float] = {}
        self._spans: list[_SettledSpan] = []

    @property
    def is_settled(self) -> bool:
        """It is settled once its last step has a measurement, and its power is known to the end."""
        last = self._on_gpu(self.host_end) + (SAME_MOMENT_S if self.cut_by else -SAME_MOMENT_S)
        has_steps = not self.ends or any(one.span.measurement.end > last for one in self._spans)
        return has_steps and all(time >= self.gpu_end for time in self._power_until.copy().values())

    def has_enough(self) -> bool:
        """Tell whether it has the steps that were asked for, or has reached a limit."""
        if len(self.ends) < 2:
            return False
        named, last = self.request.steps, self.ends[-1]
        steps, seconds = sum(end.step_count for end in self.ends[1:]), last.time - self.ends[0].time
        if named and last.number >= named[-1]:
            return True
        if steps >= MAX_STEPS or seconds >= MAX_SECONDS:
            if named:
                limits = f"{MAX_STEPS} steps or {MAX_SECONDS:.0f} s"
                warn_once("kernel window", f"a window of KERNELS is at most {limits}, so it ends at step {last.number}")
            return True
        return not named and steps >= _ENOUGH_STEPS and seconds >= _ENOUGH_SECONDS

    def add_span(self, span: MeasuredSpan) -> None:
        """Keep a settled span if it holds steps that overlap the window."""
        start, end = span.measurement.start, span.measurement.end
        if span.steps and self.ends and end > self._on_gpu(self.ends[0].time) and start <= self._on_gpu(self.host_end):
            self._spans.append(_SettledSpan(span, self._search_host_time(start), self._search_host_time(end)))

    def copy_from_meter(self, sensors: Iterable[Sensor]) -> None:
        """Keep the lags and the power as they become known, since the meter forgets both."""
        if not self.ends:
            return
        for time in (*(end.time for end in self.ends.copy()), self.host_end):
            self._lags_s[time] = max(self._lags_s.get(time, 0.0), self._lag_s(time))
        for sensor in sensors:
            gpu, until = sensor.identity, self.gpu_end
            time = self._power_until.setdefault(gpu, self.ends[0].time)
            while time < until and (end := min(time + _POWER_INTERVAL_S, until)) <= sensor.settled_until:
                if (energy := sensor.energy(time, end)).known_s > (end - time) / 2:
                    self.power.setdefault(gpu, []).append((time, energy.joules / energy.known_s))
                time = self._power_until[gpu] = end

    def whole_steps(self) -> Iterator[ProfiledSteps]:
        """Yield the steps that were profiled from their start to their end, span by span."""
        if len(self.ends) < 2:
            return
        began, ended = self._on_gpu(self.ends[0].time), self._on_gpu(self.ends[-1].time)
        for settled in self._spans.copy():
            measurement = settled.span.measurement
            if began - SAME_MOMENT_S <= measurement.start and measurement.end <= ended + SAME_MOMENT_S:
                yield self._all_of(settled)
            elif part := self._part_of(settled):
                yield part

    def cut_step(self) -> ProfiledSteps | None:
        """Return the step in which the profiler had to stop, if the window was cut short."""
        for settled in self._spans.copy() if self.cut_by else ():
            start, end = settled.span.measurement.start, settled.span.measurement.end
            if self._on_gpu(self.ends[-1].time) - SAME_MOMENT_S <= start <= self._on_gpu(self.host_end) < end:
                return self._all_of(settled)
        return None

    def _all_of(self, settled: _SettledSpan) -> ProfiledSteps:
        span, measurement, steps = settled.span, settled.span.measurement, settled.span.steps
        assert steps
        start = self._on_host(measurement.start, settled.host_start)
        end = self._on_host(measurement.end, settled.host_end)
        return ProfiledSteps(span, start, end, measurement.duration_s, steps.last, steps.count, measurement.energy_j)

    def _part_of(self, settled: _SettledSpan) -> ProfiledSteps | None:
        """Of a span of several steps that reaches beyond the window, give those inside at the span's mean power."""
        span, measurement, (first, *ends) = settled.span, settled.span.measurement, self.ends
        inside = [end for end in ends if measurement.start < self._on_gpu(end.time) - SAME_MOMENT_S <= measurement.end]
        if not (inside and span.steps and span.steps.count > 1):
            return None
        start, last = max(first.time, self._on_host(measurement.start, settled.host_start)), inside[-1]
        seconds = self._on_gpu(last.time) - max(self._on_gpu(first.time), measurement.start)
        joules = measurement.avg_power_w and measurement.avg_power_w * seconds
        return ProfiledSteps(span, start, last.time, seconds, last.number, sum(e.step_count for e in inside), joules)

    def _on_gpu(self, host_time: float) -> float:
        """Return when the GPU reached the end of a step, or of the window."""
        return host_time + self._lags_s.get(host_time, 0.0)

    def _on_host(self, gpu_time: float, otherwise: float) -> float:
        """Return the host's exact time for a moment that is the end of a step."""
        ends = (end.time for end in reversed(self.ends) if abs(self._on_gpu(end.time) - gpu_time) < SAME_MOMENT_S)
        return next(ends, otherwise)

    def _search_host_time(self, gpu_time: float) -> float:
        """Find when the host had queued all that the GPU did before a moment, to the microsecond."""

        def is_too_early(back_us: int) -> bool:
            host_time = gpu_time - back_us / 1e6
            return host_time + self._lag_s(host_time) < gpu_time - 1e-7

        return gpu_time - (bisect_left(range(_MAX_LAG_US), True, key=is_too_early) - 1) / 1e6
