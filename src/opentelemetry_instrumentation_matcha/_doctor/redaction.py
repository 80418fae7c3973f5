"""Keeps credentials out of the report, which people paste into bug reports."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from .._upload.exporters import without_credentials

_SHORTEST_SECRET = 4  # hiding every "1" would garble a message and protect nothing


def shown_url(url: str) -> str:
    """Also without the credentials of a URL that has no scheme, or a slash in its password."""
    return re.sub(r"^(\w+://)?.*@", r"\1", without_credentials(url))


def redacted(text: str, environ: Mapping[str, str]) -> str:
    """For what an endpoint or an exception said, since either may quote the request."""
    secrets = {form for secret in _secrets(environ) for form in (secret, unquote(secret), *unquote(secret).split())}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secrets(environ: Mapping[str, str]) -> Iterator[str]:
    for name, value in environ.items():
        if name.startswith("OTEL_") and name.endswith("_HEADERS"):
            yield from (header.split("=", 1)[-1].strip() for header in value.split(","))
        elif name.startswith("OTEL_") and name.endswith("_ENDPOINT"):
            yield from re.split("[:/]", value.rpartition("@")[0].split("://", 1)[-1])
            yield from (pair.split("=", 1)[-1] for pair in value.partition("?")[2].split("&"))
