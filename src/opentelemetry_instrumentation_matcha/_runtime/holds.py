"""The one runtime that the instrumentor, sessions and callbacks share. The first starts it, and the last stops it."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any

from .runtime import Runtime

_lock = threading.RLock()
_holds: Counter[Runtime] = Counter()


def current() -> Runtime | None:
    return next((runtime for runtime in list(_holds) if not runtime.recorder.meter.closed), None)


def hold(keywords: Mapping[str, Any], *, for_host: bool = False) -> tuple[Runtime, bool]:
    """The runtime, and whether it is new. Only a new one takes the keywords of `instrument()`."""
    with _lock:
        if runtime := current():
            _holds[runtime] += 1
            return runtime, False
        settings = dict(keywords)
        providers = settings.pop("tracer_provider", None), settings.pop("meter_provider", None)
        clock, backends = settings.pop("_simulation", (None, None))
        runtime = Runtime.inside_job(settings, clock, backends, for_host=for_host)
        _holds[runtime] = 1
        runtime.start(*providers)
        return runtime, True


def is_last(runtime: Runtime) -> bool:
    return _holds[runtime] == 1


def release(runtime: Runtime) -> None:
    with _lock:
        _holds[runtime] -= 1
        if _holds[runtime] <= 0:
            del _holds[runtime]
            runtime.stop()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
