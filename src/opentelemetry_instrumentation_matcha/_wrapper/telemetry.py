"""Sets up the wrapper's own providers, with the exporters that were asked for. Trouble costs a single warning."""

from __future__ import annotations

import dataclasses
import logging
import os
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider

from .. import _semconv as names
from .._job.resource import scheduler_attributes
from .._log import warn_once
from .._messages import printable
from .._records.redact import redact_text
from .._runtime.run import Run
from .._upload import exporters
from .._version import __version__

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricReader

    from .._outputs.usematcha import UsematchaOutput

_EXPORT_INTERVAL_MS = 10_000  # usematcha's default
_MAX_MESSAGE_LENGTH = 400  # an exporter's message can quote a whole reply


class Telemetry:
    """A tracer provider and a meter provider. The SDK's metrics are imported only if something will read them.

    Args:
        attributes: More attributes for the resource.
        prometheus: The reader that Prometheus scrapes, if there is one.
        interval_ms: How often to export metrics, in place of OTEL_METRIC_EXPORT_INTERVAL.
    """

    def __init__(self, attributes: Mapping[str, str], prometheus: MetricReader | None, interval_ms: int | None) -> None:
        self.is_scraped = prometheus is not None
        self.usematcha_series: UsematchaOutput | None = None
        self._run: Run | None = None
        self._sensor_resource: Resource | None = None
        sdk_logger = logging.getLogger("opentelemetry")
        sdk_logger.addHandler(_WarnOnce(logging.WARNING))
        sdk_logger.propagate = False

        resource = _resource(attributes)
        self.tracer_provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in _make_exporters("traces"):
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            self.tracer_provider.add_span_processor(BatchSpanProcessor(exporter))

        self.meter_provider: metrics.MeterProvider = metrics.NoOpMeterProvider()
        readers = [prometheus] if prometheus else []
        readers += [self._reader_for(exporter, interval_ms) for exporter in _make_exporters("metrics")]
        if readers:
            from opentelemetry.sdk.metrics import MeterProvider

            self.meter_provider = MeterProvider(readers, resource, shutdown_on_exit=False)

    def add_usematcha_series(self, run: Run, *, counts_steps: bool) -> None:
        """Exports a run's metrics under usematcha's names too, and with its resource attributes."""
        from .._outputs.usematcha import UsematchaOutput

        series = UsematchaOutput(self.meter_provider, run.process, run.meter, run.pipeline, counts_steps=counts_steps)
        run.pipeline.outputs.append(series)
        self._run, self.usematcha_series = run, series

    def _reader_for(self, exporter: Any, interval_ms: int | None) -> MetricReader:
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

        if isinstance(exporter, MetricReader):
            return exporter
        interval_ms = interval_ms or (None if os.environ.get("OTEL_METRIC_EXPORT_INTERVAL") else _EXPORT_INTERVAL_MS)
        export = exporter.export
        exporter.export = lambda data, *args, **kwargs: export(self._with_sensor_resource(data), *args, **kwargs)
        return PeriodicExportingMetricReader(exporter, interval_ms)

    def _with_sensor_resource(self, data: Any) -> Any:
        """Adds the back end and the energy source, which are not known yet when the provider's resource is made."""
        run, series = self._run, self.usematcha_series
        if self._sensor_resource is None and run and series and (source := series.energy_source()):
            # Only once, or the series would split.
            backend = run.meter.devices.backend or ""
            self._sensor_resource = Resource({names.ENERGY_SOURCE: source, names.BACKEND: backend})
        if (more := self._sensor_resource) is None:
            return data
        batches = [dataclasses.replace(batch, resource=batch.resource.merge(more)) for batch in data.resource_metrics]
        return dataclasses.replace(data, resource_metrics=batches)


class _WarnOnce(logging.Handler):
    """Turns the SDK's log into one warning for each cause. It would write every retry into the job's output."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        message = f"{record.getMessage()} {error or ''}".strip()
        if "export" in record.name:
            _warn_of_export("export failed", message)
        else:
            warn_once(f"log of {record.name}", f"OpenTelemetry says: {printable(redact_text(message))}")


def _warn_of_export(cause: str, message: str) -> None:
    where = exporters.without_credentials(exporters.endpoint("metrics") or exporters.endpoint("traces"))
    message = printable(redact_text(message))[:_MAX_MESSAGE_LENGTH]
    warn_once(cause, f"an export{where and f' to {where}'} failed ({message}); the job is not affected")


def _make_exporters(signal: exporters.Signal) -> list[Any]:
    made = []
    for name in exporters.names(signal):
        try:
            made.append(exporters.load(signal, name)())
        except Exception as error:  # noqa: BLE001
            _warn_of_export("exporter set-up", str(error))
    return made


def _resource(attributes: Mapping[str, str]) -> Resource:
    """Makes the resource. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override our attributes."""
    ours = {"service.name": "matcha", "service.version": __version__, "host.name": socket.gethostname(), **attributes}
    return Resource.create(scheduler_attributes() | ours).merge(OTELResourceDetector().detect())
