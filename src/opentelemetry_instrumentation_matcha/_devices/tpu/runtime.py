"""What the TPU runtime says: its metrics service, in tpu-info's messages, and libtpu's SDK."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any

from ..._hints import install_extra
from ..base import DeviceError, UnsupportedError
from . import rpc

MEMORY_USED = "tpu.runtime.hbm.memory.usage.bytes"
MEMORY_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"

_SERVICE = "/tpu.monitoring.runtime.RuntimeMetricService/"
_DEFAULT_PORT = 8431
_PORT_FLAG = re.compile(r"-runtime_metric_service_port[= ](\S+)")


def protos() -> Any:
    """Only the messages: tpu-info's client sets no deadline, and its command line imports libtpu."""
    try:
        return importlib.import_module("tpu_info.proto.tpu_metric_service_pb2")
    except Exception as error:  # protobuf refuses generated code with errors of its own
        raise UnsupportedError(f"tpu-info cannot be imported ({error}); run `{install_extra('tpu')}`") from error


def named_ports(environ: Mapping[str, str]) -> list[int]:
    entries = _PORT_FLAG.findall(environ.get("LIBTPU_INIT_ARGS", ""))[-1:]
    entries = entries or environ.get("TPU_RUNTIME_METRICS_PORTS", "").split(",")
    numbers = [int(entry) for entry in entries if re.fullmatch(r"\s*[0-9]{1,5}\s*", entry)]
    return [port for port in dict.fromkeys(numbers) if 0 < port < 1 << 16]


def ports(environ: Mapping[str, str]) -> list[int]:
    return named_ports(environ) or [_DEFAULT_PORT]


def read_gauge(port: int, name: str, deadline: float) -> dict[int, float | None]:
    """By the runtime's device id."""
    messages = protos()
    reply = _ask(port, "GetRuntimeMetric", messages.MetricRequest(metric_name=name), messages.MetricResponse, deadline)
    return {metric.attribute.value.int_attr: _number(metric.gauge) for metric in reply.metric.metrics}


def read_hlo_ops(port: int, deadline: float) -> dict[int, list[str]]:
    """By the runtime's chip id."""
    messages = protos()
    request = messages.GetTpuRuntimeStatusRequest(include_hlo_info=True)
    reply = _ask(port, "GetTpuRuntimeStatus", request, messages.GetTpuRuntimeStatusResponse, deadline)
    ops: dict[int, list[str]] = {}
    for _, core in sorted(reply.core_states.items()):
        locations = (sequencer.hlo_location for sequencer in core.sequencer_info)
        ops.setdefault(core.core_id.chip_id, []).extend(filter(None, locations))
    return ops


class TensorCores:
    """Their use, which only libtpu's SDK gives. Importing that can crash or call out, so it is left to the job."""

    def __init__(self) -> None:
        self._call: threading.Thread | None = None

    def read_percent(self, deadline: float) -> list[float]:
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
    """The reply is empty until the runtime has started."""
    try:
        return reply_type.FromString(rpc.call(port, _SERVICE + method, request.SerializeToString(), deadline) or b"")
    except Exception as error:
        raise DeviceError(f"the TPU runtime on port {port}: {error}") from error


def _number(gauge: Any) -> float | None:
    member = gauge.WhichOneof("value")
    return getattr(gauge, member) if member in ("as_int", "as_double") else None
