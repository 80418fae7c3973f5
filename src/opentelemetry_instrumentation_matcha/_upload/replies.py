"""What an endpoint answered, which the official exporters do not tell.

They report success for any HTTP status below 400, a redirect or a login page included, and never read the body, where
an endpoint says how many items it rejected.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .._messages import CommandError
from .exporters import Signal, without_credentials

if TYPE_CHECKING:
    import requests

_MAX_MESSAGE_LENGTH = 300


class Receipt(NamedTuple):
    rejected: int = 0
    message: str = ""


Reply = Receipt | str  # an acknowledgement, or why there was none
Listener = Callable[[Reply], None]


def watch_http(session: requests.Session, signal: Signal, listen: Listener) -> None:
    send = session.send

    def send_and_listen(request: requests.PreparedRequest, **options: Any) -> requests.Response:
        try:
            # Following one would turn the POST into a GET, or take the headers to another host.
            response = send(request, **(options | {"allow_redirects": False}))
        except Exception as error:
            listen(_root_cause(error))
            raise
        listen(_http_reply(response, signal))
        return response

    session.send = send_and_listen  # type: ignore[method-assign]


def watch_grpc(exporter: Any, listen: Listener) -> None:
    """The exporter has no public hook, and makes itself a new stub whenever it reconnects."""
    import grpc  # type: ignore[import-untyped]

    if not all(hasattr(exporter, name) for name in ("_stub", "_channel", "_client")):
        raise CommandError("this version of the gRPC exporter hides the endpoint's replies; use OTLP/HTTP, with --otlp")
    make_stub = exporter._stub

    def make_watched_stub(channel: object) -> object:
        stub = make_stub(channel)
        export = stub.Export

        def export_and_listen(*arguments: object, **options: object) -> object:
            try:
                response = export(*arguments, **options)
            except grpc.RpcError as error:
                listen(f"gRPC {error.code().name}: {_brief(error.details())}")
                raise
            listen(_receipt(response))
            return response

        stub.Export = export_and_listen
        return stub

    exporter._stub = make_watched_stub
    exporter._client = make_watched_stub(exporter._channel)


def _http_reply(response: requests.Response, signal: Signal) -> Reply:
    status = f"HTTP {response.status_code} {_brief(response.reason)}".strip()
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if 300 <= response.status_code < 400:
        target = _brief(without_credentials(response.headers.get("Location", "nowhere")))
        return f"{status}, a redirect to {target}; check the URL and the headers"
    if response.status_code >= 400:
        explanation = _explanation(response.content, media_type)
        return f"{status}: {explanation}" if explanation else status
    if receipt := _parse_receipt(response.content, media_type, signal):
        return receipt
    return f"{status} with {_brief(media_type) or 'a body'} that is not an OTLP reply; check the URL and the headers"


def _parse_receipt(body: bytes, media_type: str, signal: Signal) -> Receipt | None:
    from google.protobuf import json_format, message  # type: ignore[import-untyped]
    from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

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


def _receipt(response: Any) -> Receipt:
    partial = response.partial_success
    rejected = partial.rejected_spans if hasattr(partial, "rejected_spans") else partial.rejected_data_points
    return Receipt(rejected, _brief(partial.error_message))


def _explanation(body: bytes, media_type: str) -> str:
    from google.protobuf import message
    from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

    if media_type in ("text/plain", "application/json"):
        return _brief(body.decode(errors="replace"))
    try:
        return _brief(Status.FromString(body).message) if media_type.endswith("protobuf") else ""
    except message.DecodeError:
        return ""


def _root_cause(error: BaseException) -> str:
    """The outer ones are long, and quote the URL with its credentials."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return _brief(without_credentials(getattr(error, "strerror", None) or str(error) or type(error).__name__))


def _brief(text: str | None) -> str:
    return " ".join((text or "").split())[:_MAX_MESSAGE_LENGTH]
