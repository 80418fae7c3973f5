"""Derives the weights of the stated error on the simulated boards. On a manual clock, so the same on every machine.

A scenario is one load on one board, run with several seeds. Each is run once, and what the stated errors were made
from is recorded. No weight affects the energy, so the errors can then be worked out again for any other weights.

Each weight is varied alone, with the others as they are, and gets two least values:

- Overall: the stated error holds the truth 19 times in 20, on average over the scenarios.
- For each: it also does in every single scenario where it does now. The scenario that needs most is named.

The terms overlap, so one can stand in for another, and the least values cannot all be used at once. A weight whose
least values are both 0 is a margin that these simulations cannot determine. A second table has the scenarios that fall
short of 19 in 20, and the smallest rise of one weight that would mend each. It takes about six minutes.
"""

import copy
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest import mock

from harness import header, row
from opentelemetry_instrumentation_matcha._energy.curve import Energy, ReadingCurve
from opentelemetry_instrumentation_matcha._energy.timeline import Timeline
from opentelemetry_instrumentation_matcha._energy.uncertainty import WEIGHTS, Uncertainty
from support import loads
from support.bench import Bench

BOARDS = ("buffered", "lossy", "unbuffered", "no-counter", "averaging", "counter-only")
LOADS = {
    "stalls": lambda bench: loads.run_phases(bench, loads.STALLS, 24),
    "four phases": lambda bench: loads.run_phases(bench, loads.FOUR, 24),
    "slow phases": lambda bench: loads.run_phases(bench, loads.SLOW, 48),
    "a rare phase": lambda bench: loads.run_phases(bench, loads.RARE, 48),
    "quick phases": lambda bench: loads.run_phases(bench, loads.QUICK, 6),
    "shaped spans": lambda bench: loads.run_shaped(bench, 150),
    "late starts": lambda bench: loads.run_late_starts(bench, 250, 0.004, 0.005),
    "bare stalls": lambda bench: loads.run_phases(bench, loads.STALLS, 24, marked=False),
    "34 ms steps": lambda bench: bench.train(12, 0.034),
    "94 ms steps": lambda bench: bench.train(24, 0.094),
    "0.5 s steps": lambda bench: bench.train(48, 0.5),
    "estimates": lambda bench: loads.run_session(bench, 150),
}
SEEDS = range(200, 205)  # not those of the tests or the other benchmarks
COVERAGE = 0.95
FACTORS = (1e-9, *(tenths / 10 for tenths in range(1, 16)), 2, 3, 5)  # of the value in use; the first stands for 0
MOST_PERIODS = 300  # of one run


class Period(NamedTuple):
    """One figure that was given a stated error."""

    start: float
    end: float
    energy: Energy
    true_j: float
    stated_j: float
    readings: ReadingCurve
    resolution_s: float
    estimate: tuple | None  # the arguments for its unsettled part


class Recording:
    """One run: how each stretch was settled, and each figure beside the truth."""

    def __init__(self, board, load, seed):
        self.stretches, self.periods, self._estimate = [], [], None
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.object(Timeline, "forget"),
            self._spy("add"),
            self._spy("of_estimate"),
            self._spy("half_width_j"),
        ):
            bench = Bench(Path(folder, "gpus"), [board], seed=seed)
            self._joules_at = bench.host.joules_at
            with bench.running():
                bench.work(1 + seed % 5 / 23)  # so that the load starts at another point of the sensor's cycle
                load(bench)
        del self._joules_at
        self.total = max(self.periods, key=lambda period: period.end - period.start)
        spans = [period for period in self.periods if period.end - period.start < 5]
        spans = [period for period in spans if period.estimate] or spans
        self.periods = bench.random.sample(spans, min(len(spans), MOST_PERIODS))

    def _spy(self, name):
        method, note = getattr(Uncertainty, name), getattr(self, f"_note_{name}")

        def spy(uncertainty, *arguments):
            result = method(uncertainty, *arguments)
            note(uncertainty, result, *arguments)
            return result

        return mock.patch.object(Uncertainty, name, spy)

    def _note_add(self, uncertainty, _, *arguments):
        self.counter_age_s = uncertainty._counter_age_s
        self.stretches.append(arguments)

    def _note_of_estimate(self, _, __, readings, *arguments):
        self._estimate = (copy.deepcopy(readings), *arguments)  # the curve has yet to grow

    def _note_half_width_j(self, uncertainty, stated_j, energy, readings, start, end):
        estimate, self._estimate = self._estimate, None
        true_j = self._joules_at(end) - self._joules_at(start)
        readings = estimate[0] if estimate else readings
        self.periods.append(Period(start, end, energy, true_j, stated_j, readings, uncertainty.resolution_s, estimate))

    def stated_j(self, periods, weights):
        """What the stated errors of some of its periods would have been."""
        uncertainty, errors = Uncertainty(self.counter_age_s, weights), []
        for stretch in self.stretches:
            uncertainty.add(*stretch)
        for period in periods:
            uncertainty.resolution_s = period.resolution_s
            start, end, energy = period.start, period.end, period.energy
            watts = energy.joules / (end - start)
            parts = [(start, end - period.estimate[1] if period.estimate else end)]
            if period is self.total:  # which is added up as it is settled
                parts = [(max(a, start), min(b, end)) for a, b, *_ in self.stretches]
            found = [uncertainty.of_settled(a, b, watts * (b - a)) for a, b in parts if b - a > 1e-9]
            variance, bias_j = sum(part[1] for part in found), sum(part[2] for part in found)
            bias_j += uncertainty.of_estimate(*period.estimate) if period.estimate else 0.0
            energy = energy._replace(variance=variance, bias_j=bias_j)
            errors.append(uncertainty.half_width_j(energy, period.readings, start, end))
        return errors


def record():
    """The periods of each scenario, by recording. The totals of a board's runs are one more scenario."""
    scenarios = defaultdict(dict)
    for board in BOARDS:
        for name, load in LOADS.items():
            for seed in SEEDS:
                recording = Recording(board, load, seed)
                scenarios[f"{board}, {name}"][recording] = recording.periods
                scenarios[f"{board}, run totals"][recording] = [recording.total]
    return scenarios


def missed(scenario, weights):
    """Its periods whose stated error does not hold the truth."""
    found = {}
    for recording, periods in scenario.items():
        errors = zip(periods, recording.stated_j(periods, weights), strict=True)
        if own := [period for period, stated_j in errors if abs(period.energy.joules - period.true_j) > stated_j]:
            found[recording] = own
    return found


def count(scenario):
    return sum(map(len, scenario.values()))


def coverages(scenario, name):
    """Its coverage at each multiple of one weight. A wider error misses no period that a narrower one held."""
    found, left = {}, scenario
    for factor in FACTORS:
        left = missed(left, WEIGHTS._replace(**{name: factor * getattr(WEIGHTS, name)}))
        found[factor] = 1 - count(left) / count(scenario)
    return found


def least(by_factor):
    """The least multiple that gives enough coverage, or infinity."""
    return min((factor for factor, coverage in by_factor.items() if coverage >= COVERAGE), default=math.inf)


def value(name, factor):
    return f"{round(factor * getattr(WEIGHTS, name), 6):.3g}" if factor < math.inf else "none"


def check_replay(scenario):
    """Working the errors out again must give those that were stated. A total is cut up a little differently."""
    differences = [
        abs(again_j / period.stated_j - 1)
        for recording, periods in scenario.items()
        for period, again_j in zip(periods, recording.stated_j(periods, WEIGHTS), strict=True)
    ]
    assert fmean(differences) < 0.02


def show(scenarios):
    for scenario in scenarios.values():
        check_replay(scenario)
    now = {title: 1 - count(missed(scenario, WEIGHTS)) / count(scenario) for title, scenario in scenarios.items()}
    short = [title for title in scenarios if now[title] < COVERAGE]
    print(f"{len(scenarios)} scenarios: {fmean(now.values()):.1%} covered on average, and {len(short)} fall short.")

    header("Weight", "In use", "Least overall", "Least for each", "Needed by")
    needs = {}
    for name in WEIGHTS._fields:
        found = {title: coverages(scenario, name) for title, scenario in scenarios.items()}
        overall = least({factor: fmean(own[factor] for own in found.values()) for factor in FACTORS})
        needs[name] = {title: least(own) for title, own in found.items()}
        neediest = max((title for title in scenarios if title not in short), key=needs[name].get)
        factor = needs[name][neediest]
        why = neediest if factor > FACTORS[0] else "the average" if overall > FACTORS[0] else "nothing: a margin"
        row(name, value(name, 1), value(name, overall), value(name, factor), why)

    header("Scenario that falls short", "Covered", "Mended by")
    for title in sorted(short, key=now.get):
        factor, name = min((needs[name][title], name) for name in needs)
        remedy = f"{name} = {value(name, factor)}" if factor < math.inf else f"no one weight, up to {FACTORS[-1]} times"
        row(title, f"{now[title]:.0%}", remedy)


if __name__ == "__main__":
    show(record())
