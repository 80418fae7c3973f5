"""The checks of every command, and those that OTLP needs on top: exact times, ids and valid Unicode."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from .._records import fields
from .._records.fields import FieldError, Fields, amount, count, flag, gpus, number

__all__ = [
    "FieldError",
    "Fields",
    "amount",
    "count",
    "flag",
    "gpus",
    "hex_id",
    "logged_value",
    "mapping",
    "nanoseconds",
    "number",
    "objects",
    "required",
    "text",
    "texts",
    "time_ns",
]

_T = TypeVar("_T")
_END_OF_TIME_NS = 2**63
_HEX = re.compile(r"[0-9a-fA-F]+")


def required(read: Callable[[Fields, str], _T | None], record: Fields, name: str) -> _T:
    if (value := read(record, name)) is None:
        raise FieldError(f'"{name}" is missing')
    return value


def text(record: Fields, name: str) -> str | None:
    value = fields.text(record, name)
    return value and _valid_unicode(value)


def texts(record: Fields, name: str) -> list[str] | None:
    if (items := record.get(name)) is None:
        return None
    if type(items) is not list or not all(type(item) is str for item in items):
        raise FieldError(f'"{name}" must be a list of strings')
    return list(map(_valid_unicode, items))


def objects(record: Fields, name: str) -> list[Fields]:
    items = record.get(name)
    if type(items) is not list or not all(type(item) is dict for item in items):
        raise FieldError(f'"{name}" must be a list of objects')
    return items


def mapping(read: Callable[[Fields, str], _T | None], record: Fields, name: str) -> dict[str, _T]:
    values = fields.mapping(record, name)
    return {_valid_unicode(key): value for key in values if (value := read(values, key)) is not None}


def logged_value(record: Fields, name: str) -> float | None:
    """NaN and infinity included, since a loss can be either."""
    value = record.get(name)
    return value if value is None or type(value) is float else float(required(number, record, name))


def hex_id(record: Fields, name: str, digits: int) -> int | None:
    """All zeros is OpenTelemetry's way to say that there is none."""
    if (value := fields.text(record, name)) is None:
        return None
    if len(value) != digits or not _HEX.fullmatch(value):
        raise FieldError(f'"{name}" must be {digits} hex digits')
    return int(value, 16) or None


def nanoseconds(record: Fields, name: str) -> int | None:
    value = amount(record, name)
    return None if value is None else _in_range(name, int(value))


def time_ns(record: Fields, name: str) -> int:
    """From the field of that name, else from `ts`."""
    return nanoseconds(record, name) or _in_range("ts", round(fields.moment(record, name) * 1e6) * 1000)


def _in_range(name: str, unix_ns: int) -> int:
    if not 0 < unix_ns < _END_OF_TIME_NS:
        raise FieldError(f'"{name}" must be a time between 1970 and 2262')
    return unix_ns


def _valid_unicode(value: str) -> str:
    """JSON can hold half a surrogate pair, as from an undecodable label, and protobuf cannot."""
    return value if value.isascii() else value.encode(errors="replace").decode()
