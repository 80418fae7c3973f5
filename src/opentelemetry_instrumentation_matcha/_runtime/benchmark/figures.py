"""This module works out joules per call from measured rounds of calls, and how far that figure may be out."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._devices.base import Identity
from ..._meter.sensor import weakest_source
from ..._meter.window import Measurement
from ..._outputs.summary import plain_decimal

SENSOR_AVERAGE_S = 1.0  # power and utilisation can be averages over this long, which blurs work into rest

_MIN_ROUNDS = 5  # fewer could agree by chance
# Neighbouring rounds are alike, so their scatter is taken between a few groups of them.
_STUDENT_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36}  # by the number of groups
# The counter that gives the scale is up to 100 ms stale at each end. No scatter shows that, since all rounds share it.
_STALENESS_S = 0.08
# With no counter, nothing corrects readings that favour one part of a call: by up to this much of the swing in power.
# benchmarks/per_call.py shows how often the spread that results covers the truth.
_POLLING_BIAS = 1 / 3
_IDLE_SCALE_ERROR = 0.05  # that of NVIDIA's power readings, since a rest is too short for the counter to calibrate them


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkResult:
    """A result says what one call costs, summed over the GPUs in `gpu_indices`. None means unknown."""

    energy_per_call_j: float | None = None
    """All that the GPUs drew during a call."""
    spread_j: float | None = None
    """The half-width of its 95% interval. The sensor's own error is on top."""
    above_idle_per_call_j: float | None = None
    """The same, less what the GPUs would have drawn at rest."""
    above_idle_spread_j: float | None = None
    stable: bool = False
    """Whether `spread_j` came within the tolerance."""
    duration_per_call_s: float
    calls: int
    """The number that the figures rest on. More were made."""
    avg_power_w: float | None = None
    idle_power_w: float | None = None
    temperature_c: float | None = None
    """That of the hottest GPU, under the load."""
    busy: bool | None = None
    """Whether a GPU was seen working while the callable was not running."""
    energy_source: str | None = None
    gpu_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        timing = f"{plain_decimal(self.duration_per_call_s * 1e3)} ms per call over {self.calls:,} calls"
        if self.energy_per_call_j is None:
            return f"energy unknown; {timing}"
        energy = f"{_with_spread(self.energy_per_call_j, self.spread_j)} per call"
        if self.above_idle_per_call_j is not None:
            energy += f", {_with_spread(self.above_idle_per_call_j, self.above_idle_spread_j)} above idle"
        notes = [self.energy_source, not self.stable and "NOT STABLE", self.busy and "GPU BUSY"]
        return "; ".join([energy, timing, *(note for note in notes if note)])


def _with_spread(joules: float, spread_j: float | None) -> str:
    return f"{joules:.4g} J" if spread_j is None else f"{joules:.4g} +/- {spread_j:.2g} J"


class Round(NamedTuple):
    """A round is some calls, and the measurement of the period in which they were made and finished."""

    calls: int
    measurement: Measurement

    def joules_above(self, watts: float) -> float:
        """Return its energy, less a steady power over the same time."""
        return (self.measurement.energy_j or 0.0) - watts * self.measurement.duration_s


class RestSample(NamedTuple):
    """A rest sample is a short period in which no call was made."""

    measurement: Measurement
    is_working: Mapping[Identity, bool]  # of the GPUs that give their utilisation


def result_of(
    rounds: Sequence[Round],
    stable_so_far: Sequence[Round],
    rests: Iterable[Sequence[RestSample]],
    tolerance: float,
    temperature_c: float | None,
) -> BenchmarkResult:
    """Sum up a benchmark.

    Args:
        rounds: All that were made after the warm-up.
        stable_so_far: Those that were found stable while the calls went on, in case the final figures are not.
        rests: The last samples of each rest.
    """
    usable = clear_of_the_end(rounds)
    stable = stable_part(usable, tolerance) or stable_so_far
    chosen = stable or usable or rounds
    calls = sum(one.calls for one in chosen)
    per_call_s = sum(one.measurement.duration_s for one in chosen) / calls
    if not (stable or usable):
        return BenchmarkResult(duration_per_call_s=per_call_s, calls=calls)
    gpus = [use.identity for use in chosen[-1].measurement.gpus]
    (joules, spread_j), idle = _per_call(chosen), _idle(gpus, rests)
    above_j, above_spread_j = (None, None) if idle.watts is None else _per_call(chosen, above_w=idle.watts)
    return BenchmarkResult(
        energy_per_call_j=joules,
        spread_j=spread_j,
        above_idle_per_call_j=above_j,
        above_idle_spread_j=above_spread_j and math.hypot(above_spread_j, idle.error_w * per_call_s),
        stable=bool(stable),
        duration_per_call_s=per_call_s,
        calls=calls,
        avg_power_w=joules / per_call_s,
        idle_power_w=idle.watts,
        temperature_c=temperature_c,
        busy=idle.was_busy,
        energy_source=weakest_source(one.measurement.source for one in chosen if one.measurement.source),
        gpu_indices=tuple(gpu.index for gpu in gpus),
    )


def comparable(rounds: Sequence[Round]) -> list[Round]:
    """Keep the rounds whose energy is known, and is for the same GPUs as the latest one's."""
    known = [one for one in rounds if one.measurement.energy_j is not None]
    gpus = [{use.identity for use in one.measurement.gpus} for one in known]
    return [one for one, its_gpus in zip(known, gpus, strict=True) if its_gpus == gpus[-1]]


def clear_of_the_end(rounds: Sequence[Round]) -> list[Round]:
    """Keep the comparable rounds, but for the last ones, which a sensor may blur with the rest that follows."""
    blurred_from = rounds[-1].measurement.end - SENSOR_AVERAGE_S
    return comparable([one for one in rounds if one.measurement.start < blurred_from] or rounds[:1])


def stable_part(rounds: Sequence[Round], tolerance: float) -> Sequence[Round]:
    """Return the rounds if they are stable, or else the later half if those are, as warming up can be slow; or none."""
    for part in (rounds, rounds[len(rounds) // 2 :]):
        if len(part) >= _MIN_ROUNDS:
            joules, spread_j = _per_call(part)
            if spread_j is not None and spread_j <= tolerance * joules:
                return part
    return ()


def _per_call(rounds: Sequence[Round], above_w: float = 0.0) -> tuple[float, float | None]:
    """Return the joules per call and their spread, which a single round lacks."""
    calls = sum(one.calls for one in rounds)
    joules = sum(one.joules_above(above_w) for one in rounds) / calls
    if (groups := min(len(rounds), max(_STUDENT_95))) < 2:
        return joules, None
    cuts = [len(rounds) * group // groups for group in range(groups + 1)]
    excess_j = [one.joules_above(above_w) - joules * one.calls for one in rounds]
    squares = sum(sum(excess_j[start:end]) ** 2 for start, end in itertools.pairwise(cuts))
    scatter_j = _STUDENT_95[groups] * math.sqrt(squares * groups / (groups - 1))
    stale_j = _STALENESS_S * sum(one.measurement.peak_power_w or 0.0 for one in rounds) / len(rounds)
    return joules, math.hypot(scatter_j, stale_j, sum(map(_polling_bias_j, rounds))) / calls


def _polling_bias_j(one: Round) -> float:
    peak_w = one.measurement.peak_power_w
    return -_POLLING_BIAS * one.joules_above(peak_w) if peak_w and one.measurement.source == "polled" else 0.0


class _Idle(NamedTuple):
    """This is what the GPUs draw at rest."""

    watts: float | None
    error_w: float
    was_busy: bool | None


def _idle(gpus: Collection[Identity], rests: Iterable[Sequence[RestSample]]) -> _Idle:
    """Take the lowest quiet rest. Work leaves a GPU hot and clocked up, so the error reaches the highest sample."""
    quiet_rests_w: list[list[float]] = []
    ever_working: list[bool] = []
    for samples in rests:
        working = [sample.is_working[gpu] for sample in samples for gpu in gpus if gpu in sample.is_working]
        ever_working += working
        powers = [{use.identity: use.avg_power_w for use in sample.measurement.gpus} for sample in samples]
        if not any(working) and all(gpu in watts for gpu in gpus for watts in powers):
            quiet_rests_w.append([sum(watts[gpu] for gpu in gpus) for watts in powers])
    was_busy = any(ever_working) if ever_working else None
    if not quiet_rests_w:
        return _Idle(None, math.inf, was_busy)
    idle_w = min(sum(rest_w) / len(rest_w) for rest_w in quiet_rests_w)
    return _Idle(idle_w, max(map(max, quiet_rests_w)) - idle_w + _IDLE_SCALE_ERROR * idle_w, was_busy)
