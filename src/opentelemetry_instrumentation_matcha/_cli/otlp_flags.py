"""The `--otlp` flags of `run`, `wrap` and `upload`. They become the standard variables, so the SDK reads both alike."""

from __future__ import annotations

import argparse
import re
from urllib.parse import quote, urlsplit

from .._messages import CommandError
from .._upload.exporters import SIGNALS, otlp_setting, without_credentials

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # HTTP's "token"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds `--otlp` and `--otlp-header`."""
    parser.add_argument("--otlp", metavar="URL", help="send to this OTLP/HTTP endpoint, such as http://localhost:4318")
    parser.add_argument(
        "--otlp-header", action="append", default=[], metavar="KEY=VALUE", help="a header for it (repeatable)"
    )


def as_variables(arguments: argparse.Namespace) -> dict[str, str]:
    """Gives the OTEL_* variables that say what the flags say."""
    variables = {}
    headers = ",".join(map(_header, arguments.otlp_header))
    for signal in SIGNALS:
        prefix = f"OTEL_EXPORTER_OTLP_{signal.upper()}_"
        if arguments.otlp is not None:
            variables[prefix + "ENDPOINT"] = _url(arguments.otlp, signal)
            variables[prefix + "PROTOCOL"] = "http/protobuf"
        if headers:
            variables[prefix + "HEADERS"] = ",".join(filter(None, [otlp_setting(signal, "HEADERS"), headers]))
    return variables


def _url(given: str, signal: str) -> str:
    try:
        url = urlsplit(given.strip())
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise CommandError(f"--otlp expects a URL such as http://localhost:4318, got: {without_credentials(given)!r}")
    base = re.sub(r"/v1/(metrics|traces)$", "", url.path.rstrip("/"))
    return url._replace(path=f"{base}/v1/{signal}").geturl()


def _header(pair: str) -> str:
    name, equals, value = (part.strip() for part in pair.partition("="))
    # The message leaves the text out, since it is likely to be a secret.
    if not (equals and _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
        raise CommandError("--otlp-header expects KEY=VALUE, in printable ASCII and with no space in the key")
    return f"{quote(name, safe='')}={quote(value, safe='')}"
