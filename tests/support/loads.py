"""Loads with phases, for a bench, and how well their spans' energy and stated error match the truth."""

import contextlib
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import opentelemetry_instrumentation_matcha as matcha

from .bench import ENERGY
from .nvml import IDLE_W, Board

ERROR = "matcha.energy_error_j"
STALLS = [("compute", 0.12, 650), ("wait", 0.04, 130)]
FOUR = [("load", 0.012, 130), ("forward", 0.025, 560), ("backward", 0.05, 680), ("update", 0.008, 380)]
SLOW = [("data", 0.3, 100), ("forward", 0.5, 550), ("backward", 1.0, 680), ("update", 0.03, 350)]
RARE = [("a", 0.6, 650), ("b", 0.25, 140), ("c", 0.02, 400)]
QUICK = [("compute", 0.006, 650), ("wait", 0.003, 250)]
REPLAY = Board(0.001, usage_window_s=0.001, gain=1, has_counter=0)
"""Shows a recording as it is."""


def run_phases(bench, phases, seconds, *, jitter=0.1, noise=0.02, marked=True):
    """With a swell, a drop half way and noise, so that no constant can pass for a measurement."""
    began = bench.clock.now()
    while (elapsed := bench.clock.now() - began) < seconds:
        level = (0.92 + 0.08 * math.sin(elapsed)) * (0.75 if elapsed > seconds / 2 else 1)
        with bench.tracer.start_as_current_span("step"):
            for name, phase_s, watts in phases:
                with bench.tracer.start_as_current_span(name) if marked else contextlib.nullcontext():
                    length_s = phase_s * bench.random.uniform(1 - jitter, 1 + jitter)
                    bench.work(length_s, watts * level * bench.random.gauss(1, noise))
    bench.host.draw(IDLE_W)


def vary(bench, seconds):
    return seconds * bench.random.uniform(0.9, 1.1)


def run_shaped(bench, steps):
    """A wait, and then a span whose power changes within it."""
    for _ in range(steps):
        bench.span("wait", vary(bench, 0.03), 130)
        with bench.tracer.start_as_current_span("compute"):
            for seconds, watts in (0.04, 560), (0.08, 690), (0.015, 380):
                bench.work(vary(bench, seconds), watts)


def run_late_starts(bench, steps, between_s, starting_s):
    """Steps whose work starts a little after their span does, as on a GPU that runs behind."""
    for _ in range(steps):
        bench.work(between_s * bench.random.uniform(0.5, 1.5), IDLE_W)
        with bench.tracer.start_as_current_span("step"):
            bench.work(starting_s)
            bench.work(bench.random.uniform(0.04, 0.14), bench.random.gauss(620, 20))


def run_session(bench, steps):
    """Steps of a session. Returns the session, and each step's estimate with its true energy."""
    results = []
    with matcha.session() as session:
        for number in range(steps):
            start = bench.clock.time_ns()
            session.step_begin()
            bench.work(0.1, (500 + 50 * math.sin(number / 10)) * bench.random.gauss(1, 0.02))
            results.append((session.step_end(number), bench.host.true_j(start, bench.clock.time_ns())))
    return session, results


def replay(bench, recording):
    """A real card's readings, with spans at its load's edges. Each span is given what an external meter saw."""
    began, readings = bench.clock.now(), recording["readings"][::-1]

    def play_until(time):
        while readings and readings[-1][0] <= time:
            bench.work(began + readings[-1][0] - bench.clock.now())
            bench.host.draw(readings.pop()[1])
        bench.work(began + time - bench.clock.now())

    play_until(recording["steps"][0][0]["start"])
    for phases in recording["steps"]:
        with bench.tracer.start_as_current_span("step", attributes={"meter_j": sum(p["meter_j"] for p in phases)}):
            for phase in phases:
                with bench.tracer.start_as_current_span(phase["name"], attributes={"meter_j": phase["meter_j"]}):
                    play_until(phase["end"])
    play_until(recording["readings"][-1][0])


def phase_energy(bench):
    return bench.values("matcha.train.phase.energy", by="matcha.phase")


class Outcome(NamedTuple):
    """Of one span, with errors as parts of its true energy."""

    error: float
    stated: float
    is_fitted: bool


class Score(NamedTuple):
    error: float  # the mean
    stated: float  # the median
    covered: float  # the share of spans whose interval holds the truth
    fitted: float

    @classmethod
    def of(cls, outcomes):
        return cls(
            statistics.fmean(abs(o.error) for o in outcomes),
            statistics.median(o.stated for o in outcomes),
            statistics.fmean(abs(o.error) <= o.stated for o in outcomes),
            statistics.fmean(o.is_fitted for o in outcomes),
        )


def outcomes(bench):
    by_name = defaultdict(list)
    for span in bench.spans():
        got = span.attributes
        true_j = got.get("meter_j") or bench.host.true_j(span.start_time, span.end_time)
        outcome = Outcome(got[ENERGY] / true_j - 1, got[ERROR] / true_j, got["matcha.attribution"] == "fitted")
        by_name[span.name].append(outcome)
    return by_name


def scores(bench):
    return {name: Score.of(found) for name, found in outcomes(bench).items()}


def overall(bench):
    return Score.of([outcome for found in outcomes(bench).values() for outcome in found])
