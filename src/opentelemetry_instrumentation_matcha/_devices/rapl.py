"""Reads CPU packages and their DRAM, through the RAPL zones of Linux's powercap interface."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from .base import Backend, Device, DeviceError, Identity, Kind, UnsupportedError, WrappingCounter, or_none
from .ids import with_host
from .sysfs import children, optional_text, read_count

_INTERFACES = ("intel-rapl", "intel-rapl-mmio")  # two views of the same counters; AMD uses the first name too
_PACKAGE = re.compile(r"package-([0-9]+)(?:-die-([0-9]+))?")  # not psys, which contains the packages
_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD", "HygonGenuine": "Hygon"}


class _Zone(NamedTuple):
    """One folder of powercap's."""

    package: int
    die: int
    name: str  # of the package zone, also for the DRAM under it
    folder: Path


class RaplBackend(Backend):
    """The host's CPU packages and DRAM zones."""

    name = "rapl"

    def __init__(
        self,
        *,
        sysfs: Path = Path("/sys"),
        cpuinfo: Path = Path("/proc/cpuinfo"),
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._powercap = sysfs / "class/powercap"
        self._cpuinfo = cpuinfo
        self._now = now

    def is_present(self) -> bool:
        return bool(or_none(self._readable_packages))

    def devices(self) -> Sequence[Device]:
        """List the packages, then the DRAM zones."""
        zones = self._readable_packages()
        vendor, model = self._processor()
        packages: dict[int, list[_Zone]] = {}
        for zone in zones:
            dies = packages.setdefault(zone.package, [])
            # Intel's dies count separately. Some kernels list AMD's too, but each repeats the whole package.
            if not dies or vendor == "Intel":
                dies.append(zone)

        def device(kind: Kind, name: str, index: int, parts: list[_Zone]) -> Device:
            identity = Identity(
                uuid=with_host(f"{kind}-{name}"),
                index=index,
                model=model if kind == "cpu" else "DRAM",
                vendor=vendor,
                backend=self.name,
                partitions=tuple(part.name for part in parts) if len(parts) > 1 else (),
                kind=kind,
            )
            return RaplDevice(identity, [_Counter(part.folder, self._now) for part in parts])

        memory = _readable_dram([die for dies in packages.values() for die in dies])
        return [
            *(device("cpu", f"package-{package}", package, dies) for package, dies in packages.items()),
            *(device("dram", zone.name, index, [zone]) for index, zone in enumerate(memory)),
        ]

    def _readable_packages(self) -> list[_Zone]:
        """List every package zone of one interface, or raise: only some of them would pass for the whole host."""
        zones = next(filter(None, map(self._packages, _INTERFACES)), None)
        if not zones:
            raise UnsupportedError(
                f"{self._powercap} shows no RAPL zone. On an Intel or AMD host run `sudo modprobe intel_rapl_msr`; "
                "containers hide the zones unless told not to, and most virtual machines have none"
            )
        if not (refusal := _why_unreadable(zones)):
            return zones
        if isinstance(refusal.__cause__, PermissionError):
            raise UnsupportedError(
                "only root may read the RAPL counters. An administrator can allow it until the next boot with "
                f"`sudo chmod a+r {self._powercap}/intel-rapl*:*/energy_uj` (see CVE-2020-8694 for the risk)"
            )
        raise UnsupportedError(f"the RAPL counters do not work on this host ({refusal})")

    def _packages(self, interface: str) -> list[_Zone]:
        # By name, since a folder's number is only the order in which the kernel met the zones.
        folders = (folder for folder in children(self._powercap, f"{interface}:") if folder.name.count(":") == 1)
        return sorted(
            _Zone(int(match[1]), int(match[2] or 0), match[0], folder)
            for folder in folders
            if (match := _PACKAGE.fullmatch(optional_text(folder / "name") or ""))
        )

    def _processor(self) -> tuple[str, str]:
        """Return the processor's vendor and model."""
        fields = dict(re.findall(r"^(vendor_id|model name)\s*: (.+)", optional_text(self._cpuinfo) or "", re.MULTILINE))
        vendor = fields.get("vendor_id", "unknown")
        return _VENDORS.get(vendor, vendor), fields.get("model name", "CPU")


class RaplDevice(Device):
    """A CPU package, summed over its dies, or one DRAM zone."""

    counter_age_s = 0.001  # the register is updated about every millisecond
    counter_interval_s = 0.1  # a read interrupts a core of that package

    def __init__(self, identity: Identity, counters: Sequence[_Counter]) -> None:
        self._identity = identity
        self._counters = counters

    def identify(self) -> Identity:
        return self._identity

    def read_energy_j(self) -> float:
        return sum(counter.read_j() for counter in self._counters)


class _Counter:
    """The energy register of one zone."""

    def __init__(self, zone: Path, now: Callable[[], float]) -> None:
        self._file = zone / "energy_uj"
        self._limit_uj = read_count(zone / "max_energy_range_uj")
        self._unwrapped = WrappingCounter(self._limit_uj, now)

    def read_j(self) -> float:
        """Read the register, with its wraps undone."""
        register_uj = read_count(self._file)
        if register_uj >= self._limit_uj:  # the limit is the register with every bit set
            raise DeviceError(f"{self._file} holds {register_uj}, which is not a reading")
        return self._unwrapped.joules(register_uj)


def _readable_dram(packages: list[_Zone]) -> list[_Zone]:
    """List all DRAM zones or none. DRAM is listed under its package but, unlike core and uncore, not counted in it."""
    zones = [
        package._replace(folder=folder)
        for package in packages
        for folder in children(package.folder, f"{package.folder.name}:")
        if optional_text(folder / "name") == "dram"
    ]
    return [] if _why_unreadable(zones) else zones


def _why_unreadable(zones: list[_Zone]) -> DeviceError | None:
    try:
        for zone in zones:
            read_count(zone.folder / "energy_uj")
    except DeviceError as error:
        return error
    return None
