"""The wrapper's own providers, with the exporters that were asked for. Trouble with one costs a single warning."""

from __future__ import annotations

import dataclasses
import logging
import os
import socket
from collections.abc import Callable, Mapping
from typing import Any

from opentelemetry import metrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider

from .._log import warn_once
from .._messages import printable
from .._records.redact import redact_text
from .._upload import exporters
from .._version import __version__

_EXPORT_INTERVAL_MS = 10_000


class Telemetry:
    def __init__(self, attributes: Mapping[str, str], readers: list[Any], interval_ms: int | None) -> None:
        self.late_attributes: Callable[[], Mapping[str, str]] = dict
        """For the metrics' resource, which is made before the driver has answered."""
        self._late: Resource | None = None
        self._complaints = _Complaints()
        resource = _resource(attributes)
        self.tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.meter_provider: Any = metrics.NoOpMeterProvider()
        for exporter in _built("traces"):
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            self.tracer_provider.add_span_processor(BatchSpanProcessor(exporter))
        if readers := [*readers, *(self._reader(exporter, interval_ms) for exporter in _built("metrics"))]:
            from opentelemetry.sdk.metrics import MeterProvider

            self.meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False)

    def _reader(self, exporter: Any, interval_ms: int | None) -> Any:
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

        if isinstance(exporter, MetricReader):
            return exporter
        interval_ms = interval_ms or (None if os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") else _EXPORT_INTERVAL_MS)
        export = exporter.export
        exporter.export = lambda data, *args, **kwargs: export(self._with_late_attributes(data), *args, **kwargs)
        return PeriodicExportingMetricReader(exporter, interval_ms)

    def _with_late_attributes(self, data: Any) -> Any:
        if self._late is None and (attributes := self.late_attributes()):  # once, or the series would split
            self._late = Resource(attributes)
        if (late := self._late) is None:
            return data
        batches = [dataclasses.replace(batch, resource=batch.resource.merge(late)) for batch in data.resource_metrics]
        return dataclasses.replace(data, resource_metrics=batches)


class _Complaints(logging.Handler):
    """The SDK logs every retry, into the job's output."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        sdk = logging.getLogger("opentelemetry")
        sdk.addHandler(self)
        sdk.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        message = f"{record.getMessage()} {error or ''}".strip()
        if "export" in record.name:
            _complain(message)
        else:
            warn_once(record.name, f"OpenTelemetry says: {printable(redact_text(message))}")


def _complain(cause: str) -> None:
    where = exporters.without_credentials(exporters.endpoint("metrics") or exporters.endpoint("traces"))
    cause = printable(redact_text(cause))[:400]
    warn_once("export", f"an export{where and f' to {where}'} failed ({cause}); the job is not affected")


def _built(signal: exporters.Signal) -> list[Any]:
    built = []
    for name in exporters.names(signal):
        try:
            built.append(exporters.load(signal, name)())
        except Exception as error:  # noqa: BLE001
            _complain(str(error))
    return built


def _resource(attributes: Mapping[str, str]) -> Resource:
    """Ours are defaults, which OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override."""
    ours = {"service.name": "matcha", "service.version": __version__, "host.name": socket.gethostname(), **attributes}
    return Resource.create(ours).merge(OTELResourceDetector().detect())
