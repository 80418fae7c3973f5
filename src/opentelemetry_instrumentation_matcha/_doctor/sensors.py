"""Watches one device for a moment, to learn which of its readings work, how often they move and what they cost."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from .._devices import Device, DeviceError, UnsupportedError
from .._meter.power import FASTEST_POLL_S, SPARSE_SPACING_S

_T = TypeVar("_T")
Verdict = Literal["agrees", "disagrees", "frozen"]

WATCH_S = 2.0
_POLL_S = 0.005
_DRAIN_S = 0.25
_SPARING_S = 0.9  # on some cards each read of the counter erases 10 ms of energy, for every reader
_AGREEMENT = 0.2  # power readings run up to 11% high, and a stale counter adds 5% over so short a time
_LEAST_UPDATES = 3


@dataclass(frozen=True)
class Reading:
    error: str | None = None  # why it does not work
    read_cost_s: float | None = None
    update_period_s: float | None = None
    may_be_faster: bool = False  # nearly every read saw a new value, so the period is only that of our reads
    remark: str = ""

    @property
    def works(self) -> bool:
        return self.error is None


@dataclass(frozen=True)
class Sensor:
    counter: Reading
    samples: Reading
    power: Reading
    verdict: Verdict | None
    counter_to_power: float | None
    shortest_span_s: float | None

    @property
    def source(self) -> Literal["counter", "polled"] | None:
        if self.counter.works and self.verdict != "frozen":
            return "counter"
        return "polled" if self.samples.works or self.power.works else None


class _Probe(Generic[_T]):
    """One kind of reading, taken at intervals."""

    def __init__(self, read: Callable[[], _T], interval_s: float) -> None:
        self.due = -math.inf
        self.values: list[tuple[float, _T]] = []
        self._read = read
        self._interval_s = interval_s
        self._costs_s: list[float] = []
        self._error = "it was never read"

    def take(self) -> None:
        began = time.perf_counter()
        try:
            value = self._read()
        except DeviceError as error:
            self._error = str(error)
            self.due = math.inf if isinstance(error, UnsupportedError) else began + max(self._interval_s, _DRAIN_S)
            return
        cost_s = time.perf_counter() - began
        self._costs_s.append(cost_s)
        self.values.append((began + cost_s / 2, value))
        self.due = began + max(self._interval_s, 2 * cost_s)  # leaves a slow driver time for its other callers

    def reading(self, period_s: float | None, remark: str = "", *, may_be_faster: bool = False) -> Reading:
        if not self.values:
            return Reading(self._error)
        return Reading(None, statistics.median(self._costs_s), period_s, may_be_faster, remark)

    def polled_reading(self, remark: str = "") -> Reading:
        changes = [now for (_, before), (now, value) in itertools.pairwise(self.values) if value != before]
        if period_s := update_period_s(changes):
            return self.reading(period_s, remark, may_be_faster=len(changes) > 0.9 * len(self.values))
        why = "it changed too seldom to tell" if changes else "the reading was steady"
        return self.reading(None, "; ".join(filter(None, [why, remark])))


def watch(device: Device) -> Sensor:
    is_fast = device.counter_interval_s is not None
    counter = _Probe(device.read_energy_j, _POLL_S if is_fast else _SPARING_S)
    samples = _Probe(device.read_power_samples, _DRAIN_S)
    power = _Probe(lambda: _read_power(device), _POLL_S)
    began_unix = time.time()
    _take_turns(counter, samples, power)

    fresh = sorted({sample for _, batch in samples.values for sample in batch if sample[0] >= began_unix})
    average_s = power.values[-1][1][1] if power.values else 0.0
    of_counter = counter.polled_reading() if is_fast else counter.reading(None, "read sparingly, as reads can harm it")
    of_samples = _samples_reading(samples, [stamp for stamp, _ in fresh])
    of_power = power.polled_reading(f"a {average_s:g} s average" if average_s else "")
    has_dense_samples = (of_samples.update_period_s or math.inf) < SPARSE_SPACING_S
    sampled_w, polled_w = [watts for _, watts in fresh], [watts for _, (watts, _) in power.values]
    ratio = _counter_to_power(counter.values, sampled_w if has_dense_samples else polled_w or sampled_w)

    # In the meter's order of preference for the shape of power.
    if device.counter_interval_s is not None and of_counter.works and ratio != 0:
        span_s = of_counter.update_period_s and max(of_counter.update_period_s, device.counter_interval_s)
    elif has_dense_samples or not of_power.works:
        span_s = of_samples.update_period_s
    else:
        span_s = of_power.update_period_s and max(of_power.update_period_s, average_s, FASTEST_POLL_S)
    return Sensor(of_counter, of_samples, of_power, _verdict(ratio), ratio, span_s)


def update_period_s(changes: Sequence[float]) -> float | None:
    """From the times when a value changed. An update to the same value goes unseen, so the short gaps tell."""
    gaps = sorted(after - before for before, after in itertools.pairwise(changes))
    single = [gap for gap in gaps if gap < 1.6 * gaps[len(gaps) // 4]]
    return statistics.median(single) if len(single) >= max(_LEAST_UPDATES, len(gaps) / 2) else None


def _take_turns(*probes: _Probe[Any]) -> None:
    end = time.perf_counter() + WATCH_S
    while (probe := min(probes, key=lambda probe: probe.due)).due < end:
        time.sleep(max(0.0, probe.due - time.perf_counter()))
        probe.take()


def _read_power(device: Device) -> tuple[float, float]:
    reading = device.read_power()
    if not 0 < reading.watts < math.inf:
        raise DeviceError(f"the driver reports a power of {reading.watts:g} W")
    return reading


def _samples_reading(probe: _Probe[Any], stamps: Sequence[float]) -> Reading:
    if probe.values and not stamps:
        return Reading(f"the driver buffered no sample in {WATCH_S:g} s")
    gaps = [after - before for before, after in itertools.pairwise(stamps)]
    return probe.reading(statistics.median(gaps)) if gaps else probe.reading(None, "only one sample arrived")


def _counter_to_power(counts: Sequence[tuple[float, float]], watts: Sequence[float]) -> float | None:
    if not counts or not any(watts):
        return None
    (start, start_j), (end, end_j) = counts[0], counts[-1]
    return (end_j - start_j) / (end - start) / statistics.fmean(watts) if end - start > 0.75 * WATCH_S else None


def _verdict(ratio: float | None) -> Verdict | None:
    if ratio is None:
        return None
    return "frozen" if ratio == 0 else "agrees" if abs(ratio - 1) <= _AGREEMENT else "disagrees"
