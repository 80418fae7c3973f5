"""Plain numbers from whatever a job records, without ever waiting for a device."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import re
import sys
from collections.abc import Mapping
from typing import Any

from .._log import warn_once
from .._meter.values import MOST_VALUES, TOKENS

_LONGEST_NAME = 64
_UNSAFE = re.compile(r"[^a-z0-9_]+")


def plain_values(values: Mapping[Any, object], *, warn: bool) -> dict[str, float]:
    """The finite ones, under names that every back end accepts."""
    plain = {}
    for key, value in itertools.islice(values.items(), 4 * MOST_VALUES):
        name = _UNSAFE.sub("_", str(key).lower()).strip("_")[:_LONGEST_NAME]
        number = None if value is None else _number(value)
        if name and number is not None and math.isfinite(number) and (name != TOKENS or 0 <= number < 2**53):
            plain[name] = round(number) if name == TOKENS else number
        elif warn and value is not None and number is None:
            warn_once(
                "record",
                f"record() leaves out {name}, a {type(value).__name__}: it takes single numbers, and never waits for "
                "a device. Pass value.item() where you already read it",
            )
    return plain


def _number(value: Any) -> float | None:
    with contextlib.suppress(Exception):  # it may hold several numbers, or none
        if isinstance(value, numbers.Real):
            return float(value)
        if _is_at_hand(value):
            return float(value.item())
    return None


def _is_at_hand(value: Any) -> bool:
    if _is(value, "torch", "Tensor"):
        return bool(value.device.type == "cpu" and not value.is_cuda)
    if _is(value, "jax", "Array"):
        return bool(value.is_ready())
    return _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic")


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
