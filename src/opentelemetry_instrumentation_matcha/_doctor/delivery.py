"""Sends a test span and a test metric to the endpoints that the user set, and to no other."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .._upload.exporters import SIGNALS, Signal
from .deadline import Call, describe
from .findings import Finding, problem
from .redaction import redacted
from .routes import GRPC, HTTP, Route, otlp_variable
from .variables import sdk_is_disabled

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

TEST_NAME = "matcha.doctor.test"
_EXPORT_S = 3.0
_DEADLINE_S = 15.0  # for imports too, and for what the exporters' timeout misses: name look-ups, a trickling reply


class Delivery(NamedTuple):
    route: Route
    accepted: bool | None  # None if nothing was sent
    reason: str | None = None  # why it was not accepted, or not sent


def attempt(routes: Sequence[Route], environ: Mapping[str, str]) -> list[Delivery]:
    planned = [(signal, route) for signal in SIGNALS for route in routes if route.signal == signal]
    for signal in SIGNALS:
        os.environ[f"OTEL_EXPORTER_OTLP_{signal.upper()}_TIMEOUT"] = str(_timeout_s(signal, environ))
    calls = {route: Call(_send, signal, route.exporter) for signal, route in planned if not _why_not(route, environ)}
    deliveries = []
    for _, route in planned:
        if route not in calls:
            deliveries.append(Delivery(route, None, _why_not(route, environ)))
        elif isinstance(error := calls[route].outcome(_DEADLINE_S), Exception):
            deliveries.append(Delivery(route, False, redacted(describe(error), environ)))
        else:
            deliveries.append(Delivery(route, True))
    return deliveries


def _timeout_s(signal: Signal, environ: Mapping[str, str]) -> float:
    """The job's own, if that is shorter than ours."""
    with contextlib.suppress(KeyError, ValueError):
        return min(_EXPORT_S, float(environ[otlp_variable(signal, "TIMEOUT", environ)]))
    return _EXPORT_S


def _why_not(route: Route, environ: Mapping[str, str]) -> str | None:
    if route.fault:
        return "the exporter cannot be loaded"
    if sdk_is_disabled(environ):
        return "the SDK is disabled"
    if route.exporter not in (GRPC, HTTP):
        return "only OTLP is tested"
    return None if route.endpoint else "no endpoint is set"


def _send(signal: Signal, exporter: str) -> None:
    from .._upload.endpoint import DeliveryError, Endpoint

    with contextlib.closing(Endpoint(signal, exporter)) as endpoint:
        receipt = endpoint.send(_test_spans() if signal == "traces" else _test_metrics())
    if receipt.rejected:
        raise DeliveryError(f"the endpoint rejected it: {receipt.message or 'it gave no reason'}")


def _test_spans() -> object:
    from opentelemetry.sdk.trace import TracerProvider, sampling

    provider = TracerProvider(sampling.ALWAYS_ON, _resource(), shutdown_on_exit=False)
    span = provider.get_tracer(TEST_NAME).start_span(TEST_NAME)
    span.end()
    return [span]


def _test_metrics() -> object:
    """A gauge, since that suits an endpoint of either temporality."""
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], _resource(), shutdown_on_exit=False)
    provider.get_meter(TEST_NAME).create_gauge(TEST_NAME, description="Sent by `matcha doctor`").set(1)
    return reader.get_metrics_data()


def _resource() -> Resource:
    """Not `Resource.create`, whose detectors may call a cloud's metadata service."""
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    return Resource({"service.name": "matcha-doctor"}).merge(OTELResourceDetector().detect())


def check(deliveries: Sequence[Delivery]) -> Iterator[Finding]:
    failures: dict[tuple[str, str, str], list[str]] = {}
    for route, accepted, reason in deliveries:
        if accepted is False:
            failures.setdefault((route.exporter, route.endpoint or "", reason or ""), []).append(route.signal)
    for (exporter, endpoint, reason), signals in failures.items():
        message = f"{endpoint} did not accept the test {' or '.join(signals)}: {reason.rstrip('.')}."
        yield problem("export-failed", message, remedy(exporter, endpoint, reason))


def remedy(exporter: str, endpoint: str, reason: str) -> str:
    """The usual ports are only a convention, so they are blamed only for an export that failed."""
    if re.search(r"HTTP 40[13]|UNAUTHENTICATED|PERMISSION_DENIED", reason):
        return "Check the credentials in OTEL_EXPORTER_OTLP_HEADERS, written as key=value with commas between."
    if "rejected it" in reason:
        return "The endpoint was reached. Look in its logs and limits for why it drops data."
    if exporter == GRPC and re.search(r":4318(/|$)", endpoint):
        return "4318 is the port of OTLP/HTTP. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, or use port 4317."
    if exporter == HTTP and re.search(r":4317(/|$)", endpoint):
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
    other = "http/protobuf" if exporter == GRPC else "grpc"
    return (
        "Check that a collector is running there and that this host can reach it. If it speaks the other protocol, "
        f"set OTEL_EXPORTER_OTLP_PROTOCOL={other}."
    )
