"""Turns events into spans, with the ids, times and attributes that they had in the live run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping

from opentelemetry.proto.trace.v1.trace_pb2 import Span, SpanFlags, Status

from .. import _semconv as names
from .._records.model import KernelsRecord, PeriodRecord, SessionEndRecord, SpanRecord, StepRecord
from .._semconv import StepSource
from .encoding import Item, encode_attributes, encode_scope, trace_request
from .events import Event, Process, SpanIds, int64, measured, parse_id, stored_ids

_MAX_SPANS = 512  # as in the SDK's own batches
_MOST_CACHED = 1024  # names of spans, or processes, that take turns in a file
_KINDS = {name.removeprefix("SPAN_KIND_"): kind for name, kind in Span.SpanKind.items() if kind}
_FLAGS = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK  # as the SDK's exporters set them
_hw_id = operator.itemgetter(names.HW_ID)

_Attributes = dict[str, object]  # in which None stands for one that is absent


class SpanBatch:
    """The spans that are to be sent together."""

    noun = "span"
    max_request_bytes = 2_000_000  # half of what gRPC's servers allow by default
    request = staticmethod(trace_request)

    def __init__(self) -> None:
        self.size = 0  # in bytes
        self._spans: list[Item] = []

    @property
    def is_full(self) -> bool:
        return len(self._spans) >= _MAX_SPANS

    def add(self, event: Event) -> None:
        """Adds the spans of an event, if it has any."""
        record = event.record
        if isinstance(record, StepRecord) and record.step_count:  # else it is another rank's echo of a log line
            self._add_step(event, record)
        elif isinstance(record, SpanRecord):
            stands_alone = record.scope is None and record.parent_span_id is None
            self._add_period(event, record, {names.ROLE: record.role or "other"}, links_to_run=stands_alone)
        elif isinstance(record, SessionEndRecord):
            self._add_run(event, record)
        elif isinstance(record, KernelsRecord) and (step := stored_ids(record)):
            self._add_kernels(event, record, step)

    def skip(self, event: Event) -> None:
        """Does nothing, since no span depends on an earlier one."""

    def take(self) -> list[Item]:
        """Empties the batch, and gives its spans."""
        spans, self._spans, self.size = self._spans, [], 0
        return spans

    def _add_step(self, event: Event, record: StepRecord) -> None:
        count, source = record.step_count, record.step_source or StepSource.LOG.value
        energy_j, tokens = measured(record.energy_j), int64(record.tokens)
        attributes: _Attributes = {
            names.ROLE: "step",
            names.STEP: int64(record.step),
            names.STEP_COUNT: count,
            names.STEP_SOURCE: source,
            names.ENERGY_PER_STEP_J: energy_j and energy_j / count,
            names.WARMUP: record.warmup or None,
            names.TOKENS: tokens,
            names.ENERGY_PER_TOKEN_J: energy_j / tokens if energy_j and tokens else None,
        }
        for name, value in (record.train_metrics or {}).items():
            attributes[names.TRAIN_METRIC_PREFIX + name] = value
        self._add_period(event, record, attributes, links_to_run=source != StepSource.SPAN.value)

    def _add_period(self, event: Event, record: PeriodRecord, attributes: _Attributes, *, links_to_run: bool) -> None:
        process = event.process
        attributes[names.HOST_DURATION_S] = record.host_duration_s
        self._add(
            event,
            _common_fields(record.name or names.STEP_SPAN, record.kind, process.run_span if links_to_run else None),
            stored_ids(record) or process.derive_ids(f"{process.part}.{process.spans_read}"),
            parse_id(record.parent_span_id),
            _with_energy(attributes, process, record, record.energy_j),
            record.scope,
        )

    def _add_run(self, event: Event, record: SessionEndRecord) -> None:
        process, energy_j = event.process, measured(record.total_energy_j)
        attributes: _Attributes = {
            names.ROLE: "run",
            names.ENERGY_WH: energy_j and energy_j / 3600,
            names.COST: record.cost,
            names.CO2_G: record.co2_g,
            names.ENDED_BY: record.ended_by,
        }
        self._add(
            event,
            _common_fields(names.RUN_SPAN),
            (process.owns_run and process.run_span) or stored_ids(record) or process.derive_ids("run"),
            parse_id(record.parent_span_id) or process.run_parent_id,
            _with_energy(attributes, process, record, energy_j),
        )

    def _add_kernels(self, event: Event, record: KernelsRecord, step: SpanIds) -> None:
        seed = int.from_bytes(step.span_id, "big")
        for position, kernel in enumerate(record.kernels):
            span_id = parse_id(kernel.span_id) or event.process.derive_ids(f"{seed}.{position}").span_id
            end_ns = kernel.end_ns or event.end_ns
            totals = kernel.name or "", kernel.count or 0, kernel.total_us or 0.0
            self._add(
                event._replace(start_ns=kernel.start_ns or end_ns, end_ns=end_ns),
                _common_fields(names.KERNEL_SPAN),
                SpanIds(step.trace_id, span_id),
                step.span_id,
                names.kernel_attributes(*totals, kernel.apportioned_energy_j, record.energy_source),
            )

    def _add(
        self,
        event: Event,
        common_fields: bytes,
        ids: SpanIds,
        parent_id: bytes | None,
        attributes: Mapping[str, object],
        scope: str | None = None,  # of a span of the job's own
    ) -> None:
        process = event.process
        span = Span(
            trace_id=ids.trace_id,
            span_id=ids.span_id,
            parent_span_id=parent_id or b"",
            start_time_unix_nano=event.start_ns,
            end_time_unix_nano=event.end_ns,
        )
        data = common_fields + span.SerializeToString() + _whose(process, process.rank)
        data += encode_attributes(Span, attributes)
        self.size += len(data)
        self._spans.append(Item(process.resource, process.scope if scope is None else encode_scope(scope), data))


@functools.lru_cache(_MOST_CACHED)
def _common_fields(name: str, kind: str | None = None, link: SpanIds | None = None) -> bytes:
    return Span(  # type: ignore[no-any-return]
        name=name,
        kind=_KINDS.get(kind or "", Span.SPAN_KIND_INTERNAL),
        links=[Span.Link(trace_id=link.trace_id, span_id=link.span_id, flags=_FLAGS)] if link else [],
        status=Status(),
        flags=_FLAGS,
    ).SerializeToString()


@functools.lru_cache(_MOST_CACHED)
def _whose(process: Process, _rank: int | None) -> bytes:
    """Encodes a process's attributes, of which only the rank can change."""
    return encode_attributes(Span, process.attributes)


def _with_energy(
    attributes: _Attributes, process: Process, record: PeriodRecord | SessionEndRecord, energy_j: float | None
) -> _Attributes:
    """Adds the attributes of a measurement. As in `measured`, 0 J or 0 W stands for no reading."""
    attributes[names.GPU_SHARED] = record.shared
    attributes[names.INCOMPLETE] = record.incomplete or None
    attributes[names.GPU_COVERS_CPU] = record.covers_cpu or None
    attributes[names.CPU_ENERGY_J] = record.cpu_energy_j or None
    attributes[names.DRAM_ENERGY_J] = record.dram_energy_j or None
    if (gpus := process.gpu_energies(record.gpus)) or energy_j:
        attributes[names.ENERGY_J] = energy_j or None
        attributes[names.AVG_POWER_W] = record.avg_power_w or None
        attributes[names.PEAK_POWER_W] = record.peak_power_w or None
        attributes[names.ATTRIBUTION] = record.attribution
        attributes[names.ENERGY_ERROR_J] = record.energy_error_j or None
        attributes[names.ENERGY_SOURCE] = record.energy_source or process.energy_source
        attributes[names.BACKEND] = process.backend
    if gpus:
        devices, attributes[names.GPU_ENERGY_J] = zip(*gpus, strict=True)
        attributes[names.GPU_IDS] = tuple(map(_hw_id, devices))
    return attributes
