"""Checked access to a record's fields. A null field is an absent one, and gives None or an empty container."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

# Far above any real figure, and low enough that no sum or square of such figures overflows.
_MAX_AMOUNT = 1e30
_MAX_COUNT = 1 << 53

Fields = Mapping[str, Any]


class FieldError(Exception):
    """A record makes no sense. Whoever knows its file and line adds them."""


def amount(fields: Fields, name: str) -> float | None:
    value = fields.get(name)
    if value is None or ((type(value) is float or type(value) is int) and 0 <= value < _MAX_AMOUNT):
        return value
    raise _wrong(name, value, "a finite number that is not negative")


def count(fields: Fields, name: str) -> int | None:
    value = fields.get(name)
    if value is None or (type(value) is int and 0 <= value < _MAX_COUNT):
        return value
    if type(value) is float and value.is_integer() and 0 <= value < _MAX_COUNT:  # as pandas writes them back
        return int(value)
    raise _wrong(name, value, "a whole number that is not negative")


def number(fields: Fields, name: str) -> float | None:
    value = fields.get(name)
    if value is None or (type(value) is float and math.isfinite(value)) or (type(value) is int and abs(value) < 1e308):
        return value
    raise _wrong(name, value, "a finite number")


def flag(fields: Fields, name: str) -> bool:
    value = fields.get(name)
    if value is None or type(value) is bool:
        return bool(value)
    raise _wrong(name, value, "true or false")


def text(fields: Fields, name: str) -> str | None:
    value = fields.get(name)
    if value is None or type(value) is str:
        return value
    raise _wrong(name, value, "a string")


def texts(fields: Fields, name: str) -> list[str]:
    value = fields.get(name)
    if value is None or (type(value) is list and all(type(item) is str for item in value)):
        return value or []
    raise _wrong(name, value, "a list of strings")


def objects(fields: Fields, name: str) -> list[Fields]:
    value = fields.get(name)
    if value is None or (type(value) is list and all(type(item) is dict for item in value)):
        return value or []
    raise _wrong(name, value, "a list of objects")


def mapping(fields: Fields, name: str) -> Fields:
    value = fields.get(name)
    if value is None or type(value) is dict:
        return value or {}
    raise _wrong(name, value, "an object")


def gpus(fields: Fields) -> list[tuple[int, Fields]]:
    """Each entry of `gpus` with its index."""
    entries = fields.get("gpus")
    if entries is None:
        return []
    if type(entries) is list:
        found: list[tuple[int, Fields]] = [
            (index, gpu) for gpu in entries if type(gpu) is dict and (index := count(gpu, "idx")) is not None
        ]
        if len(found) == len(entries):
            return found
    raise _wrong("gpus", entries, 'a list of objects that each have an "idx"')


def moment(fields: Fields, name: str) -> float:
    """In Unix seconds, from the field of that name in nanoseconds, else from `ts`."""
    if (nanoseconds := amount(fields, name)) is not None:
        return nanoseconds / 1e9
    stamp = text(fields, "ts")
    try:
        time = datetime.fromisoformat((stamp or "").replace("Z", "+00:00"))
    except ValueError:
        raise _wrong("ts", stamp, "a time such as 2026-01-31T12:00:00.000Z") from None
    return (time if time.tzinfo else time.replace(tzinfo=timezone.utc)).timestamp()


def _wrong(name: str, value: object, expected: str) -> FieldError:
    shown = "this list" if isinstance(value, list) else "an object" if isinstance(value, dict) else json.dumps(value)
    return FieldError(f'"{name[:40]}" must be {expected}, not {"missing" if value is None else shown[:40]}')
