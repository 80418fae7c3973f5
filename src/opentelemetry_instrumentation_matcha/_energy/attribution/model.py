"""What has been learnt of a device: the power of each name, and how sure that is."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Sequence
from operator import add
from typing import NamedTuple

from ..schedule import Segment
from .fit import SPREAD, Fit
from .layout import Layout, Lens
from .level import Noise
from .linear import Matrix, dot
from .naming import MOST_NAMES, Naming

_HIDDEN_MISFIT, _CUT_MISFIT = 0.14, 2.0


class Leftovers(NamedTuple):
    """What the fit does not explain. Powers are parts of the mean reading."""

    unrest: Sequence[float]  # the variance of each name's readings, against a calm reading's
    misfit: float  # the deviation of the true shape of a cycle from the model's
    shared_misfit: float  # the part of that which does not cancel over a cycle
    edge_s: float  # the energy that readings at the spans' edges stray by, in seconds of the mean power

    @classmethod
    def of(cls, fit: Fit) -> Leftovers:
        level = fit.level
        strays = [stray / fit.mean_w for stray in fit.strays_w(level.smoothed())]
        # Noise and slips in timing differ between readings taken at like points of a span. A wrong shape does not.
        places = [fit.problem.layout.place(time) for time in fit.series.times]
        strays = [stray for _, stray in sorted(zip(places, strays, strict=True))]
        products = sorted(a * b for apart in (1, 2, 3) for a, b in zip(strays, strays[apart:], strict=False))
        products = products[1 + len(products) // 50 : -1 - len(products) // 50]
        shared = statistics.fmean(products) - 0.3 * math.hypot(*products) / len(products)  # less what chance gives
        shares = [share[1:] for share in fit.posterior.shares]
        squares = [
            calm * surprise / level.variance
            for calm, surprise in zip(fit.series.calm[1:], level.surprises, strict=True)
        ]
        unrest = [
            (dot(share, squares) + 3) / (sum(share) + 3) for share in shares
        ]  # with three usual readings for a prior
        edges = [
            edginess * (w / fit.mean_w) ** 2 for edginess, w in zip(fit.series.edginess, fit.predicted, strict=True)
        ]
        at_edge = dot(edges, edges) / (sum(edges) or 1.0)  # weighted, so as to leave out the calm readings
        edge_s = min(fit.lens.width_s, fit.problem.spacing_s) * math.sqrt(level.variance * level.noise.edge * at_edge)
        if not fit.problem.may_beat:
            return cls(unrest, math.sqrt(max(0.0, shared)), 0.0, edge_s)
        # While one reading after another sees the same part of the cycle, the level hides a wrong shape.
        marks = [predicted - fit.mean_w for predicted in fit.predicted]
        slowness = max(0.0, dot(marks, marks[1:]) / dot(marks, marks)) ** 4
        misfit = math.hypot((1 + 3 * slowness) * math.sqrt(max(0.0, shared)), _HIDDEN_MISFIT * slowness)
        return cls(unrest, misfit, misfit / 3, edge_s)


class Model(NamedTuple):
    names: Sequence[Hashable]
    power: Sequence[float]  # of each name, as a part of the mean reading
    covariance: Matrix
    seen: Sequence[float]  # each name's mean share of the readings
    lens: Lens
    noise: Noise = Noise()
    variance: float = 0.0  # of a calm reading, relative to its prediction
    naming: Naming = Naming()
    cycle_s: float = math.inf
    leftovers: Leftovers | None = None
    """Known only if the readings tell the names apart."""

    @property
    def is_full(self) -> bool:
        return len(self.names) == MOST_NAMES

    @classmethod
    def ignorant(cls, names: Sequence[Hashable], segments: Sequence[Segment], lens: Lens) -> Model:
        seconds = dict.fromkeys(names, 0.0)
        for start, end, name, _ in segments:
            if name in seconds:
                seconds[name] += end - start
        total_s, columns = sum(seconds.values()), range(len(names))
        covariance = [[SPREAD**2 * (i == j) for j in columns] for i in columns]
        return cls(names, [1.0] * len(names), covariance, [s / total_s for s in seconds.values()], lens)

    @classmethod
    def of(cls, fits: Sequence[Fit]) -> Model:
        """The first is the best. Where the others disagree with it, that counts as doubt."""
        best, names = fits[0], fits[0].problem.layout.names
        power, columns = [w / best.mean_w for w in best.watts], range(len(names))
        odds = [math.exp((fit.evidence - best.evidence) / 2) for fit in fits]  # tempered, as the noise is not normal
        covariance = [[0.0] * len(names) for _ in columns]
        for fit, weight in zip(fits, odds, strict=True):
            apart = [w / fit.mean_w - p for w, p in zip(fit.watts, power, strict=True)]
            for i in columns:
                for j in columns:
                    covariance[i][j] += weight / sum(odds) * (fit.posterior.covariance[i][j] + apart[i] * apart[j])
        return cls(
            names,
            power,
            covariance,
            [statistics.fmean(share) for share in best.posterior.shares],
            best.lens,
            best.level.noise,
            best.variance,
            best.problem.naming,
            best.problem.cycle_s,
        )

    def trusting(self, fit: Fit) -> Model:
        leftovers = Leftovers.of(fit)
        if self.naming.cut_names:  # parts can pass a wrong shape off as a neighbour's power
            leftovers = leftovers._replace(misfit=_CUT_MISFIT * leftovers.misfit)
        return self._replace(leftovers=leftovers)

    def doubting(self, other: Model, deviation: float) -> Model:
        """With another's doubts too, and a further deviation in each name's power."""
        covariance = [list(map(add, *rows)) for rows in zip(self.covariance, other.covariance, strict=True)]
        for i, row in enumerate(covariance):
            row[i] += deviation**2
        return self._replace(covariance=covariance)

    def layout(self, segments: Sequence[Segment]) -> Layout:
        return Layout(self.naming.of(segments), self.names)

    def power_of(self, names: Sequence[Hashable]) -> list[float]:
        known = dict(zip(self.names, self.power, strict=True))
        usual = statistics.fmean(self.power) if self.power else 1.0
        return [known.get(name, usual) for name in names]

    @property
    def contrast(self) -> float:
        """The variance of power from name to name."""
        return dot(self.seen, [(power - 1) ** 2 for power in self.power])

    @property
    def uncertainty(self) -> float:
        """The mean variance of a name's power."""
        return dot(self.seen, [row[i] for i, row in enumerate(self.covariance)])
