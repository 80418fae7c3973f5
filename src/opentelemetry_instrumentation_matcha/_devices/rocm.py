"""Reads AMD GPUs, through amdsmi and the amdgpu driver's files.

What ROCm calls a GPU may be a card, one of the two dies of an MI250, or a partition of an MI300. So this module first
works out which GPUs share a power sensor, and makes one device of each such group. A device is read through its dies,
each of which uses whichever of amdsmi and sysfs can answer.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .base import (
    Backend,
    Device,
    DeviceError,
    Identity,
    LostError,
    OptionalReadings,
    PowerReading,
    Status,
    UnsupportedError,
    or_none,
)
from .ids import repeats_across_hosts, with_host
from .rocm_driver import BusyError, Card, Library, Node, Sysfs, has_amdsmi


class RocmBackend(Backend):
    """The host's AMD GPUs."""

    name = "rocm"
    visibility_variables = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")

    def __init__(self, *, sysfs: Path = Path("/sys"), dev: Path = Path("/dev")) -> None:
        self._sysfs = Sysfs(sysfs, dev)
        self._library = Library()
        self._ordinals: list[_Ordinal] = []

    def is_present(self) -> bool:
        cards = self._sysfs.cards()
        # Beside an NVIDIA card, the graphics of a Ryzen processor are there for the display.
        if cards and not (self._sysfs.has_nvidia() and all(card.is_integrated() for card in cards)):
            return True
        return has_amdsmi()

    def load(self) -> None:
        with contextlib.suppress(DeviceError):  # `devices` says why
            self._library.load(dispensable=bool(self._sysfs.cards()))

    def devices(self) -> Sequence[Device]:
        nodes = self._sysfs.compute_nodes()
        try:
            self._library.load(dispensable=bool(nodes))
            listed = _list_gpus(self._library, self._sysfs)
        except DeviceError as error:
            if not nodes:
                kind = UnsupportedError if isinstance(error, UnsupportedError) else DeviceError
                raise kind(f"{error}, and amdgpu offers no GPU whose /dev/dri/renderD* this user may open") from error
            listed = []
        devices, self._ordinals = _group_by_sensor(listed, nodes, self._library, self._sysfs)
        return devices

    def visible(self, found: Sequence[Identity | None], environ: Mapping[str, str]) -> list[Identity | None]:
        by_uuid = {gpu.uuid: gpu for gpu in found if gpu}
        ordinals = self._ordinals
        return [by_uuid.get(ordinals[i].sensor_uuid) for i in _hip_visible([o.hip_uuid for o in ordinals], environ)]


# Which GPUs a process sees. amdsmi itself ignores the variables.

_ROCR_INDEX = re.compile(r"\+?[0-9]{1,9}")


def _hip_visible(uuids: Sequence[str | None], environ: Mapping[str, str]) -> list[int]:
    """Return each HIP device's position in `uuids`. The ROCr runtime filters first, and HIP chooses from the rest."""
    visible = list(range(len(uuids)))
    if (setting := environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        visible = _rocr_choice(setting, uuids)
    if (setting := environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))) is not None:
        visible = [visible[i] for i in _hip_choice(setting, [uuids[i] for i in visible])]
    return visible


def _rocr_choice(setting: str, uuids: Sequence[str | None]) -> list[int]:
    """Read ROCr's variable, in any case and spacing. An invalid, ambiguous or repeated entry ends the list."""
    chosen: list[int] = []
    for entry in map(str.strip, setting.upper().split(",")):
        if _ROCR_INDEX.fullmatch(entry):
            matches = [i for i in range(len(uuids)) if i == int(entry)]
        else:
            matches = [i for i, uuid in enumerate(uuids) if len(entry) > 4 and (uuid or "").upper().startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _hip_choice(setting: str, uuids: Sequence[str | None]) -> list[int]:
    """Read HIP's variable. A misspelt entry ends the list, a repeat is skipped, and a prefix takes its first match."""
    chosen: list[int] = []
    for entry in setting.split(","):
        matches = [i for i, uuid in enumerate(uuids) if entry == str(i) or ("GPU-" in entry and entry in (uuid or ""))]
        if not matches:
            break
        chosen.append(matches[0])
    return list(dict.fromkeys(chosen))


# Which GPUs share a sensor

_MI250_IDS, _MI300A_IDS = (0x7408, 0x740C), (0x74A0,)
_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class _Ordinal(NamedTuple):
    """A HIP device, before any variable hides it."""

    hip_uuid: str | None
    sensor_uuid: str


@dataclass(frozen=True)
class _Gpu:
    """What amd-smi calls a GPU: a whole card, a die or a partition."""

    index: int
    address: str | None  # of its card
    hip_uuid: str | None = None
    hip_order: int | None = None
    uuid: str | None = None
    model: str | None = None
    driver_version: str | None = None
    in_library: bool = True

    @property
    def place(self) -> str:
        """Its card's address or, failing that, something else to sort and group by."""
        return self.address or f"{self.index:04}"


def _list_gpus(library: Library, sysfs: Sysfs) -> list[_Gpu]:
    """Describe each GPU that amdsmi lists."""
    addresses = {card.address for card in sysfs.cards()}

    def ask(what: str, index: int) -> Any:
        try:
            return library.get(what, index)
        except BusyError:
            raise
        except DeviceError:
            return None

    def describe(index: int) -> _Gpu:
        bdf = str(ask("gpu_device_bdf", index)).lower()
        address = sysfs.card_address(bdf) if _ADDRESS.fullmatch(bdf) else None
        numbering = ask("gpu_enumeration_info", index)  # from ROCm 6.4
        order = _field(numbering, "hip_id")
        if not isinstance(order, int):
            order = _field(ask("gpu_kfd_info", index), "node_id")  # from ROCm 6.3
        return _Gpu(
            index,
            address,
            hip_uuid=_text(_field(numbering, "hip_uuid")),
            hip_order=order if isinstance(order, int) else None,
            uuid=None if address in addresses else _text(ask("gpu_device_uuid", index)),  # it prints if it fails
            model=_text(_field(ask("gpu_asic_info", index), "market_name")),
            driver_version=_text(_field(ask("gpu_driver_info", index), "driver_version")),
        )

    return [describe(index) for index in range(library.count())]


def _group_by_sensor(
    listed: Sequence[_Gpu], nodes: Sequence[Node], library: Library, sysfs: Sysfs
) -> tuple[list[RocmDevice], list[_Ordinal]]:
    """Make a device of each sensor, and return the sensor behind each HIP device."""
    known = {gpu.address for gpu in listed}
    unlisted = sorted((node for node in nodes if node.address not in known), key=lambda node: node.address)
    gpus = [*listed, *(_Gpu(i, n.address, n.hip_uuid, in_library=False) for i, n in enumerate(unlisted, len(listed)))]
    cards = {card.address: card for card in sysfs.cards()}
    places = sorted({*cards, *(gpu.place for gpu in gpus)})
    dies = [_Die(library, place, [gpu for gpu in gpus if gpu.place == place], cards.get(place)) for place in places]

    packages = [(sensor, members) for sensor, members in _packages(dies) if any(die.gpus for die in members)]
    uuids = [_uuid(sensor or members[0]) for sensor, members in packages]
    devices, sensor_uuids = [], {}
    for (sensor, members), uuid in zip(packages, uuids, strict=True):
        unique = uuid if uuids.count(uuid) == 1 else f"{uuid}-{members[0].place}"  # cards with no serial number
        unique = with_host(unique) if repeats_across_hosts(unique) else unique
        own_places = {die.place for die in members}
        sensor_uuids.update(dict.fromkeys(own_places, unique))
        gpu_ids = frozenset(node.gpu_id for node in nodes if node.address in own_places and node.gpu_id)
        identity = _identity(unique, sensor or members[0], members, sysfs)
        devices.append(RocmDevice(identity, sensor, members, functools.partial(sysfs.pids, gpu_ids)))
    devices.sort(key=lambda device: device.identify().index)

    if nodes:
        return devices, [_Ordinal(node.hip_uuid, sensor_uuids[node.address]) for node in nodes]
    if all(gpu.hip_order is not None for gpu in gpus):
        gpus.sort(key=lambda gpu: gpu.hip_order or 0)
    return devices, [_Ordinal(gpu.hip_uuid, sensor_uuids[gpu.place]) for gpu in gpus]


def _packages(dies: Sequence[_Die]) -> list[tuple[_Die | None, list[_Die]]]:
    """List each sensor, or None where it cannot be reached, with the dies that it measures.

    The dies of an MI250 are neighbours in PCI order. One measures both, and the other reads zero.
    """
    halves = [die for die in dies if die.is_a("MI250", _MI250_IDS)]
    secondary = [die for die in halves if die.reads_zero()]
    packages: list[tuple[_Die | None, list[_Die]]] = [(die, [die]) for die in dies if die not in halves]
    for start in range(0, len(halves), 2):
        pair = halves[start : start + 2]
        primary = [die for die in pair if die not in secondary]
        if len(primary) == 1:
            packages.append((primary[0], pair))
        else:
            packages += [(die if die in primary else None, [die]) for die in pair]
    return packages


def _uuid(die: _Die) -> str:
    """Prefer the UUID in sysfs, so that processes agree on it whether or not they have amdsmi."""
    if card := die.card:
        return card.hip_uuid() or f"GPU-amd-{die.place}"
    return die.gpus[0].uuid or die.gpus[0].hip_uuid or f"GPU-amd-{die.place}"


def _identity(uuid: str, sensor: _Die, members: Sequence[_Die], sysfs: Sysfs) -> Identity:
    first = min((gpu for die in members for gpu in die.gpus), key=lambda gpu: gpu.index)
    card = sensor.card
    return Identity(
        uuid=uuid,
        index=first.index,
        model=first.model or (card and card.model()) or "AMD GPU",
        vendor="AMD",
        backend="rocm",
        driver_version=first.driver_version or sysfs.driver_version(),
        bus_id=card.address if card else sensor.gpus[0].address,
        partitions=_partition_ids(members),
        covers_cpu=sensor.is_a("MI300A", _MI300A_IDS) or bool(card and card.is_integrated()),
    )


def _partition_ids(members: Sequence[_Die]) -> tuple[str, ...]:
    """Name partitions by position, because they share one UUID before ROCm 7.0."""
    ids = [
        f"{die.place}/{position}" if len(die.gpus) > 1 else die.place
        for die in members
        for position in range(len(die.gpus) or 1)
    ]
    return tuple(ids) if len(ids) > 1 else ()


# Readings

_NARROW_COUNTER = 2**32  # some firmware fills only half of the field, which then wraps every 65 kJ
_LONGEST_WRAP = 2**28  # 4 kJ; a fall that would mean more than this is a reset
_JOULES_PER_COUNT = 2**-16  # the firmware's unit
_ROUNDED_MICROJOULES_PER_COUNT = 15.3  # what amdsmi calls that unit, 0.27% too much
_ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)
_POWER_KEYS = ("current_socket_power", "average_socket_power", "socket_power")
_CLOCKS = {"sm": ("freq1_input", "AmdSmiClkType.GFX"), "memory": ("freq2_input", "AmdSmiClkType.MEM")}
_ECC_ERRORS = {"corrected": "correctable_count", "uncorrected": "uncorrectable_count"}
_PCIE_GENERATIONS = {25: 1, 50: 2, 80: 3, 160: 4, 320: 5, 640: 6}  # by tenths of a GT/s
_THROTTLE_TIMERS = {
    "power_cap": ("ppt_residency_acc",),
    "hardware_slowdown": ("prochot_residency_acc",),
    "hardware_thermal": ("socket_thm_residency_acc", "vr_thm_residency_acc", "hbm_thm_residency_acc"),
}


class RocmDevice(Device):
    """One power sensor: a card, an MI250 with its two dies, or an MI300 with all its partitions."""

    counter_age_s = 0.005  # the driver caches the firmware's table for 1 to 5 ms
    counter_interval_s = 0.02  # well above the age of the driver's cache

    def __init__(
        self, identity: Identity, sensor: _Die | None, dies: Sequence[_Die], pids: Callable[[], frozenset[int] | None]
    ) -> None:
        self._identity = identity
        self._sensor = sensor
        self._dies = dies
        self._pids = pids
        self._answered: set[object] = set()
        self._last_count = 0.0
        self._wraps = 0

    def identify(self) -> Identity:
        return self._identity

    def read_energy_j(self) -> float:
        count = self._read(_Die.read_energy_count)
        if count < self._last_count < _NARROW_COUNTER and count + _NARROW_COUNTER - self._last_count < _LONGEST_WRAP:
            self._wraps += 1
        self._last_count = count
        return (count + self._wraps * _NARROW_COUNTER) * _JOULES_PER_COUNT

    def read_power(self) -> PowerReading:
        if (watts := self._read(_Die.read_watts)) <= 0:
            raise DeviceError("the driver reports no power")
        return PowerReading(float(watts))

    def read_status(self) -> Status:
        status = _combined([die.read_status() for die in self._dies])
        if (pids := self._pids()) is None:
            pids = _of_known(lambda sets: frozenset().union(*sets), (die.read_pids() for die in self._dies))
        return dataclasses.replace(status, pids=pids)

    def _read(self, reading: Callable[[_Die], float]) -> float:
        if self._sensor is None:
            raise UnsupportedError("only the other die of this MI250 measures power; give the job both dies")
        try:
            value = reading(self._sensor)
        except UnsupportedError as error:
            if reading in self._answered:  # during a reset it gives N/A for what it otherwise supports
                raise DeviceError(str(error)) from error
            raise
        self._answered.add(reading)
        return value


def _combined(dies: Sequence[Status]) -> Status:
    """Return the status of a package: the sum of what adds up, and the worst of what does not."""

    def by_key(combine: Callable[[list[Any]], Any], mappings: Sequence[Any]) -> dict[str, Any]:
        return {key: combine([m[key] for m in mappings if key in m]) for mapping in mappings for key in mapping}

    return Status(
        temperature_c=_of_known(max, (die.temperature_c for die in dies)),
        utilization=_of_known(lambda shares: sum(shares) / len(shares), (die.utilization for die in dies)),
        memory_used_bytes=_of_known(sum, (die.memory_used_bytes for die in dies)),
        memory_total_bytes=_of_known(sum, (die.memory_total_bytes for die in dies)),
        power_limit_w=_of_known(max, (die.power_limit_w for die in dies)),  # the primary die has the package's
        pcie_generation=_of_known(min, (die.pcie_generation for die in dies)),
        clocks_hz=by_key(max, [die.clocks_hz for die in dies]),  # of the busier die
        throttled=by_key(any, [die.throttled for die in dies]),
        errors=by_key(sum, [die.errors for die in dies]),
        degraded=any(die.degraded for die in dies),
    )


def _of_known(combine: Callable[[list[Any]], Any], values: Iterable[object]) -> Any:
    known = [value for value in values if value is not None]
    return combine(known) if known else None


class _Die:
    """Reads one PCI device, from whichever of amdsmi and sysfs can answer."""

    def __init__(self, library: Library, place: str, gpus: Sequence[_Gpu], card: Card | None) -> None:
        self.place = place
        self.gpus = gpus  # its partitions, or none if it is hidden from the job
        self.card = card
        self._library = library
        self._indices = [gpu.index for gpu in gpus if gpu.in_library]  # only the first answers for the whole device
        self._is_integrated = card is not None and card.is_integrated()
        self._optional_readings = OptionalReadings()
        self._throttle_times: dict[str, int] = {}

    def is_a(self, name: str, device_ids: Sequence[int]) -> bool:
        """Whether it is a certain product, by its PCI id if sysfs has that. An MI210 can bear its family's name."""
        return self.card.device_id() in device_ids if self.card else name in (self.gpus[0].model or "")

    def reads_zero(self) -> bool:
        """Whether it answers, but only with zero, as the second die of an MI250 does."""
        return {or_none(self.read_energy_count), or_none(self.read_watts)} - {None} == {0}

    def read_energy_count(self) -> float:
        """Read the counter in the firmware's units. Both sources show the same one, so either can take over."""
        return self._read(self._library_count, lambda card: _valid_count(card.read_energy_count()))

    def read_watts(self) -> float:
        """Read the present power."""
        if self.card and self._is_integrated:  # their tables can hold milliwatts, which amdsmi passes on as watts
            return self.card.read_watts()
        return self._read(self._library_watts, Card.read_watts)

    def read_status(self) -> Status:
        """Read the status. Files come first here, because time in the library holds up the other GPUs."""
        card = self.card
        metrics = self._optional("gpu_metrics_info")
        ecc = self._optional("gpu_total_ecc_count")
        errors = {name: count for name, key in _ECC_ERRORS.items() if (count := _integer(ecc, key)) is not None}
        clocks = {name: self._clock_hz(*source) for name, source in _CLOCKS.items()}
        used, total = self._memory_bytes()
        percent = card.number("gpu_busy_percent") if card else None
        if percent is None:
            percent = _integer(self._optional("gpu_activity"), "gfx_activity")
        limit_uw = (card and card.hwmon_number("power1_cap")) or _integer(self._optional("power_cap_info"), "power_cap")
        speed = _integer(metrics, "pcie_link_speed") or 0  # some tables hold the generation itself
        throttled = self._throttled(metrics)
        return Status(
            temperature_c=self._temperature_c(),
            utilization=percent / 100 if percent is not None and 0 <= percent <= 100 else None,
            memory_used_bytes=used,
            memory_total_bytes=total,
            power_limit_w=limit_uw / 1e6 if limit_uw else None,
            pcie_generation=speed if speed in _PCIE_GENERATIONS.values() else _PCIE_GENERATIONS.get(speed),
            clocks_hz={name: hertz for name, hertz in clocks.items() if hertz is not None},
            throttled=throttled,
            errors=errors,
            degraded=any((errors.get("uncorrected"), *map(throttled.get, ("hardware_slowdown", "hardware_thermal")))),
        )

    def read_pids(self) -> frozenset[int] | None:
        """Ask amdsmi for the processes on the die."""
        lists = [self._optional("gpu_process_list", partition=i) for i in range(len(self._indices))]
        if not lists or not all(isinstance(processes, list) for processes in lists):
            return None
        return frozenset(pid for processes in lists for process in processes if (pid := _integer(process, "pid")))

    def _read(self, from_library: Callable[[], float], from_card: Callable[[Card], float]) -> float:
        """Try both sources: the library first, unless that would mean waiting for it."""
        sources = [from_library] if self._indices else []
        if card := self.card:
            sources.insert(len(sources) if self._library.is_ready else 0, lambda: from_card(card))
        errors = []
        for source in sources:
            try:
                return source()
            except LostError:
                raise
            except DeviceError as error:
                errors.append(error)
        hopeless = all(isinstance(error, UnsupportedError) for error in errors)
        raise (UnsupportedError if hopeless else DeviceError)("; ".join(map(str, errors)))

    def _library_count(self) -> float:
        answer = self._library.get("energy_count", self._indices[0])
        count = _valid_count(_field(answer, "energy_accumulator", _field(answer, "power")))  # renamed in ROCm 6.3
        microjoules = _field(answer, "counter_resolution")
        if not isinstance(microjoules, int | float) or not 0 < microjoules < math.inf:
            raise UnsupportedError(f"the energy counter's unit is {microjoules!r}")
        if math.isclose(microjoules, _ROUNDED_MICROJOULES_PER_COUNT, rel_tol=0.003):
            return count
        return count * microjoules / 1e6 / _JOULES_PER_COUNT

    def _library_watts(self) -> float:
        answer = self._library.get("power_info", self._indices[0])
        readings = [watts for key in _POWER_KEYS if (watts := _number(_field(answer, key))) is not None]
        if not readings:
            raise UnsupportedError("amdsmi gives the power as N/A")
        return next(filter(None, readings), 0.0)

    def _optional(self, what: str, *constants: str, partition: int = 0) -> Any:
        if not self._indices:
            return None
        return self._optional_readings.take(self._library.get, what, self._indices[partition], *constants)

    def _temperature_c(self) -> float | None:
        """Read the hottest spot, which is what throttles, or else the edge."""
        for name in ("temp2_input", "temp1_input"):
            if self.card and (millidegrees := self.card.hwmon_number(name)):
                return millidegrees / 1e3
        for place in ("HOTSPOT", "EDGE"):
            answer = self._optional("temp_metric", f"AmdSmiTemperatureType.{place}", "AmdSmiTemperatureMetric.CURRENT")
            if degrees := _number(answer):
                return degrees
        return None

    def _clock_hz(self, file_name: str, constant: str) -> int | None:
        if self.card and (hertz := self.card.hwmon_number(file_name)) is not None:
            return hertz
        megahertz = _integer(self._optional("clock_info", constant), "clk")
        return megahertz and megahertz * 10**6

    def _memory_bytes(self) -> tuple[int | None, int | None]:
        if self.card and (total := self.card.number("mem_info_vram_total")):
            return self.card.number("mem_info_vram_used"), total
        usage = self._optional("gpu_vram_usage")
        used_mib, total_mib = _integer(usage, "vram_used"), _integer(usage, "vram_total")
        return (used_mib and used_mib << 20, total_mib << 20) if total_mib else (None, None)

    def _throttled(self, metrics: object) -> dict[str, bool]:
        """Say why it was throttled since the last call. GPUs before the MI300 say only whether they are."""
        before = self._throttle_times
        timers = {reason: [_integer(metrics, key) for key in keys] for reason, keys in _THROTTLE_TIMERS.items()}
        self._throttle_times = {reason: sum(filter(None, t)) for reason, t in timers.items() if set(t) != {None}}
        if self._throttle_times:
            return {reason: time > before[reason] for reason, time in self._throttle_times.items() if reason in before}
        flags = _integer(metrics, "throttle_status")
        return {} if flags is None else {"other": bool(flags)}


def _field(answer: object, key: str, default: object = None) -> Any:
    return answer.get(key, default) if isinstance(answer, Mapping) else default


def _number(value: object) -> float | None:
    """Return a reading, or None for amdsmi's "N/A" and for the driver's all-ones, which it sometimes lets through."""
    return value if isinstance(value, int | float) and 0 <= value < math.inf and value not in _ALL_ONES else None


def _integer(answer: object, key: str) -> int | None:
    value = _number(_field(answer, key))
    return None if value is None else int(value)


def _valid_count(count: object) -> float:
    if not isinstance(count, int | float) or not 0 <= count < 2**64 - 1 or count == 2**32 - 1:
        raise UnsupportedError(f"the firmware keeps no energy counter (it reads {count!r})")
    return count


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value not in ("", "N/A") else None
