"""A stand-in AMD host: the amdgpu driver's files, and an amdsmi that answers for the same GPUs.

amdsmi is either an imitation of one release or, given a wheel, the real package over a generated libamd_smi.so that
hands each C call to `StandIn.answer`. The real one cannot be installed: it would make every test's host an AMD one.
"""

import bisect
import contextlib
import ctypes
import enum
import functools
import os
import re
import shutil
import struct
import subprocess
import sys
import threading
import types
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from opentelemetry_instrumentation_matcha._devices.rocm import RocmBackend

IDLE_W = 130.0
NOT_SUPPORTED, NO_PERM, NOT_FOUND, NOT_INIT = 2, 10, 31, 32
ONES_16, ONES_32, ONES_64 = 2**16 - 1, 2**32 - 1, 2**64 - 1
RELEASES = ("6.2", "6.3", "6.4", "7.0")
WHEELS = sorted(Path(os.environ["AMDSMI_WHEELS"]).glob("amdsmi-*.whl")) if "AMDSMI_WHEELS" in os.environ else []

# What comes before the energy counter in each revision of gpu_metrics, after the header.
_TABLES = {(1, 3): "6H3HH", (1, 4): "3HH2H4H", (1, 5): "3HH2H4H32H", (1, 6): "3HH2H", (1, 7): "3HH2HQ"}
_TABLES[1, 8] = _TABLES[1, 7]
_TIMERS = ("ppt", "prochot", "socket_thm", "vr_thm", "hbm_thm")


class Board(NamedTuple):
    name: str
    device_id: int
    table: tuple[int, int] = (1, 3)
    instant_power: bool = False
    dies: int = 1
    partitions: int = 1
    counter_bits: int = 64
    integrated: bool = False


MI300X = Board("AMD Instinct MI300X", 0x74A1, (1, 6), instant_power=True)
MI300A = Board("AMD Instinct MI300A", 0x74A0, (1, 6), instant_power=True)
MI250X = Board("AMD Instinct MI250X", 0x7408, dies=2)
MI210 = Board("AMD Instinct MI210", 0x740F)
RADEON = Board("AMD Radeon RX 6800", 0x73BF, counter_bits=32)
RYZEN = Board("AMD Radeon Graphics", 0x15BF, (2, 1), instant_power=True, integrated=True)


@dataclass
class Package:
    """One sensor."""

    board: Board
    edges: list  # (time, watts from then on, joules until then)
    start_j: float = 60_000.0
    stuck_count: int | None = None
    stuck_watts: int | None = None  # in the table only, not in hwmon
    failed: bool = False
    throttled_ticks: dict = field(default_factory=lambda: dict.fromkeys(_TIMERS, 7))

    def joules_at(self, when):
        time, watts, joules = self.edges[max(bisect.bisect(self.edges, when, key=lambda edge: edge[0]) - 1, 0)]
        return joules + (when - time) * watts


@dataclass
class Gpu:
    """A die or a partition."""

    package: Package
    bus: int
    die: int
    partition: int
    serial: int
    node: int = 0
    hidden: bool = False  # by a cgroup
    busy_percent: int = 40
    uncorrected: int = 0
    pids: tuple = ()

    @property
    def address(self):
        return f"0000:{self.bus:02x}:00.0"

    @property
    def hip_uuid(self):
        return f"GPU-{self.serial:016x}"


class StatusError(Exception):
    def __init__(self, err_code):
        super().__init__(f"Error code:\n\t{err_code}")
        self.err_code = err_code


class StandIn:
    """Change `gpus` before `installed()`, and `packages` at any time. With `amdsmi=None` there is only sysfs."""

    def __init__(self, folder, now, count=2, *, boards=None, amdsmi="7.0", sysfs=True):
        self.folder, self.now = Path(folder), now
        self.packages = [Package(board, [(now(), IDLE_W, 0.0)]) for board in boards or [MI300X] * count]
        self.gpus = [
            Gpu(package, 0xC1 + 8 * i + 5 * die, die, part, (0xA0 + 2 * i + die << 56) + (part << 48) + 0x5EED)
            for i, package in enumerate(self.packages)
            for die in range(package.board.dies)
            for part in range(package.board.partitions)
        ]
        for node, gpu in enumerate(self.gpus, 1):
            gpu.node = node
        self.during_call = lambda name: None
        self._amdsmi, self._has_sysfs = amdsmi, sysfs
        release = re.search(r"(\d+)\.(\d+)", Path(amdsmi or "0.0").name)
        self._release = int(release[1]), int(release[2])
        self._handles = None
        self._starts = 0
        self._syncing = threading.Lock()

    @contextlib.contextmanager
    def installed(self):
        if self._has_sysfs:
            self._lay_out()
        with contextlib.ExitStack() as stack:
            stack.callback(forget_amdsmi)
            if isinstance(self._amdsmi, Path):
                stack.enter_context(self._real_amdsmi())
            else:
                sys.modules["amdsmi"] = self._amdsmi and self._imitation()
            yield self.backend()

    def backend(self):
        return RocmBackend(sysfs=self.folder / "sys", dev=self.folder / "dev")

    def draw(self, watts, index=0):
        package, now = self.packages[index], self.now()
        package.edges.append((now, watts, package.joules_at(now)))

    def true_j(self, start, end, index=0):
        return self.packages[index].joules_at(end) - self.packages[index].joules_at(start)

    def fail(self, index=0):
        """As in a reset that never ends: the files are there, but reading them fails."""
        self.packages[index].failed = True
        self.sync()

    def sync(self):
        with self._syncing:
            for gpu in self.gpus:
                card, board = self.card(gpu), gpu.package.board
                if gpu.partition or not card.exists():
                    continue
                before = _TABLES.get(board.table, "16H")
                table = struct.pack("<HBB", 256, *board.table) + b"\x11" * struct.calcsize(f"<{before}")
                power = card / "hwmon/hwmon3" / ("power1_input" if board.instant_power else "power1_average")
                contents = {
                    card / "gpu_metrics": (table + struct.pack("<Q", self._count(gpu))).ljust(256, b"\x22"),
                    power: b"%d\n" % (self._watts(gpu) * 10**6),
                }
                for path, content in contents.items():
                    if not gpu.package.failed:
                        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT), "wb", buffering=0) as file:
                            file.write(content.ljust(16))  # in place and at one length, so never seen empty
                    elif not path.is_dir():
                        path.unlink(missing_ok=True)
                        path.mkdir()

    def card(self, gpu):
        return self.folder / "sys/bus/pci/drivers/amdgpu" / gpu.address

    def _count(self, gpu):
        package = gpu.package
        if package.stuck_count is not None or gpu.die or package.board.integrated:
            return 0 if gpu.die else package.stuck_count or ONES_64
        updated_at = self.now() // 0.001 * 0.001
        return int((package.start_j + package.joules_at(updated_at)) * 2**16) % 2**package.board.counter_bits

    def _watts(self, gpu):
        return 0 if gpu.die else round(gpu.package.edges[-1][1])

    def _lay_out(self):
        kfd = self.folder / "sys/class/kfd/kfd"
        files = {
            self.folder / "sys/module/amdgpu/version": "6.12.12",
            self.folder / "sys/bus/pci/drivers/amdgpu/bind": "",
            kfd / "topology/nodes/0/properties": "cpu_cores_count 64\nsimd_count 0\ndrm_render_minor 0",
        }
        for gpu in self.gpus:
            card, board, node = self.card(gpu), gpu.package.board, kfd / f"topology/nodes/{gpu.node}"
            hwmon = {"temp1_input": 41000, "temp2_input": 55000, "freq1_input": 2100 * 10**6}
            hwmon |= {"freq2_input": 1300 * 10**6, "power1_cap": 0 if gpu.die else 750 * 10**6}
            own = {f"hwmon/hwmon3/{name}": value for name, value in hwmon.items()}
            own |= {"device": hex(board.device_id), "unique_id": f"{gpu.serial:016x}", "product_name": board.name}
            own |= {"gpu_busy_percent": gpu.busy_percent, "mem_info_vram_used": 3 << 30}
            own |= {"mem_info_vram_total": 64 << 30} | ({"hwmon/hwmon3/in1_input": 900} if board.integrated else {})
            if not gpu.partition:
                files |= {card / name: value for name, value in own.items()}
            files[node / "gpu_id"] = 1000 + gpu.node
            files[node / "properties"] = (
                f"simd_count 304\nlocation_id {gpu.bus << 8 | gpu.partition}\ndomain 0\n"
                f"drm_render_minor {127 + gpu.node}\nunique_id {gpu.serial}"
            )
            files |= {kfd / f"proc/{pid}/queues/{gpu.node}/gpuid": 1000 + gpu.node for pid in gpu.pids}
            if not gpu.hidden:
                files[self.folder / f"dev/dri/renderD{127 + gpu.node}"] = ""
        for path, value in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        (kfd / "proc").mkdir(exist_ok=True)
        self.sync()

    def answer(self, name, handle=None, *arguments):
        """What libamd_smi.so puts in the results of amdsmi_<name>."""
        self.during_call(name)
        if name == "init":
            if self._handles is None:  # the same addresses come back for other GPUs, as they can from malloc
                gpus = [gpu for gpu in self.gpus if not gpu.hidden]
                self._handles = {0x1000 + (i + self._starts) % len(gpus): gpu for i, gpu in enumerate(gpus)}
                self._starts += 1
        elif name == "shut_down":
            self._handles = None
        elif self._handles is None:
            raise StatusError(NOT_INIT)
        elif name == "get_processor_handles":
            return list(self._handles)
        elif handle not in self._handles:
            raise StatusError(NOT_FOUND)
        else:
            return self._reading(name.removeprefix("get_"), self._handles[handle], *arguments)
        return None

    def _reading(self, what, gpu, kind=None, *_):
        package, board = gpu.package, gpu.package.board
        digits = f"{gpu.serial if self._release >= (7, 0) else gpu.serial & ~(0xFF << 48):016x}"
        readings = {
            "gpu_device_bdf": f"0000:{gpu.bus:02x}:00.{gpu.partition}",
            "gpu_device_uuid": f"{digits[:2]}ff{board.device_id:04x}-0000-1000-80{digits[2:4]}-{digits[4:]}",
            "gpu_asic_info": {"market_name": board.name},
            "gpu_driver_info": {"driver_version": "6.12.12"},
            "gpu_kfd_info": {"node_id": gpu.node},
            "gpu_enumeration_info": {"hip_id": gpu.node - 1, "hip_uuid": gpu.hip_uuid},
            "gpu_process_list": [{"pid": pid} for pid in gpu.pids],
        }
        if what in readings:
            return readings[what]
        if gpu.partition and self._release >= (7, 0):  # earlier, every partition repeats the whole device's
            raise StatusError(NOT_SUPPORTED)
        if package.failed:
            raise StatusError(NO_PERM)
        watts = self._watts(gpu) * (1000 if board.integrated else 1) % 2**16
        watts = watts if package.stuck_watts is None else package.stuck_watts
        current, average = (watts, ONES_16) if board.instant_power else (ONES_16, watts)
        counts_time = board.table >= (1, 6)
        timers = {f"{k}_residency_acc": t if counts_time else ONES_64 for k, t in package.throttled_ticks.items()}
        readings = {
            "energy_count": {"energy_accumulator": self._count(gpu), "counter_resolution": 15.300000190734863},
            "power_info": {"current_socket_power": current, "average_socket_power": average, "socket_power": watts},
            "power_cap_info": {"power_cap": 0 if gpu.die else 750 * 10**6},
            "gpu_activity": {"gfx_activity": gpu.busy_percent},
            "gpu_vram_usage": {"vram_used": 3 << 10, "vram_total": 64 << 10},
            "gpu_total_ecc_count": {"correctable_count": 2, "uncorrectable_count": gpu.uncorrected},
            "gpu_metrics_info": {"pcie_link_speed": 320, "throttle_status": ONES_32 if counts_time else 0, **timers},
            "temp_metric": {0: 41, 1: 55}.get(kind),
            "clock_info": {"clk": {0: 2100, 4: 1300}.get(kind)},
        }
        return readings[what]

    def _imitation(self):
        """The Python package's functions, with the keys that this release gives."""
        module, layer, release = types.ModuleType("amdsmi"), types.SimpleNamespace(), self._release
        module.amdsmi_wrapper = layer
        module.AmdSmiTemperatureType = enum.IntEnum("AmdSmiTemperatureType", {"EDGE": 0, "HOTSPOT": 1})
        module.AmdSmiTemperatureMetric = enum.IntEnum("AmdSmiTemperatureMetric", {"CURRENT": 0})
        module.AmdSmiClkType = enum.IntEnum("AmdSmiClkType", {"GFX": 0, "MEM": 4})

        def call(name, *arguments):
            result = getattr(layer, name)(*arguments)
            if name == "amdsmi_get_energy_count":
                if release < (6, 4):
                    result["power"] = result["energy_accumulator"]
                if release < (6, 3):
                    del result["energy_accumulator"]
            elif name in ("amdsmi_get_power_info", "amdsmi_get_gpu_metrics_info"):
                absent = {"socket_power"} if release < (7, 0) else set()
                absent |= {f"{timer}_residency_acc" for timer in _TIMERS if release < (6, 3)}
                ones = (ONES_16, ONES_32, ONES_64)
                return {key: "N/A" if value in ones else value for key, value in result.items() if key not in absent}
            return result

        names = """processor_handles gpu_device_bdf gpu_device_uuid gpu_asic_info gpu_driver_info gpu_process_list
            energy_count power_info power_cap_info gpu_activity gpu_vram_usage gpu_total_ecc_count gpu_metrics_info
            temp_metric clock_info"""
        newer = [name for name, since in (("gpu_kfd_info", 3), ("gpu_enumeration_info", 4)) if release >= (6, since)]
        for name in ("init", "shut_down", *(f"get_{name}" for name in (*names.split(), *newer))):
            setattr(layer, f"amdsmi_{name}", functools.partial(self.answer, name))
            setattr(module, f"amdsmi_{name}", functools.partial(call, f"amdsmi_{name}"))
        return module

    @contextlib.contextmanager
    def _real_amdsmi(self):
        root = _unpack(self._amdsmi, self.folder.parent)
        callback = _DISPATCH(self._dispatch)
        ctypes.CDLL(str(root / "lib/libamd_smi.so")).standin_connect(callback)
        with mock.patch.dict(os.environ, ROCM_PATH=str(root)), mock.patch.object(sys, "path", [str(root), *sys.path]):
            yield

    def _dispatch(self, c_name, *words):
        """Serve a C call, with the argument types and structs that the wheel declares for it."""
        c_name = c_name.decode()
        kinds = getattr(sys.modules["amdsmi.amdsmi_wrapper"], c_name).argtypes
        name = c_name.removeprefix("amdsmi_").removesuffix("_v2")
        skipped = 0 if name == "get_socket_handles" else 1
        pairs = list(zip(kinds, words, strict=False))[skipped:]
        results = [ctypes.cast(word, kind) for kind, word in pairs if hasattr(kind, "contents")]
        inputs = [word & ONES_32 for kind, word in pairs if not hasattr(kind, "contents")]
        try:
            _store(name, [1] if name == "get_socket_handles" else self.answer(name, words[0], *inputs), results)
        except StatusError as error:
            return error.err_code
        return 0


_DISPATCH = ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_char_p, *[ctypes.c_size_t] * 4)


def _store(name, value, results):
    if isinstance(value, list):
        results[0][0] = len(value)
        for i, item in enumerate(value if results[1] else ()):
            if isinstance(item, dict):
                _fill(results[1][i], item)
            else:
                results[1][i] = item
    elif name == "get_energy_count":
        results[0][0], results[1][0] = value.values()
    elif name == "get_gpu_device_uuid":
        ctypes.memmove(results[1], value.encode(), len(value))
    elif name == "get_gpu_device_bdf":
        results[0][0].as_uint = int(value[5:7], 16) << 8 | int(value[-1])
    elif isinstance(value, dict):
        _fill(results[0][0], value)
    elif value is not None:
        results[0][0] = value


def _fill(structure, values):
    for key, value in values.items():
        if hasattr(structure, key):
            setattr(structure, key, value.encode() if isinstance(value, str) else value)


@functools.cache
def _unpack(wheel, folder):
    root = folder / wheel.stem
    shutil.rmtree(root, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(root)
    names = set(re.findall(r"\['libamd_smi\.so'\]\.(\w+)", (root / "amdsmi/amdsmi_wrapper.py").read_text()))
    source = "static int (*serve)(const char *, long, long, long, long); void standin_connect(void *f) { serve = f; }"
    source += "".join(f'int {n}(long a, long b, long c, long d) {{ return serve("{n}", a, b, c, d); }}' for n in names)
    (root / "lib").mkdir()
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", root / "lib/libamd_smi.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return root


def forget_amdsmi():
    for name in [name for name in sys.modules if name.partition(".")[0] in ("amdsmi", "_matcha_amdsmi")]:
        del sys.modules[name]
