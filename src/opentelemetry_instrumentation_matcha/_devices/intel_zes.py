"""Declares the part of Level Zero's zes_api.h that `intel` calls, and loads the library."""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_char, c_double, c_int32, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar, TypeVar

from .base import DeviceError, LostError, UnsupportedError

TYPE_GPU = 1
FLAG_INTEGRATED = 1
DOMAIN_UNKNOWN, DOMAIN_CARD, DOMAIN_PACKAGE = 0, 1, 2
TEMPERATURE_GPU = 1
MEMORY_DEGRADED = 2  # higher values are worse

_ERRORS: dict[int, tuple[type[DeviceError], str]] = {
    0x70000001: (LostError, "the device is lost"),
    0x70000006: (LostError, "the device needs a reset"),
    0x70010000: (UnsupportedError, "permission is denied; the card's telemetry files are usually root's"),
    0x70020000: (UnsupportedError, "something that the driver depends on is missing"),
    0x78000001: (UnsupportedError, "no Level Zero driver found a GPU; install libze-intel-gpu1 and allow /dev/dri"),
    0x78000002: (UnsupportedError, "the driver's version does not suit the loader"),
    0x78000003: (UnsupportedError, "the driver does not support it"),
}


class Tagged(ctypes.Structure):
    """The head of every extensible structure."""

    _fields_: ClassVar[Any] = (("stype", c_uint32), ("pNext", c_void_p))
    STYPE: int

    def __init__(self, extension: Tagged | None = None) -> None:
        super().__init__(stype=self.STYPE, pNext=None if extension is None else ctypes.addressof(extension))
        self._extension = extension  # the driver writes to it, so it must live as long as we do


class _CoreProperties(Tagged):
    """Mirrors ze_device_properties_t."""

    STYPE = 0x3
    _fields_ = (
        ("type", c_uint32),
        ("vendorId", c_uint32),
        ("deviceId", c_uint32),
        ("flags", c_uint32),
        ("subdeviceId", c_uint32),
        ("coreClockRate", c_uint32),
        ("maxMemAllocSize", c_uint64),
        ("limitsAndTopology", c_uint32 * 7),
        ("timerResolution", c_uint64),
        ("timestampValidBits", c_uint32 * 2),
        ("uuid", c_uint8 * 16),
        ("name", c_char * 256),
    )


class DeviceProperties(Tagged):
    """Mirrors zes_device_properties_t."""

    STYPE = 0x1
    _fields_ = (
        ("core", _CoreProperties),
        ("numSubdevices", c_uint32),
        ("serialNumber", c_char * 64),
        ("boardNumber", c_char * 64),
        ("brandName", c_char * 64),
        ("modelName", c_char * 64),
        ("vendorName", c_char * 64),
        ("driverVersion", c_char * 64),
    )

    def __init__(self, extension: Tagged | None = None) -> None:
        super().__init__(extension)
        self.core = _CoreProperties()


class DeviceExtProperties(Tagged):
    """Mirrors zes_device_ext_properties_t."""

    STYPE = 0x2D
    _fields_ = (("uuid", c_uint8 * 16), ("type", c_uint32), ("flags", c_uint32))


class PciProperties(Tagged):
    """Mirrors zes_pci_properties_t."""

    STYPE = 0x2
    _fields_ = (
        ("address", c_uint32 * 4),  # domain, bus, device, function
        ("maxGenerationAndWidth", c_int32 * 2),
        ("maxBandwidth", c_int64),
        ("haveCounters", c_uint8 * 3),
    )


class PowerProperties(Tagged):
    """Mirrors zes_power_properties_t."""

    STYPE = 0xD
    _fields_ = (
        ("onSubdevice", c_uint8),
        ("subdeviceId", c_uint32),
        ("canControl", c_uint8),
        ("isEnergyThresholdSupported", c_uint8),
        ("limits", c_int32 * 3),
    )


class PowerExtProperties(Tagged):
    """Mirrors zes_power_ext_properties_t."""

    STYPE = 0x28
    _fields_ = (("domain", c_uint32), ("defaultLimit", c_void_p))


class EnergyCounter(ctypes.Structure):
    """Mirrors zes_power_energy_counter_t."""

    _fields_ = (("energy", c_uint64), ("timestamp", c_uint64))


class MemoryState(Tagged):
    """Mirrors zes_mem_state_t."""

    STYPE = 0x1E
    _fields_ = (("health", c_uint32), ("free", c_uint64), ("size", c_uint64))


class TemperatureProperties(Tagged):
    """Mirrors zes_temp_properties_t."""

    STYPE = 0x14
    _fields_ = (
        ("type", c_uint32),
        ("onSubdevice", c_uint8),
        ("subdeviceId", c_uint32),
        ("maxTemperature", c_double),
        ("supportedThresholds", c_uint8 * 3),
    )


_Out = TypeVar("_Out", bound="ctypes.Structure | c_double")


class Library:
    """Level Zero's loader, with its errors turned into ours. Its calls release the GIL."""

    def __init__(self, path: str | None) -> None:
        path = path or ("ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1")
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise UnsupportedError(f"the Level Zero loader (the package libze1) cannot be loaded: {error}") from error

    def call(self, function: str, *args: Any) -> None:
        """Call a function, and raise DeviceError if it fails."""
        if not hasattr(self._library, function):
            raise UnsupportedError(f"this Level Zero loader is too old to have {function}")
        if code := getattr(self._library, function)(*args):
            kind, reason = _ERRORS.get(code, (DeviceError, f"error {code:#x}"))
            raise kind(f"{function} failed: {reason}")

    def fill(self, function: str, handle: c_void_p, out: _Out) -> _Out:
        """Have a function fill in a structure for a handle, and return that structure."""
        self.call(function, handle, ctypes.byref(out))
        return out

    def handles(self, function: str, *parent: c_void_p) -> list[c_void_p]:
        """List the handles that one of the enumerating functions gives."""
        count = c_uint32()
        self.call(function, *parent, ctypes.byref(count), None)
        if not count.value:
            return []
        handles = (c_void_p * count.value)()
        self.call(function, *parent, ctypes.byref(count), handles)
        return [c_void_p(handle) for handle in handles[: count.value]]
