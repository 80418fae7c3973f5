"""Figures and names as the text of a table's cells."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from .._analysis.summary import RunSummary
from .._messages import printable

UNKNOWN = "—"
AT_LEAST = "≥"

_MAX_DECIMALS = 7
_GPU_MODEL = re.compile(r"\b(RTX ?\d{4}\w*|(G[BH]|MI|[ABHLPTV])\d{1,4}[AGSX]?)\b")


def decimals_for(values: Iterable[float | None], usual: int) -> int:
    """The usual number, or as many more as it takes to give each value exactly or to two significant digits."""
    known = [abs(value) for value in values if value]
    for decimals in range(usual, _MAX_DECIMALS):
        if all(value * 10**decimals >= 10 or abs(round(value, decimals) - value) < value * 1e-9 for value in known):
            return decimals
    return _MAX_DECIMALS


def number(value: float, decimals: int, sign: str = "") -> str:
    if value and not 10**-_MAX_DECIMALS <= abs(value) < 1e15:
        return f"{value:{sign}.2e}"
    return f"{round(value, decimals) or 0.0:{sign}.{decimals}f}"  # never -0.0


def percent(change: float | None) -> str:
    return "" if change is None else f"{number(round(change, 1), 1, '+')}%"


def scaled_energy(joules: float) -> str:
    for unit, size, decimals in (("GJ", 1e9, 2), ("MJ", 1e6, 2), ("kJ", 1e3, 1)):
        if joules >= 10 * size:
            return f"{number(joules / size, decimals)} {unit}"
    return f"{number(joules, decimals_for([joules], 0))} J"


def gpus(run: RunSummary) -> str:
    models = collections.Counter(found[0] if (found := _GPU_MODEL.search(name)) else name for name in run.gpu_names)
    return words(", ".join(f"{count}x {re.sub('^RTX ', 'RTX', model)}" for model, count in models.items()))


def hosts(run: RunSummary) -> str:
    others = len(run.hostnames) - 1
    return words("".join(run.hostnames[:1])) + (f" (+{others})" if others > 0 else "")


def words(text: str | None) -> str:
    return printable(text) if text else UNKNOWN
