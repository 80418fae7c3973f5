"""The two things that profiling needs of the process and that Python does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections import deque
from collections.abc import Callable

from ..._meter.sensor import drain

_waiting: deque[Callable[[], object]] = deque(maxlen=1)
_is_child_of_profiled = False


def call_on_main_thread(function: Callable[[], object]) -> None:
    """Between two of its bytecodes, as a signal's handler would be. It must raise nothing of its own."""
    _waiting.append(function)
    with contextlib.suppress(AttributeError):  # not CPython
        python = ctypes.pythonapi
        python.Py_AddPendingCall(
            python.PyObject_IsTrue, ctypes.py_object(_pending_call("torch._dynamo" in sys.modules))
        )


@functools.cache  # which also keeps it alive
def _pending_call(has_dynamo: bool) -> object:
    """Testing its truth makes the call. A ctypes callback would swallow a Ctrl-C, or the exit of a SIGTERM handler."""

    def call() -> bool:
        for function in drain(_waiting):
            function()
        return False

    # It may interrupt a compiled function, where Dynamo would trace it.
    hidden = sys.modules["torch._dynamo"].disable(call) if has_dynamo else call
    return type("PendingCall", (), {"__bool__": staticmethod(hidden)})()


@functools.cache
def let_children_exit() -> None:
    """Once Kineto has run, a forked child hangs in `exit()`: a C++ destructor waits for a thread that it lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_skip_destructors)


def is_child_of_profiled() -> bool:
    return _is_child_of_profiled


def _skip_destructors() -> None:
    """These run after Python's own ending, the last first. `on_exit` passes the status on."""
    global _is_child_of_profiled
    _is_child_of_profiled = True
    with contextlib.suppress(AttributeError, OSError):  # not glibc, the only C library of CUDA's and ROCm's
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)
