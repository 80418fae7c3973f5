"""Finds the host's devices, works out which of them a job would use, and has them all watched at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._devices import (
    HOST_BACKEND,
    Backend,
    Device,
    Identity,
    LostError,
    UnsupportedError,
    choose_backends,
    find_by_uuid,
    hardware_backends,
)
from .._meter.discovery import INDICES_PER_VENDOR
from .._runtime.settings import Settings
from . import sensors
from .deadline import Call, describe
from .findings import overheard

_OPEN_S = 10.0  # without persistence mode, a driver wakes each GPU in turn
_ANSWER_S = 3.0
_ABSENT = {
    "rocm": "no AMD GPU in sysfs, and no amdsmi",
    "intel": "no Intel GPU has an energy sensor in hwmon",
    "apple": "not an Apple Silicon Mac with an arm64 Python",
    "tpu": "no TPU in /dev and on the PCI bus",
}


@dataclass
class Found:
    device: Device
    backend: str
    index: int  # as the GPUS setting knows it
    identity: Identity | None = None
    error: Exception | None = None
    used: bool = False
    sensor: sensors.Sensor | None = None
    hlo_ops: list[str] | None = None
    hlo_error: str | None = None

    @property
    def name(self) -> str:
        return f"{self.identity.kind.upper() if self.identity else 'Device'} {self.index}"

    @property
    def energy_source(self) -> str | None:
        source = self.sensor.source if self.sensor else None
        return "simulated" if source and self.backend == "simulated" else source


@dataclass
class Hardware:
    backends: dict[str, Exception | None] = field(default_factory=dict)  # with why each gave no device
    devices: list[Found] = field(default_factory=list)
    visibility: dict[str, str] = field(default_factory=dict)  # the variables that had a say
    unmatched: list[int | str] = field(default_factory=list)  # entries of GPUS
    warnings: list[str] = field(default_factory=list)

    @property
    def accelerators(self) -> list[Found]:
        return [found for found in self.devices if found.backend != HOST_BACKEND]


def survey(settings: Settings, environ: Mapping[str, str]) -> Hardware:
    hardware = Hardware()
    with overheard() as hardware.warnings:
        opened = _open(hardware, settings)
        naming = [[Call(device.identify) for device in devices] for _, devices in opened]
        # As in the meter, a vendor whose driver has not answered keeps its numbers.
        vendors = [name for name, error in hardware.backends.items() if not isinstance(error, UnsupportedError)]
        for (backend, devices), calls in zip(opened, naming, strict=True):
            first = 0 if backend.name == HOST_BACKEND else vendors.index(backend.name) * INDICES_PER_VENDOR
            found = [_identified(devices[i], backend, first, i, call) for i, call in enumerate(calls)]
            hardware.devices += found
            if settings.gpus is None or backend.name == HOST_BACKEND:
                _use_visible(found, backend, environ)
                hardware.visibility |= {name: environ[name] for name in backend.visibility_variables if name in environ}
        hardware.unmatched = [name for name in settings.gpus or () if not _use_named(name, hardware.accelerators)]
        _count_cpu_once(hardware.devices)
        _watch([found for found in hardware.devices if found.identity])
    return hardware


def _open(hardware: Hardware, settings: Settings) -> list[tuple[Backend, Sequence[Device]]]:
    chosen = choose_backends(settings.backend, [gpu for gpu in settings.gpus or () if isinstance(gpu, int)])
    known = {backend.name: backend for backend in [*hardware_backends(), *chosen]}
    tried = {backend.name for backend in chosen}
    if settings.backend != "simulated":
        tried.add(HOST_BACKEND)  # it only reads files, and knows best why they are of no use
    calls = {name: Call(_devices_of, known[name]) for name in tried}
    opened = []
    for name, backend in known.items():
        if name not in calls:
            skipped = f"not tried, as the BACKEND setting is {settings.backend}"
            reason = _ABSENT.get(name, "no sign of such a device") if settings.backend == "auto" else skipped
            hardware.backends[name] = UnsupportedError(reason)
        elif isinstance(devices := calls[name].outcome(_OPEN_S), Exception):
            hardware.backends[name] = devices
        else:
            hardware.backends[name] = None
            opened.append((backend, devices))
    return opened


def _devices_of(backend: Backend) -> Sequence[Device]:
    backend.load()
    return backend.devices()


def _identified(device: Device, backend: Backend, first: int, position: int, call: Call[Identity]) -> Found:
    if isinstance(identity := call.outcome(_ANSWER_S), Exception):
        return Found(device, backend.name, first + position, error=identity)
    return Found(device, backend.name, first + identity.index, identity)


def _use_visible(devices: Sequence[Found], backend: Backend, environ: Mapping[str, str]) -> None:
    # A framework does not count a device that is lost or forbidden, but one that is merely silent keeps its place.
    counted = [found for found in devices if not isinstance(found.error, UnsupportedError | LostError)]
    visible = backend.visible([found.identity for found in counted], environ)
    for found in counted:
        found.used = found.identity in visible


def _use_named(name: int | str, devices: Sequence[Found]) -> bool:
    if isinstance(name, int):
        matches = [found for found in devices if found.index == name]
    else:
        identity = find_by_uuid(name, [found.identity for found in devices if found.identity])
        matches = [found for found in devices if identity and found.identity == identity]
    for found in matches:
        found.used = True
    return bool(matches)


def _count_cpu_once(devices: Sequence[Found]) -> None:
    if any(found.used and found.identity and found.identity.covers_cpu for found in devices):
        for found in devices:
            if found.identity and found.identity.kind == "cpu":
                found.used = False


def _watch(devices: Sequence[Found]) -> None:
    watching = [Call(sensors.watch, found.device) for found in devices]
    for found, call in zip(devices, watching, strict=True):
        if isinstance(sensor := call.outcome(sensors.WATCH_S + _ANSWER_S), Exception):
            found.error = sensor
        else:
            found.sensor = sensor
    # The question can be expensive for whoever is running on a TPU, so other jobs' chips are spared it.
    asking = [(f, Call(read)) for f in devices if f.used and (read := getattr(f.device, "read_hlo_ops", None))]
    for found, question in asking:
        if isinstance(ops := question.outcome(_ANSWER_S), Exception):
            found.hlo_error = describe(ops)
        else:
            found.hlo_ops = list(ops)
