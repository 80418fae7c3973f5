"""Keeps a device's model up to date, and decides whether it is to be believed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from ..schedule import Schedule, Segment
from .fit import SPREAD, Fit, Problem
from .layout import Layout, Lens
from .level import Level, Noise, Series
from .model import Leftovers, Model
from .naming import Naming, repeating_names
from .readings import SPARSE_S, Readings, Sample

_LEAST_READINGS, _MOST_READINGS, _SEARCH_READINGS = 12, 240, 100
_LONGEST_HISTORY_S = 24.0
_ENOUGH_SEGMENTS, _MOST_SEGMENTS = 60, 4000
_CALM_STRIDE = 6  # of the readings far from any edge, which say little of the names
_SEARCH_INTERVALS_S = (0.75, 300.0)
_MOST_RIVALS = 3
_LESSON_LIFE_S = 1.5
_ALIKE = 0.5  # how far chance can part the misfits of two GPUs with the same load
_LEAST_SHOWN = 0.05  # of the contrast between names, in the readings
_FEW_READINGS = 4
_LEAST_LIKELY_POWER, _MOST_MISFIT = 0.1, 0.03  # of the mean reading
_LEAST_CYCLE, _WIDEST_LENS = 0.8, 1.25  # in usual lenses, and in spacings
_LONGEST_KNOWN_LENS_S = 0.11
_RIVAL_EVIDENCE, _TRUSTED_EVIDENCE = 8.0, 4.0  # log odds
_LEAST_BLIND_DOUBT = SPREAD / 3  # only the spans' lengths speak then, and they vary more on the host than on the GPU
_ROUGH = 0.04  # steps are cut into parts only if readings stray this far from what their names predict


class _Lesson(NamedTuple):
    time: float
    models: Sequence[Model]
    misfit: float
    search_due: float
    search_interval_s: float


Lessons = dict[str, _Lesson]
"""The latest that any of a process's GPUs of one model has learnt. They mostly do the same work, and have one lens."""


class Learner:
    def __init__(self) -> None:
        self.shared: Lessons = {}
        self._whole, self._in_parts = _Rivals("whole"), _Rivals("in parts")
        self._cut_steps: Model | None = None
        self._flat_noise = Noise()
        self.readings_used = 0

    def learn(self, schedule: Schedule, readings: Readings, now: float) -> Model:
        spacing_s = readings.spacing_s
        lens, since = readings.usual_lens(spacing_s), now - min(_MOST_READINGS * spacing_s, _LONGEST_HISTORY_S)
        if len(spans := schedule.segments(since, now)) < _ENOUGH_SEGMENTS:
            spans = schedule.segments(since := now - _LONGEST_HISTORY_S, now)
        naming = Naming.by_length(spans := spans[-_MOST_SEGMENTS:])
        names = repeating_names(segments := naming.of(spans))
        model, self.readings_used = Model.ignorant(names, segments, lens)._replace(naming=naming), 0
        if not names:
            return model
        layout = Layout(segments, names)
        sample = _sample(layout, readings.between(max(since, segments[0].start), now), lens, spacing_s)
        self.readings_used = len(sample.times)
        problem = Problem(layout, sample, spacing_s, lens, _cycle_s(segments, names), naming)
        has_names = len(names) > 1 and problem.cycle_s > _LEAST_CYCLE * lens.width_s
        has_steps = spacing_s > SPARSE_S and _are_mostly_bare_steps(segments)
        if self.readings_used < _LEAST_READINGS or not (has_names or has_steps):
            return model
        level = self._flat(problem)
        evidence = -level.cost / 2 - (self.readings_used - 1) * math.log(statistics.fmean(sample.watts))
        if has_names:
            fits = self._whole.fit(problem, now, self.shared)
            if not has_steps and _is_misshapen(fits[0]) and (finer := naming.cutting(segments)).cut_names:
                parts = self._in_parts.fit(_renamed(problem, finer, spans), now, self.shared)
                fits = parts if _judged(parts, max(evidence, fits[0].evidence)).leftovers else fits
            model = _judged(fits, evidence)
            if model.leftovers:
                level, evidence = fits[0].level, fits[0].evidence
            elif problem.cycle_s < _WIDEST_LENS * max(spacing_s, lens.width_s, readings.held_s):
                model = _perhaps_blind(model, fits[0].problem, level.noise, readings.held_s)
        if has_steps and level.variance * (1 + level.noise.drift * spacing_s) > _ROUGH**2:
            cut = _judged([self._fit_steps(problem, spans)], evidence)
            self._cut_steps = cut if cut.leftovers else None
            return self._cut_steps or model
        return model

    def _flat(self, problem: Problem) -> Level:
        """The explanation to beat: that names make no difference."""
        sample = problem.sample
        mean, count = statistics.fmean(sample.watts), len(sample.times)
        level = Level(
            Series(sample.times, [w / mean for w in sample.watts], [1.0] * count, [0.0] * count, problem.most_drift),
            self._flat_noise,
        )
        level = level.tuned().tuned()
        self._flat_noise = level.noise._replace(leap=math.inf)
        return level

    def _fit_steps(self, problem: Problem, spans: Sequence[Segment]) -> Fit:
        lens = problem.usual_lens if problem.usual_lens.delay_s else Lens(problem.spacing_s / 4, 0.0)
        problem = _renamed(problem, problem.naming._replace(cuts_steps=True), spans)._replace(usual_lens=lens)
        start = self._cut_steps or Model.ignorant([], [], lens)
        return _resume(start._replace(lens=lens), problem).improved(6)


class _Rivals:
    """The lenses that are still in the running for one naming."""

    def __init__(self, naming: str) -> None:
        self._naming = naming
        self._models: list[Model] = []
        self._search_due = -math.inf
        self._search_interval_s = _SEARCH_INTERVALS_S[0]

    def fit(self, problem: Problem, now: float, shared: Lessons) -> list[Fit]:
        """The best first."""
        lesson = shared.get(self._naming)
        is_news = lesson and lesson.models is not self._models and now - lesson.time < _LESSON_LIFE_S
        if lesson and is_news and (fits := _adapted(lesson, problem)):
            self._search_due, self._search_interval_s = lesson.search_due, lesson.search_interval_s
            self._models = [Model.of([fit]) for fit in fits]
            return fits
        starts = self._models
        if now >= self._search_due:
            # The lens belongs to the sensor. Once many readings have shown it, it need hardly be sought again.
            growth = 40 if len(problem.sample.times) >= _SEARCH_READINGS else 2
            self._search_interval_s = min(growth * self._search_interval_s, _SEARCH_INTERVALS_S[1])
            self._search_due = now + self._search_interval_s
            starts = starts + _search(problem)
        fits = _distinct([_resume(start, problem).improved(4) for start in starts])
        self._models = [Model.of([fit]) for fit in fits]
        shared[self._naming] = _Lesson(now, self._models, _misfit(fits[0]), self._search_due, self._search_interval_s)
        return fits


def _adapted(lesson: _Lesson, problem: Problem) -> list[Fit]:
    """Another GPU's models, moved a step towards this one's readings. Empty if those look different."""
    models = lesson.models
    if set(models[0].names) != set(problem.layout.names):
        return []
    fits = [Fit(problem, model.power_of(problem.layout.names), model.lens, model.noise) for model in models]
    if abs(_misfit(fits[0]) - lesson.misfit) > _ALIKE:
        return []
    return _distinct([fit.stepped() for fit in fits])


def _misfit(fit: Fit) -> float:
    """The log of the variance with which it predicts a reading."""
    return fit.level.cost / len(fit.predicted)


def _renamed(problem: Problem, naming: Naming, spans: Sequence[Segment]) -> Problem:
    segments = naming.of(spans)
    return problem._replace(layout=Layout(segments, repeating_names(segments)), naming=naming)


def _is_misshapen(fit: Fit) -> bool:
    """Whether power changes within the spans, in the same way each time."""
    return min(fit.watts) < _LEAST_LIKELY_POWER * fit.mean_w or Leftovers.of(fit).misfit > _MOST_MISFIT


def _perhaps_blind(model: Model, problem: Problem, noise: Noise, held_s: float) -> Model:
    """A lens of one cycle sees the same mix of names every time, however much they differ."""
    blind = Lens(problem.cycle_s, problem.usual_lens.delay_s)
    model = model.doubting(Model.of([Fit(problem, [1.0] * len(model.names), blind, noise)]), _LEAST_BLIND_DOUBT)
    return model._replace(lens=blind) if model.lens.width_s < held_s / 2 else model


def _judged(fits: Sequence[Fit], evidence_to_beat: float) -> Model:
    model, best = Model.of(fits), fits[0]
    is_clear = model.uncertainty < min(model.contrast, SPREAD**2) / 4
    # If the names show in only a few readings, the fit rests on those, or on how long the spans were.
    predicted, few = sorted(best.predicted), max(_FEW_READINGS, len(best.predicted) // 40)
    shows = (predicted[-1 - few] - predicted[few]) / best.mean_w > _LEAST_SHOWN * model.contrast**0.5
    is_trusted = is_clear and shows and best.evidence - evidence_to_beat > _TRUSTED_EVIDENCE
    return model.trusting(best) if is_trusted else model


def _resume(start: Model, problem: Problem) -> Fit:
    return Fit(problem, start.power_of(problem.layout.names), start.lens, start.noise._replace(leap=math.inf))


def _search(problem: Problem) -> list[Model]:
    """Steps lead only to the nearest good lens, so start from several."""
    problem = problem._replace(sample=problem.sample.only(range(len(problem.sample.times))[-_SEARCH_READINGS:]))
    spacing, usual = problem.spacing_s, problem.usual_lens
    lenses = [usual] if usual.delay_s else [Lens(part * spacing, 0.0) for part in (0.25, 0.5, 0.75, 1.0)]
    if spacing < SPARSE_S and not usual.delay_s:  # samples can come faster than what they tell of
        lenses = [*lenses[1::2], Lens(0.05, 0.0), Lens(0.1, 0.0), Lens(spacing / 2, 0.02), Lens(spacing / 2, 0.04)]
        lenses.append(Lens(0.01, -0.01))  # a polled reading's time can be half a poll early
    flat = [1.0] * len(problem.layout.names)
    fits = _distinct([Fit(problem, flat, lens, Noise()).improved(3) for lens in lenses])
    # A lens that is wider by a whole cycle reads the same, only fainter.
    if (width_s := fits[0].lens.width_s + problem.cycle_s) < max(_WIDEST_LENS * spacing, _LONGEST_KNOWN_LENS_S):
        fits.append(Fit(problem, flat, fits[0].lens._replace(width_s=width_s), Noise()).improved(3))
    return [Model.of([fit]) for fit in _distinct(fits)]


def _are_mostly_bare_steps(segments: Sequence[Segment]) -> bool:
    steps = [segment for segment in segments if segment.is_whole_step]
    return len(steps) > 2 and sum(step.end - step.start for step in steps) > (steps[-1].end - steps[0].start) / 2


def _cycle_s(segments: Sequence[Segment], names: Sequence[Hashable]) -> float:
    starts = [segment.start for segment in segments if segment.name == names[0]]
    return statistics.median(b - a for a, b in pairwise(starts))


def _distinct(fits: list[Fit]) -> list[Fit]:
    """The best, and those with other lenses that are not ruled out."""
    kept: list[Fit] = []
    for fit in sorted(fits, key=lambda fit: -fit.evidence):
        is_new = all(math.dist(fit.lens, other.lens) > 0.15 * other.lens.width_s for other in kept)
        if is_new and (not kept or fit.evidence > kept[0].evidence - _RIVAL_EVIDENCE):
            kept.append(fit)
    return kept[:_MOST_RIVALS]


def _sample(layout: Layout, readings: Sample, lens: Lens, spacing_s: float) -> Sample:
    """The latest readings that saw only names of the layout's."""
    back_s, ahead_s = max(lens.width_s + lens.delay_s, spacing_s) + 0.01, max(-lens.delay_s, 0.0)
    times = readings.times
    rows = [i for i, time in enumerate(times) if layout.is_named(time - back_s, time + ahead_s)]
    if len(rows) > _MOST_READINGS:
        rows = [
            i for i in rows if not i % _CALM_STRIDE or layout.is_near_edge(times[i] - 3 * back_s, times[i] + back_s)
        ]
    return readings.only(rows[-_MOST_READINGS:])
