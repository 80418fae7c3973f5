"""The `gpu.kernel` spans of a `kernels` record."""

from __future__ import annotations

from collections.abc import Iterator

from .. import _semconv as names
from .._outputs.attributes import kernel_attributes
from . import fields
from .events import Span
from .fields import FieldError, Fields
from .process import Process, span_context, stored_context


def kernel_spans(process: Process, record: Fields) -> Iterator[Span]:
    """There are none if the record does not name its step's span."""
    kernels, step = record.get("kernels") or [], stored_context(record)
    if type(kernels) is not list or not all(type(kernel) is dict for kernel in kernels):
        raise FieldError('"kernels" must be a list of objects')
    if not step:
        return
    for position, kernel in enumerate(kernels):
        checked = {
            "name": fields.required(fields.text, kernel, "name"),
            "count": fields.required(fields.count, kernel, "count"),
            "total_us": float(fields.required(fields.amount, kernel, "total_us")),
            "apportioned_energy_j": fields.amount(kernel, "apportioned_energy_j"),
        }
        span_id = fields.hex_id(kernel, "span_id", 16) or process.derive_context(f"{step.span_id}.{position}").span_id
        end_ns = fields.nanoseconds(kernel, "end_ns") or fields.time_ns(record, "end_ns")
        yield Span(
            names.KERNEL_SPAN,
            span_context(step.trace_id, span_id),
            step.span_id,
            None,
            fields.nanoseconds(kernel, "start_ns") or end_ns,
            end_ns,
            process.identity() | kernel_attributes(checked, fields.text(record, "energy_source")),
        )
