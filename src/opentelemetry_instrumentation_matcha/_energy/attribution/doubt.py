"""How far the energy that a stretch of the books gives to a period may be from the truth.

The terms follow from the model. Their weights were set on simulated sensors and on recordings of real ones, so that
the truth lies within 1.96 deviations for about 95% of spans.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import mul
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
_EDGE_WEIGHT = 2.5  # the sensor sees only some edges, and the fit hides part of what it does see
_SLIP_WEIGHT, _SHARED_SLIP = 1.0, 0.011


class Error(NamedTuple):
    variance: float  # in square joules, independent of any other stretch's
    bias_j: float  # a deviation that later stretches may well share
    fitted_s: float


class Doubt(NamedTuple):
    model: Model
    layout: Layout | None
    mean_w: float
    spacing_s: float
    rough: Roughness  # of the readings, in square watts
    residual: Roughness | None = None  # of what the model leaves of them, relative; None if it was not used
    is_loosely_timed: bool = False

    @property
    def blur_s(self) -> float:
        return max(self.model.lens.width_s, self.spacing_s)

    def of(self, start: float, end: float, whole_s: float) -> Error:
        """For the part of a period that lies in this stretch, when the whole lasts `whole_s`."""
        model, hidden = self.model, max(0.0, 1 - whole_s / (_SHOWING_BLURS * self.blur_s))
        variance_per_s = self._variance_per_s(self.rough, _INTEGRATED_WEIGHTS, whole_s)
        if not (hidden or self.residual):  # as for most steps, which owe nothing to the names
            return Error(variance_per_s * (end - start), 0.0, 0.0)
        *named, other_s = self.layout.seconds(start, end) if self.layout else [0.0]
        named_s = sum(named)
        # The level follows the usual mix of names, so only a period's departure from that mix is in doubt.
        unusual = [s - named_s * seen for s, seen in zip(named, model.seen, strict=False)]
        bias = (hidden * SPREAD * other_s) ** 2
        if not (self.residual and model.leftovers and named_s):
            if hidden:
                bias += hidden * (self._variance_of(unusual) + dot(unusual, model.power) ** 2)
            return Error(variance_per_s * (end - start), self.mean_w * math.sqrt(bias), 0.0)
        unrest, misfit, shared_misfit, edge_s = model.leftovers
        bias += self._variance_of(unusual)
        if self.spacing_s > SPARSE_S:  # so few readings leave errors that a whole run's spans share
            bias = _SPARSE_BIAS_WEIGHT * bias + (_SPARSE_SHARED * named_s) ** 2
        bias += misfit**2 * dot(unusual, unusual) + (shared_misfit * named_s) ** 2
        if self.is_loosely_timed:
            bias += (_SLIP_WEIGHT * hidden * dot(unusual, model.power)) ** 2 + (_SHARED_SLIP * named_s) ** 2
        energies = list(map(mul, named, model.power))
        if (brevity := 1 - whole_s / (_BRIEF_BLURS * self.blur_s)) > 0:  # how such spans vary is lost among the rest
            rarities = [max(0.0, 1 - seen / _RARE_SHARE) for seen in model.seen]
            bias += (_RARE_SPREAD * brevity * dot(energies, rarities)) ** 2
        square_watts = self.mean_w**2 * sum(energies) * dot(energies, unrest) / named_s**2
        variance = self._variance_per_s(self.residual, _FITTED_WEIGHTS, whole_s) * square_watts * named_s
        if self.spacing_s < SPARSE_S and not self.is_loosely_timed:
            # The readings are well timed, so it is the work that starts and stops a little off its span's edges.
            variance += (_EDGE_WEIGHT * edge_s * self.mean_w) ** 2 * named_s / whole_s
        return Error(variance + variance_per_s * other_s, self.mean_w * math.sqrt(bias), named_s)

    def _variance_of(self, seconds: Sequence[float]) -> float:
        return max(0.0, dot(seconds, [dot(row, seconds) for row in self.model.covariance]))

    def _variance_per_s(self, rough: Roughness, weights: Roughness, whole_s: float) -> float:
        """Variation that is quicker than the lens is larger than the readings show."""
        blur_s, width_s = self.blur_s, self.model.lens.width_s
        quick = dot(rough, weights) + rough.walk * _AVERAGED_WALK_WEIGHT * (blur_s / self.spacing_s - 1)
        quick *= _SPARSE_WEIGHT if self.spacing_s > SPARSE_S else 1.0
        return quick * min(
            max(blur_s, _SHOWING_BLURS * width_s), max(whole_s, min(_SHOWING_BLURS * width_s, _MOST_UNSEEN * whole_s))
        )
