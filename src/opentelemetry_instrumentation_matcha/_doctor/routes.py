"""Where opentelemetry-instrument would send each signal. It is stricter than our commands, and has other defaults."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata

from .._hints import install_extra, pip
from .._runtime.settings import Settings
from .deadline import describe
from .findings import Finding, advice, problem
from .redaction import shown_url

GRPC, HTTP = "otlp_proto_grpc", "otlp_proto_http"
_BY_PROTOCOL = {"grpc": GRPC, "http/protobuf": HTTP}
_DEFAULT_ENDPOINTS = {GRPC: "http://localhost:4317", HTTP: "http://localhost:4318"}
_PACKAGES = {
    GRPC: "opentelemetry-exporter-otlp",
    HTTP: "opentelemetry-exporter-otlp",
    "prometheus": "opentelemetry-exporter-prometheus",
}
_PROCESSES_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_FATAL = "opentelemetry-instrument would load no instrumentor, yet run the job and exit 0"


@dataclass(frozen=True)
class Route:
    signal: str
    exporter: str  # its entry point's name
    endpoint: str | None = None  # as set, without credentials
    fault: Finding | None = None

    @property
    def default_endpoint(self) -> str | None:
        return _DEFAULT_ENDPOINTS.get(self.exporter)


def in_force(environ: Mapping[str, str]) -> list[Route]:
    """Logs too. We send none, but a bad exporter of logs is as fatal as any other."""
    return [
        _route(signal, name.strip(), environ)
        for signal in ("traces", "metrics", "logs")
        if (names := environ.get(f"OTEL_{signal.upper()}_EXPORTER", "otlp")) and names.strip().lower() != "none"
        for name in names.split(",")
    ]


def otlp_variable(signal: str, setting: str, environ: Mapping[str, str]) -> str:
    """The name of the one that decides."""
    specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return specific if environ.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"


def _route(signal: str, name: str, environ: Mapping[str, str]) -> Route:
    endpoint = shown_url(environ.get(otlp_variable(signal, "ENDPOINT", environ), "").strip()) or None
    if name == "otlp":
        variable = otlp_variable(signal, "PROTOCOL", environ)
        if (protocol := (environ.get(variable) or "grpc").strip()) not in _BY_PROTOCOL:
            message = f"{variable}={protocol!r} is not a protocol that the SDK has, so {_FATAL}."
            fault = problem("protocol-unknown", message, f"Set {variable} to grpc or http/protobuf.")
            return Route(signal, name, endpoint, fault)
        name = _BY_PROTOCOL[protocol]
    return Route(signal, name, endpoint if name in (GRPC, HTTP) else None, _why_unusable(signal, name))


def _why_unusable(signal: str, name: str) -> Finding | None:
    available = metadata.entry_points(group=f"opentelemetry_{signal}_exporter")
    if name in available.names:
        try:
            available[name].load()
        except Exception as error:  # noqa: BLE001 (a broken package can raise anything)
            message = f"The exporter {name} cannot be imported ({describe(error)}), so {_FATAL}."
            package = _PACKAGES.get(name, "<its package>")
            install = pip("install", "--upgrade", "--force-reinstall", package)
            return problem("exporter-broken", message, f"Run `{install}`.")
        return None
    if name in (GRPC, HTTP) or (name, signal) == ("prometheus", "metrics"):
        message = f"The exporter {name} is not installed, so {_FATAL}."
        other = " Or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf." if name == GRPC and HTTP in available.names else ""
        install = install_extra(name) if name == "prometheus" else pip("install", _PACKAGES[name])
        return problem("exporter-missing", message, f"Run `{install}`.{other}")
    variable, choices = f"OTEL_{signal.upper()}_EXPORTER", sorted({*available.names, "otlp"})
    guesses = difflib.get_close_matches(name.lower(), choices, n=1) or [*choices, "none"]
    message = f"{variable} names {name!r}, which is no installed exporter of {signal}, so {_FATAL}."
    return problem("exporter-unknown", message, f"Set {variable} to {' or '.join(guesses)}.")


def check(routes: Sequence[Route], settings: Settings, environ: Mapping[str, str]) -> Iterator[Finding]:
    yield from (route.fault for route in routes if route.fault)
    ours = [route for route in routes if route.signal != "logs"]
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
    yield from _check_metrics([route for route in ours if route.signal == "metrics"], environ)
    if re.search(r"(^|,)\s*service\.instance\.id\s*=", environ.get("OTEL_RESOURCE_ATTRIBUTES", "")):
        yield advice(
            "fixed-instance-id",
            "A fixed service.instance.id is shared by all of a job's processes, whose series can overwrite each other.",
            "Remove service.instance.id from OTEL_RESOURCE_ATTRIBUTES. The SDK gives each process its own.",
        )


def _check_metrics(routes: Sequence[Route], environ: Mapping[str, str]) -> Iterator[Finding]:
    if any(route.exporter == "prometheus" for route in routes):
        yield Finding(
            "prometheus-pull",
            "The Prometheus exporter binds one port. In a job of several processes the first takes it (under "
            "torchrun, the launcher), and the others lose all instrumentation.",
            "For such a job, set OTEL_METRICS_EXPORTER=otlp and send to a collector or Prometheus's OTLP receiver.",
            is_problem=any(environ.get(name, "").strip() not in ("", "0", "1") for name in _PROCESSES_ON_HOST),
        )
    is_pushed = any(route.exporter != "prometheus" for route in routes)
    if is_pushed and not environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip():
        yield advice(
            "slow-metrics",
            "Metrics are exported every 60 s, so a job that is killed loses up to a minute of hw.energy.",
            "Set OTEL_METRIC_EXPORT_INTERVAL=10000.",
        )
