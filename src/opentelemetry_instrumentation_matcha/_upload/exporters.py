"""Reads from the standard OTEL_* variables which exporters the user asked for, and where they send.

It imports nothing of OpenTelemetry, so a command that exports nothing pays nothing for it.
"""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Literal

from .._messages import CommandError

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")

OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
"""The entry point of the exporter for each OTLP protocol."""


def sdk_is_disabled() -> bool:
    """Whether OTEL_SDK_DISABLED turns all exports off."""
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def otlp_variable(signal: str, setting: str) -> str:
    """Names the variable that decides a setting such as ENDPOINT: the signal's own if set, else the common one."""
    specific = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}"
    return specific if os.environ.get(specific) else f"OTEL_EXPORTER_OTLP_{setting}"


def otlp_setting(signal: str, setting: str) -> str:
    """Gives the value of a setting for a signal, or an empty string."""
    return os.environ.get(otlp_variable(signal, setting), "").strip()


def endpoint(signal: Signal) -> str:
    """Gives a signal's endpoint as it is configured, credentials and all, or an empty string."""
    return otlp_setting(signal, "ENDPOINT")


def names(signal: Signal) -> list[str]:
    """Lists the entry points of a signal's exporters. Unlike opentelemetry-instrument, we assume no endpoint."""
    if sdk_is_disabled():
        return []
    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip() or ("otlp" if endpoint(signal) else "")
    protocol = otlp_setting(signal, "PROTOCOL").lower() or "grpc"
    wanted = [name for part in chosen.lower().split(",") if (name := part.strip()) not in ("", "none")]
    return [OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}") if name == "otlp" else name for name in wanted]


def otlp_name(signal: Signal) -> str | None:
    """Names a signal's OTLP exporter, if it has an endpoint. Without one the exporter would fall back on localhost."""
    wanted = (name for name in names(signal) if name.startswith(("otlp_proto_", "otlp over ")))
    return next(wanted, None) if endpoint(signal) else None


@functools.cache  # finding an entry point reads the metadata of every installed package
def load(signal: Signal, name: str) -> Any:
    """Imports the class of the exporter with this entry point."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry_point.load()
    raise CommandError(
        f"no exporter of {signal} is called {name!r}; check OTEL_{signal.upper()}_EXPORTER and _PROTOCOL"
    )


def without_credentials(url: str) -> str:
    """Removes a URL's user, password, query and fragment, so that it can be shown."""
    stripped = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)
    return re.sub(r"^(\w+://)?.*@", r"\1", stripped)  # even if it has no scheme, or a slash in its password
