"""Reads the GPU of an Apple Silicon Mac from IOReport's energy model, through zeus-apple-silicon."""

from __future__ import annotations

import atexit
import functools
import importlib
import os
import platform
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._hints import pip
from .base import Backend, Device, DeviceError, Identity, UnsupportedError, or_none

_IMPORTING_PID = os.getpid()
_MOST_MJ = (2**63 - 1) // 10**6  # the channel is an int64 of nanojoules

# The bindings print a leak warning if a monitor outlives the interpreter, as one that a daemon thread can reach does.
# So atexit owns the process's one monitor, and lets go of it only when every exit handler has run.
_monitors: weakref.WeakValueDictionary[object, Callable[[], Any]] = weakref.WeakValueDictionary()


class AppleBackend(Backend):
    """The one GPU of an Apple Silicon Mac."""

    name = "apple"

    def is_present(self) -> bool:
        return sys.platform == "darwin" and os.uname().machine == "arm64"

    def load(self) -> None:
        or_none(_zeus)

    def devices(self) -> Sequence[Device]:
        _refuse_in_fork()
        if any(_sysctl("kern.hv_vmm_present")):  # the library would crash on the missing group of channels
            raise UnsupportedError("macOS reports no energy inside a virtual machine")
        sample = _open_monitor(_zeus())
        if _gpu_mj(sample) is None:
            raise UnsupportedError("IOReport lists no GPU Energy channel; a newer zeus-apple-silicon may know this Mac")
        return [AppleDevice(weakref.ref(sample))]


class AppleDevice(Device):
    """The GPU's channel of IOReport. It holds the monitor weakly."""

    can_draw_nothing = True  # the counter stands still while the GPU is powered down
    counter_age_s = 0.01
    counter_interval_s = 0.25  # a sample holds the GIL for about 3.5 ms, so this takes 1.4% of it

    def __init__(self, sample: Callable[[], Callable[[], Any] | None]) -> None:
        self._sample = sample

    def identify(self) -> Identity:
        chip = _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode(errors="replace")
        # Many Macs have one name, and a Mac's name changes with its network.
        host = _sysctl("kern.bootsessionuuid").hex() or platform.node()
        return Identity(
            uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, host)}",
            index=0,
            model=f"{chip or 'Apple Silicon'} GPU",
            vendor="Apple",
            backend=AppleBackend.name,
        )

    def read_energy_j(self) -> float:
        _refuse_in_fork()
        if (sample := self._sample()) is None:
            raise DeviceError("the interpreter is exiting")
        millijoules = _gpu_mj(sample)
        if millijoules is None or not 0 <= millijoules < _MOST_MJ:
            raise DeviceError(f"IOReport gave no valid GPU energy ({millijoules})")
        return millijoules / 1e3


def _zeus() -> Any:
    try:
        return importlib.import_module("zeus_apple_silicon")
    except Exception as error:
        raise UnsupportedError(
            f"zeus-apple-silicon cannot be imported ({error}); on an Apple Silicon Mac, with an arm64 Python, "
            f"run `{pip('install', 'zeus-apple-silicon')}`"
        ) from error


def _open_monitor(zeus: Any) -> Callable[[], Any]:
    """Return the function that takes a sample of every channel."""
    try:
        monitor_class = zeus.AppleEnergyMonitor
        if (sample := _monitors.get(monitor_class)) is None:
            sample = _monitors[monitor_class] = functools.partial(monitor_class().get_cumulative_energy)
            atexit.register(id, sample)
    except Exception as error:
        raise UnsupportedError(f"IOReport cannot be opened: {error}") from error
    return sample


def _gpu_mj(sample: Callable[[], Any]) -> int | None:
    try:
        millijoules: int | None = sample().gpu_mj
    except ValueError as error:  # some channel has a unit that the library does not know
        raise UnsupportedError(f"zeus-apple-silicon cannot read this Mac ({error}); try a newer release") from error
    except Exception as error:
        raise DeviceError(f"IOReport: {error}") from error
    return millijoules


def _refuse_in_fork() -> None:
    """Refuse in a forked child, where Mach ports are dead and the library crashes on a failed sample."""
    if os.getpid() != _IMPORTING_PID:
        raise UnsupportedError("IOReport is unsafe in a forked process; use the 'spawn' start method")


def _sysctl(name: str) -> bytes:
    """Read a value of the kernel's. It is empty where the system has no such value."""
    try:
        ctypes = importlib.import_module("ctypes")
        sysctlbyname = ctypes.CDLL(None).sysctlbyname
    except (ImportError, AttributeError, OSError, TypeError):
        return b""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else bytes(value.raw[: size.value])
