"""What the GPUs draw at rest. That is no one figure: work leaves a GPU hot and clocked up for a while."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..._devices.base import Identity
from .gauge import Gauge, Stretch

_LEAD_IN_S = 1.0  # power and utilisation can be averages over this long
_LOOK_S = 0.5
_MOST_LOOKS = 6
_BUSY_UTILIZATION = 0.05
_LEVEL = 0.03  # two looks that differ by less show that power has stopped falling
_SCALE_DOUBT = 0.05  # a rest is too short for the counter to calibrate its power readings


class Look(NamedTuple):
    stretch: Stretch
    working: Mapping[Identity, bool]  # of the GPUs that say


Rest = tuple[Look, Look]
"""Its last two looks."""


class Idle(NamedTuple):
    watts: float | None
    doubt_w: float
    busy: bool | None


def rest(gauge: Gauge) -> Rest:
    """Do nothing until the GPUs are quiet and their power is level, or it is plain that they will not be."""
    gauge.clock.sleep(_LEAD_IN_S)
    looks = _look(gauge), _look(gauge)
    for _ in range(_MOST_LOOKS - 2):
        earlier_w, later_w = (gauge.read(look.stretch).avg_power_w for look in looks)
        is_level = earlier_w and later_w and math.isclose(earlier_w, later_w, rel_tol=_LEVEL)
        if is_level and not any(any(look.working.values()) for look in looks):
            break
        looks = looks[1], _look(gauge)
    return looks


def idle_of(gpus: Collection[Identity], rests: Iterable[Rest], gauge: Gauge) -> Idle:
    """The lowest quiet rest. Any other has as good a claim, so the doubt reaches the highest look."""
    levels_w: list[list[float]] = []
    answers: list[bool] = []
    for looks in rests:
        working = [look.working[gpu] for look in looks for gpu in gpus if gpu in look.working]
        answers += working
        powers = [{use.identity: use.avg_power_w for use in gauge.read(look.stretch).gpus} for look in looks]
        if not any(working) and all(gpu in watts for gpu in gpus for watts in powers):
            levels_w.append([sum(watts[gpu] for gpu in gpus) for watts in powers])
    busy = any(answers) if answers else None
    if not levels_w:
        return Idle(None, math.inf, busy)
    idle_w = min(sum(level) / len(level) for level in levels_w)
    return Idle(idle_w, max(map(max, levels_w)) - idle_w + _SCALE_DOUBT * idle_w, busy)


def _look(gauge: Gauge) -> Look:
    stretch = gauge.begin(gauge.clock.now())
    gauge.ask_for_status()
    gauge.clock.sleep(_LOOK_S)
    gauge.end(stretch)
    statuses = gauge.status(since=stretch.start).items()
    return Look(stretch, {gpu: s.utilization >= _BUSY_UTILIZATION for gpu, s in statuses if s.utilization is not None})
