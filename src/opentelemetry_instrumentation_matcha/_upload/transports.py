"""Makes one request over OTLP/HTTP or OTLP/gRPC, and says what the answer means by the specification.

The official exporters cannot be left to do that. They take any HTTP status below 400 for success, a redirect or a login
page included, never read what an endpoint rejected, and give up on one that asks them to wait over 10 s. But they know
what the OTEL_* variables mean. So an exporter is given an empty batch, and the call that it would have made is kept,
with its URL, headers, certificates and timeout, to be made with our requests.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf import json_format, message  # type: ignore[import-untyped]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.metrics.export import MetricsData

from .exporters import Signal, without_credentials

if TYPE_CHECKING:
    import requests

_MAX_MESSAGE_LENGTH = 300  # of an endpoint's own words, which can be a whole web page
_MAX_REPLY_BYTES = 4 * 2**20  # as the specification recommends
_TRANSIENT_STATUSES = {429, 502, 503, 504}
_TRANSIENT_CODES = {"CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE", "DATA_LOSS"}
# gRPC has no code for a message that is too large, so this is how its servers in Go, C++, Java and Rust word it.
_TOO_LARGE = re.compile("larger than max|exceeds maximum size|too large", re.IGNORECASE)
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {"gzip": gzip.compress, "deflate": zlib.compress}


class Receipt(NamedTuple):
    """An endpoint's acknowledgement of a request, with the number of items that it rejected."""

    rejected: int = 0
    message: str = ""


class DeliveryError(Exception):
    """The endpoint did not acknowledge a request. The message says why."""


class RefusedError(DeliveryError):
    """The endpoint found fault with the data, so the same request would fail again and another may not."""


class TooLargeError(RefusedError):
    """The request is larger than the endpoint allows."""


class TransientError(DeliveryError):
    """The same request may succeed later: after `delay_s`, if the endpoint has said when."""

    def __init__(self, why: str, delay_s: float | None = None) -> None:
        super().__init__(why)
        self.delay_s = delay_s


class _Transport:
    """An official exporter, and the keyword arguments of the call that it makes."""

    def __init__(self, signal: Signal, exporter: Any, caller: Any, method: str, success: object) -> None:
        self._signal = signal
        self._exporter = exporter
        self._options: dict[str, Any] = {}
        self._call = getattr(caller, method)

        def note_call(*arguments: object, **options: object) -> object:
            self._options = dict(zip(("method", "url"), arguments, strict=False)) | options
            return success

        setattr(caller, method, note_call)
        exporter.export([] if signal == "traces" else MetricsData([]))
        setattr(caller, method, self._call)
        if not self._options:
            raise LookupError("it makes no request; check the OTEL_EXPORTER_OTLP_* variables")

    @property
    def timeout_s(self) -> float:
        return self._options["timeout"] or float("inf")

    def close(self) -> None:
        """Shuts the exporter down."""
        self._exporter.shutdown()


def _receipt(response: Any) -> Receipt:
    partial = response.partial_success
    rejected = partial.rejected_spans if hasattr(partial, "rejected_spans") else partial.rejected_data_points
    return Receipt(rejected, _brief(partial.error_message))


def _brief(text: str | None) -> str:
    return " ".join((text or "").split())[:_MAX_MESSAGE_LENGTH]


def _bad_setting(error: Exception) -> DeliveryError:
    """Explains a missing certificate, say, or a header that cannot be sent, whose own message would quote it."""
    return DeliveryError(f"the exporter failed with {type(error).__name__}; check its settings")


# gRPC


class GrpcTransport(_Transport):
    """Sends through the stub of a gRPC exporter."""

    def __init__(self, signal: Signal, exporter_class: Any) -> None:
        exporter = exporter_class()
        if not (stubs := [value for value in vars(exporter).values() if hasattr(value, "Export")]):
            raise LookupError("this version of the gRPC exporter hides its stub; use OTLP/HTTP, with --otlp")
        super().__init__(signal, exporter, stubs[0], "Export", success=None)

    def send(self, request: bytes) -> Receipt:
        """Makes one attempt, and raises `DeliveryError` if it is not acknowledged."""
        import grpc  # type: ignore[import-untyped]

        kind = ExportTraceServiceRequest if self._signal == "traces" else ExportMetricsServiceRequest
        try:
            return _receipt(self._call(**self._options | {"request": kind.FromString(request)}))
        except grpc.RpcError as error:
            raise _grpc_error(error) from error
        except ValueError as error:
            raise _bad_setting(error) from error


def _grpc_error(error: Any) -> DeliveryError:
    code, details = error.code().name, _brief(error.details())
    why = f"gRPC {code}: {details}"
    delay_s = next(_retry_delays(dict(error.trailing_metadata() or ())), None)
    if code in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE") and delay_s is None and _TOO_LARGE.search(details):
        return TooLargeError(why)
    if code in _TRANSIENT_CODES or (code == "RESOURCE_EXHAUSTED" and delay_s is not None):
        return TransientError(why, delay_s)
    return RefusedError(why) if code == "INVALID_ARGUMENT" else DeliveryError(why)


def _retry_delays(trailers: Mapping[str, bytes]) -> Iterator[float]:
    """Finds RetryInfo among the status's details, where the specification has it, or in a trailer of its own."""
    with contextlib.suppress(message.DecodeError):
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        encoded = [detail.value for detail in details if detail.Is(RetryInfo.DESCRIPTOR)]
        for data in (*encoded, trailers.get("google.rpc.retryinfo-bin")):
            if data is not None:
                yield RetryInfo.FromString(data).retry_delay.ToNanoseconds() / 1e9


# HTTP


class HttpTransport(_Transport):
    """Sends through the session of an HTTP exporter."""

    def __init__(self, signal: Signal, exporter_class: Any) -> None:
        import requests

        session, success = _http_session(signal), requests.Response()
        success.status_code = 200
        super().__init__(signal, exporter_class(session=session), session, "request", success)
        headers = requests.structures.CaseInsensitiveDict({**session.headers, **(self._options.get("headers") or {})})
        self._compress = _COMPRESSORS.get(str(headers.get("Content-Encoding")), bytes)

    def send(self, request: bytes) -> Receipt:
        """Makes one attempt, and raises `DeliveryError` if it is not acknowledged."""
        import requests

        # Following a redirect would turn the POST into a GET, or take the headers to another host.
        options = {"data": self._compress(request), "allow_redirects": False, "stream": True}
        try:
            with self._call(**self._options | options) as response:
                body = _read_body(response)
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise TransientError(_root_cause(error)) from error
        except requests.exceptions.InvalidHeader as error:
            raise _bad_setting(error) from error
        except DeliveryError:
            raise
        except Exception as error:  # a credential provider's session can raise anything
            raise DeliveryError(_root_cause(error)) from error
        return _http_receipt(response, body, self._signal)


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


def _read_body(response: requests.Response) -> bytes:
    body = bytearray()
    for chunk in response.iter_content(2**16):
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise DeliveryError(f"HTTP {response.status_code} with a reply of over 4 MiB; check the URL")
    return bytes(body)


def _http_receipt(response: requests.Response, body: bytes, signal: Signal) -> Receipt:
    code = response.status_code
    status = f"HTTP {code} {_brief(response.reason)}".strip()
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if code < 300:
        if receipt := _parse_receipt(body, media_type, signal):
            return receipt
        what = _brief(media_type) or "a body"
        raise DeliveryError(f"{status} with {what} that is not an OTLP reply; check the URL and the headers")
    if code < 400:
        target = _brief(without_credentials(response.headers.get("Location", "nowhere")))
        raise DeliveryError(f"{status}, a redirect to {target}; check the URL and the headers")
    why = ": ".join(filter(None, [status, _explanation(body, media_type)]))
    if code in _TRANSIENT_STATUSES:
        raise TransientError(why, _retry_after_s(response.headers))
    raise {400: RefusedError, 413: TooLargeError, 422: RefusedError}.get(code, DeliveryError)(why)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    """Reads Retry-After. A date is counted from the reply's own, since our clock need not agree with the server's."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _http_date_s(value)) is None:
        return None
    return until - (_http_date_s(headers.get("Date", "")) or time.time())


def _http_date_s(text: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return mktime_tz(date) if (date := parsedate_tz(text)) else None
    return None


def _parse_receipt(body: bytes, media_type: str, signal: Signal) -> Receipt | None:
    response = ExportTraceServiceResponse() if signal == "traces" else ExportMetricsServiceResponse()
    if not body:
        return None if "html" in media_type else Receipt()
    with contextlib.suppress(message.DecodeError, json_format.ParseError, ValueError, TypeError, RecursionError):
        if media_type.endswith("protobuf"):
            return _receipt(response.FromString(body))
        if media_type == "application/json":
            fields = dict(json.loads(body))
            json_format.ParseDict(fields, response, ignore_unknown_fields=True)
            # Unknown fields are to be ignored, but one that only reports an error comes from no OTLP receiver.
            if response.HasField("partial_success") or not (fields.get("error") or fields.get("errors")):
                return _receipt(response)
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
