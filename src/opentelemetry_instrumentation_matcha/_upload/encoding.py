"""Encodes spans and metric points as OTLP's protobuf messages, and gathers them into requests.

Building a message for each attribute, as the SDK's encoder does, would be most of an upload's time. But protobuf reads
messages that follow each other as one. So the library encodes once what spans or points have in common, and only the
ids, times and numbers of each span are packed here, by https://protobuf.dev/programming-guides/encoding.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

Home = tuple[bytes, bytes, bytes]
"""What an item belongs to: its resource, its scope and, for a point, its metric. Each is an encoded message."""

Item = tuple[Home, bytes]
"""A span or a metric point, encoded."""

_MOST_CACHED = 256  # sets of names, or lengths: far more than the steps of a job take turns with
_VALUE_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}
_pack_double = struct.Struct("<d").pack
_pack_identity = struct.Struct("<2s16s2s8scQcQ").pack


def encode_attributes(owner: Any, attributes: Mapping[str, Any]) -> bytes:
    """Encodes a message of the type `owner` that has nothing but attributes. It leaves out those that are None."""
    message = owner()
    for name, value in attributes.items():
        if isinstance(value, tuple):
            entries = message.attributes.add(key=name).value.array_value.values
            for entry in value:
                setattr(entries.add(), _VALUE_FIELDS[type(entry)], entry)
        elif value is not None:
            setattr(message.attributes.add(key=name).value, _VALUE_FIELDS[type(value)], value)
    return message.SerializeToString()  # type: ignore[no-any-return]


def encode_resource(attributes: Mapping[str, Any]) -> bytes:
    """Encodes the resource that has these attributes."""
    return encode_attributes(Resource, attributes)


@functools.lru_cache(_MOST_CACHED)
def encode_scope(name: str, version: str | None = None) -> bytes:
    """Encodes an instrumentation scope."""
    return InstrumentationScope(name=name, version=version or "").SerializeToString()  # type: ignore[no-any-return]


# The parts of a span that differ from the last one's


def span_identity(trace_id: bytes, span_id: bytes, parent_id: bytes | None, start_ns: int, end_ns: int) -> bytes:
    """Encodes a span's fields 1, 2, 7, 8 and 4, each after its tag."""
    identity = _pack_identity(b"\x0a\x10", trace_id, b"\x12\x08", span_id, b"\x39", start_ns, b"\x41", end_ns)
    return identity + _field(4, parent_id) if parent_id else identity


def span_doubles(attributes: Mapping[str, float], prefix: str = "") -> bytes:
    """Encodes attributes of a span that each hold a double, with a prefix on their names."""
    befores = _before_doubles(tuple(attributes), prefix)
    return b"".join(map(operator.add, befores, map(_pack_double, attributes.values())))


def span_readings(names: tuple[str, ...], values: Sequence[float | None]) -> bytes:
    """Does the same for those of some values that are neither None nor 0."""
    befores = itertools.compress(_before_doubles(names), values)
    return b"".join(map(operator.add, befores, map(_pack_double, filter(None, values))))


def span_array(name: str, values: Sequence[float]) -> bytes:
    """Encodes an attribute of a span that holds one or more doubles."""
    first, between = _around_doubles(name, len(values))
    return first + between.join(map(_pack_double, values))


def span_integer(name: str, value: int) -> bytes:
    """Encodes an attribute of a span that holds an integer of 64 bits."""
    digits = _varint(value % 2**64)
    return _before_integer(name, len(digits)) + digits


@functools.lru_cache(_MOST_CACHED)
def _before_doubles(names: tuple[str, ...], prefix: str = "") -> list[bytes]:
    return [encode_attributes(Span, {prefix + name: 0.0})[:-8] for name in names]


@functools.lru_cache(_MOST_CACHED)
def _around_doubles(name: str, count: int) -> list[bytes]:
    placeholder = b"\xfe" * 8  # which no name can hold, as it is not UTF-8
    return encode_attributes(Span, {name: struct.unpack("<d", placeholder) * count}).split(placeholder)[:2]


@functools.lru_cache(_MOST_CACHED)
def _before_integer(name: str, length: int) -> bytes:
    as_long = 2 ** (7 * length - 7) if length < 10 else -1
    return encode_attributes(Span, {name: as_long})[:-length]


# Requests


def encode_request(items: Iterable[Item]) -> bytes:
    """Gathers spans, or metric points, into a request. The fields of both kinds have the same numbers."""
    by_home: dict[Home, list[bytes]] = defaultdict(list)
    for home, data in items:
        by_home[home].append(data)
    resources: dict[bytes, dict[bytes, bytes]] = defaultdict(lambda: defaultdict(bytes))
    for (resource, scope, metric), group in by_home.items():
        resources[resource][scope] += _fields(2, [_with_points(metric, group)] if metric else group)
    return _fields(
        1,
        [
            _field(1, resource) + _fields(2, [_field(1, scope) + content for scope, content in scopes.items()])
            for resource, scopes in resources.items()
        ],
    )


def _with_points(definition: bytes, points: list[bytes]) -> bytes:
    metric = Metric.FromString(definition)
    getattr(metric, metric.WhichOneof("data")).MergeFromString(_fields(1, points))
    return metric.SerializeToString()  # type: ignore[no-any-return]


def _field(number: int, content: bytes) -> bytes:
    return _before_content(number, len(content)) + content


def _fields(number: int, contents: list[bytes]) -> bytes:
    return b"".join([_before_content(number, len(content)) + content for content in contents])


@functools.lru_cache(_MOST_CACHED)
def _before_content(number: int, length: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(length)


def _varint(number: int) -> bytes:
    digits = []
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    digits.append(number)
    return bytes(digits)
