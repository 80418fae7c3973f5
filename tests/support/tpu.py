"""A stand-in TPU host: sysfs, /dev and /proc as files, and a real gRPC server built from tpu-info's protos."""

import contextlib
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import grpc
import pytest

from opentelemetry_instrumentation_matcha._devices import tpu_runtime as runtime
from opentelemetry_instrumentation_matcha._devices.tpu import TpuBackend

pytest.importorskip("tpu_info")
from tpu_info.device import TpuChip
from tpu_info.metrics import MetricName
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as service

GIB = 1 << 30
PCI_IDS = {
    "v2": ("0x0027", "0x004e"),
    "v3": ("0x0027", "0x004f"),
    "v4": ("0x005e", "0x0000"),
    "v5e": ("0x0063", "0x0000"),
    "v5p": ("0x0062", "0x0000"),
    "v6e": ("0x006f", "0x0000"),
    "7x": ("0x0076", "0x0000"),
}
_FULL_LOAD_W = 700


@dataclass
class Core:
    """What a framework calls a device."""

    id: int
    chip_id: int
    used: int | None = GIB
    total: int = 16 * GIB
    duty: float = 0.0
    ops: tuple[str, ...] = ()


class Runtime(service.RuntimeMetricServiceServicer):
    """One process's metrics service. Its port is reserved from the start, and refuses connections until it serves."""

    def __init__(self, cores, *, duty_per_core=False):
        self.cores = cores
        self.requests = []
        self.error = None
        self.awake = threading.Event()
        self.awake.set()
        self._duty_per_core = duty_per_core
        self._server = None

    def __enter__(self):
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        return self

    def __exit__(self, *_):
        self.stop()
        self._reservation.close()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(2))
        service.add_RuntimeMetricServiceServicer_to_server(self, self._server)
        self._server.add_secure_port(f"127.0.0.1:{self.port}", grpc.local_server_credentials())
        self._server.start()

    def stop(self):
        self.awake.set()
        if self._server:
            self._server.stop(0).wait()
            self._server = None

    def GetRuntimeMetric(self, request, context):  # noqa: N802
        self._admit(request, context)
        name = MetricName(request.metric_name)
        cores = self.cores
        if name is MetricName.DUTY_CYCLE_PCT and not self._duty_per_core:
            cores = list({core.chip_id: core for core in cores}.values())
        reply = messages.MetricResponse()
        for core in reversed(cores):  # the order is not promised
            gauge = {
                MetricName.MEMORY_USAGE: {"as_int": core.used},
                MetricName.TOTAL_MEMORY: {"as_int": core.total},
                MetricName.DUTY_CYCLE_PCT: {"as_double": core.duty},
            }[name]
            reply.metric.metrics.add(attribute={"key": "device-id", "value": {"int_attr": core.id}}, gauge=gauge)
        return reply

    def GetTpuRuntimeStatus(self, request, context):  # noqa: N802
        self._admit(request, context)
        reply = messages.GetTpuRuntimeStatusResponse()
        for core in self.cores:
            state = reply.core_states[core.id]
            state.core_id.global_core_id, state.core_id.chip_id = core.id, core.chip_id
            for op in core.ops or [None]:
                state.sequencer_info.add(hlo_location=op if request.include_hlo_info else None)
        return reply

    def _admit(self, request, context):
        self.requests.append(request)
        self.awake.wait()
        if self.error:
            context.abort(self.error, "not now")


class StandIn:
    def __init__(self, folder, now, count=2, model="v6e"):
        self.root = Path(folder)
        self.count = count
        self._now = now
        self._per_chip = TpuChip.from_pci_device_id(*PCI_IDS[model]).value.devices_per_chip
        # As on one host of a larger slice, the ids neither start at 0 nor follow on.
        self.cores = [Core(8 + 3 * n, 4 + 2 * (n // self._per_chip)) for n in range(count * self._per_chip)]
        self.runtime = Runtime(self.cores, duty_per_core=model == "7x")
        self._nodes = []
        self._add_function("0000:00:03.0", "0x0042", "0x0058", group=99)  # Google's network card
        functions = 2 if model == "7x" else 1
        for index in range(count):
            for function in range(functions):
                group = 9 + index * functions + function
                self._add_function(f"{self.bus_id(index)}.{function}", *PCI_IDS[model], group=group)
            self._nodes.append(f"dev/accel{index}" if model in ("v2", "v3", "v4") else f"dev/vfio/{group}")
            (self.root / self._nodes[-1]).parent.mkdir(parents=True, exist_ok=True)
            (self.root / self._nodes[-1]).touch()

    @contextlib.contextmanager
    def installed(self, *, started=True, deadline_s=5.0):
        with self.runtime, mock.patch.dict(os.environ), mock.patch.object(runtime, "_DEFAULT_PORT", self.runtime.port):
            for name in ("LIBTPU_INIT_ARGS", "TPU_RUNTIME_METRICS_PORTS", *TpuBackend.visibility_variables):
                os.environ.pop(name, None)
            if started:
                self.runtime.start()
            yield TpuBackend(root=self.root, now=self._now, deadline_s=deadline_s)

    def draw(self, watts, index=0):
        """The only sign of power is the duty cycle."""
        for core in self.cores[index * self._per_chip :][: self._per_chip]:
            core.duty = min(100.0, 100 * watts / _FULL_LOAD_W)

    def sync(self):
        pass

    def fail(self, index=0):
        for folder in self.root.glob(f"sys/bus/pci/devices/{self.bus_id(index)}.*"):
            shutil.rmtree(folder)

    def hold(self, pid, index):
        """Open a chip in a process, and return the descriptor's link."""
        link = self.root / f"proc/{pid}/fd/{10 + index}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(f"/{self._nodes[index]}")
        return link

    def bus_id(self, index):
        return f"0000:00:{4 + index:02x}"

    def _add_function(self, address, device, subsystem, group):
        folder = self.root / "sys/bus/pci/devices" / address
        folder.mkdir(parents=True)
        for name, value in {"vendor": "0x1ae0", "device": device, "subsystem_device": subsystem}.items():
            (folder / name).write_text(f"{value}\n")
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
