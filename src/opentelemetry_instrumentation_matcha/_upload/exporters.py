"""The exporters that the user asked for. The flags become the standard variables, so the SDK reads both alike."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import quote, urlsplit

from .._messages import CommandError

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--otlp", metavar="URL", help="send to this OTLP/HTTP endpoint, such as http://localhost:4318")
    parser.add_argument(
        "--otlp-header", action="append", default=[], metavar="KEY=VALUE", help="a header for it (repeatable)"
    )


def variables_for(arguments: argparse.Namespace) -> dict[str, str]:
    """The OTEL_* variables that say what the flags say."""
    variables = {}
    headers = _headers(arguments.otlp_header)
    for signal in SIGNALS:
        prefix = f"OTEL_EXPORTER_OTLP_{signal.upper()}_"
        if arguments.otlp is not None:
            variables[prefix + "ENDPOINT"] = _url(arguments.otlp, signal)
            variables[prefix + "PROTOCOL"] = "http/protobuf"
        if headers:
            variables[prefix + "HEADERS"] = ",".join(filter(None, [_otlp_setting(signal, "HEADERS"), headers]))
    return variables


def endpoint(signal: Signal) -> str:
    """As configured, credentials and all; empty if there is none."""
    return _otlp_setting(signal, "ENDPOINT")


def names(signal: Signal) -> list[str]:
    """Entry-point names. Unlike opentelemetry-instrument, a command that is given no endpoint assumes none."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    chosen = os.environ.get(f"OTEL_{signal.upper()}_EXPORTER", "").strip() or ("otlp" if endpoint(signal) else "")
    protocol = _otlp_setting(signal, "PROTOCOL").lower() or "grpc"
    wanted = [name for part in chosen.lower().split(",") if (name := part.strip()) not in ("", "none")]
    return [_OTLP_EXPORTERS.get(protocol, f"otlp over {protocol}") if name == "otlp" else name for name in wanted]


def load(signal: Signal, name: str) -> Any:
    """The exporter's class."""
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return entry_point.load()
    raise CommandError(
        f"no exporter of {signal} is called {name!r}; check OTEL_{signal.upper()}_EXPORTER and _PROTOCOL"
    )


def without_credentials(url: str) -> str:
    return re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)


def _otlp_setting(signal: Signal, name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}", "").strip()
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def _url(given: str, signal: Signal) -> str:
    try:
        url = urlsplit(given.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise CommandError(f"--otlp expects a URL such as http://localhost:4318, got: {without_credentials(given)!r}")
    base = re.sub(r"/v1/(metrics|traces)$", "", url.path.rstrip("/"))
    return url._replace(path=f"{base}/v1/{signal}").geturl()


def _headers(pairs: Iterable[str]) -> str:
    encoded = []
    for pair in pairs:
        name, equals, value = (part.strip() for part in pair.partition("="))
        # The message leaves the text out, since it is likely to be a secret.
        if not (equals and _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            raise CommandError("--otlp-header expects KEY=VALUE, in printable ASCII and with no space in the key")
        encoded.append(f"{quote(name, safe='')}={quote(value, safe='')}")
    return ",".join(encoded)
