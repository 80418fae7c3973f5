from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._log import warn_once
from ..._meter.sensor import weakest_source
from ..settings import check_keywords, parse_setting
from .caller import Caller
from .gauge import Gauge, Stretch, open_gauge
from .idle import Idle, idle_of, rest
from .result import BenchmarkResult
from .rounds import Round, comparable, per_call, stable_part
from .waiting import wait_for_devices

_ROUND_S = 0.5
_TIMING_ONLY_S = 1.0
_SMEAR_S = 1.0  # a sensor that averages blurs the change between work and rest over this long
_MOST_TIME_S = 3600.0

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
    _check_number("warmup_s", warmup_s, 0, _MOST_TIME_S)
    _check_number("max_time_s", max_time_s, 1, _MOST_TIME_S)
    with _alone(), open_gauge(_named(gpus)) as gauge:
        caller = Caller(fn, wait_for_devices if sync is None else lambda result: sync(), gauge.clock)
        rests = []
        if gauge.sensors:
            rests.append(rest(gauge))
            gauge.clock.sleep(_SMEAR_S / 2)
        caller.call_first()
        caller.call_until(gauge.clock.now() + warmup_s)
        load = _repeat(caller, gauge, tolerance, max_time_s)
        if gauge.sensors:
            rests.append(rest(gauge))
        gauge.settle()
        made = _rounds(load.stretches, gauge)
        usable = _clear_of_the_end(made)
        stable = stable_part(usable, tolerance) or load.stable
        if not (rounds := stable or usable):
            return _timing(made)
        measured = [use.identity for use in rounds[-1].measurement.gpus]
        result = _with_idle(_gross(rounds), rounds, idle_of(measured, rests, gauge))
    if result.busy:
        warn_once("busy", "a GPU was working while the benchmark rested, so its figures may include other work")
    return dataclasses.replace(result, stable=bool(stable), temperature_c=load.temperature_c)


class _Load(NamedTuple):
    stretches: list[Stretch]
    stable: Sequence[Round]
    temperature_c: float | None


def _repeat(caller: Caller, gauge: Gauge, tolerance: float, max_time_s: float) -> _Load:
    """Rounds settle seconds after they end. The calls go on meanwhile, since a pause would let the GPU cool."""
    stretches: list[Stretch] = []
    stable: Sequence[Round] = ()
    judged = 0
    began = now = gauge.clock.now()
    gauge.ask_for_status()
    while not stable and now - began < (max_time_s if gauge.sensors else _TIMING_ONLY_S):
        stretches.append(stretch := gauge.begin(now))
        stretch.calls = caller.call_until(now + _ROUND_S * max(1.0, (now - began) / 30))  # so that there are never many
        gauge.end(stretch)
        now = stretch.end
        settled = [Round(s.calls, s.measurement) for s in stretches if s.measurement]
        if len(settled) > judged:
            judged = len(settled)
            if stable_part(_clear_of_the_end(_rounds(stretches, gauge)), tolerance):  # by the latest estimates too
                stable = stable_part(comparable(settled), tolerance)
    temperatures = [status.temperature_c for status in gauge.status(since=began).values()]
    return _Load(stretches, stable, max((t for t in temperatures if t is not None), default=None))


def _rounds(stretches: Iterable[Stretch], gauge: Gauge) -> list[Round]:
    return [Round(stretch.calls, gauge.read(stretch)) for stretch in stretches]


def _clear_of_the_end(rounds: Sequence[Round]) -> list[Round]:
    smeared_from = rounds[-1].measurement.end - _SMEAR_S
    return comparable([r for r in rounds if r.measurement.start < smeared_from] or rounds[:1])


def _timing(rounds: Sequence[Round]) -> BenchmarkResult:
    calls = sum(r.calls for r in rounds)
    return BenchmarkResult(duration_per_call_s=sum(r.seconds for r in rounds) / calls, calls=calls)


def _gross(rounds: Sequence[Round]) -> BenchmarkResult:
    timing, (joules, spread_j) = _timing(rounds), per_call(rounds)
    return dataclasses.replace(
        timing,
        energy_per_call_j=joules,
        spread_j=spread_j,
        avg_power_w=joules / timing.duration_per_call_s,
        energy_source=weakest_source(r.measurement.source for r in rounds if r.measurement.source),
        gpu_indices=tuple(use.identity.index for use in rounds[-1].measurement.gpus),
    )


def _with_idle(gross: BenchmarkResult, rounds: Sequence[Round], idle: Idle) -> BenchmarkResult:
    if idle.watts is None:
        return dataclasses.replace(gross, busy=idle.busy)
    joules, spread_j = per_call(rounds, above_w=idle.watts)
    return dataclasses.replace(
        gross,
        above_idle_per_call_j=joules,
        above_idle_spread_j=spread_j and math.hypot(spread_j, idle.doubt_w * gross.duration_per_call_s),
        idle_power_w=idle.watts,
        busy=idle.busy,
    )


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    if _running.setdefault(os.getpid(), ours := object()) is not ours:
        raise RuntimeError("matcha: another benchmark is running in this process, and each would measure the other")
    try:
        yield
    finally:
        _running.pop(os.getpid(), None)


def _named(gpus: object) -> tuple[int | str, ...] | None:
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
