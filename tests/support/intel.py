"""Stand-ins for Intel GPUs: the sysfs trees of xe and i915, and the Level Zero loader of intel.c."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from opentelemetry_instrumentation_matcha._devices.intel import IntelBackend

from .counters import Load, update, write

IDLE_W = 35.0
PACKAGE_SHARE = 0.8
DEVICE_LOST, NO_PERMISSION, UNINITIALIZED, UNSUPPORTED = 0x70000001, 0x70010000, 0x78000001, 0x78000003
GPU, NPU = 1, 5
UNKNOWN, CARD, PACKAGE, MEMORY, CORES = 0, 1, 2, 4, 5
# Kind, whether it is a tile's, and its share of the card's energy. The card's own comes last, to be looked for.
_DOMAINS = [(PACKAGE, 1, 0.4), (MEMORY, 0, 0.1), (CORES, 0, 0.6), (PACKAGE, 0, PACKAGE_SHARE), (CARD, 0, 1)]
_START_J = 2**18 - 500  # so that every test meets the register's wrap soon


def _structure(names, *more):
    fields = [*((name, ctypes.c_uint64) for name in names.split()), *more]
    return type("Structure", (ctypes.Structure,), {"_fields_": fields})


_Gpu = _structure(
    "type flags bus tiles domain_count",
    ("domains", _structure("kind on_tile error microjoules") * 8),
    ("memory", _structure("error health free size")),
    ("sensors", _structure("kind celsius") * 2),
)
_Host = _structure("init_error inits count", ("gpus", _Gpu * 8))


@functools.cache
def _built_loader():
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "loader.so")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        return library.read_bytes()


def address(index):
    return f"0000:{0x0A + 0x10 * index:02x}:00.0"


class StandIn:
    """`source` is "xe", "i915", or "sysman", which has nothing in sysfs and needs a C compiler."""

    def __init__(self, folder, now, count=2, *, source="xe", tiles=1):
        self.folder = Path(folder)
        self.loader = self.folder / "libze_loader.so.1"
        self.wraps = True  # Sysman's counter, as on Battlemage
        self._now = now
        self._source = source
        self._loads = [Load(now, IDLE_W) for _ in range(count)]
        self._files = [{} for _ in range(count)]  # each counter's share of its card's energy
        self._nodes = 0
        self.folder.mkdir(parents=True, exist_ok=True)
        if source == "sysman":
            self.install_loader(count, tiles)
        else:
            for index in range(count):
                self._add_sensors(index, self.add_card(address(index), tiles), tiles)
        self.sync()

    @contextlib.contextmanager
    def installed(self):
        yield IntelBackend(sysfs=self.folder / "sys", dev=self.folder / "dev", loader=str(self.loader), now=self._now)

    def draw(self, watts, index=0):
        self._loads[index].draw(watts)

    def true_j(self, start, end, index=0):
        return self._loads[index].joules_between(start, end)

    def sync(self):
        now = self._now()
        for index, load in enumerate(self._loads):
            joules = load.joules_at(now)
            for file, share in self._files[index].items():
                update(file, _microjoules(joules * share, wraps=False))
            if self._source == "sysman":
                for domain, (_, _, share) in zip(self.gpu(index).domains, _DOMAINS, strict=False):
                    domain.microjoules = _microjoules(joules * share, wraps=self.wraps)

    def fail(self, index=0):
        if self._source == "sysman":
            self.gpu(index).memory.error = DEVICE_LOST
            for domain in self.gpu(index).domains:
                domain.error = DEVICE_LOST
        else:
            self._files[index] = {}
            shutil.rmtree(self.device(index) / "hwmon")

    def device(self, index=0):
        return self.folder / "sys/devices/pci" / address(index)

    def sensor(self, index=0):
        return self.device(index) / "hwmon/hwmon9"

    def remove_counter(self, name, index=0):
        del self._files[index][self.sensor(index) / name]
        (self.sensor(index) / name).unlink()

    def gpu(self, index=0):
        return self.state.gpus[len(self._loads) - 1 - index]  # Sysman promises no order

    def add_card(self, pci_address, tiles=1):
        """One with no sensor, as an integrated GPU is."""
        device = self.folder / "sys/devices/pci" / pci_address
        driver = self.folder / "sys/bus/pci/drivers" / self._source
        write(device / "device", "0xe20b")
        write(driver / "uevent", "")
        (driver / pci_address).symlink_to(device)
        node = f"renderD{128 + self._nodes}"
        write(device / "drm" / node / "dev", f"226:{128 + self._nodes}")
        write(self.folder / "dev/dri" / node, "")
        for tile in range(tiles):
            if self._source == "xe":
                folder, frequency, throttle = device / f"tile{tile}/gt{tile}/freq0", "act_freq", "throttle/reason_"
            else:
                folder = device / f"drm/card{self._nodes}/gt/gt{tile}"
                frequency, throttle = "rps_act_freq_mhz", "throttle_reason_"
            write(folder / frequency, 1500 + 100 * tile)
            for reason in ("pl1", "pl2", "pl4", "thermal"):
                write(folder / f"{throttle}{reason}", 0)
        self._nodes += 1
        return device

    def install_loader(self, count=0, tiles=1):
        self.loader.write_bytes(_built_loader())  # a copy of its own has state of its own
        self.library = ctypes.CDLL(str(self.loader))
        self.state = _Host.in_dll(self.library, "standin")
        self.state.count = count
        for index in range(count):
            gpu = self.gpu(index)
            gpu.type, gpu.bus, gpu.tiles, gpu.domain_count = GPU, 0x0A + 0x10 * index, tiles, len(_DOMAINS)
            for domain, (kind, on_tile, _) in zip(gpu.domains, _DOMAINS, strict=False):
                domain.kind, domain.on_tile = kind, on_tile
            gpu.memory.health, gpu.memory.free, gpu.memory.size = 1, 9 << 30, 12 << 30
            gpu.sensors[:] = [(2, 70), (1, 61)]  # the memory's, then the GPU's

    def _add_sensors(self, index, device, tiles):
        sensor = self.sensor(index)
        write(sensor / "name", self._source)
        write(sensor / "power1_max", 190_000_000)
        self._files[index][sensor / "energy1_input"] = 1
        if self._source == "xe":
            self._files[index][sensor / "energy2_input"] = PACKAGE_SHARE
            write(sensor / "temp2_input", 61_000)
            write(sensor / "temp3_input", 70_000)
            return
        write(sensor / "temp1_input", 61_000)
        for tile in range(tiles if tiles > 1 else 0):
            write(device / f"hwmon/hwmon1{tile}/name", f"i915_gt{tile}")
            self._files[index][device / f"hwmon/hwmon1{tile}/energy1_input"] = PACKAGE_SHARE / tiles


def _microjoules(joules, *, wraps):
    register = int((_START_J + joules) * 2**14)
    return (register % 2**32 if wraps else register) * 10**6 >> 14
