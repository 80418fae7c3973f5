"""These types hold what one pass of Nsight Compute found."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .metrics import DURATION, FIGURES

_DURATION_TOLERANCE = 0.01  # a page that rescales a duration leaves it two decimals


class LaunchKey(NamedTuple):
    """A key identifies a launch on every page of a pass."""

    number: int
    process: str
    kernel: str


class Advice(NamedTuple):
    """A piece of advice is the finding of one of NVIDIA's rules."""

    rule: str
    is_warning: bool
    text: str
    speedup_pct: float | None


@dataclass
class Launch:
    """A launch is one run of a kernel, with the counters that were collected for it."""

    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    figures: dict[str, float] = field(default_factory=dict)  # by the keys of `FIGURES`
    stall_cycles: dict[str, float] = field(default_factory=dict)  # of a warp, for each instruction that it issued
    advice: list[Advice] = field(default_factory=list)
    diverges: bool = False


class SourceLine(NamedTuple):
    """A source line is the place that an instruction was compiled from."""

    file: str
    number: int


@dataclass(slots=True)
class Instruction:
    """An instruction has counts that are summed over the launches. One that was not collected is absent."""

    address: int
    sass: str
    counts: dict[str, int] = field(default_factory=dict)
    stall_samples: collections.Counter[str] = field(default_factory=collections.Counter)
    source: SourceLine | None = None

    @property
    def active_threads(self) -> float | None:
        threads, executed = self.counts.get("thread_executions"), self.counts.get("executed")
        return threads / executed if threads is not None and executed else None


Listing = dict[int, Instruction]
"""A listing has a kernel's instructions, by their offset from its first address."""


def samples_in(listing: Listing) -> int:
    """Count the times that a warp was sampled at any of the instructions."""
    return sum(instruction.counts.get("samples", 0) for instruction in listing.values())


@dataclass(frozen=True)
class ProfiledKernel:
    """A profiled kernel sums up the launches that have one name."""

    name: str
    launches: Mapping[LaunchKey, Launch]
    listing: Listing

    @property
    def total_us(self) -> float | None:
        durations = [launch.figures[DURATION] for launch in self.launches.values() if DURATION in launch.figures]
        return sum(durations) if durations and len(durations) == len(self.launches) else None

    @property
    def figures(self) -> dict[str, float]:
        """Each figure is a mean over the launches, in which rates are weighted by duration."""
        means = {
            name: self._mean([launch.figures.get(name) for launch in self.launches.values()], by_time=figure.is_rate)
            for name, figure in FIGURES.items()
        }
        return {name: mean for name, mean in means.items() if mean is not None}

    @property
    def stall_cycles(self) -> dict[str, float]:
        """The cycles are means over the launches, weighted by duration, with the largest first."""
        launches = self.launches.values()
        reasons = dict.fromkeys(reason for launch in launches for reason in launch.stall_cycles)
        means = ((one, self._mean([each.stall_cycles.get(one) for each in launches], by_time=True)) for one in reasons)
        return dict(sorted(((one, mean) for one, mean in means if mean is not None), key=lambda pair: -pair[1]))

    @property
    def advice(self) -> list[Advice]:
        """The advice is that for the longest launch, with the most promising first."""
        longest = max(self.launches.values(), key=lambda launch: launch.figures.get(DURATION, 0), default=Launch())
        return sorted(longest.advice, key=lambda advice: (-(advice.speedup_pct or 0), not advice.is_warning))

    @property
    def has_counters(self) -> bool:
        return bool(self.figures or self.stall_cycles or self.listing or self.advice)

    def _mean(self, values: Sequence[float | None], *, by_time: bool) -> float | None:
        weights = [launch.figures.get(DURATION, 0) if by_time else 1 for launch in self.launches.values()]
        known = [(value, weight) for value, weight in zip(values, weights, strict=True) if value is not None]
        if known and all(weight for _, weight in known):
            return sum(value * weight for value, weight in known) / sum(weight for _, weight in known)
        return statistics.fmean(value for value, _ in known) if known else None


@dataclass
class Profile:
    """A profile is all that is known of one pass, from one of its pages or from several."""

    launches: dict[LaunchKey, Launch] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)  # by kernel

    def kernels(self) -> list[ProfiledKernel]:
        """Sum the launches up by kernel, with the one that took longest first."""
        launches: dict[str, dict[LaunchKey, Launch]] = {}
        for key, launch in self.launches.items():
            launches.setdefault(key.kernel, {})[key] = launch
        names = dict.fromkeys([*launches, *self.listings])
        kernels = [ProfiledKernel(name, launches.get(name, {}), self.listings.get(name, {})) for name in names]
        return sorted(kernels, key=lambda kernel: -(kernel.total_us or 0))

    def is_same_pass(self, other: Profile) -> bool:
        """Tell whether two profiles may be merged. Two passes would be averaged into figures that neither had."""
        if not self.launches or not other.launches:
            names = [{key.kernel for key in each.launches} | each.listings.keys() for each in (self, other)]
            return not all(names) or not names[0].isdisjoint(names[1])
        shared = self.launches.keys() & other.launches.keys()
        return bool(shared) and all(_durations_agree(self.launches[key], other.launches[key]) for key in shared)

    def merge(self, other: Profile) -> None:
        """Add what another page of the same pass has. What is already known stays."""
        for key, launch in other.launches.items():
            known = self.launches.setdefault(key, launch)
            known.figures = launch.figures | known.figures
            known.stall_cycles = launch.stall_cycles | known.stall_cycles
            known.advice = known.advice or launch.advice
        for kernel, listing in other.listings.items():
            both = (self.listings.get(kernel, {}), listing)
            sources = {one.address: one.source for each in both for one in each.values() if one.source}
            self.listings[kernel] = max(both, key=len)
            for instruction in self.listings[kernel].values():
                instruction.source = sources.get(instruction.address)


def _durations_agree(one: Launch, other: Launch) -> bool:
    durations = [launch.figures[DURATION] for launch in (one, other) if DURATION in launch.figures]
    return not durations or math.isclose(durations[0], durations[-1], rel_tol=_DURATION_TOLERANCE)
