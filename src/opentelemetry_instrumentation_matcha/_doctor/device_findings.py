"""What the survey of the devices means for a job. An absent vendor and unreadable RAPL are normal."""

from __future__ import annotations

from collections.abc import Iterator

from .._devices import HOST_BACKEND, UnsupportedError
from .._runtime.settings import Settings
from .deadline import NoAnswerError, describe
from .devices import Found, Hardware
from .findings import Finding, advice, problem

_SICK_DRIVER = "Check the driver with the vendor's tool (such as nvidia-smi) and `dmesg`."


def check(hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    failed = {name: e for name, e in hardware.backends.items() if e and not isinstance(e, UnsupportedError)}
    for name, error in failed.items():
        yield Finding(
            "driver-failed", f"The {name} back end failed: {describe(error)}.", _SICK_DRIVER, name != HOST_BACKEND
        )
    if not hardware.accelerators and not failed:
        yield problem(
            "no-device",
            "No GPU was found, so spans would carry no energy. Each back end's reason is above.",
            "Run this where the GPUs are: on a compute node, or in a container that was given them (`docker run "
            "--gpus all`). To try matcha without one, set OTEL_PYTHON_MATCHA_BACKEND=simulated.",
        )
    yield from _check_choice(hardware, settings)
    for found in hardware.accelerators:
        yield from _check_device(found)
    for warning in hardware.warnings:
        cause, _, remedy = warning.partition("; ")
        yield advice("device-warning", f"A job would be warned that {cause}.", remedy or _SICK_DRIVER)
    if settings.backend == "simulated":
        yield advice(
            "simulated", "The figures are simulated.", "Unset OTEL_PYTHON_MATCHA_BACKEND and MATCHA_BACKEND to measure."
        )


def _check_choice(hardware: Hardware, settings: Settings) -> Iterator[Finding]:
    indices = ", ".join(str(found.index) for found in hardware.accelerators if found.identity)
    if indices and hardware.unmatched:
        yield problem(
            "gpus-unmatched",
            f"The GPUS setting names {', '.join(map(str, hardware.unmatched))}, which is not exactly one device here.",
            f"In OTEL_PYTHON_MATCHA_GPUS, choose among {indices} or their UUIDs.",
        )
    elif indices and settings.gpus is None and not any(found.used for found in hardware.accelerators):
        variables = " and ".join(f"{name}={value!r}" for name, value in hardware.visibility.items())
        yield problem(
            "none-visible",
            f"No device is visible to a job{f', because of {variables}' if variables else ''}.",
            "Unset or correct the visibility variable, or name the devices in OTEL_PYTHON_MATCHA_GPUS.",
        )


def _check_device(found: Found) -> Iterator[Finding]:
    if found.error:
        is_silent = isinstance(found.error, NoAnswerError)
        yield Finding(
            "device-failed",
            f"{found.name} {'hangs' if is_silent else 'cannot be read'}: {describe(found.error)}.",
            f"{_SICK_DRIVER} To do without this device, name the others in OTEL_PYTHON_MATCHA_GPUS.",
            is_problem=found.used,
        )
    if not (found.used and found.sensor and found.identity):
        return
    if found.identity.kind == "tpu":
        yield problem(
            "no-energy",
            "TPUs report no power or energy.",
            "There is none. Steps still get spans, and each chip's use and memory are still reported.",
        )
    elif found.sensor.source is None:
        yield problem(
            "no-energy",
            f"{found.name} reports neither power nor energy.",
            "Use a whole GPU rather than a virtual one, or a newer driver. The driver's own reasons are above.",
        )
    elif found.sensor.verdict == "frozen":
        yield advice(
            "counter-frozen",
            f"The energy counter of {found.name} stands still while it draws power.",
            "Jobs use its power readings instead. A newer driver or firmware may bring the counter back.",
        )
    elif found.sensor.verdict == "disagrees":
        yield advice(
            "counter-disagrees",
            f"The energy counter of {found.name} shows {found.sensor.counter_to_power:.0%} of what its power implies.",
            "Try again under a steady load. If it stays low, stop any monitor that polls the counter, since some "
            "cards lose energy at each read. Jobs use the power readings while the counter falls short.",
        )
