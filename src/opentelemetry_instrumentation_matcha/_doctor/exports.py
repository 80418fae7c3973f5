"""Works out where opentelemetry-instrument would send each signal, and sends a test span and metric there.

opentelemetry-instrument is stricter than our own commands and has other defaults, so its rules are followed here.
"""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import TYPE_CHECKING, Any, cast

from .._hints import install_extra, pip
from .._runtime.settings import Settings
from .._upload.exporters import (
    OTLP_EXPORTERS,
    SIGNALS,
    Signal,
    otlp_setting,
    otlp_variable,
    sdk_is_disabled,
    without_credentials,
)
from .base import Finding, advice, call_each, describe, problem, without_secrets

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import MetricsData
    from opentelemetry.sdk.trace import ReadableSpan

TEST_NAME = "matcha.doctor.test"
_EXPORT_TIMEOUT_S = 3.0  # in place of the exporters' 10 s, for someone who is waiting at a terminal
_SEND_TIMEOUT_S = 15.0  # for imports too, and for what the exporters' timeout misses: name look-ups, a trickling reply

_GRPC, _HTTP = OTLP_EXPORTERS["grpc"], OTLP_EXPORTERS["http/protobuf"]
_DEFAULT_ENDPOINTS = {_GRPC: "http://localhost:4317", _HTTP: "http://localhost:4318"}
_PACKAGES = {
    _GRPC: "opentelemetry-exporter-otlp",
    _HTTP: "opentelemetry-exporter-otlp",
    "prometheus": "opentelemetry-exporter-prometheus",
}
_PROCESSES_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_NOTHING_LOADS = "opentelemetry-instrument would load no instrumentor, yet run the job and exit 0"


@dataclass
class Route:
    """One exporter of one signal, and what became of the test that was sent through it."""

    signal: str
    exporter: str  # its entry point's name
    endpoint: str | None = None  # as set, without credentials
    fault: Finding | None = None  # why the exporter cannot be loaded
    accepted: bool | None = None  # None if nothing was sent
    reason: str | None = None  # why the test was not accepted, or not sent

    @property
    def default_endpoint(self) -> str | None:
        return _DEFAULT_ENDPOINTS.get(self.exporter)


def find_routes() -> list[Route]:
    """List the exporters in force. We send no logs, but a bad exporter of logs is as fatal as any other."""
    return [
        _route(signal, name.strip())
        for signal in (*SIGNALS, "logs")
        if (names := os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "otlp")) and names.strip().lower() != "none"
        for name in names.split(",")
    ]


def _route(signal: str, name: str) -> Route:
    endpoint = without_credentials(otlp_setting(signal, "ENDPOINT")) or None
    if name == "otlp":
        variable = otlp_variable(signal, "PROTOCOL")
        if (protocol := (os.environ.get(variable) or "grpc").strip()) not in OTLP_EXPORTERS:
            message = f"{variable}={protocol!r} is not a protocol that the SDK has, so {_NOTHING_LOADS}."
            fault = problem("protocol-unknown", message, f"Set {variable} to grpc or http/protobuf.")
            return Route(signal, name, endpoint, fault)
        name = OTLP_EXPORTERS[protocol]
    return Route(signal, name, endpoint if name in (_GRPC, _HTTP) else None, _try_loading(signal, name))


def _try_loading(signal: str, name: str) -> Finding | None:
    available = metadata.entry_points(group=f"opentelemetry_{signal}_exporter")
    if name in available.names:
        try:
            available[name].load()
        except Exception as error:  # noqa: BLE001 (a broken package can raise anything)
            message = f"The exporter {name} cannot be imported ({describe(error)}), so {_NOTHING_LOADS}."
            install = pip("install", "--upgrade", "--force-reinstall", _PACKAGES.get(name, "<its package>"))
            return problem("exporter-broken", message, f"Run `{install}`.")
        return None
    if name in (_GRPC, _HTTP) or (name, signal) == ("prometheus", "metrics"):
        install = install_extra(name) if name == "prometheus" else pip("install", _PACKAGES[name])
        remedy = f"Run `{install}`."
        if name == _GRPC and _HTTP in available.names:
            remedy += " Or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
        return problem("exporter-missing", f"The exporter {name} is not installed, so {_NOTHING_LOADS}.", remedy)
    variable, choices = f"OTEL_{signal.upper()}_EXPORTER", sorted({*available.names, "otlp"})
    guesses = difflib.get_close_matches(name.lower(), choices, n=1) or [*choices, "none"]
    message = f"{variable} names {name!r}, which is no installed exporter of {signal}, so {_NOTHING_LOADS}."
    return problem("exporter-unknown", message, f"Set {variable} to {' or '.join(guesses)}.")


def check_routes(routes: Sequence[Route], settings: Settings) -> Iterator[Finding]:
    """Say what is wrong with the choice of exporters and their settings."""
    yield from (route.fault for route in routes if route.fault)
    ours = [route for route in routes if route.signal in SIGNALS]
    if not (ours or settings.output or settings.summary):
        yield problem(
            "no-output",
            "Neither traces nor metrics have an exporter and there is no run file, so the figures would go nowhere.",
            "Unset OTEL_TRACES_EXPORTER and OTEL_METRICS_EXPORTER, or set OTEL_PYTHON_MATCHA_OUTPUT.",
        )
    if unset := [route for route in ours if route.default_endpoint and not route.endpoint]:
        default = unset[0].default_endpoint
        yield advice(
            "no-endpoint",
            f"No endpoint is set for {' or '.join(route.signal for route in unset)}, so no test was sent. "
            f"opentelemetry-instrument would use {default}, and delay each job's exit if nothing listens there.",
            f"To test that, run `OTEL_EXPORTER_OTLP_ENDPOINT={default} matcha doctor`.",
        )
    metric_exporters = {route.exporter for route in ours if route.signal == "metrics"}
    if "prometheus" in metric_exporters:
        yield Finding(
            "prometheus-pull",
            "The Prometheus exporter binds one port. In a job of several processes the first takes it (under "
            "torchrun, the launcher), and the others lose all instrumentation.",
            "For such a job, set OTEL_METRICS_EXPORTER=otlp and send to a collector or Prometheus's OTLP receiver.",
            is_problem=any(os.environ.get(name, "").strip() not in ("", "0", "1") for name in _PROCESSES_ON_HOST),
        )
    if metric_exporters - {"prometheus"} and not os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip():
        yield advice(
            "slow-metrics",
            "Metrics are exported every 60 s, so a job that is killed loses up to a minute of hw.energy.",
            "Set OTEL_METRIC_EXPORT_INTERVAL=10000.",
        )
    if re.search(r"(^|,)\s*service\.instance\.id\s*=", os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")):
        yield advice(
            "fixed-instance-id",
            "A fixed service.instance.id is shared by all of a job's processes, whose series can overwrite each other.",
            "Remove service.instance.id from OTEL_RESOURCE_ATTRIBUTES. The SDK gives each process its own.",
        )


def send_tests(routes: Sequence[Route]) -> list[Route]:
    """Send a test to each OTLP endpoint that the user set, and to no other. Returns the routes but those of logs."""
    ours = [route for route in routes if route.signal in SIGNALS]
    for route in ours:
        route.reason = _why_untested(route)
        _shorten_timeout(route.signal)
    for route, _, error in call_each(_send, [route for route in ours if not route.reason], _SEND_TIMEOUT_S):
        route.accepted, route.reason = not error, without_secrets(describe(error)) if error else None
    return ours


def _shorten_timeout(signal: str) -> None:
    timeout_s = _EXPORT_TIMEOUT_S
    with contextlib.suppress(ValueError):
        timeout_s = min(timeout_s, float(otlp_setting(signal, "TIMEOUT")))
    os.environ[f"OTEL_EXPORTER_OTLP_{signal.upper()}_TIMEOUT"] = str(timeout_s)


def _why_untested(route: Route) -> str | None:
    if route.fault:
        return "the exporter cannot be loaded"
    if sdk_is_disabled():
        return "the SDK is disabled"
    if route.exporter not in (_GRPC, _HTTP):
        return "only OTLP is tested"
    return None if route.endpoint else "no endpoint is set"


def _send(route: Route) -> None:
    from .._upload.endpoint import Endpoint
    from .._upload.transports import DeliveryError

    with contextlib.closing(Endpoint(cast("Signal", route.signal), route.exporter)) as endpoint:
        receipt = endpoint.send(_test_request(route.signal).SerializeToString())
    if receipt.rejected:
        raise DeliveryError(f"the endpoint rejected it: {receipt.message or 'it gave no reason'}")


def _test_request(signal: str) -> Any:
    """Make one span, or one point of a gauge, since that suits an endpoint of either temporality."""
    from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider, sampling

    # Not `Resource.create`, whose detectors may call a cloud's metadata service.
    resource = Resource({"service.name": "matcha-doctor"}).merge(OTELResourceDetector().detect())
    if signal == "traces":
        tracer = TracerProvider(sampling.ALWAYS_ON, resource, shutdown_on_exit=False).get_tracer(TEST_NAME)
        (span := tracer.start_span(TEST_NAME)).end()
        return encode_spans([cast("ReadableSpan", span)])
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], resource, shutdown_on_exit=False)
    provider.get_meter(TEST_NAME).create_gauge(TEST_NAME, description="Sent by `matcha doctor`").set(1)
    return encode_metrics(cast("MetricsData", reader.get_metrics_data()))


def check_deliveries(routes: Sequence[Route]) -> Iterator[Finding]:
    """Report each test that was refused, with one finding for signals that failed in the same way."""
    failures: dict[tuple[str, str, str], list[str]] = {}
    for route in routes:
        if route.accepted is False:
            failures.setdefault((route.exporter, route.endpoint or "", route.reason or ""), []).append(route.signal)
    for (exporter, endpoint, reason), signals in failures.items():
        message = f"{endpoint} did not accept the test {' or '.join(signals)}: {reason.rstrip('.')}."
        yield problem("export-failed", message, _remedy(exporter, endpoint, reason))


def _remedy(exporter: str, endpoint: str, reason: str) -> str:
    """Guess at the cause. The usual ports are only a convention, so they are blamed only for an export that failed."""
    if re.search(r"HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED", reason):
        return "Check the credentials in OTEL_EXPORTER_OTLP_HEADERS, written as key=value with commas between."
    if "rejected it" in reason:
        return "The endpoint was reached. Look in its logs and limits for why it drops data."
    if exporter == _GRPC and re.search(r":4318(/|$)", endpoint):
        return "4318 is the port of OTLP/HTTP. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or use port 4317."
    if exporter == _HTTP and re.search(r":4317(/|$)", endpoint):
        return "4317 is the port of OTLP/gRPC. Set OTEL_EXPORTER_OTLP_PROTOCOL=grpc, or use port 4318."
    if not endpoint.lower().startswith(("http://", "https://")):
        return "Begin the endpoint with http:// or https://. Without either, gRPC assumes TLS and HTTP fails."
    if re.search(r"certificate|SSL|TLS", reason, re.IGNORECASE):
        return "Use http:// for an endpoint without TLS, or set OTEL_EXPORTER_OTLP_CERTIFICATE to its CA's file."
    if re.search(r"HTTP 40[45]", reason):
        return (
            "Check the path. /v1/traces and /v1/metrics are added to OTEL_EXPORTER_OTLP_ENDPOINT, but not to "
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT or OTEL_EXPORTER_OTLP_METRICS_ENDPOINT."
        )
    other = "http/protobuf" if exporter == _GRPC else "grpc"
    return (
        "Check that a collector is running there and that this host can reach it. If it speaks the other protocol, "
        f"set OTEL_EXPORTER_OTLP_PROTOCOL={other}."
    )
