"""From rounds of calls to joules per call, and how far that may be out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._meter.window import Measurement

_LEAST_ROUNDS = 5
# Neighbouring rounds are alike, so their scatter is taken between a few groups of them.
_STUDENT_95 = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36}  # by the number of groups
# The counter that gives the scale is up to 100 ms stale at each end. No scatter shows that, since all rounds share it.
_STALENESS_S = 0.08
# With no counter, nothing corrects readings that favour one part of a call: by up to this much of the swing in power.
_UNCHECKED_SWING = 1 / 3


class Round(NamedTuple):
    calls: int
    measurement: Measurement

    @property
    def seconds(self) -> float:
        return self.measurement.end - self.measurement.start

    def joules_above(self, watts: float) -> float:
        return (self.measurement.energy_j or 0.0) - watts * self.seconds

    @property
    def unchecked_j(self) -> float:
        peak_w = self.measurement.peak_power_w
        return -_UNCHECKED_SWING * self.joules_above(peak_w) if peak_w and self.measurement.source == "polled" else 0.0


class PerCall(NamedTuple):
    joules: float
    spread_j: float | None  # one round has none


def comparable(rounds: Sequence[Round]) -> list[Round]:
    """Those whose energy is known, and for the same GPUs as the latest's."""
    known = [r for r in rounds if r.measurement.energy_j is not None]
    gpus = [{use.identity for use in r.measurement.gpus} for r in known]
    return [r for r, its_gpus in zip(known, gpus, strict=True) if its_gpus == gpus[-1]]


def stable_part(rounds: Sequence[Round], tolerance: float) -> Sequence[Round]:
    """All of them, or else the later half, since warming up can take longer than it was given; or none."""
    for part in (rounds, rounds[len(rounds) // 2 :]):
        if len(part) >= _LEAST_ROUNDS:
            joules, spread_j = per_call(part)
            if spread_j is not None and spread_j <= tolerance * joules:
                return part
    return ()


def per_call(rounds: Sequence[Round], above_w: float = 0.0) -> PerCall:
    calls = sum(r.calls for r in rounds)
    joules = sum(r.joules_above(above_w) for r in rounds) / calls
    if (count := min(len(rounds), max(_STUDENT_95))) < 2:
        return PerCall(joules, None)
    cuts = [len(rounds) * group // count for group in range(count + 1)]
    excess_j = [r.joules_above(above_w) - joules * r.calls for r in rounds]
    squares = sum(sum(excess_j[start:end]) ** 2 for start, end in itertools.pairwise(cuts))
    scatter_j = _STUDENT_95[count] * math.sqrt(squares * count / (count - 1))
    stale_j = _STALENESS_S * sum(r.measurement.peak_power_w or 0.0 for r in rounds) / len(rounds)
    return PerCall(joules, math.hypot(scatter_j, stale_j, sum(r.unchecked_j for r in rounds)) / calls)
