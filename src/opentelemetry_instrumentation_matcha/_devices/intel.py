"""Reads Intel GPUs, through the kernel's hwmon files, or through Level Zero Sysman on a host that has none.

The files of the i915 and xe drivers need no library and no privilege. Sysman is for Windows, and for kernels that are
older than the card.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes import c_double, c_void_p
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from . import intel_zes as zes
from .base import Backend, Device, DeviceError, Identity, LostError, Status, UnsupportedError, WrappingCounter
from .ids import with_host
from .sysfs import children, optional_count, optional_text, read_count

_T = TypeVar("_T")

_MASK, _HIERARCHY, _PCI_ORDER = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
_MASK_ENTRY = re.compile(r"\s*([0-9]{1,9})(?:\.([0-9]{1,9}))?\s*")


class IntelBackend(Backend):
    """The host's discrete Intel GPUs."""

    name = "intel"
    visibility_variables = (_MASK, _HIERARCHY, _PCI_ORDER)

    def __init__(
        self,
        *,
        sysfs: Path = Path("/sys"),
        dev: Path = Path("/dev"),
        loader: str | None = None,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._sysfs = sysfs
        self._dev = dev
        self._loader = loader
        self._now = now
        self._cards: Sequence[Card] = ()

    def is_present(self) -> bool:
        # Without reading the counter, which would wake a sleeping card.
        return any(_sensor(folder, driver) for driver, folder in _bound_devices(self._sysfs))

    def devices(self) -> Sequence[Device]:
        found = _find_in_hwmon(self._sysfs, self._dev)
        if not any(found.values()):
            # Only reached when the user names this back end, since Sysman loads the job's own compute driver,
            # which reads ZE_AFFINITY_MASK once, as it loads.
            try:
                found = _find_in_sysman(self._loader, self._now)
            except UnsupportedError as error:
                raise UnsupportedError(f"no Intel GPU has an energy sensor in hwmon, and {error}") from error
        self._cards = sorted(found, key=lambda card: (card.integrated, card.address))  # the driver's order
        return [make(card.identity(index)) for index, card in enumerate(self._cards) if (make := found[card])]

    def visible(self, found: Sequence[Identity | None], environ: Mapping[str, str]) -> list[Identity | None]:
        identities = {identity.uuid: identity for identity in found if identity}
        return [identities.get(card.uuid) for card in _visible_cards(self._cards, environ)]


@dataclass(frozen=True)
class Card:
    """An Intel GPU, measurable or not. Every one affects how Level Zero numbers the others."""

    address: str  # on the PCI bus, as in 0000:03:00.0
    model: str
    driver_version: str | None
    tiles: int
    integrated: bool
    usable: bool = True  # sysfs also lists the cards that a container or a scheduler keeps from this process

    @cached_property
    def uuid(self) -> str:
        return with_host(f"intel-{self.address}")  # Level Zero's UUID too is mostly made of the address

    def identity(self, index: int) -> Identity:
        """Return the card's identity, at its place in the driver's order."""
        return Identity(
            uuid=self.uuid,
            index=index,
            model=self.model,
            vendor="Intel",
            backend=IntelBackend.name,
            driver_version=self.driver_version,
            bus_id=self.address,
            partitions=tuple(f"tile{tile}-{self.uuid}" for tile in range(self.tiles)) if self.tiles > 1 else (),
        )


_Found = dict[Card, Callable[[Identity], Device] | None]
"""Every card, with what makes its Device if it can be measured."""


def _visible_cards(cards: Sequence[Card], environ: Mapping[str, str]) -> list[Card]:
    """Return the card behind each of the framework's ordinals. The mask selects among them and never reorders them."""
    usable = [card for card in cards if card.usable]
    if environ.get(_PCI_ORDER, "0") not in ("", "0"):
        usable.sort(key=lambda card: card.address)
    hierarchy = environ.get(_HIERARCHY)
    # Tiles are devices by default on the one family that has several, Data Center GPU Max.
    flat = hierarchy in ("FLAT", "COMBINED") or (hierarchy != "COMPOSITE" and any(card.tiles > 1 for card in usable))
    devices = [card for card in usable for _ in range(card.tiles if flat else 1)]
    if (mask := environ.get(_MASK, "")) not in ("", "default"):
        chosen = _chosen(mask, devices, flat=flat)
        devices = [card for index, card in enumerate(devices) if index in chosen]
    return [card for card in devices if not card.integrated]  # PyTorch skips those too, beside a discrete one


def _chosen(mask: str, devices: Sequence[Card], *, flat: bool) -> set[int]:
    """Read the mask. An entry that names nothing is skipped, as is `card.tile` where tiles are devices."""
    chosen = set()
    for entry in filter(None, map(_MASK_ENTRY.fullmatch, mask.split(","))):
        index, tile = int(entry[1]), entry[2]
        if index < len(devices) and (tile is None or (not flat and int(tile) < devices[index].tiles)):
            chosen.add(index)
    return chosen


# hwmon

_INTEGRATED_SLOT = "0000:00:02."
# Widest first. On xe these are the card and the package inside it; i915 has only the first.
_ENERGY_FILES = ("energy1_input", "energy2_input")
_THROTTLE_REASONS = {"power_cap": ("pl1", "pl2", "pl4"), "hardware_thermal": ("thermal",)}


class _Layout(NamedTuple):
    """Where a driver keeps things."""

    temperature: str  # in the hwmon folder
    tiles: str  # a pattern, in the PCI device's folder
    frequency: str  # in a tile's folder
    throttle: str  # likewise, and completed by a reason


_DRIVERS = {
    "i915": _Layout("temp1_input", "drm/card*/gt/gt[0-9]*", "rps_act_freq_mhz", "throttle_reason_{}"),
    "xe": _Layout("temp2_input", "tile[0-9]*", "gt{tile}/freq0/act_freq", "gt{tile}/freq0/throttle/reason_{}"),
}


def _find_in_hwmon(sysfs: Path, dev: Path) -> _Found:
    found: _Found = {}
    for driver, folder in _bound_devices(sysfs):
        sensor = _sensor(folder, driver)
        tiles = _tiles(folder, _DRIVERS[driver])
        integrated = sensor is None and folder.name.startswith(_INTEGRATED_SLOT)
        render_nodes = [dev / "dri" / node.name for node in children(folder / "drm", "renderD")]
        device_id = optional_text(folder / "device")
        card = Card(
            address=folder.name,
            model=f"Intel GPU {device_id}" if device_id else "Intel GPU",
            driver_version=optional_text(sysfs / "module" / driver / "version"),
            tiles=1 if integrated else max(len(tiles), 1),  # i915 lists an integrated GPU's media engine like a tile
            integrated=integrated,
            usable=any(os.access(node, os.R_OK | os.W_OK) for node in render_nodes),
        )
        found[card] = partial(HwmonDevice, sensor, tiles, _DRIVERS[driver]) if sensor else None
    return found


class HwmonDevice(Device):
    """A card that is read through its driver's files."""

    counter_age_s = 0.02  # assumed: the kernel reads the register afresh, but its update period is undocumented
    counter_interval_s = 0.02  # no faster than it is assumed to change

    def __init__(self, sensor: Path, tiles: Sequence[Path], layout: _Layout, identity: Identity) -> None:
        self._identity = identity
        self._sensor = sensor
        self._tiles = tiles
        self._layout = layout
        self._counter: Path | None = None

    def identify(self) -> Identity:
        return self._identity

    def read_energy_j(self) -> float:
        # The kernel undoes the register's wrap, provided that someone reads it every few minutes.
        self._counter = self._counter or self._widest_counter()
        return read_count(self._counter) / 1e6

    def read_status(self) -> Status:
        millidegrees = optional_count(self._sensor / self._layout.temperature)
        limits_uw = (optional_count(self._sensor / name) for name in ("power1_max", "power2_max"))
        megahertz = self._of_each_tile(self._layout.frequency)
        flags = {
            name: [flag for reason in reasons for flag in self._of_each_tile(self._layout.throttle, reason)]
            for name, reasons in _THROTTLE_REASONS.items()
        }
        throttled = {name: any(values) for name, values in flags.items() if values}
        return Status(
            temperature_c=millidegrees / 1e3 if millidegrees else None,
            power_limit_w=next((limit / 1e6 for limit in limits_uw if limit), None),  # 0 is a disabled limit
            clocks_hz={"graphics": max(megahertz) * 10**6} if megahertz else {},
            throttled=throttled,
            degraded=throttled.get("hardware_thermal", False),
        )

    def _widest_counter(self) -> Path:
        """Choose the first that has ever counted. That is final, or the total would leap between two counters."""
        *wider, narrowest = _counters(self._sensor) or [self._sensor / _ENERGY_FILES[0]]
        return next((counter for counter in wider if read_count(counter)), narrowest)

    def _of_each_tile(self, file: str, *reason: str) -> list[int]:
        values = (optional_count(folder / file.format(*reason, tile=tile)) for tile, folder in enumerate(self._tiles))
        return [value for value in values if value is not None]


def _bound_devices(sysfs: Path) -> Iterator[tuple[str, Path]]:
    for driver in _DRIVERS:
        yield from ((driver, entry) for entry in children(sysfs / "bus/pci/drivers" / driver) if ":" in entry.name)


def _sensor(device: Path, driver: str) -> Path | None:
    """Find the whole card's hwmon folder. Those named i915_gt0 and so on are its tiles, which it includes."""
    folders = children(device / "hwmon")
    return next((folder for folder in folders if optional_text(folder / "name") == driver and _counters(folder)), None)


def _counters(sensor: Path) -> list[Path]:
    return [sensor / name for name in _ENERGY_FILES if os.access(sensor / name, os.F_OK)]


def _tiles(device: Path, layout: _Layout) -> list[Path]:
    try:
        return sorted(device.glob(layout.tiles))
    except OSError:
        return []


# Sysman

# Battlemage passes on a bare 32-bit register with 14 fraction bits, although the header calls the counter monotonic.
_REGISTER_RANGE_UJ = 2**18 * 10**6
_ALL_ONES_UJ = ((2**32 - 1) * 10**6 >> 14, 2**64 - 1)


def _find_in_sysman(loader: str | None, now: Callable[[], float]) -> _Found:
    if os.environ.get("ZES_ENABLE_SYSMAN", "0") not in ("", "0"):
        # The driver allows one way of starting Sysman in a process, and ours would shut out the job's.
        raise UnsupportedError("Sysman is left to the job while ZES_ENABLE_SYSMAN is set; unset it to measure")
    library = zes.Library(loader)
    library.call("zesInit", 0)
    found: _Found = {
        card: None if card.integrated else partial(SysmanDevice, library, handle, now)
        for driver in library.handles("zesDriverGet")
        for handle in library.handles("zesDeviceGet", driver)
        if (card := _describe(library, handle))
    }
    if not any(found.values()):
        raise UnsupportedError("Level Zero lists no discrete GPU")
    return found


class SysmanDevice(Device):
    """A card that is read through Sysman."""

    counter_age_s = 0.02  # assumed: the update period is undocumented
    counter_interval_s = 0.05  # the driver may search the card's telemetry files at each read

    def __init__(self, library: zes.Library, handle: c_void_p, now: Callable[[], float], identity: Identity) -> None:
        self._identity = identity
        self._library = library
        self._handle = handle
        self._domain: c_void_p | None = None
        self._counter = WrappingCounter(_REGISTER_RANGE_UJ, now)

    def identify(self) -> Identity:
        self._domain = self._domain or self._widest_domain()  # so that a card with none is refused with the reason
        return self._identity

    def read_energy_j(self) -> float:
        self._domain = self._domain or self._widest_domain()
        return self._counter.joules(self._read_uj(self._domain))

    def read_status(self) -> Status:
        memory = _or_empty(self._memory_modules)
        temperatures = _or_empty(self._gpu_temperatures)
        size, free = sum(module.size for module in memory), sum(module.free for module in memory)
        known = 0 < free <= size  # a driver that may not tell us reports none free
        return Status(
            temperature_c=max((celsius for celsius in temperatures if 0 < celsius < 200), default=None),
            memory_used_bytes=size - free if known else None,
            memory_total_bytes=size or None,
            degraded=any(module.health >= zes.MEMORY_DEGRADED for module in memory),
        )

    def _widest_domain(self) -> c_void_p:
        """Choose the card's power domain, else the package's. Each of the others lies inside those."""
        domains: dict[int, list[c_void_p]] = {}
        for handle in self._library.handles("zesDeviceEnumPowerDomains", self._handle):
            extension = zes.PowerExtProperties()
            if not self._library.fill("zesPowerGetProperties", handle, zes.PowerProperties(extension)).onSubdevice:
                domains.setdefault(extension.domain, []).append(handle)
        candidates: list[c_void_p] = [*domains.get(zes.DOMAIN_CARD, ()), *domains.get(zes.DOMAIN_PACKAGE, ())]
        if len(unnamed := domains.get(zes.DOMAIN_UNKNOWN, [])) == 1:  # older drivers have one, and do not name it
            candidates += unnamed
        reason = "Sysman has no energy counter for the whole card"
        for handle in candidates:
            try:
                if self._read_uj(handle):
                    return handle
            except UnsupportedError as error:
                reason = str(error)
        raise UnsupportedError(f"{self._identity.model} at {self._identity.bus_id}: {reason}")

    def _read_uj(self, domain: c_void_p) -> int:
        microjoules: int = self._library.fill("zesPowerGetEnergyCounter", domain, zes.EnergyCounter()).energy
        if microjoules in _ALL_ONES_UJ:
            raise DeviceError("the energy counter has every bit set")
        return microjoules

    def _memory_modules(self) -> list[zes.MemoryState]:
        modules = self._library.handles("zesDeviceEnumMemoryModules", self._handle)
        return [self._library.fill("zesMemoryGetState", module, zes.MemoryState()) for module in modules]

    def _gpu_temperatures(self) -> list[float]:
        fill = self._library.fill
        return [
            fill("zesTemperatureGetState", sensor, c_double()).value
            for sensor in self._library.handles("zesDeviceEnumTemperatureSensors", self._handle)
            if fill("zesTemperatureGetProperties", sensor, zes.TemperatureProperties()).type == zes.TEMPERATURE_GPU
        ]


def _or_empty(read: Callable[[], list[_T]]) -> list[_T]:
    """Take an optional reading. Unlike `OptionalReadings` it always asks, so that a lost card shows in its status."""
    try:
        return read()
    except LostError:
        raise
    except DeviceError:
        return []


def _describe(library: zes.Library, handle: c_void_p) -> Card | None:
    """Describe a card, or return None for what is not a working GPU, such as an NPU or a card in firmware recovery."""
    extension = zes.DeviceExtProperties()
    try:
        properties = library.fill("zesDeviceGetProperties", handle, zes.DeviceProperties(extension))
        pci = library.fill("zesDevicePciGetProperties", handle, zes.PciProperties())
    except DeviceError:
        return None
    if zes.TYPE_GPU not in (properties.core.type, extension.type):
        return None
    return Card(
        address="{:04x}:{:02x}:{:02x}.{:x}".format(*pci.address),
        model=_text(properties.core.name) or _text(properties.modelName) or "Intel GPU",
        driver_version=_text(properties.driverVersion),
        tiles=max(properties.numSubdevices, 1),
        integrated=bool((properties.core.flags | extension.flags) & zes.FLAG_INTEGRATED),
    )


def _text(field: bytes) -> str | None:
    text = field.decode(errors="replace")
    return None if text.lower() in ("", "unknown") else text
