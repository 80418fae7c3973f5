"""Every use of the SDK's private names. Each is checked before use, so a release that moves one breaks no job."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Span

from .attributes import Attributes


def processor_of(span: object) -> Any:
    """What a span will tell when it ends, or None."""
    return getattr(span, "_span_processor", None)


def divert(span: Any, processor: object) -> None:
    span._span_processor = processor


def enriched(span: ReadableSpan, attributes: Attributes) -> ReadableSpan:
    """A copy with more attributes. The job's own win, none is evicted, and the counts of dropped items are kept."""
    own: Mapping[str, Any] = getattr(span, "_attributes", None) or {}
    merged: Any = BoundedAttributes()
    if isinstance(getattr(merged, "_dict", None), dict):  # checking every value again would cost as much as the span
        merged._dict = {**attributes, **getattr(own, "_dict", own)}
    else:
        merged = BoundedAttributes(attributes={**attributes, **own})
    merged.dropped = span.dropped_attributes
    copy = object.__new__(type(span))
    vars(copy).update(vars(span), _attributes=merged)
    return copy


def retime(copy: Any, start_ns: int, end_ns: int) -> None:
    copy._start_time, copy._end_time = start_ns, end_ns


def set_valid_attributes(span: Span, attributes: Attributes) -> None:
    """Without the SDK's check of each value, which is a third of the cost of a span."""
    held = getattr(span, "_attributes", None)
    store, most = getattr(held, "_dict", None), getattr(held, "maxlen", 0) or 0
    if isinstance(store, dict) and getattr(held, "max_value_len", 0) is None and len(store) + len(attributes) <= most:
        store.update(attributes)
    else:  # the user's limits apply
        span.set_attributes(attributes)


def batch_queues_have_room(processors: Iterable[Any]) -> bool:
    """Whether every BatchSpanProcessor among them can take another span, with room left for the job's own."""
    for processor in processors:
        with contextlib.suppress(AttributeError, TypeError):
            batch = processor._batch_processor
            # Below a whole batch its worker sleeps, so waiting would not help.
            if len(batch._queue) >= max(0.75 * batch._max_queue_size, batch._max_export_batch_size):
                return False
    return True


def remove_span_processor(provider: Any, processor: object) -> None:
    with contextlib.suppress(AttributeError):
        active = provider._active_span_processor
        with active._lock:
            active._span_processors = tuple(other for other in active._span_processors if other is not processor)


def renews_resource_after_fork(provider: object) -> bool:
    """Older releases leave a forked child with its parent's service.instance.id."""
    return hasattr(provider, "_handle_fork")


def resource_attributes(provider: object) -> Mapping[str, Any]:
    return getattr(getattr(getattr(provider, "_sdk_config", None), "resource", None), "attributes", {})


def forget_recorded(instruments: Iterable[Any]) -> None:
    """After a fork, or the child would export the parent's points again as a series of its own."""
    for instrument in instruments:
        with contextlib.suppress(AttributeError):
            for storage in instrument._measurement_consumer._reader_storages.values():
                storage._instrument_view_instrument_matches.pop(instrument, None)


def logs_api() -> ModuleType | None:
    """Where the global LoggerProvider is set. The package lost its underscore in 1.46."""
    for name in ("opentelemetry.logs._internal", "opentelemetry._logs._internal"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    return None


def processors_of(provider: Any, signal: str) -> tuple[Any, ...]:
    """Its span processors, metric readers or log processors. Empty for a provider that is not the SDK's."""
    with contextlib.suppress(AttributeError, TypeError):
        if signal == "traces":
            return tuple(provider._active_span_processor._span_processors)
        if signal == "logs":
            return tuple(provider._multi_log_record_processor._log_record_processors)
        return tuple(provider._metric_readers)
    return ()


class OtlpParts(NamedTuple):
    """The inside of a processor or reader that sends OTLP from a thread of its own."""

    signal: str
    processor: Any
    batch: Any  # None for a reader
    exporter: Any
    endpoint: str

    @classmethod
    def of(cls, processor: Any, signal: str) -> OtlpParts | None:
        with contextlib.suppress(AttributeError):
            batch = None if signal == "metrics" else processor._batch_processor
            exporter = (batch or processor)._exporter
            parts = cls(signal, processor, batch, exporter, str(exporter._endpoint))
            is_otlp = any(kind.__module__.startswith("opentelemetry.exporter.otlp.") for kind in type(exporter).__mro__)
            if is_otlp and parts.thread() and (batch is None or (callable(batch.emit) and batch._queue.maxlen)):
                return parts
        return None

    def thread(self) -> threading.Thread | None:
        """While it runs. `shutdown` has it send what is left, and joins it."""
        thread = getattr(self.batch, "_worker_thread", None) or getattr(self.processor, "_daemon_thread", None)
        return thread if isinstance(thread, threading.Thread) and thread.is_alive() else None

    def queue(self) -> deque[Any]:
        """A batch processor's, which it fills from the left."""
        return getattr(self.batch, "_queue", deque())

    def is_exporting(self) -> bool:
        with contextlib.suppress(AttributeError):
            return bool((self.batch or self.processor)._export_lock.locked())
        return False

    def timeout_s(self) -> float | None:
        timeout = getattr(self.exporter, "_timeout", getattr(getattr(self.exporter, "_client", None), "_timeout", None))
        return timeout if isinstance(timeout, int | float) else None

    def hurry(self) -> None:
        """Have a batch processor send what it holds now, and stay open for more."""
        with contextlib.suppress(AttributeError, TypeError):
            self.batch._schedule_delay = min(self.batch._schedule_delay, 0.01)
            self.batch._worker_awaken.set()
