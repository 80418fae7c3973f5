"""Encodes spans and metric points as OTLP's protobuf messages, and gathers them into requests.

The SDK's encoder builds two messages for every attribute, which would be most of an upload's time. Here a span or a
point is joined from pieces that are encoded once, since protobuf reads messages that follow each other as one.
"""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

Request = ExportTraceServiceRequest | ExportMetricsServiceRequest

_MOST_CACHED = 256  # attributes: twice what a step can have, so that those which steps share stay in
_VALUE_FIELDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}
_pack_double = struct.Struct("<d").pack


class Item(NamedTuple):
    """A span or a metric point, and what it belongs to. Each is an encoded message."""

    resource: bytes
    scope: bytes
    data: bytes
    metric: bytes = b""  # of a point, with no points in it


def encode_attributes(owner: Any, attributes: Mapping[str, Any]) -> bytes:
    """Encodes a message of the type `owner` that has nothing but attributes. It leaves out those that are None."""
    pieces: list[bytes] = []
    before_double = _before_double(owner)
    for name, value in attributes.items():
        if value is None:
            continue
        if (kind := type(value)) is float:
            pieces += before_double(name), _pack_double(value)
        elif kind is tuple and type(value[0]) is float:
            first, between = _around_doubles(owner, name, len(value))
            pieces += first, between.join(map(_pack_double, value))
        else:
            pieces.append(_attribute(owner, name, value))
    return b"".join(pieces)


def encode_resource(attributes: Mapping[str, Any]) -> bytes:
    """Encodes the resource that has these attributes."""
    return encode_attributes(Resource, attributes)


@functools.lru_cache(_MOST_CACHED)
def encode_scope(name: str, version: str | None = None) -> bytes:
    """Encodes an instrumentation scope."""
    return InstrumentationScope(name=name, version=version or "").SerializeToString()  # type: ignore[no-any-return]


def trace_request(spans: Iterable[Item]) -> ExportTraceServiceRequest:
    """Gathers spans into a request."""
    request = ExportTraceServiceRequest()
    for resource, scopes in _grouped(spans).items():
        of_resource = request.resource_spans.add(resource=Resource.FromString(resource))
        for scope, groups in scopes.items():
            add_span = of_resource.scope_spans.add(scope=InstrumentationScope.FromString(scope)).spans.add
            for span in groups[b""]:
                add_span().MergeFromString(span)
    return request


def metrics_request(points: Iterable[Item]) -> ExportMetricsServiceRequest:
    """Gathers metric points into a request, keeping the order of each series."""
    request = ExportMetricsServiceRequest()
    for resource, scopes in _grouped(points).items():
        of_resource = request.resource_metrics.add(resource=Resource.FromString(resource))
        for scope, groups in scopes.items():
            of_scope = of_resource.scope_metrics.add(scope=InstrumentationScope.FromString(scope))
            for definition, group in groups.items():
                metric = of_scope.metrics.add()
                metric.MergeFromString(definition)
                add_point = getattr(metric, metric.WhichOneof("data")).data_points.add
                for point in group:
                    add_point().MergeFromString(point)
    return request


def _grouped(items: Iterable[Item]) -> dict[bytes, dict[bytes, dict[bytes, list[bytes]]]]:
    groups: dict[bytes, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for resource, scope, data, metric in items:
        groups[resource][scope][metric].append(data)
    return groups


@functools.lru_cache(_MOST_CACHED, typed=True)
def _attribute(owner: Any, name: str, value: Any) -> bytes:
    message = owner()
    held = message.attributes.add(key=name).value
    if type(value) is tuple:
        for entry in value:
            setattr(held.array_value.values.add(), _VALUE_FIELDS[type(entry)], entry)
    else:
        setattr(held, _VALUE_FIELDS[type(value)], value)
    return message.SerializeToString()  # type: ignore[no-any-return]


@functools.cache
def _before_double(owner: Any) -> Callable[[str], bytes]:
    """Gives a cache by name alone, which is the quickest kind."""
    return functools.lru_cache(_MOST_CACHED)(lambda name: _around_doubles(owner, name, None)[0])


@functools.lru_cache(_MOST_CACHED)
def _around_doubles(owner: Any, name: str, count: int | None) -> list[bytes]:
    """Gives the bytes before an attribute's first double and after it, for an array of `count` or a single one.

    A double always takes eight bytes, so these are the same whatever the values are.
    """
    placeholder = b"\xfe" * 8  # which no name can hold, as it is not UTF-8
    (value,) = struct.unpack("<d", placeholder)
    return _attribute(owner, name, (value,) * count if count else value).split(placeholder)[:2]
