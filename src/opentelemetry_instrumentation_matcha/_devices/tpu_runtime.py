"""Asks the TPU runtime how its chips are used: its metrics service, in tpu-info's messages, and libtpu's SDK."""

from __future__ import annotations

import contextlib
import importlib
import re
import socket
import struct
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from .._hints import install_extra
from .base import DeviceError, UnsupportedError

MEMORY_USED = "tpu.runtime.hbm.memory.usage.bytes"
MEMORY_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"

_SERVICE = "/tpu.monitoring.runtime.RuntimeMetricService/"
_DEFAULT_PORT = 8431  # libtpu's
_PORT_FLAG = re.compile(r"-runtime_metric_service_port[= ](\S+)")


def protos() -> Any:
    """Import tpu-info's messages alone, since its client sets no deadline and its command line imports libtpu."""
    try:
        return importlib.import_module("tpu_info.proto.tpu_metric_service_pb2")
    except Exception as error:  # protobuf refuses generated code with errors of its own
        raise UnsupportedError(f"tpu-info cannot be imported ({error}); run `{install_extra('tpu')}`") from error


def named_ports(environ: Mapping[str, str]) -> list[int]:
    """List the ports that the environment gives to the metrics service."""
    entries = _PORT_FLAG.findall(environ.get("LIBTPU_INIT_ARGS", ""))[-1:]
    entries = entries or environ.get("TPU_RUNTIME_METRICS_PORTS", "").split(",")
    numbers = [int(entry) for entry in entries if re.fullmatch(r"\s*[0-9]{1,5}\s*", entry)]
    return [port for port in dict.fromkeys(numbers) if 0 < port < 1 << 16]


def ports(environ: Mapping[str, str]) -> list[int]:
    """List the ports at which to ask."""
    return named_ports(environ) or [_DEFAULT_PORT]


def read_gauge(port: int, name: str, deadline: float) -> dict[int, float | None]:
    """Read a metric, by the runtime's device id."""
    messages = protos()
    reply = _ask(port, "GetRuntimeMetric", messages.MetricRequest(metric_name=name), messages.MetricResponse, deadline)
    return {metric.attribute.value.int_attr: _number(metric.gauge) for metric in reply.metric.metrics}


def read_hlo_ops(port: int, deadline: float) -> dict[int, list[str]]:
    """Read the operations that are running now, by the runtime's chip id."""
    messages = protos()
    request = messages.GetTpuRuntimeStatusRequest(include_hlo_info=True)
    reply = _ask(port, "GetTpuRuntimeStatus", request, messages.GetTpuRuntimeStatusResponse, deadline)
    ops: dict[int, list[str]] = {}
    for _, core in sorted(reply.core_states.items()):
        locations = (sequencer.hlo_location for sequencer in core.sequencer_info)
        ops.setdefault(core.core_id.chip_id, []).extend(filter(None, locations))
    return ops


class TensorCores:
    """Reads the use of the tensor cores, which only libtpu's SDK gives.

    Importing the SDK can crash or call out, so that is left to the job.
    """

    def __init__(self) -> None:
        self._call: threading.Thread | None = None

    def read_percent(self, deadline: float) -> list[float]:
        """Return each core's utilization, or none if the SDK is absent, fails or hangs."""
        sdk = sys.modules.get("libtpu.sdk")
        if sdk is None or (self._call and self._call.is_alive()):
            return []
        percents: list[float] = []

        def ask() -> None:
            with contextlib.suppress(Exception):
                monitoring = getattr(sdk, "tpumonitoring", None) or sdk.monitoring
                percents.extend([float(text) for text in monitoring.get_metric("tensorcore_util").data()])

        self._call = threading.Thread(target=ask, name="matcha-libtpu", daemon=True)  # the SDK takes no deadline
        with contextlib.suppress(RuntimeError):  # no thread can start during the exit
            self._call.start()
            self._call.join(deadline - time.monotonic())
        return percents.copy()


def _ask(port: int, method: str, request: Any, reply_type: Any, deadline: float) -> Any:
    """Call a method of the metrics service. The reply is empty until the runtime has started."""
    try:
        return reply_type.FromString(_call(port, _SERVICE + method, request.SerializeToString(), deadline) or b"")
    except Exception as error:
        raise DeviceError(f"the TPU runtime on port {port}: {error}") from error


def _number(gauge: Any) -> float | None:
    member = gauge.WhichOneof("value")
    return getattr(gauge, member) if member in ("as_int", "as_double") else None


# gRPC over a plain socket. grpcio would start threads and fork handlers in a job that forks, log to its stderr and obey
# its proxy variables. One call on a connection of its own needs little of HTTP/2 (RFC 9113), and leaves nothing behind.

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 0x1, 0x1, 0x4
_CONNECTION, _STREAM = 0, 1
_INITIAL_WINDOW_SIZE = 4
_FRAME_HEAD = struct.Struct(">3sBBI")  # length, type, flags, stream
_MESSAGE_HEAD = struct.Struct(">?I")  # compressed, length
_MOST_BYTES = 4 << 20  # granted to the server at the start, so that it never waits for us


def _call(port: int, method: str, request: bytes, deadline: float) -> bytes | None:
    """Make one call to a loopback port. Gives None if nothing listens or the server declines, and raises OSError."""
    try:
        with socket.socket() as connection:
            connection.settimeout(_time_left(deadline))
            connection.connect(("127.0.0.1", port))
            _send(connection, _opening(port, method, request, deadline), deadline)
            body = _receive_body(connection, deadline)
    except ConnectionError:
        return None
    # A call that fails has no message, which saves decoding the trailers for its status.
    message = body[_MESSAGE_HEAD.size :]
    return message if body.startswith(_MESSAGE_HEAD.pack(False, len(message))) else None


def _opening(port: int, method: str, request: bytes, deadline: float) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
        ":authority": f"localhost:{port}",
        "te": "trailers",
        "content-type": "application/grpc",
        "grpc-timeout": f"{int(_time_left(deadline)) + 2}S",  # later than ours, so that a hang reads as one
    }
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())
    return (
        _PREFACE
        + _frame(_SETTINGS, 0, _CONNECTION, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _MOST_BYTES))
        + _frame(_WINDOW_UPDATE, 0, _CONNECTION, struct.pack(">I", _MOST_BYTES))
        + _frame(_HEADERS, _END_HEADERS, _STREAM, block)
        + _frame(_DATA, _END_STREAM, _STREAM, _MESSAGE_HEAD.pack(False, len(request)) + request)
    )


def _receive_body(connection: socket.socket, deadline: float) -> bytes:
    body = bytearray()
    while True:
        length, kind, flags, _ = _FRAME_HEAD.unpack(_receive(connection, _FRAME_HEAD.size, deadline))
        if len(body) + (size := int.from_bytes(length, "big")) > _MOST_BYTES:
            raise OSError("the reply is too long, or is not gRPC")
        payload = _receive(connection, size, deadline)
        if kind == _DATA:
            body += payload
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            _send(connection, _frame(kind, _ACK, _CONNECTION, payload if kind == _PING else b""), deadline)
        elif kind == _RST_STREAM or (kind == _HEADERS and flags & _END_STREAM):
            return bytes(body)


def _send(connection: socket.socket, data: bytes, deadline: float) -> None:
    connection.settimeout(_time_left(deadline))
    connection.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))  # the job may not be ignoring SIGPIPE


def _receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        connection.settimeout(_time_left(deadline))
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(len(payload).to_bytes(3, "big"), kind, flags, stream) + payload


def _literal(text: str) -> bytes:
    """Encode an HPACK string, of fewer than 127 characters."""
    return bytes([len(text)]) + text.encode()


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return seconds
