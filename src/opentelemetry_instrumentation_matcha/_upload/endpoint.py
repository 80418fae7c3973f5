"""Sends batches through the official OTLP exporters, and finds out what the endpoint answered.

The exporters do not tell. They report success for any HTTP status below 400, a redirect or a login page included, and
never read the body, where an endpoint says how many items it rejected. So their transport is watched.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf import json_format, message  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.util.re import parse_env_headers

from .._messages import CommandError
from . import exporters
from .exporters import Signal, otlp_variable, without_credentials

if TYPE_CHECKING:
    import requests

_MAX_MESSAGE_LENGTH = 300  # of an endpoint's own words, which can be a whole web page


class DeliveryError(Exception):
    """The endpoint did not acknowledge a batch. The message says why."""


class Receipt(NamedTuple):
    """An endpoint's acknowledgement of a batch, with the number of items that it rejected."""

    rejected: int = 0
    message: str = ""


_Reply = Receipt | DeliveryError


class Endpoint:
    """The place where the OTEL_* variables say that one signal goes."""

    def __init__(self, signal: Signal, exporter_name: str) -> None:
        self._signal = signal
        self._url = re.sub(rf"(/v1/{signal})?/*(?=$|\?)", "", exporters.endpoint(signal))  # however it was spelt
        self.name = without_credentials(self._url)
        self._reply: _Reply = Receipt()
        exporter_class = exporters.load(signal, exporter_name)
        try:
            if exporter_name == exporters.OTLP_EXPORTERS["grpc"]:
                self._exporter = _watched_grpc_exporter(exporter_class, self._note_reply)
            else:
                self._exporter = exporter_class(session=_watched_http_session(signal, self._note_reply))
        except Exception as error:  # the exporters have no common class for a bad setting
            raise CommandError(f"cannot set up the exporter of {signal}: {error}") from error

    @property
    def identity(self) -> str:
        """A file name that differs for each signal, URL and account. Cursors on users' disks are kept under it."""
        headers, certificate = (
            os.environ.get(otlp_variable(self._signal, setting), "") for setting in ("HEADERS", "CLIENT_CERTIFICATE")
        )
        account = ascii((sorted(parse_env_headers(headers, liberal=True).items()), certificate))
        return f"{_fingerprint(self._url, account)}.{self._signal}"

    def send(self, batch: object) -> Receipt:
        """Exports a batch, and goes by the endpoint's last reply and not by the exporter's verdict.

        Raises:
            DeliveryError: If the batch was not acknowledged.
        """
        self._note_reply(
            DeliveryError("the exporter made no request; check the endpoint and the OTEL_EXPORTER_OTLP_* variables")
        )
        try:
            self._exporter.export(batch)
        except (OSError, ValueError) as error:  # such as a missing certificate, or a header that gRPC cannot carry
            raise DeliveryError(f"the exporter failed with {type(error).__name__}; check its settings") from error
        if isinstance(self._reply, DeliveryError):
            raise self._reply
        return self._reply

    def close(self) -> None:
        """Shuts the exporter down."""
        self._exporter.shutdown()

    def _note_reply(self, reply: _Reply) -> None:
        self._reply = reply


@functools.cache
def _fingerprint(url: str, account: str) -> str:
    """Hashes text that may hold a credential, with a hash made for passwords: slow, and costly in memory."""
    place = re.sub(r"(?<=//)[^/]*@|[?#].*", "", url)  # fixed for good, unlike how a URL is shown
    salt = f"matcha upload {place!a}".encode()
    return hashlib.scrypt(ascii((url, account)).encode(), salt=salt, n=2**14, r=8, p=5, dklen=6).hex()


def _receipt(response: Any) -> Receipt:
    partial = response.partial_success
    rejected = partial.rejected_spans if hasattr(partial, "rejected_spans") else partial.rejected_data_points
    return Receipt(rejected, _brief(partial.error_message))


def _brief(text: str | None) -> str:
    return " ".join((text or "").split())[:_MAX_MESSAGE_LENGTH]


# gRPC


def _watched_grpc_exporter(exporter_class: Any, on_reply: Callable[[_Reply], None]) -> Any:
    """Makes an exporter that reports each reply.

    The exporter has no hook for that, and makes a new stub whenever it reconnects. So each stub is wrapped as the
    exporter stores it, under whatever name.
    """
    import grpc  # type: ignore[import-untyped]
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2_grpc import MetricsServiceStub
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import TraceServiceStub

    stubs = (TraceServiceStub, MetricsServiceStub)

    def export_and_report(export: Any, *arguments: object, **options: object) -> object:
        try:
            response = export(*arguments, **options)
        except grpc.RpcError as error:
            on_reply(DeliveryError(f"gRPC {error.code().name}: {_brief(error.details())}"))
            raise
        on_reply(_receipt(response))
        return response

    class WatchedExporter(exporter_class):  # type: ignore[misc]
        """The official exporter, with its stubs wrapped."""

        def __setattr__(self, name: str, value: Any) -> None:
            if isinstance(value, stubs):
                value.Export = functools.partial(export_and_report, value.Export)
            super().__setattr__(name, value)

    exporter = WatchedExporter()
    if not any(isinstance(value, stubs) for value in vars(exporter).values()):
        raise LookupError("this version of the gRPC exporter hides the endpoint's replies; use OTLP/HTTP, with --otlp")
    return exporter


# HTTP


def _watched_http_session(signal: Signal, on_reply: Callable[[_Reply], None]) -> requests.Session:
    session = _http_session(signal)
    send = session.send

    def send_and_report(request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            # Following a redirect would turn the POST into a GET, or take the headers to another host.
            response = send(request, **(options | {"allow_redirects": False}))
        except Exception as error:
            on_reply(DeliveryError(_root_cause(error)))
            raise
        on_reply(_http_reply(response, signal))
        return response

    session.send = send_and_report  # type: ignore[method-assign]
    return session


def _http_session(signal: Signal) -> requests.Session:
    """Makes the session that the exporter would have made for itself."""
    import requests

    variables = (f"OTEL_PYTHON_EXPORTER_OTLP_HTTP_{infix}CREDENTIAL_PROVIDER" for infix in ("", f"{signal.upper()}_"))
    if not (name := next(filter(None, map(os.environ.get, variables)), None)):
        return requests.Session()
    for provider in entry_points(group="opentelemetry_otlp_credential_provider", name=name):
        session: requests.Session = provider.load()()
        return session
    raise LookupError(f"no credential provider is called {name!r}")


def _http_reply(response: requests.Response, signal: Signal) -> _Reply:
    status = f"HTTP {response.status_code} {_brief(response.reason)}".strip()
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if 300 <= response.status_code < 400:
        target = _brief(without_credentials(response.headers.get("Location", "nowhere")))
        return DeliveryError(f"{status}, a redirect to {target}; check the URL and the headers")
    if response.status_code >= 400:
        explanation = _explanation(response.content, media_type)
        return DeliveryError(f"{status}: {explanation}" if explanation else status)
    return _parse_receipt(response.content, media_type, signal) or DeliveryError(
        f"{status} with {_brief(media_type) or 'a body'} that is not an OTLP reply; check the URL and the headers"
    )


def _parse_receipt(body: bytes, media_type: str, signal: Signal) -> Receipt | None:
    response = ExportTraceServiceResponse() if signal == "traces" else ExportMetricsServiceResponse()
    if not body:
        return None if "html" in media_type else Receipt()
    try:
        if media_type.endswith("protobuf"):
            return _receipt(response.FromString(body))
        if media_type == "application/json":
            return _receipt(json_format.ParseDict(dict(json.loads(body)), response))
    except (message.DecodeError, json_format.ParseError, ValueError, TypeError):
        pass
    return None


def _explanation(body: bytes, media_type: str) -> str:
    if media_type in ("text/plain", "application/json"):
        return _brief(body.decode(errors="replace"))
    try:
        return _brief(Status.FromString(body).message) if media_type.endswith("protobuf") else ""
    except message.DecodeError:
        return ""


def _root_cause(error: BaseException) -> str:
    """Describes the innermost exception. The outer ones are long, and quote the URL with its credentials."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return _brief(without_credentials(getattr(error, "strerror", None) or str(error) or type(error).__name__))
