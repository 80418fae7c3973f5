"""Turns events into spans, with the ids, times and attributes that they had in the live run."""

from __future__ import annotations

from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind

from .. import _semconv as names
from .._records.model import KernelsRecord, PeriodRecord, SessionEndRecord, SpanRecord, StepRecord
from .._semconv import Attributes, StepSource, known
from .events import Event, Process, int64, measured, parse_id, span_context, stored_context

_MAX_SPANS = 512  # as in the SDK's own batches


class SpanBatch:
    """The spans that are to be sent together."""

    noun = "span"

    def __init__(self) -> None:
        self.length = 0  # roughly, of the spans as text
        self._spans: list[ReadableSpan] = []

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
        elif isinstance(record, KernelsRecord) and (step := stored_context(record)):
            self._add_kernels(event, record, step)

    def skip(self, event: Event) -> None:
        """Does nothing, since no span depends on an earlier one."""

    def take(self) -> tuple[list[ReadableSpan], int]:
        """Empties the batch, and gives its spans and their number."""
        spans, self._spans, self.length = self._spans, [], 0
        return spans, len(spans)

    def _add_step(self, event: Event, record: StepRecord) -> None:
        count, source = record.step_count, record.step_source or StepSource.LOG.value
        energy_j, tokens = measured(record.energy_j), int64(record.tokens)
        attributes = {
            names.ROLE: "step",
            names.STEP: int64(record.step),
            names.STEP_COUNT: count,
            names.STEP_SOURCE: source,
            names.ENERGY_PER_STEP_J: energy_j and energy_j / count,
            names.WARMUP: record.warmup or None,
            names.TOKENS: tokens,
            names.ENERGY_PER_TOKEN_J: energy_j / tokens if energy_j and tokens else None,
            **{names.TRAIN_METRIC_PREFIX + name: value for name, value in (record.train_metrics or {}).items()},
        }
        self._add_period(event, record, known(attributes), links_to_run=source != StepSource.SPAN.value)

    def _add_period(self, event: Event, record: PeriodRecord, attributes: Attributes, *, links_to_run: bool) -> None:
        process = event.process
        host_duration = known({names.HOST_DURATION_S: record.host_duration_s})
        self._add(
            event,
            record.name or names.STEP_SPAN,
            stored_context(record) or process.derive_context(f"{process.part}.{process.spans_read}"),
            parse_id(record.parent_span_id),
            _energy_attributes(process, record, record.energy_j) | host_duration | attributes,
            links=[Link(process.run_span)] if links_to_run and process.run_span else [],
            kind=SpanKind.__members__.get(record.kind or "", SpanKind.INTERNAL),
            scope=record.scope,
        )

    def _add_run(self, event: Event, record: SessionEndRecord) -> None:
        process, energy_j = event.process, measured(record.total_energy_j)
        attributes = {
            names.ROLE: "run",
            names.ENERGY_WH: energy_j and energy_j / 3600,
            names.COST: record.cost,
            names.CO2_G: record.co2_g,
        }
        self._add(
            event,
            names.RUN_SPAN,
            (process.owns_run and process.run_span) or stored_context(record) or process.derive_context("run"),
            parse_id(record.parent_span_id) or process.run_parent_id,
            _energy_attributes(process, record, energy_j) | known(attributes),
        )

    def _add_kernels(self, event: Event, record: KernelsRecord, step: SpanContext) -> None:
        for position, kernel in enumerate(record.kernels):
            span_id = parse_id(kernel.span_id) or event.process.derive_context(f"{step.span_id}.{position}").span_id
            end_ns = kernel.end_ns or event.end_ns
            totals = kernel.name or "", kernel.count or 0, kernel.total_us or 0.0
            self._add(
                event._replace(start_ns=kernel.start_ns or end_ns, end_ns=end_ns),
                names.KERNEL_SPAN,
                span_context(step.trace_id, span_id),
                step.span_id,
                names.kernel_attributes(*totals, kernel.apportioned_energy_j, record.energy_source),
            )

    def _add(
        self,
        event: Event,
        name: str,
        context: SpanContext,
        parent_id: int | None,
        attributes: Attributes,
        scope: str | None = None,  # of a span of the job's own
        **options: Any,
    ) -> None:
        process = event.process
        attributes = process.attributes | attributes
        self.length += len(ascii((name, attributes))) + process.resource_length
        self._spans.append(
            ReadableSpan(
                name,
                context,
                span_context(context.trace_id, parent_id) if parent_id else None,
                process.resource,
                attributes,
                start_time=event.start_ns,
                end_time=event.end_ns,
                instrumentation_scope=process.scope if scope is None else InstrumentationScope(scope),
                **options,
            )
        )


def _energy_attributes(process: Process, record: PeriodRecord | SessionEndRecord, energy_j: float | None) -> Attributes:
    attributes: dict[str, object] = {
        names.GPU_SHARED: record.shared,
        names.INCOMPLETE: record.incomplete or None,
        names.GPU_COVERS_CPU: record.covers_cpu or None,
        names.CPU_ENERGY_J: measured(record.cpu_energy_j),
        names.DRAM_ENERGY_J: measured(record.dram_energy_j),
    }
    if (gpus := process.gpu_energies(record.gpus)) or energy_j:
        attributes |= {
            names.ENERGY_J: measured(energy_j),
            names.AVG_POWER_W: measured(record.avg_power_w),
            names.PEAK_POWER_W: measured(record.peak_power_w),
            names.ATTRIBUTION: record.attribution,
            names.ENERGY_ERROR_J: measured(record.energy_error_j),
            names.ENERGY_SOURCE: record.energy_source or process.energy_source,
            names.BACKEND: process.backend,
            names.GPU_IDS: tuple(gpu[names.HW_ID] for gpu, _ in gpus) or None,
            names.GPU_ENERGY_J: tuple(joules for _, joules in gpus) or None,
        }
    return known(attributes)
