"""How far the energy that a stretch of the books gives to a period may be from the truth.

The terms follow from the model. Their weights were set on simulated sensors and on recordings of real ones, so that
the truth lies within 1.96 deviations for about 95% of spans.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul, sub
from typing import NamedTuple

from .fit import SPREAD
from .layout import Layout
from .linear import dot
from .model import Model
from .readings import SPARSE_S, Roughness

_SHOWING_BLURS = 1.5  # a span this many blurs long leaves its whole mark on the readings
_MOST_UNSEEN = 10.0
_INTEGRATED_WEIGHTS, _FITTED_WEIGHTS = Roughness(white=0.9, walk=0.02), Roughness(white=1.2, walk=0.25)
_AVERAGED_WALK_WEIGHT = 0.1
_SPARSE_WEIGHT, _SPARSE_BIAS_WEIGHT, _SPARSE_SHARED = 1.4, 2.5, 0.015
_BRIEF_BLURS, _RARE_SHARE, _RARE_SPREAD = 5.0, 0.2, 0.03
_EDGE_WEIGHT = 3.0  # the sensor sees only some edges, and the fit hides part of what it does see
_SLIP_WEIGHT, _SHARED_SLIP = 1.0, 0.011


class _Mix(NamedTuple):
    """What follows from a period's mix of names, for each second of it."""

    variance: float  # from the doubt in their powers
    departure: float  # from the usual mix, squared
    unusual_power: float
    rare_power: float
    unrest: float


class Doubt:
    """Every span on every GPU comes through here, so whatever does not depend on the span is worked out once.

    Args:
        rough: Of the readings, in square watts.
        residual: Of what the model leaves of them, relative. None if it was not used.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout | None,
        mean_w: float,
        spacing_s: float,
        rough: Roughness,
        residual: Roughness | None = None,
        is_loosely_timed: bool = False,
    ) -> None:
        self.blur_s = max(model.lens.width_s, spacing_s)
        self._model = model
        self._layout = layout
        self._mean_w = mean_w
        self._spacing_s = spacing_s
        self._is_loosely_timed = is_loosely_timed
        self._leftovers = model.leftovers if residual else None
        self._showing_s = _SHOWING_BLURS * model.lens.width_s
        self._quick = self._quick_variance(rough, _INTEGRATED_WEIGHTS)
        self._quick_residual = self._quick_variance(residual, _FITTED_WEIGHTS) if residual else 0.0
        self._pure_mixes: dict[int, _Mix] = {}

    def of(self, start: float, end: float, whole_s: float) -> tuple[float, float, float]:
        """For the part of a period that lies in this stretch, when the whole lasts `whole_s`.

        Returns:
            The seconds that were fitted; a variance in square joules, independent of any other stretch's; and a
            deviation in joules that later stretches may well share.
        """
        blur_s, showing_s = self.blur_s, self._showing_s
        hidden = max(0.0, 1 - whole_s / (_SHOWING_BLURS * blur_s))
        # Variation that is quicker than the lens is larger than the readings show.
        unseen_s = min(max(blur_s, showing_s), max(whole_s, min(showing_s, _MOST_UNSEEN * whole_s)))
        if not (hidden or self._leftovers):  # as for most steps, which owe nothing to the names
            return 0.0, self._quick * unseen_s * (end - start), 0.0
        *named, other_s = self._layout.seconds(start, end) if self._layout else [0.0]
        named_s, mean_w = sum(named), self._mean_w
        bias = (hidden * SPREAD * other_s) ** 2
        mix = self._mix(named, named_s) if named_s else None
        if not (mix and self._leftovers):
            bias += hidden * (mix.variance + mix.unusual_power**2) * named_s**2 if mix else 0.0
            return 0.0, self._quick * unseen_s * (end - start), mean_w * math.sqrt(bias)
        _, misfit, shared_misfit, edge_s = self._leftovers
        bias += mix.variance * named_s**2
        variance = self._quick_residual * unseen_s * mix.unrest * named_s
        if self._spacing_s > SPARSE_S:  # so few readings leave errors that a whole run's spans share
            bias = _SPARSE_BIAS_WEIGHT * bias + (_SPARSE_SHARED * named_s) ** 2
        elif self._is_loosely_timed:
            bias += ((_SLIP_WEIGHT * hidden * mix.unusual_power) ** 2 + _SHARED_SLIP**2) * named_s**2
        else:  # the readings are well timed, so it is the work that starts and stops a little off its span's edges
            variance += (_EDGE_WEIGHT * edge_s) ** 2 * named_s / whole_s
        brevity = max(0.0, 1 - whole_s / (_BRIEF_BLURS * blur_s))  # how brief spans vary is lost among the rest
        bias += (misfit**2 * mix.departure + shared_misfit**2 + (brevity * mix.rare_power) ** 2) * named_s**2
        return named_s, mean_w**2 * variance + self._quick * unseen_s * other_s, mean_w * math.sqrt(bias)

    def _mix(self, named: list[float], named_s: float) -> _Mix:
        """Most spans have only their own name."""
        if named_s not in named:
            return self._mix_of([seconds / named_s for seconds in named])
        if (column := named.index(named_s)) not in self._pure_mixes:
            self._pure_mixes[column] = self._mix_of([seconds / named_s for seconds in named])
        return self._pure_mixes[column]

    def _mix_of(self, shares: Sequence[float]) -> _Mix:
        model = self._model
        # The level follows the usual mix of names, so only a period's departure from that mix is in doubt.
        unusual = list(map(sub, shares, model.seen))
        energies = list(map(mul, shares, model.power))
        rarities = [max(0.0, 1 - seen / _RARE_SHARE) for seen in model.seen]
        return _Mix(
            max(0.0, dot(unusual, [dot(row, unusual) for row in model.covariance])),
            dot(unusual, unusual),
            dot(unusual, model.power),
            _RARE_SPREAD * dot(energies, rarities),
            sum(energies) * dot(energies, self._leftovers.unrest) if self._leftovers else 0.0,
        )

    def _quick_variance(self, rough: Roughness, weights: Roughness) -> float:
        quick = dot(rough, weights) + rough.walk * _AVERAGED_WALK_WEIGHT * (self.blur_s / self._spacing_s - 1)
        return quick * (_SPARSE_WEIGHT if self._spacing_s > SPARSE_S else 1.0)
