"""A stand-in for /sys/class/powercap, laid out as Linux's intel_rapl drivers lay it out."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from opentelemetry_instrumentation_matcha._devices.rapl import RaplBackend

from .counters import Load, update, write

IDLE_W, DRAM_IDLE_W = 45.0, 8.0
PACKAGE_UNIT_NJ, DRAM_UNIT_NJ = 61035, 15300  # a Xeon's, which wrap at 262 kJ and 66 kJ
_MASK = 2**32 - 1


class _Zone(NamedTuple):
    folder: Path
    shares: dict  # of each load, by its index
    unit_nj: int


class StandIn:
    """Indices are those of the back end's devices: `count` packages, then their DRAM zones if `dram`.

    Every zone that must not be counted is there too: core, uncore, psys and the mmio view.
    """

    def __init__(self, folder, now, count=2, *, dram=False, dies=1, vendor="GenuineIntel"):
        self.folder = Path(folder)
        self.powercap = self.folder / "sys/class/powercap"
        self._now = now
        self._loads = [Load(now, IDLE_W) for _ in range(count)]
        self._zones = []
        self._failed = set()
        self._start_counts = _MASK - 10**7  # so that every test meets a wrap soon
        write(self.folder / "cpuinfo", f"processor\t: 0\nvendor_id\t: {vendor}\nmodel\t\t: 85\nmodel name\t: Stand-in")
        write(self.powercap / "intel-rapl/enabled", 1)
        self._add("intel-rapl:0", "psys", dict.fromkeys(range(count), 1.4))
        for package in range(count):
            for die in range(dies):
                zone = f"intel-rapl:{1 + package * dies + die:x}"
                share = 1 / dies if vendor == "GenuineIntel" else 1
                self._add(zone, f"package-{package}" + (f"-die-{die}" if dies > 1 else ""), {package: share})
                self._add(f"{zone}:0", "core", {package: 0.7 * share})
                self._add(f"{zone}:1", "uncore", {package: 0.1 * share})
                if dram:
                    self._add(f"{zone}:2", "dram", {len(self._loads): 1}, DRAM_UNIT_NJ)
                    self._loads.append(Load(now, DRAM_IDLE_W))
        self._add("intel-rapl-mmio:0", "package-0", {0: 1})
        self.sync()

    @contextlib.contextmanager
    def installed(self):
        yield RaplBackend(sysfs=self.folder / "sys", cpuinfo=self.folder / "cpuinfo", now=self._now)

    def draw(self, watts, index=0):
        self._loads[index].draw(watts)

    def true_j(self, start, end, index=0):
        return self._loads[index].joules_between(start, end)

    def sync(self):
        now = self._now()
        for zone in self._zones:
            if not self._failed & zone.shares.keys():
                joules = sum(share * self._loads[index].joules_at(now) for index, share in zone.shares.items())
                register = (self._start_counts + int(joules * 1e9 / zone.unit_nj)) & _MASK
                update(zone.folder / "energy_uj", register * zone.unit_nj // 1000)

    def fail(self, index=0):
        """Its last core goes offline, and the kernel removes the zone."""
        self._failed.add(index)
        for zone in self._zones:
            if index in zone.shares:
                (zone.folder / "energy_uj").unlink(missing_ok=True)

    def _add(self, zone, name, shares, unit_nj=PACKAGE_UNIT_NJ):
        interface, *numbers = zone.split(":")
        levels = [":".join([interface, *numbers[:depth]]) for depth in range(len(numbers) + 1)]
        folder = self.folder.joinpath("sys/devices/virtual/powercap", *levels)
        write(folder / "name", name)
        write(folder / "max_energy_range_uj", _MASK * unit_nj // 1000)
        (self.powercap / zone).symlink_to(folder)
        self._zones.append(_Zone(folder, shares, unit_nj))
