"""Where one signal goes, through the official exporter."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.util.re import parse_env_headers

from .._messages import CommandError
from . import exporters
from .exporters import Signal
from .replies import Receipt, Reply, watch_grpc, watch_http


class DeliveryError(Exception):
    pass


def otlp_exporter_name(signal: Signal) -> str | None:
    """None unless there is an endpoint, since the exporters would fall back on localhost."""
    wanted = (name for name in exporters.names(signal) if name.startswith(("otlp_proto_", "otlp over ")))
    return next(wanted, None) if exporters.endpoint(signal) else None


class Endpoint:
    def __init__(self, signal: Signal, exporter_name: str) -> None:
        url = re.sub(rf"(/v1/{signal})?/*(?=$|\?)", "", exporters.endpoint(signal))  # however it was spelt
        self.name = exporters.without_credentials(url)
        self.cursor_name = f"{_fingerprint(url, _tenant(signal))}.{signal}"
        self._reply: Reply = ""
        exporter_class = exporters.load(signal, exporter_name)
        try:
            if exporter_name == "otlp_proto_grpc":
                self._exporter = exporter_class()
                watch_grpc(self._exporter, self._hear)
            else:
                session = _http_session(signal)
                watch_http(session, signal, self._hear)
                self._exporter = exporter_class(session=session)
        except Exception as error:  # the exporters have no common class for a bad setting
            raise CommandError(f"cannot set up the exporter of {signal}: {error}") from error

    def send(self, batch: object) -> Receipt:
        """Goes by the endpoint's last reply, and not by the exporter's verdict."""
        self._hear("the exporter made no request; check the endpoint and the OTEL_EXPORTER_OTLP_* variables")
        try:
            self._exporter.export(batch)
        except (OSError, ValueError) as error:  # such as a missing certificate, or a header that gRPC cannot carry
            raise DeliveryError(f"the exporter failed with {type(error).__name__}; check its settings") from error
        if isinstance(self._reply, str):
            raise DeliveryError(self._reply)
        return self._reply

    def close(self) -> None:
        self._exporter.shutdown()

    def _hear(self, reply: Reply) -> None:
        self._reply = reply


def _http_session(signal: Signal) -> Any:
    """The one that the exporter would have made for itself."""
    import requests

    variables = (f"OTEL_PYTHON_EXPORTER_OTLP_HTTP_{infix}CREDENTIAL_PROVIDER" for infix in ("", f"{signal.upper()}_"))
    if not (name := next(filter(None, map(os.environ.get, variables)), None)):
        return requests.Session()
    for provider in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        return provider.load()()
    raise LookupError(f"no credential provider is called {name!r}")


def _tenant(signal: Signal) -> str:
    """Whatever can choose between the accounts behind one URL."""

    def setting(name: str) -> str:
        specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
        return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    return ascii((sorted(parse_env_headers(setting("HEADERS"), liberal=True).items()), setting("CLIENT_CERTIFICATE")))


@functools.cache
def _fingerprint(url: str, tenant: str) -> str:
    """Either may hold a credential, so the hash is one made for passwords: slow, and costly in memory."""
    salt = f"matcha upload {exporters.without_credentials(url)!a}".encode()
    return hashlib.scrypt(ascii((url, tenant)).encode(), salt=salt, n=2**14, r=8, p=5, dklen=6).hex()
