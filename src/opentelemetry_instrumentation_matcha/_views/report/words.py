"""Figures and names as people read them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..._messages import printable
from ..figures import UNKNOWN

_ENERGY_UNITS = (("GJ", 1e9), ("MJ", 1e6), ("kJ", 1e3))


def figure(value: float, digits: int = 3) -> str:
    """To that many significant digits, but with all of its whole part."""
    if value and not 1e-6 <= abs(value) < 1e15:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{decimals(value, digits)}f}"


def decimals(value: float, digits: int) -> int:
    return max(0, digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))) if value else 0


def energy_unit(joules: float) -> tuple[str, float]:
    """The unit that `matcha diff` would choose, and its size."""
    return next(((unit, size) for unit, size in _ENERGY_UNITS if joules >= 10 * size), ("J", 1.0))


def energy(joules: float | None, digits: int = 3) -> str:
    if joules is None:
        return UNKNOWN
    unit, size = energy_unit(joules)
    return f"{figure(joules / size, digits)} {unit}"


def energies(column: Sequence[float | None]) -> list[str]:
    """All in one unit, unless that would take the smallest far below 1."""
    known = [joules for joules in column if joules]
    unit, size = energy_unit(max(known, default=0.0))
    if min(known, default=0.0) < size / 100:
        return [energy(joules) for joules in column]
    return [UNKNOWN if joules is None else f"{figure(joules / size)} {unit}" for joules in column]


def watt_hours(joules: float) -> str:
    return f"{figure(joules / 3.6e6)} kWh" if joules >= 3.6e6 else f"{figure(joules / 3600)} Wh"


def power(watts: float | None) -> str:
    if watts is None:
        return UNKNOWN
    return f"{figure(watts / 1e3)} kW" if watts >= 1e4 else f"{figure(watts, 2)} W"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if seconds >= 3600:
        return "{:,} h {} min".format(*divmod(round(seconds / 60), 60))
    if seconds >= 120:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    unit, size = ("s", 1.0) if seconds >= 1 or not seconds else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{figure(seconds / size)} {unit}"


def carbon(grams: float) -> str:
    unit, size = ("t", 1e6) if grams >= 1e6 else ("kg", 1e3) if grams >= 1e3 else ("g", 1.0)
    return f"{figure(grams / size)} {unit}"


def money(cost: float) -> str:
    return f"{cost:,.2f}" if cost >= 1 else figure(cost)


def percent(share: float | None, sign: str = "") -> str:
    return UNKNOWN if share is None else f"{round(share * 100):{sign},}%" if round(share * 100) else "0%"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most else names
    return f"{', '.join(shown[:-1])} and {shown[-1]}" if len(shown) > 1 else "".join(shown)


def clip(text: str, most: int) -> str:
    """A user's text, made printable. It loses its middle, since long names tend to differ at their ends."""
    text = printable(text if len(text) <= 2 * most else text[:most] + text[-most:])
    tail = (most - 1) // 3
    return text if len(text) <= most else f"{text[: most - 1 - tail]}…{text[len(text) - tail :]}"


def rounded_to_fit(values: Sequence[float], whole: int) -> list[int]:
    """Whole numbers in the proportions of `values` that add up to `whole`, by the largest remainders."""
    exact = [value / math.fsum(values) * whole for value in values]
    rounded = [math.floor(value) for value in exact]
    for row in sorted(range(len(exact)), key=lambda row: rounded[row] - exact[row])[: whole - sum(rounded)]:
        rounded[row] += 1
    return rounded
