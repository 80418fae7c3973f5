"""Batches of spans."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link

from .events import Event, Span
from .process import span_context

_MAX_SPANS = 512  # as in the SDK's own batches


class SpanBatch:
    def __init__(self) -> None:
        self.length = 0
        self._spans: list[ReadableSpan] = []

    @property
    def is_full(self) -> bool:
        return len(self._spans) >= _MAX_SPANS

    def add(self, event: Event) -> None:
        for span in [event.span] if event.span else event.kernels:
            self._add(event, span)

    def _add(self, event: Event, span: Span) -> None:
        self.length += len(ascii((span.name, span.attributes))) + event.process.resource_length
        self._spans.append(
            ReadableSpan(
                span.name,
                span.context,
                span_context(span.context.trace_id, span.parent_id) if span.parent_id else None,
                event.process.resource,
                span.attributes,
                links=[Link(span.link)] if span.link else [],
                start_time=span.start_ns,
                end_time=span.end_ns,
                kind=span.kind,
                instrumentation_scope=event.process.scope if span.scope is None else InstrumentationScope(span.scope),
            )
        )

    def skip(self, event: Event) -> None:
        """No span depends on an earlier one."""

    def take(self) -> tuple[list[ReadableSpan], int]:
        spans, self._spans, self.length = self._spans, [], 0
        return spans, len(spans)
