"""Reads Cloud TPUs, which report how they are used, but no power or energy.

The chips, and the processes that hold them, are found in sysfs and /proc. tpu-info's own functions would count Google's
network cards as chips, and raise on another user's process.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from . import tpu_runtime as runtime
from .base import (
    Backend,
    Details,
    Device,
    DeviceError,
    Identity,
    LostError,
    PowerReading,
    Status,
    UnsupportedError,
    or_none,
)
from .ids import with_host
from .sysfs import optional_text

_T = TypeVar("_T")

_NO_POWER = "TPUs report no power or energy"
_FRESH_S = 1.0  # long enough for the threads of all chips to share one answer
_SEARCH_INTERVAL_S = 30.0  # the search goes through every descriptor on the host
_MOST_BYTES = 1 << 50  # no chip has this much memory, so a larger value is junk
_GOOGLE = "0x1ae0"  # its PCI vendor id


class Model(NamedTuple):
    """A generation of TPU."""

    name: str
    devices: int = 1  # how many a framework sees on each chip
    duty_cycles: int = 1  # how many the runtime reports for each chip
    uses_vfio: bool = True


_MODELS = {
    "0x005e": Model("TPU v4", uses_vfio=False),
    "0x0063": Model("TPU v5e"),
    "0x0062": Model("TPU v5p"),
    "0x006f": Model("TPU v6e"),
    "0x0076": Model("TPU7x", devices=2, duty_cycles=2),
}
_V2_OR_V3 = "0x0027"
_MODELS_BY_SUBSYSTEM = {
    "0x004e": Model("TPU v2", devices=2, uses_vfio=False),
    "0x004f": Model("TPU v3", devices=2, uses_vfio=False),
}


class Chip(NamedTuple):
    """One TPU chip on the PCI bus."""

    model: Model
    bus_id: str
    folder: Path  # in sysfs
    nodes: tuple[str, ...]  # in /dev


class TpuBackend(Backend):
    """The host's TPU chips."""

    name = "tpu"
    visibility_variables = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")  # the second is the older name

    def __init__(
        self, *, root: Path = Path("/"), now: Callable[[], float] = time.monotonic, deadline_s: float = 1.0
    ) -> None:
        self._root = root
        self._now = now
        self._deadline_s = deadline_s

    def is_present(self) -> bool:
        with contextlib.suppress(OSError):
            # Most hosts have neither node, which saves walking the PCI bus.
            if any(self._root.glob("dev/accel[0-9]*")) or any(self._root.glob("dev/vfio/[0-9]*")):
                return bool(_find_chips(self._root))
        return False

    def load(self) -> None:
        or_none(runtime.protos)

    def devices(self) -> Sequence[TpuDevice]:
        try:
            chips = _find_chips(self._root)
        except OSError as error:
            raise UnsupportedError(f"the PCI devices cannot be listed: {error}") from error
        if not chips:
            raise UnsupportedError("the PCI bus has no TPU of a known kind")
        runtime.protos()
        host = _Host(chips, self._root, self._now, self._deadline_s)
        return [TpuDevice(index, chip, host) for index, chip in enumerate(chips)]

    def visible(self, found: Sequence[Identity | None], environ: Mapping[str, str]) -> list[Identity | None]:
        per_chip = max((len(chip.partitions) for chip in found if chip), default=0) or 1
        return [found[index] for index in _visible_indices(len(found), environ) for _ in range(per_chip)]


class TpuDevice(Device):
    """One chip. Its readings are its share of those that are taken for the whole host."""

    counter_age_s = 0.0

    def __init__(self, index: int, chip: Chip, host: _Host) -> None:
        self._index = index
        self._chip = chip
        self._host = host

    def identify(self) -> Identity:
        model, bus_id = self._chip.model, self._chip.bus_id
        # A chip shows no serial number, and every host of a slice has the same addresses.
        name = f"TPU-{uuid.uuid5(uuid.NAMESPACE_DNS, with_host(bus_id))}"
        return Identity(
            uuid=name,
            index=self._index,
            model=model.name,
            vendor="Google",
            backend=TpuBackend.name,
            bus_id=bus_id,
            partitions=tuple(f"{name}/{core}" for core in range(model.devices)) if model.devices > 1 else (),
            kind="tpu",
        )

    def read_energy_j(self) -> float:
        raise UnsupportedError(_NO_POWER)

    def read_power(self) -> PowerReading:
        raise UnsupportedError(_NO_POWER)

    def read_power_samples(self) -> Sequence[tuple[float, float]]:
        raise UnsupportedError(_NO_POWER)

    def read_status(self) -> Status:
        if not os.path.exists(self._chip.folder):  # noqa: PTH110 (Path.exists can raise)
            raise LostError(f"the TPU at {self._chip.bus_id} has left the PCI bus")
        return self._host.statuses.get()[self._index]

    def read_details(self) -> Details:
        """Read what only the live monitor shows."""
        return Details(hlo_ops=self.read_hlo_ops())

    def read_hlo_ops(self) -> Sequence[str]:
        """List the operations that the chip's cores are running now. Asking can be expensive for the job."""
        return self._host.hlo_ops.get()[self._index]


class _Host:
    """Asks once for all of the host's chips, and works out which chip each answer is about."""

    def __init__(self, chips: Sequence[Chip], root: Path, now: Callable[[], float], deadline_s: float) -> None:
        self.statuses = _Shared(self._read_statuses, now)
        self.hlo_ops = _Shared(self._read_hlo_ops, now)
        self._chips = chips
        self._model = chips[0].model
        self._now = now
        self._deadline_s = deadline_s
        self._holders = _Holders(root, chips)
        self._pids = self._holders.check()
        self._search_due = -math.inf
        self._devices_at_search = 0
        self._tensor_cores = runtime.TensorCores()

    def _read_statuses(self) -> list[Status]:
        model, deadline = self._model, self._deadline()

        def gauge(name: str, per_chip: int) -> list[float | None]:
            return self._gather(functools.partial(runtime.read_gauge, name=name, deadline=deadline), per_chip)

        total = gauge(runtime.MEMORY_TOTAL, model.devices)
        used = gauge(runtime.MEMORY_USED, model.devices) if total else []
        duty = gauge(runtime.DUTY_CYCLE, model.duty_cycles) if total else []
        tensor = self._tensor_cores.read_percent(self._deadline()) if total else []
        self._find_holders(len(total))
        return [
            Status(
                utilization=_fraction(self._share(duty, model.duty_cycles, index)),
                tensor_utilization=_fraction(self._share(tensor, model.devices, index)),
                memory_used_bytes=_bytes(self._share(used, model.devices, index)),
                memory_total_bytes=_bytes(self._share(total, model.devices, index)) or None,
                pids=pids or None,  # a holder may be hidden from us
            )
            for index, pids in enumerate(self._pids)
        ]

    def _read_hlo_ops(self) -> list[tuple[str, ...]]:
        ops = self._gather(functools.partial(runtime.read_hlo_ops, deadline=self._deadline()), 1)
        self._find_holders(len(ops) * self._model.devices)
        shares = (self._share(ops, 1, index) for index in range(len(self._chips)))
        return [tuple(dict.fromkeys(op for chip_ops in share for op in chip_ops)) for share in shares]

    def _gather(self, read: Callable[[int], dict[int, _T]], per_chip: int) -> list[_T]:
        """Collect values in the order of the runtime's ids. Each process has a port, but the first usually has all."""
        values: dict[int, _T] = {}
        for port in runtime.ports(os.environ):
            values |= read(port)
            if len(values) >= per_chip * len(self._chips):
                break
        return [values[key] for key in sorted(values)]

    def _share(self, values: Sequence[_T], per_chip: int, index: int) -> Sequence[_T]:
        """Pick one chip's values. The runtime numbers devices across the slice, so only order and count can tell."""
        everyone = range(len(self._chips))
        held = [other for other in everyone if self._pids[other]]
        visible = sorted(_visible_indices(len(everyone), os.environ))
        # The default port, or a list for the whole host, may lead to another job's runtime.
        has_own_ports = 0 < len(runtime.named_ports(os.environ)) <= len(visible) * self._model.devices
        for subjects in (everyone, visible if has_own_ports else [], held):
            if len(values) == per_chip * len(subjects):
                return values[subjects.index(index) * per_chip :][:per_chip] if index in subjects else []
        return []

    def _find_holders(self, devices: int) -> None:
        if self._now() >= self._search_due or devices != self._devices_at_search:  # a runtime has come or gone
            self._search_due, self._devices_at_search = self._now() + _SEARCH_INTERVAL_S, devices
            self._holders.search(self._deadline())
        self._pids = self._holders.check()

    def _deadline(self) -> float:
        return time.monotonic() + self._deadline_s


class _Shared(Generic[_T]):
    """A reading, or its failure, that the devices' threads share for a moment."""

    def __init__(self, read: Callable[[], _T], now: Callable[[], float]) -> None:
        self._read = read
        self._now = now
        self._lock = threading.Lock()
        self._stale_at = -math.inf
        self._outcome: _T | DeviceError

    def get(self) -> _T:
        """Return the reading, which is taken anew if it is stale."""
        with self._lock:
            if self._now() >= self._stale_at:
                try:
                    self._outcome = self._read()
                except DeviceError as error:
                    self._outcome = error
                self._stale_at = self._now() + _FRESH_S
            if isinstance(self._outcome, DeviceError):
                raise DeviceError(*self._outcome.args)
            return self._outcome


class _Holders:
    """Finds who has the device nodes open. Searching all of the host's descriptors is slow; checking a few is not."""

    def __init__(self, root: Path, chips: Sequence[Chip]) -> None:
        self._proc = root / "proc"
        self._chips = chips
        self._nodes = {node for chip in chips for node in chip.nodes}
        self._links: list[tuple[int, str]] = []

    def search(self, deadline: float) -> None:
        """Look through every process's descriptors, unless that takes until the deadline."""
        links = []
        for pid in filter(str.isdecimal, _list(str(self._proc))):
            for descriptor in _list(folder := f"{self._proc}/{pid}/fd"):
                if time.monotonic() > deadline:
                    return  # a partial list would mislead
                if _target(link := f"{folder}/{descriptor}") in self._nodes:
                    links.append((int(pid), link))
        self._links = links

    def check(self) -> list[frozenset[int]]:
        """List, for each chip, the processes of the last search that still hold it."""
        targets = [(pid, _target(link)) for pid, link in self._links]
        return [frozenset(pid for pid, node in targets if node in chip.nodes) for chip in self._chips]


def _find_chips(root: Path) -> list[Chip]:
    """List the chips in the order of their device nodes, as tpu-info does."""
    functions: dict[tuple[str, Model], list[Path]] = {}
    for folder in sorted((root / "sys/bus/pci/devices").glob("*")):
        if model := _model(folder):
            functions.setdefault((folder.name.partition(".")[0], model), []).append(folder)
    chips = [
        Chip(model, bus_id, folders[0], tuple(_vfio_nodes(folders)) if model.uses_vfio else (f"/dev/accel{position}",))
        for position, ((bus_id, model), folders) in enumerate(functions.items())
    ]
    return sorted(chips, key=lambda chip: [(len(node), node) for node in chip.nodes])  # 9 before 10


def _visible_indices(count: int, environ: Mapping[str, str]) -> list[int]:
    values = (environ.get(name, "").strip() for name in TpuBackend.visibility_variables)
    setting = next(filter(None, values), None)
    if setting is None:
        return list(range(count))
    indices = {str(index): index for index in range(count)}
    return [indices[entry] for entry in dict.fromkeys(map(str.strip, setting.split(","))) if entry in indices]


def _model(folder: Path) -> Model | None:
    if optional_text(folder / "vendor") != _GOOGLE:
        return None
    if (device := optional_text(folder / "device")) == _V2_OR_V3:
        return _MODELS_BY_SUBSYSTEM.get(optional_text(folder / "subsystem_device") or "")
    return _MODELS.get(device or "")


def _vfio_nodes(folders: list[Path]) -> Iterator[str]:
    for folder in folders:
        if group := _target(f"{folder}/iommu_group"):
            yield f"/dev/vfio/{Path(group).name}"


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (a Path for each descriptor would cost more than the call)
    except OSError:
        return []


def _target(link: str) -> str | None:
    try:
        return os.readlink(link)  # noqa: PTH115
    except OSError:
        return None


def _total(values: Sequence[float | None], most: float) -> float | None:
    valid = [value for value in values if value is not None and 0 <= value <= most]
    return sum(valid) if values and len(valid) == len(values) else None


def _bytes(values: Sequence[float | None]) -> int | None:
    total = _total(values, _MOST_BYTES)
    return None if total is None else int(total)


def _fraction(percents: Sequence[float | None]) -> float | None:
    total = _total(percents, 100)
    return None if total is None else total / len(percents) / 100
