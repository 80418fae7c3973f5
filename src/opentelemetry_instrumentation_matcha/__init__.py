"""GPU energy observability for AI training, native to OpenTelemetry.

Run a job under ``opentelemetry-instrument``, or call ``MatchaInstrumentor().instrument()`` in it. Its steps and spans
then carry their energy in joules, and each GPU reports ``hw.energy``. To have the figures in Python, use `session`.
"""

from __future__ import annotations

import importlib

from ._version import __version__

TYPE_CHECKING = False  # importing typing would be most of this package's import time
if TYPE_CHECKING:
    from . import callbacks
    from ._outputs.results import GpuStats, SessionResult, StepResult
    from ._runtime.benchmark import BenchmarkResult, benchmark
    from ._runtime.instrumentor import MatchaInstrumentor
    from ._runtime.session import Session, record, session

__all__ = [
    "BenchmarkResult",
    "GpuStats",
    "MatchaInstrumentor",
    "Session",
    "SessionResult",
    "StepResult",
    "__version__",
    "benchmark",
    "callbacks",
    "record",
    "session",
]
_HOMES = {
    "._outputs.results": ("GpuStats", "SessionResult", "StepResult"),
    "._runtime.benchmark": ("BenchmarkResult", "benchmark"),
    "._runtime.instrumentor": ("MatchaInstrumentor",),
    "._runtime.session": ("Session", "record", "session"),
}


def __getattr__(name: str) -> object:
    """Everything is loaded on first use, so that importing the package costs nothing."""
    if name == "callbacks":
        return importlib.import_module(".callbacks", __name__)
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(home, __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
