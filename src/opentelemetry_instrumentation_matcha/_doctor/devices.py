"""Finds the host's devices, works out which of them a job would use, and says what is wrong with them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .._devices.backends import HOST_BACKEND, choose_backends, hardware_backends, why_absent
from .._devices.base import Backend, Device, Identity, LostError, UnsupportedError, find_device
from .._log import captured_warnings
from .._meter.devices import INDICES_PER_VENDOR
from .._runtime.settings import Settings
from . import sensors
from .calls import BackgroundCall, NoAnswerError
from .findings import Finding, advice, describe, problem

_OPEN_S = 10.0  # without persistence mode, a driver wakes each GPU in turn
_ANSWER_S = 3.0  # a healthy device answers in milliseconds
_CHECK_THE_DRIVER = "Check the driver with the vendor's tool (such as nvidia-smi) and `dmesg`."


@dataclass(eq=False)
class CheckedDevice:
    """What the doctor learnt about one device."""

    backend: str
    index: int  # as the GPUS setting knows it
    identity: Identity | None = None
    error: Exception | None = None  # why it could not be identified or watched
    used: bool = False  # whether a job would use it
    sensor: sensors.CheckedSensor | None = None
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
    """The host's back ends and devices, as a job would find them."""

    backends: dict[str, Exception | None] = field(default_factory=dict)  # with why each gave no device
    devices: list[CheckedDevice] = field(default_factory=list)
    visibility: dict[str, str] = field(default_factory=dict)  # the variables that chose the job's devices
    unmatched: list[int | str] = field(default_factory=list)  # entries of GPUS that name no device
    warnings: list[str] = field(default_factory=list)  # that the back ends would give a job

    @property
    def accelerators(self) -> list[CheckedDevice]:
        return [device for device in self.devices if device.backend != HOST_BACKEND]


def survey(settings: Settings) -> Hardware:
    """Open every back end and watch all devices at once. One that hangs or fails hides no other."""
    hardware = Hardware()
    handles: dict[CheckedDevice, Device] = {}
    with captured_warnings() as hardware.warnings:
        opened = _open_backends(hardware, settings)
        identifying = {backend: [BackgroundCall(handle.identify) for handle in opened[backend]] for backend in opened}
        # As in the meter, a vendor whose driver has not answered keeps its numbers.
        vendors = [name for name, error in hardware.backends.items() if not isinstance(error, UnsupportedError)]
        for backend, calls in identifying.items():
            first_index = 0 if backend.name == HOST_BACKEND else vendors.index(backend.name) * INDICES_PER_VENDOR
            devices = list(_identified(backend, calls, first_index))
            handles.update(zip(devices, opened[backend], strict=True))
            if settings.gpus is None or backend.name == HOST_BACKEND:
                _use_visible(devices, backend)
                hardware.visibility |= {v: os.environ[v] for v in backend.visibility_variables if v in os.environ}
        hardware.devices = list(handles)
        hardware.unmatched = [name for name in settings.gpus or () if not _use_named(name, hardware.accelerators)]
        _count_cpu_once(hardware.devices)
        identified = {device: handle for device, handle in handles.items() if device.identity}
        _watch_sensors(identified)
        _read_hlo_ops(identified)
    return hardware


def _open_backends(hardware: Hardware, settings: Settings) -> dict[Backend, Sequence[Device]]:
    """The devices of each back end that has some. Why the others have none is noted in `hardware`."""
    chosen = choose_backends(settings.backend, [gpu for gpu in settings.gpus or () if isinstance(gpu, int)])
    known = {backend.name: backend for backend in [*hardware_backends(), *chosen]}
    tried = {backend.name for backend in chosen}
    if settings.backend != "simulated":
        tried.add(HOST_BACKEND)  # it only reads files, and knows best why they are of no use
    calls = {name: BackgroundCall(_open, known[name]) for name in tried}
    opened = {}
    for name, backend in known.items():
        if name not in calls:
            skipped = f"not tried, as the BACKEND setting is {settings.backend}"
            reason = why_absent(name) if settings.backend == "auto" else skipped
            hardware.backends[name] = UnsupportedError(reason)
        elif isinstance(outcome := calls[name].outcome(_OPEN_S), Exception):
            hardware.backends[name] = outcome
        else:
            hardware.backends[name], opened[backend] = None, outcome
    return opened


def _open(backend: Backend) -> Sequence[Device]:
    backend.load()
    return backend.devices()


def _identified(backend: Backend, calls: list[BackgroundCall[Identity]], first_index: int) -> Iterator[CheckedDevice]:
    for position, call in enumerate(calls):
        if isinstance(outcome := call.outcome(_ANSWER_S), Exception):
            yield CheckedDevice(backend.name, first_index + position, error=outcome)
        else:
            yield CheckedDevice(backend.name, first_index + outcome.index, outcome)


def _use_visible(devices: Sequence[CheckedDevice], backend: Backend) -> None:
    # A framework does not count a device that is lost or forbidden, but one that is merely silent keeps its place.
    counted = [device for device in devices if not isinstance(device.error, UnsupportedError | LostError)]
    visible = backend.visible([device.identity for device in counted], os.environ)
    for device in counted:
        device.used = device.identity in visible


def _use_named(name: int | str, devices: Sequence[CheckedDevice]) -> bool:
    """Returns whether the name matched. An index also matches a device that has not said who it is."""
    identity = find_device(name, [device.identity for device in devices if device.identity])
    matches = [device for device in devices if device.index == (identity.index if identity else name)]
    for device in matches:
        device.used = True
    return bool(matches)


def _count_cpu_once(devices: Sequence[CheckedDevice]) -> None:
    if any(device.used and device.identity and device.identity.covers_cpu for device in devices):
        for device in devices:
            if device.identity and device.identity.kind == "cpu":
                device.used = False


def _watch_sensors(handles: Mapping[CheckedDevice, Device]) -> None:
    calls = {device: BackgroundCall(sensors.watch, handle) for device, handle in handles.items()}
    for device, call in calls.items():
        if isinstance(outcome := call.outcome(sensors.WATCH_S + _ANSWER_S), Exception):
            device.error = outcome
        else:
            device.sensor = outcome


def _read_hlo_ops(handles: Mapping[CheckedDevice, Device]) -> None:
    """The question can be expensive for whoever is running on a TPU, so other jobs' chips are spared it."""
    readers = {device: getattr(handle, "read_hlo_ops", None) for device, handle in handles.items() if device.used}
    calls = {device: BackgroundCall(read) for device, read in readers.items() if read}
    for device, call in calls.items():
        if isinstance(outcome := call.outcome(_ANSWER_S), Exception):
            device.hlo_error = describe(outcome)
        else:
            device.hlo_ops = list(outcome)


def check(hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    """Say what the survey means for a job. An absent vendor and unreadable RAPL counters are normal."""
    failed = {name: e for name, e in hardware.backends.items() if e and not isinstance(e, UnsupportedError)}
    for name, error in failed.items():
        message = f"The {name} back end failed: {describe(error)}."
        yield Finding("driver-failed", message, _CHECK_THE_DRIVER, is_problem=name != HOST_BACKEND)
    if not hardware.accelerators and not failed:
        yield problem(
            "no-device",
            "No GPU was found, so spans would carry no energy. Each back end's reason is above.",
            "Run this where the GPUs are: on a compute node, or in a container that was given them (`docker run "
            "--gpus all`). To try matcha without one, set OTEL_PYTHON_MATCHA_BACKEND=simulated.",
        )
    yield from _check_choice(hardware, settings)
    for device in hardware.accelerators:
        yield from _check_device(device)
    for warning in hardware.warnings:
        cause, _, remedy = warning.partition("; ")
        yield advice("device-warning", f"A job would be warned that {cause}.", remedy or _CHECK_THE_DRIVER)
    if settings.backend == "simulated":
        yield advice(
            "simulated", "The figures are simulated.", "Unset OTEL_PYTHON_MATCHA_BACKEND and MATCHA_BACKEND to measure."
        )


def _check_choice(hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    indices = ", ".join(str(device.index) for device in hardware.accelerators if device.identity)
    if indices and hardware.unmatched:
        yield problem(
            "gpus-unmatched",
            f"The GPUS setting names {', '.join(map(str, hardware.unmatched))}, which is not exactly one device here.",
            f"In OTEL_PYTHON_MATCHA_GPUS, choose among {indices} or their UUIDs.",
        )
    elif indices and settings.gpus is None and not any(device.used for device in hardware.accelerators):
        variables = " and ".join(f"{name}={value!r}" for name, value in hardware.visibility.items())
        yield problem(
            "none-visible",
            f"No device is visible to a job{f', because of {variables}' if variables else ''}.",
            "Unset or correct the visibility variable, or name the devices in OTEL_PYTHON_MATCHA_GPUS.",
        )


def _check_device(device: CheckedDevice) -> Iterator[Finding]:
    name, sensor = device.name, device.sensor
    if error := device.error:
        yield Finding(
            "device-failed",
            f"{name} {'hangs' if isinstance(error, NoAnswerError) else 'cannot be read'}: {describe(error)}.",
            f"{_CHECK_THE_DRIVER} To do without this device, name the others in OTEL_PYTHON_MATCHA_GPUS.",
            is_problem=device.used,
        )
    if not (device.used and device.identity and sensor):
        return
    if device.identity.kind == "tpu":
        yield problem(
            "no-energy",
            "TPUs report no power or energy.",
            "There is none. Steps still get spans, and each chip's use and memory are still reported.",
        )
    elif sensor.source is None:
        yield problem(
            "no-energy",
            f"{name} reports neither power nor energy.",
            "Use a whole GPU rather than a virtual one, or a newer driver. The driver's own reasons are above.",
        )
    elif sensor.verdict == "frozen":
        yield advice(
            "counter-frozen",
            f"The energy counter of {name} stands still while it draws power.",
            "Jobs use its power readings instead. A newer driver or firmware may bring the counter back.",
        )
    elif sensor.verdict == "disagrees":
        yield advice(
            "counter-disagrees",
            f"The energy counter of {name} shows {sensor.counter_to_power:.0%} of what its power implies.",
            "Try again under a steady load. If it stays low, stop any monitor that polls the counter, since some "
            "cards lose energy at each read. Jobs use the power readings while the counter falls short.",
        )
