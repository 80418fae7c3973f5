"""Lists the vendors, and chooses the back ends to search on this host.

To add a vendor `acme`, write `acme.py` with a class `AcmeBackend`, and add a row to `_VENDORS`.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .base import Backend
from .ids import with_host
from .simulated import SimulatedBackend, SimulatedDevice, simulated_uuid, swell

HOST_BACKEND = "rapl"
"""It measures the CPU and DRAM, beside whichever back end measures the accelerators."""


class _Vendor(NamedTuple):
    """What is known of a vendor without importing its module."""

    may_be_present: Callable[[], bool]  # if not, the vendor's module is never imported
    why_absent: str = "no sign of such a device"


def _any_path(*paths: str) -> Callable[[], bool]:
    return lambda: any(map(os.path.exists, paths))


def _may_have_rocm() -> bool:
    has_amdsmi = sys.modules.get("amdsmi") or importlib.util.find_spec("amdsmi")
    return bool(has_amdsmi) or _any_path("/sys/bus/pci/drivers/amdgpu", "/dev/kfd")()


# In the order that they are tried and their devices numbered.
_VENDORS = {
    "nvml": _Vendor(lambda: True),
    "rocm": _Vendor(_may_have_rocm, "no AMD GPU in sysfs, and no amdsmi"),
    "intel": _Vendor(
        _any_path("/sys/bus/pci/drivers/xe", "/sys/bus/pci/drivers/i915"), "no Intel GPU has an energy sensor in hwmon"
    ),
    "apple": _Vendor(lambda: sys.platform == "darwin", "not an Apple Silicon Mac with an arm64 Python"),
    "tpu": _Vendor(_any_path("/sys/class/accel", "/dev/accel0", "/dev/vfio"), "no TPU in /dev and on the PCI bus"),
    HOST_BACKEND: _Vendor(_any_path("/sys/class/powercap/intel-rapl", "/sys/class/powercap/intel-rapl-mmio")),
}

BACKENDS = ("auto", *(name for name in _VENDORS if name != HOST_BACKEND), "simulated")
"""The values of the BACKEND setting."""


def choose_backends(name: str, wanted_indices: Iterable[int]) -> list[Backend]:
    """Return the back ends for one of BACKENDS. A simulation has enough GPUs for `wanted_indices`, and at least one."""
    if name == "simulated":
        indices = range(max(wanted_indices, default=0) + 1)
        gpus = [SimulatedDevice(index, swell(index), time.time, with_host(simulated_uuid(index))) for index in indices]
        return [SimulatedBackend(gpus)]
    if name == "auto":
        return _present(_VENDORS)
    return [_backend(name), *_present([HOST_BACKEND])]


def hardware_backends() -> list[Backend]:
    """Return the back end of every vendor, present or not."""
    return [_backend(name) for name in _VENDORS]


def why_absent(name: str) -> str:
    """Say why "auto" would pass over a vendor's back end."""
    return _VENDORS[name].why_absent


def _present(names: Iterable[str]) -> list[Backend]:
    candidates = (_backend(name) for name in names if _VENDORS[name].may_be_present())
    return [backend for backend in candidates if backend.is_present()]


def _backend(name: str) -> Backend:
    backend: Backend = getattr(importlib.import_module(f".{name}", __package__), f"{name.capitalize()}Backend")()
    return backend
