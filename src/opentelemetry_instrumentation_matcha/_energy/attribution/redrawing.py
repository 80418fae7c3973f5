"""Redraws a stretch of a device's power by the model, where that is to be believed."""

from __future__ import annotations

import contextlib
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from ..curve import Curve, Piece
from ..schedule import Schedule, Segment
from .doubt import Doubt
from .fit import Fit, Problem
from .layout import Lens
from .learner import Learner, Lessons
from .model import Model
from .readings import Readings, Roughness

if TYPE_CHECKING:
    from ..timeline import Stretch

_YOUNG_INTERVAL_S, _INTERVAL_S = 1.5, 10.0  # between two lessons
_MATURE_READINGS = 150
_HINDSIGHT_S, _HINDSIGHT_READINGS, _QUIET_S = 2.0, 60, 5.0
_MARGIN_READINGS = 15
_LEAST_READINGS, _LEAST_USABLE = 4, 0.5
_SURPRISING = 3.0  # times the usual variance
_UNKNOWN_ROUGHNESS, _SENSOR_NOISE = 0.1, 0.01
_QUICK_REPAYMENT_S, _REPAYMENT_S = 4.0, 8.0
_LEAST_LEVEL = 1e-3


class Redrawn(NamedTuple):
    pieces: list[Piece]
    doubt: Doubt
    correction: float = 1.0  # by which the model was scaled to keep its total

    @property
    def joules(self) -> float:
        return sum(watts * (b - a) for a, b, watts in self.pieces)


class Attribution:
    def __init__(self) -> None:
        self.readings = Readings()
        self.schedule = Schedule()
        self._learner = Learner()
        self._model = Model.ignorant([], [], self.readings.usual_lens(self.readings.spacing_s))
        self._learnt_at = -math.inf
        self._owed_j = 0.0  # the integral of the readings, less what has been drawn in its place

    def join(self, schedule: Schedule, lessons: Lessons) -> None:
        """Be one of the GPUs that a process's spans are measured on."""
        self.schedule, self._learner.shared = schedule, lessons

    def hindsight_s(self, now: float) -> float:
        """How long a moment would like to wait to be drawn, so that the model knows what came after it."""
        if now - self.schedule.active_at > _QUIET_S:
            return 0.0
        return _HINDSIGHT_S if self._learner.readings_used > _HINDSIGHT_READINGS else math.inf

    def profile(self, stretch: Stretch) -> Redrawn:
        """Work out the power over a stretch. This may run a fit, which is slow."""
        start, end, curve, read_until, has_gap, has_counter, _ = stretch
        self.readings.forget(read_until)
        spacing_s, fit = self.readings.spacing_s, None
        since, until = start - _MARGIN_READINGS * spacing_s, end + _MARGIN_READINGS * spacing_s
        segments = self.schedule.segments(since - 1, until + 1)
        with contextlib.suppress(ArithmeticError):  # readings that defeat the fit can still be integrated
            fit = self._fit(segments, since, until, now=read_until)
        model, integral_j = self._model, curve.joules(start, end)
        mean_w = integral_j / (end - start)
        rough = self.readings.roughness(min(start - spacing_s, end - max(2.0, 5 * spacing_s)), end + 2 * spacing_s)
        rough = rough or Roughness((_UNKNOWN_ROUGHNESS * mean_w) ** 2, 0.0)
        if not fit or has_gap:
            layout = model.layout(segments) if segments else None
            return Redrawn(list(curve.pieces(start, end)), Doubt(model, layout, mean_w, spacing_s, rough))
        residual = Roughness(fit.level.variance, fit.level.variance * fit.level.noise.drift * spacing_s)
        unit_w = fit.watts[0] / model.power[0]
        doubt = Doubt(model, fit.problem.layout, unit_w, spacing_s, rough, residual, self.readings.are_loosely_timed)
        redrawn = Redrawn(list(_pieces(fit, curve, start, end)), doubt)
        if has_counter and fit.problem.may_beat:  # the integral is then too noisy to be of help
            return redrawn
        repayment_s = _REPAYMENT_S if has_counter or fit.problem.may_beat else _QUICK_REPAYMENT_S
        return self._steered(redrawn, integral_j, min(1.0, (end - start) / repayment_s))

    def _steered(self, redrawn: Redrawn, integral_j: float, haste: float) -> Redrawn:
        """The model only shares energy out, so its total is kept with the readings' own."""
        joules = redrawn.joules
        self._owed_j += integral_j - joules
        repaid_j = max(self._owed_j * haste, -joules / 2)
        self._owed_j -= repaid_j
        correction = 1 + repaid_j / joules
        return Redrawn([(a, b, watts * correction) for a, b, watts in redrawn.pieces], redrawn.doubt, correction)

    def _fit(self, segments: Sequence[Segment], start: float, end: float, now: float) -> Fit | None:
        age_s = now - self._learnt_at
        if age_s < (_INTERVAL_S if self._learner.readings_used >= _MATURE_READINGS else _YOUNG_INTERVAL_S):
            fit = self._follow(segments, start, end)
            if age_s < _YOUNG_INTERVAL_S or not self._is_outdated(fit, segments):
                return fit
        self._learnt_at = now
        self._model = self._learner.learn(self.schedule, self.readings, now)
        return self._follow(segments, start, end)

    def _is_outdated(self, fit: Fit | None, segments: Sequence[Segment]) -> bool:
        model = self._model
        if fit and fit.level.variance > _SURPRISING * model.variance:
            return True
        known = {None, *model.names}
        strangers = [segment.name for segment in model.naming.of(segments) if segment.name not in known]
        return not model.is_full and len(strangers) > 2 * len(set(strangers)) + 1  # new names, which repeat

    def _follow(self, segments: Sequence[Segment], start: float, end: float) -> Fit | None:
        """The model laid over a period's readings, if it applies there."""
        model, spacing_s = self._model, self.readings.spacing_s
        if not (model.leftovers and segments):
            return None
        layout, (width, delay) = model.layout(segments), model.lens
        sample = self.readings.between(start, end)
        rows = [i for i, time in enumerate(sample.times) if layout.is_named(time - delay - width, time - delay)]
        if len(rows) < max(_LEAST_READINGS, _LEAST_USABLE * sum(layout.seconds(start, end)[:-1]) / spacing_s):
            return None
        problem = Problem(layout, sample.only(rows), spacing_s, model.lens, model.cycle_s, model.naming)
        return Fit(problem, model.power, model.lens, model.noise)


def _pieces(fit: Fit, curve: Curve, start: float, end: float) -> Iterator[Piece]:
    """Each reading's level holds until halfway to the next."""
    layout, lag_s = fit.problem.layout, fit.lens.delay_s + fit.lens.width_s / 2
    cuts = [*((a + b) / 2 - lag_s for a, b in pairwise(fit.series.times)), math.inf]
    levels, row = _levels(fit, lag_s), bisect_right(cuts, start)
    for a, b, column in layout.pieces(start, end):
        if column == len(layout.names):
            yield from curve.pieces(a, b)
            continue
        while a < b:
            while cuts[row] <= a:
                row += 1
            until = min(b, cuts[row])
            yield a, until, fit.watts[column] * max(levels[row], _LEAST_LEVEL)
            a = until


def _levels(fit: Fit, lag_s: float) -> list[float]:
    """What a calm reading strays from the level by, beyond the sensor's noise, was really drawn, and is put back."""
    problem, spacing_s = fit.problem, fit.problem.spacing_s
    lasting = min(1.0, max(fit.lens.width_s / spacing_s, 0.5)) if problem.may_beat else 1.0  # until the next reading
    real = lasting * max(0.0, 1 - _SENSOR_NOISE**2 / fit.level.variance)
    (around,) = problem.layout.means(fit.watts, fit.mean_w, fit.series.times, Lens(spacing_s, lag_s - spacing_s / 2))
    rows = zip(fit.level.smoothed(), fit.series.ratios, fit.level.calm_shares(), fit.predicted, around, strict=True)
    return [
        level + real * calm * (ratio - level) * min(seen_w / around_w, 2.0)
        for level, ratio, calm, seen_w, around_w in rows
    ]
