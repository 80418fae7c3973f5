"""This module runs a benchmark: it rests, warms up, repeats the callable in measured rounds, and rests again."""

from __future__ import annotations

import contextlib
import inspect
import math
import numbers
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..._devices.backends import choose_backends
from ..._devices.base import Identity, Status
from ..._job.framework import wait_for_torch
from ..._job.process import JobProcess, Role, random_id
from ..._log import warn_once
from ..._meter.clock import Clock, SystemClock
from ..._meter.devices import JobDevices, Scope
from ..._meter.gpu_clock import Boundaries
from ..._meter.meter import Meter
from ..._meter.sensor import Sensor
from ..._meter.window import Measurement, Window
from ..runtime import shared_runtime
from ..settings import check_keywords, parse_setting, read_settings
from .figures import (
    SENSOR_AVERAGE_S,
    BenchmarkResult,
    RestSample,
    Round,
    clear_of_the_end,
    comparable,
    result_of,
    stable_part,
)

_MAX_TIME_S = 3600.0  # every wait is bounded
_PERIOD_S = 0.5  # of a round, or a sample of a rest, which is five ticks of NVIDIA's counter
_READ_INTERVAL_S = _PERIOD_S / 2  # at the longest, so that every period has readings
_BATCH_S = 0.1  # long enough to hide the device's pause at each wait, and short enough that little is ever queued
_LONGER_ROUNDS_FROM_S = 30.0  # from then on they grow with the time taken, so that there are never many
_TIMING_ONLY_S = 1.0  # with no GPU, there is no energy to wait for
_SETTLING_WAIT_S = 1.0  # after which estimates stand in for the last measurements
_MAX_REST_SAMPLES = 6  # a GPU that is not quiet by then is taken to be busy with something else
_BUSY_UTILIZATION = 0.05  # above 0, so that a stray reading does not count as work
_LEVEL_POWER = 0.03  # two samples that differ by less show that power has stopped falling

_Gpus = tuple[int | str, ...] | None
_running: dict[int, object] = {}  # by process id, so that a forked child may run its own


def benchmark(
    fn: Callable[[], object],
    *,
    sync: Callable[[], object] | None = None,
    gpus: str | int | Iterable[int | str] | None = "all",
    tolerance: float = 0.01,
    warmup_s: float = 1.0,
    max_time_s: float = 30.0,
) -> BenchmarkResult:
    """Repeat `fn` until its GPU energy per call is stable. That usually takes about 20 s.

    With no GPU, the result has only the time per call. Whatever `fn` or `sync` raises is passed on.

    Args:
        fn: Takes no arguments, and does the same work each time. With JAX it must return its results.
        sync: Waits until the work that `fn` has queued is done. By default PyTorch and JAX are waited for.
        gpus: Indices or UUIDs. ``"all"`` is those that the process is seen to use, or else the visible ones.
        tolerance: The spread that counts as stable, as a fraction of the energy per call.
        warmup_s: How long to go on calling, after the first call, before any counts.
        max_time_s: When to give up on a stable figure, counted from the end of the warm-up.

    Raises:
        TypeError, ValueError: For a bad argument.
        RuntimeError: If another benchmark is running in this process.

    Example::

        result = matcha.benchmark(lambda: a @ b)
        print(result.energy_per_call_j, result.spread_j)
    """
    _check_callable("fn", fn)
    if sync is not None:
        _check_callable("sync", sync)
    _check_number("tolerance", tolerance, 0.001, 0.5)
    _check_number("warmup_s", warmup_s, 0, _MAX_TIME_S)
    _check_number("max_time_s", max_time_s, 1, _MAX_TIME_S)
    with _only_one(), _measuring(_parse_gpus(gpus)) as meter:
        caller = _Caller(fn, wait_for_devices if sync is None else lambda result: sync(), meter.clock)
        result = _run(caller, meter, tolerance, warmup_s, max_time_s)
    if result.busy:
        warn_once("busy", "a GPU was working while the benchmark rested, so its figures may include other work")
    return result


def wait_for_devices(result: object) -> None:
    """Wait for the work that a call has queued, without importing a framework or starting an unused device.

    It looks afresh each time, since the callable may be what first uses a device.
    """
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)  # a device runs its work in order, so earlier results are then ready too
    wait_for_torch()


def _run(caller: _Caller, meter: _ScopedMeter, tolerance: float, warmup_s: float, max_time_s: float) -> BenchmarkResult:
    clock, rests = meter.clock, []
    if meter.sensors:
        rests.append(_rest(meter))
        clock.sleep(SENSOR_AVERAGE_S / 2)  # so that the first calls are not blurred into the rest
    caller.call_first()
    caller.call_until(clock.now() + warmup_s)
    periods, stable = _repeat(caller, meter, tolerance, max_time_s)
    temperatures = [status.temperature_c for status in meter.statuses(since=periods[0].start).values()]
    hottest_c = max((celsius for celsius in temperatures if celsius is not None), default=None)
    if meter.sensors:
        rests.append(_rest(meter))
    meter.settle()
    samples = [[RestSample(meter.read(period), period.is_working) for period in rest] for rest in rests]
    return result_of(meter.rounds(periods), stable, samples, tolerance, hottest_c)


def _repeat(
    caller: _Caller, meter: _ScopedMeter, tolerance: float, max_time_s: float
) -> tuple[list[_Period], Sequence[Round]]:
    """Make rounds of calls until some are stable or the time is up. Return all their periods, and the stable rounds.

    A round settles seconds after it ends. The calls go on meanwhile, since a pause would let the GPU cool.
    """
    periods: list[_Period] = []
    stable: Sequence[Round] = ()
    judged = 0
    began = now = meter.clock.now()
    meter.refresh_statuses()
    while not stable and now - began < (max_time_s if meter.sensors else _TIMING_ONLY_S):
        periods.append(period := meter.open(now))
        period.calls = caller.call_until(now + _PERIOD_S * max(1.0, (now - began) / _LONGER_ROUNDS_FROM_S))
        now = meter.close(period)
        settled = [Round(one.calls, one.measurement) for one in periods if one.measurement]
        if len(settled) > judged:
            judged = len(settled)
            if stable_part(clear_of_the_end(meter.rounds(periods)), tolerance):  # by the latest estimates too
                stable = stable_part(comparable(settled), tolerance)
    return periods, stable


def _rest(meter: _ScopedMeter) -> tuple[_Period, _Period]:
    """Do nothing until the GPUs are quiet and their power is level, or for a few seconds. Return the last samples."""
    meter.clock.sleep(SENSOR_AVERAGE_S)
    periods = _sample_rest(meter), _sample_rest(meter)
    for _ in range(_MAX_REST_SAMPLES - 2):
        earlier_w, later_w = (meter.read(period).avg_power_w for period in periods)
        is_level = earlier_w and later_w and math.isclose(earlier_w, later_w, rel_tol=_LEVEL_POWER)
        if is_level and not any(any(period.is_working.values()) for period in periods):
            break
        periods = periods[1], _sample_rest(meter)
    return periods


def _sample_rest(meter: _ScopedMeter) -> _Period:
    period = meter.open(meter.clock.now())
    meter.refresh_statuses()
    meter.clock.sleep(_PERIOD_S)
    meter.close(period)
    for gpu, status in meter.statuses(since=period.start).items():
        if status.utilization is not None:
            period.is_working[gpu] = status.utilization >= _BUSY_UTILIZATION
    return period


class _Caller:
    """A caller calls the callable in batches, and waits for the device after each."""

    def __init__(self, fn: Callable[[], object], wait: Callable[[object], object], clock: Clock) -> None:
        self._fn = fn
        self._wait = wait
        self._now = clock.now
        self._batch_size = 1

    def call_first(self) -> None:
        """Make the first call, which may compile, and check that it does its work at once."""
        result = self._fn()
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
        elif not inspect.isasyncgen(result):
            self._wait(result)
            return
        raise TypeError(
            f"matcha: the callable returned a {type(result).__name__} object, so its work has not run; "
            "pass one that runs it, such as lambda: asyncio.run(f()) or lambda: list(f())"
        )

    def call_until(self, end: float) -> int:
        """Call at least once and until a time, and return the number of calls. Their work is then all done."""
        calls = self._call_batch()
        while self._now() < end:
            calls += self._call_batch()
        return calls

    def _call_batch(self) -> int:
        fn, now, size = self._fn, self._now, self._batch_size
        began, really_began = now(), time.monotonic()
        calls, overdue = 1, began + 2 * _BATCH_S  # calls can turn slow
        while calls < size and now() < overdue:
            fn()
            calls += 1
        self._wait(fn())  # no other result is kept, as they could fill the device's memory
        seconds = now() - began
        if not seconds and time.monotonic() - really_began > _BATCH_S:
            raise RuntimeError("matcha: the callable takes no simulated time; have it call Simulation.advance()")
        # Only a wait shows how long queued work takes, so a batch grows no faster than by doubling.
        self._batch_size = math.ceil(calls * min(2.0, _BATCH_S / seconds if seconds else math.inf))
        return calls


# The meter


class _Period(Window):
    """A period is a round of calls, or a sample of a rest."""

    def __init__(self, start: float, scope: Scope) -> None:
        super().__init__(start, scope=scope)
        self.calls = 0
        self.is_working: dict[Identity, bool] = {}
        self.measurement: Measurement | None = None

    def settled(self, measurement: Measurement) -> None:
        self.measurement = measurement


class _ScopedMeter:
    """This is a meter as it applies to the benchmark's GPUs."""

    def __init__(self, meter: Meter, scope: Scope) -> None:
        self.clock = meter.clock
        self._meter = meter
        self._scope = scope

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        selection = self._meter.devices.selection
        return selection.of(self._scope) if selection and not self._meter.closed else ()

    def open(self, start: float) -> _Period:
        """Begin to measure a period."""
        self._meter.open(period := _Period(start, self._scope))
        return period

    def close(self, period: _Period) -> float:
        """End a period now, and return that time."""
        self._meter.close(period, self.clock.now())
        return period.end

    def settle(self) -> None:
        """Wait briefly for the periods that have ended to get their measurements."""
        self._meter.flush(_SETTLING_WAIT_S)

    def read(self, period: _Period) -> Measurement:
        """Return a period's measurement, or until it has one, an estimate."""
        return period.measurement or self._meter.estimate(period, period.end)

    def rounds(self, periods: Iterable[_Period]) -> list[Round]:
        """Read periods of calls."""
        return [Round(period.calls, self.read(period)) for period in periods]

    def refresh_statuses(self) -> None:
        """Ask for each GPU's utilisation and temperature, without waiting for them."""
        self._meter.devices.torch.look_at_thread(self.clock.now())  # a rank's GPU is its thread's current one
        for sensor in self.sensors:
            sensor.sampler.refresh_status()

    def statuses(self, since: float) -> dict[Identity, Status]:
        """Return the status of each GPU that has given one since a time."""
        return {s.identity: s.sampler.status for s in self.sensors if s.sampler.status and s.sampler.status_at >= since}


@contextlib.contextmanager
def _measuring(gpus: _Gpus) -> Iterator[_ScopedMeter]:
    """Use the meter of the process's run if it has one, since a second reader would cost some counters energy."""
    with contextlib.ExitStack() as stack:
        if runtime := shared_runtime.current():
            meter = runtime.run.meter
            stack.enter_context(runtime.run.tracker.paused())  # our calls are not the job's steps
        else:
            meter = _new_meter(gpus)
            stack.callback(meter.finish)
        scope = Scope(gpus, read_interval_s=_READ_INTERVAL_S)
        stack.callback(meter.remove_scope, scope)  # first, since a Ctrl-C can come while the GPUs are found
        meter.add_scope(scope)
        yield _ScopedMeter(meter, scope)


def _new_meter(gpus: _Gpus) -> Meter:
    """Make a meter that belongs to no run, so that nothing is exported or written."""
    settings, clock = read_settings({}, os.environ), SystemClock()
    gpus = gpus or settings.gpus
    backends = choose_backends(settings.backend, [gpu for gpu in gpus or () if isinstance(gpu, int)])
    process = JobProcess(random_id(), Role.OWNER, os.getpid())
    devices = JobDevices(process, lambda: backends, clock, gpus=gpus, read_interval_s=settings.read_interval_s)
    return Meter(devices, clock, Boundaries(clock), settings.tariff)


# The arguments


@contextlib.contextmanager
def _only_one() -> Iterator[None]:
    if _running.setdefault(os.getpid(), ours := object()) is not ours:
        raise RuntimeError("matcha: another benchmark is running in this process, and each would measure the other")
    try:
        yield
    finally:
        _running.pop(os.getpid(), None)


def _parse_gpus(gpus: object) -> _Gpus:
    if gpus is None:
        return None
    named = list(gpus) if isinstance(gpus, Iterator) else gpus
    check_keywords({"gpus": named})
    return parse_setting("gpus", named)  # type: ignore[no-any-return]


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"matcha: {name} must be callable, as in lambda: f(x), and not a {type(value).__name__}")


def _check_number(name: str, value: float, least: float, most: float) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"matcha: {name} must be a number, and not a {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"matcha: {name} must be from {least:g} to {most:g}, and not {value}")
