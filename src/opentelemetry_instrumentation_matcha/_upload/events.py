"""What a record says, checked and in OpenTelemetry's terms, before either signal acts on any of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opentelemetry.trace import SpanContext, SpanKind

from .._outputs.attributes import Attributes
from .process import Process


class Span(NamedTuple):
    name: str
    context: SpanContext
    parent_id: int | None
    link: SpanContext | None
    start_ns: int
    end_ns: int
    attributes: Attributes
    scope: str | None = None  # of a span of the job's own
    kind: SpanKind = SpanKind.INTERNAL


class Steps(NamedTuple):
    """Those that count in the histograms."""

    number: int
    start_ns: int
    duration_s: float
    energy_j: float | None


class Reading(NamedTuple):
    device: Attributes
    values: Mapping[str, float]  # by metric name
    throttled: Sequence[str] | None = None


@dataclass(slots=True)
class Event:
    process: Process
    time_ns: int
    span: Span | None = None
    kernels: Sequence[Span] = ()
    steps: Steps | None = None
    tokens: int | None = None
    logged: Mapping[str, float] = field(default_factory=dict)  # by metric name
    phases: Mapping[str, float] = field(default_factory=dict)  # joules so far, by name
    readings: Sequence[Reading] = ()
    is_first: bool = False
    is_last: bool = False
