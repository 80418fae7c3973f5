"""The process that wrote a record, as its first record describes it."""

from __future__ import annotations

import hashlib
import uuid

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from .. import _semconv as names
from .._outputs.attributes import Attributes
from .._outputs.records import known
from . import fields
from .fields import FieldError, Fields

ProcessKey = tuple[str, str | None]


def process_key(record: Fields) -> ProcessKey:
    return fields.required(fields.text, record, "run_id"), fields.text(record, "process")


def span_context(trace_id: int, span_id: int) -> SpanContext:
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


class Process:
    def __init__(self, start: Fields) -> None:
        self.key = run_id, _ = process_key(start)
        self.is_usematcha = fields.count(start, "format_version") is None
        self.start_ns = fields.time_ns(start, "start_ns")
        self.part = fields.count(start, "part") or 1
        self.follows_its_last_part = False
        self.backend: str | None = None
        self.energy_source = fields.text(start, "energy_source")
        self.rank = fields.count(start, "rank")
        self.attempt = fields.count(start, "attempt")
        self.run_attributes: Attributes = {names.RUN_ID: run_id}
        self.run_attributes |= {
            names.LABEL_PREFIX + k: v for k, v in fields.mapping(fields.text, start, "labels").items()
        }

        host, version = fields.text(start, "hostname"), fields.text(start, "matcha_version")
        self._seed = ascii((self.key, host, self.start_ns))
        stand_in = {"service.name": "matcha", "service.instance.id": str(uuid.UUID(bytes=self._digest("")[:16]))}
        self.resource = Resource(
            known({"host.name": host}) | (fields.mapping(fields.text, start, "resource") or stand_in)
        )
        self.host: Attributes = known({names.HOST_NAME: self.resource.attributes.get(names.HOST_NAME)})
        self.scope = InstrumentationScope(names.SCOPE, None if self.is_usematcha else version)
        self.resource_length = len(ascii(dict(self.resource.attributes)))

        self.owns_run = fields.text(start, "type") == "session_start"
        self.run_span = stored_context(start) or (self.derive_context("run") if self.owns_run else None)
        self.run_parent_id = fields.hex_id(start, "parent_span_id", 16) if self.owns_run else None
        self._gpus: dict[int, Attributes] = {}
        self.learn_gpus(start)

    def learn_gpus(self, record: Fields) -> None:
        """Earlier ones are kept, for a window that was open when the list changed."""
        self.backend = fields.text(record, "backend") or self.backend
        for index, gpu in fields.gpus(record):
            self._gpus[index] = known(
                {
                    names.HW_ID: fields.required(fields.text, gpu, "uuid"),
                    names.HW_TYPE: "gpu",
                    names.HW_NAME: f"{'tpu' if self.backend == 'tpu' else 'gpu'}{index}",
                    names.HW_VENDOR: fields.text(gpu, "vendor"),
                    names.HW_MODEL: fields.text(gpu, "name"),
                }
            )

    def device(self, index: int) -> Attributes:
        if index not in self._gpus:
            raise FieldError(f"GPU {index} is not among those that its process listed")
        return self._gpus[index]

    def identity(self) -> Attributes:
        return self.run_attributes | known({names.RANK: self.rank, names.ATTEMPT: self.attempt})

    def derive_context(self, span: str) -> SpanContext:
        """For a span with no stored ids. Every upload derives the same ones."""
        digest = self._digest(span)
        return span_context(int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:24], "big"))

    def _digest(self, purpose: str) -> bytes:
        return hashlib.sha256(f"{self._seed} {purpose}".encode()).digest()


def stored_context(record: Fields) -> SpanContext | None:
    trace_id, span_id = fields.hex_id(record, "trace_id", 32), fields.hex_id(record, "span_id", 16)
    return span_context(trace_id, span_id) if trace_id and span_id else None
