"""A settled span in plain values, for the outputs that are not OpenTelemetry's."""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from .progress import StepSource
from .window import Measurement


class SpanIds(NamedTuple):
    trace_id: int
    span_id: int
    parent_id: int | None = None
    is_sampled: bool = True


class StepTally(NamedTuple):
    """The steps that one span holds."""

    last: int
    held: int
    source: StepSource
    warmup: bool = False
    values: Mapping[str, float] = {}  # what the job logged
    tokens: int | None = None


class PhaseName(enum.Enum):
    """The phases that are found automatically."""

    DATA = "train.data"
    FORWARD = "train.forward"
    BACKWARD = "train.backward"
    OPTIMIZER = "train.optimizer"


class PhaseUse(NamedTuple):
    name: str
    energy_j: float
    error_j: float  # added up as it is, since the spans of one name err the same way
    duration_s: float
    spans: int

    def plus(self, other: PhaseUse) -> PhaseUse:
        return PhaseUse(self.name, *map(operator.add, self[1:], other[1:]))


class Period(NamedTuple):
    name: str
    role: str
    measurement: Measurement
    start_ns: int
    end_ns: int
    ids: SpanIds | None  # None if there is no tracer
    steps: StepTally | None = None
    scope: str | None = None  # of a span of the job's own
    kind: str | None = None  # unless it is INTERNAL
    phases: Sequence[PhaseUse] = ()  # of a step
    host_duration_s: float | None = None  # of a span of the job's own that was moved to the GPU's clock


class Observer(Protocol):
    """Called on the settling task, so it must not wait."""

    def add_period(self, period: Period) -> None: ...

    def add_values(self, values: Mapping[str, float], step: int | None, time_ns: int) -> None:
        """Values that the job logged outside a step."""
