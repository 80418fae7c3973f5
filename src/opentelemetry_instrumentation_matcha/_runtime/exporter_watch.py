"""Keeps count of what one OTLP exporter has been given and has delivered, and of how its collector answers."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections import deque
from typing import Any

from .._log import Contained
from .._patches import Patches
from .._sdk_internals import OtlpParts
from .deltas import DeltaSpacing

_USUAL_TIMEOUT_S = 10  # the exporters' default
_MOST_OVERFLOW = 100_000  # all the spans that the meter and the span queue can hold
_TIMEOUT_VARIABLES = {
    "traces": "OTEL_BSP_EXPORT_TIMEOUT",
    "metrics": "OTEL_METRIC_EXPORT_TIMEOUT",
    "logs": "OTEL_BLRP_EXPORT_TIMEOUT",
}
# The most telling first. Only these are quoted, since the rest of a message can hold a secret.
_CAUSES = (
    r"(Connection refused|certificate verify failed)",
    r"\[Errno -?\d+\] ([A-Za-z ]+)",
    r"StatusCode\.(?!DEADLINE_EXCEEDED)([A-Z_]+)",
    r"(code: \d{3})",
    r"Transient error ([A-Za-z ]+) encountered",
)

_spacing = Contained("timing the last metrics")


class ExporterWatch:
    """Follows a batch processor or a periodic reader, with its exporter. Until the exit it changes nothing."""

    def __init__(self, parts: OtlpParts) -> None:
        self.parts = parts
        self.collector = re.split(r"[/?#]", re.sub(r"^\w+://([^/]*@)?", "", parts.endpoint))[0]
        self.route = f"{parts.signal} {self.collector}"
        """What can be dead. One collector may refuse a signal and take the others."""
        self.latency_s: float | None = None
        """Of the last export: 0 if it failed, and None before the first."""
        self.reset()
        self._given = len(parts.queue())
        self._patches = Patches()
        self._watch_exporter()
        if parts.batch:
            self._count_items()
        else:
            self._space_deltas()
        modules = {kind.__module__ for kind in type(parts.exporter).__mro__}
        self._loggers = [logging.getLogger(name) for name in modules if name.startswith("opentelemetry.exporter.")]
        for logger in self._loggers:
            logger.addFilter(self._note_complaint)

    def reset(self) -> None:
        """Forget what is under way, which a forked child leaves to its parent."""
        self.is_quiet = False
        """Whether the exporter's messages are kept out of the job's output."""
        self.is_closing = False
        self.overflow: deque[Any] | None = None
        """At exit, what finds the queue full."""
        self._given = self._delivered = 0  # apart, because different threads count them
        self.unanswered_since: float | None = None
        """When the first export since the last success began."""
        self.succeeded_at = 0.0
        self.cause: str | None = None
        self._sender: int | None = None

    @property
    def undelivered(self) -> int:
        """Spans or log records that were handed over and have not been delivered."""
        return self._given - self._delivered

    def begin_exit(self) -> None:
        """Silence the exporter's complaints, and keep whatever finds the queue full."""
        self.is_quiet, self.overflow = True, deque(maxlen=_MOST_OVERFLOW)
        # An old failure says nothing of now, and an export may have begun before we watched.
        self.unanswered_since = (self.unanswered_since or time.monotonic()) if self.parts.is_exporting() else None

    def remove(self) -> None:
        """Stop following the exporter."""
        self._patches.undo()
        for logger in self._loggers:
            logger.removeFilter(self._note_complaint)

    def was_asked_to_wait(self, longer_than_s: float) -> bool:
        """Say whether the user has set a timeout that is longer than that, by a variable or in code."""
        timeout_s, signal = self.parts.timeout_s(), self.parts.signal
        names = ("OTEL_EXPORTER_OTLP_TIMEOUT", f"OTEL_EXPORTER_OTLP_{signal.upper()}_TIMEOUT")
        is_set = timeout_s not in (None, _USUAL_TIMEOUT_S) or any(map(os.environ.get, names))
        if is_set and (timeout_s is None or timeout_s > longer_than_s):
            return True
        milliseconds = os.environ.get(_TIMEOUT_VARIABLES[signal], "").strip()
        return milliseconds.isdecimal() and int(milliseconds) / 1e3 > longer_than_s

    def _watch_exporter(self) -> None:
        export = self.parts.exporter.export

        @self._patches.wrap(self.parts.exporter, "export")
        def export_and_note(*args: Any, **kwargs: Any) -> Any:
            began, result = time.monotonic(), None
            self._sender, self.unanswered_since = threading.get_ident(), self.unanswered_since or began
            try:
                result = export(*args, **kwargs)
            finally:
                self._sender, self.latency_s = None, 0.0
                if getattr(result, "name", None) == "SUCCESS":
                    self.succeeded_at = time.monotonic()
                    self.latency_s, self.unanswered_since = self.succeeded_at - began, None
                    self.cause = None
                    self._delivered += len(args[0]) if args and isinstance(args[0], list) else 0
                queue = self.parts.queue()
                while self.overflow and len(queue) < (queue.maxlen or 0):
                    queue.appendleft(self.overflow.popleft())
            return result

    def _space_deltas(self) -> None:
        export, shutdown, spacing = self.parts.exporter.export, self.parts.processor.shutdown, DeltaSpacing()
        is_shutting_down = False

        @self._patches.wrap(self.parts.processor, "shutdown")
        def note_and_shut_down(*args: Any, **kwargs: Any) -> Any:  # a job may do that before its exit
            nonlocal is_shutting_down
            is_shutting_down = True
            return shutdown(*args, **kwargs)

        @self._patches.wrap(self.parts.exporter, "export")
        def space_and_export(metrics_data: Any, *args: Any, **kwargs: Any) -> Any:
            with _spacing:
                spacing.see(metrics_data, is_exiting=is_shutting_down or self.overflow is not None)
            return export(metrics_data, *args, **kwargs)

    def _count_items(self) -> None:
        """On their way in, because a full queue drops its oldest without a count."""
        emit = self.parts.batch.emit

        def count_and_emit(item: Any, *args: Any, **kwargs: Any) -> None:
            self._given += not self.is_closing
            if self.overflow is not None and len(queue := self.parts.queue()) == queue.maxlen:
                self.overflow.append(item)
            else:
                emit(item, *args, **kwargs)

        self._patches.replace(self.parts.batch, "emit", count_and_emit)

    def _note_complaint(self, record: logging.LogRecord) -> bool:
        if threading.get_ident() != self._sender or record.levelno < logging.WARNING:
            return True
        message = record.getMessage()
        causes = (found[1].strip() for pattern in _CAUSES if (found := re.search(pattern, message)))
        self.cause = next(causes, self.cause)
        return not self.is_quiet or threading.current_thread() is threading.main_thread()  # the job's own flush
