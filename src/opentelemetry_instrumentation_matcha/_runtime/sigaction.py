"""A signal's action as the kernel has it, which the `signal` module neither shows nor leaves alone."""

from __future__ import annotations

import ctypes
import functools
import os
import sys

SA_SIGINFO, SA_RESTART = 0x4, 0x10000000

IS_AVAILABLE = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64", "ppc64le")
"""Whether the system is one on which `Action` and the flags are right, with glibc or musl."""


class Action(ctypes.Structure):
    """C's `struct sigaction`. An empty one is the default action."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def sigaction(number: int, action: Action | None = None) -> Action:
    """Return a signal's action, and in the same instant replace it if another is given."""
    previous = Action()
    _libc().sigaction(number, action and ctypes.byref(action), ctypes.byref(previous))
    return previous


def address_of(function: str) -> int | None:
    """Return the address of a function of the C library, to serve as a handler."""
    return ctypes.cast(getattr(_libc(), function), ctypes.c_void_p).value


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # which keeps the GIL during a call, and so does not have to win it back
