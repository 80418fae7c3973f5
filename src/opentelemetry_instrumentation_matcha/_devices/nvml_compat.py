"""Stands in for the functions that the oldest `pynvml` packages lack or get wrong.

pynvml and nvidia-ml-py3 install a module of the same name as nvidia-ml-py's, so whichever came last is the one that is
imported. Up to version 8 they have no fields and no MIG, and they lack the energy counter or cut it to 32 bits.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any


class _Field(ctypes.Structure):
    """nvmlFieldValue_t, with the members that we do not read as padding."""

    _fields_ = (
        ("fieldId", ctypes.c_uint),
        ("_before", ctypes.c_uint * 6),
        ("nvmlReturn", ctypes.c_uint),
        ("_value", ctypes.c_uint64),
    )


_RESULTS: dict[str, tuple[Any, ...]] = {
    "nvmlDeviceGetTotalEnergyConsumption": (ctypes.c_uint64,),
    "nvmlDeviceGetMigMode": (ctypes.c_uint, ctypes.c_uint),
    "nvmlDeviceGetMaxMigDeviceCount": (ctypes.c_uint,),
    "nvmlDeviceGetMigDeviceHandleByIndex": (ctypes.POINTER(ctypes.c_char),),
}
_FIELDS = "nvmlDeviceGetFieldValues"


def replacement(pynvml: Any, name: str) -> Callable[..., Any] | None:
    """Return a function that does what nvidia-ml-py's does, if the package is too old to be asked for it."""
    look_up = getattr(pynvml, "_nvmlGetFunctionPointer", None) or getattr(pynvml, "get_func_pointer", None)
    if not look_up or hasattr(pynvml, _FIELDS) or name not in (*_RESULTS, _FIELDS):
        return None

    def call(*arguments: object) -> None:
        if status := look_up(name)(*arguments):
            raise pynvml.NVMLError(status)

    def get_fields(handle: object, ids: Sequence[int]) -> Any:
        call(handle, len(ids), fields := (_Field * len(ids))(*map(_Field, ids)))
        return fields

    def get(*arguments: object) -> Any:
        results = [kind() for kind in _RESULTS[name]]
        call(*arguments, *map(ctypes.byref, results))
        values = [getattr(result, "value", result) for result in results]  # a handle stays a pointer
        return values if values[1:] else values[0]

    return get_fields if name == _FIELDS else get
