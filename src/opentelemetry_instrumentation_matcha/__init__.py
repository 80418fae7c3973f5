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
    from ._runtime.benchmark import BenchmarkResult, benchmark
    from ._runtime.instrumentor import MatchaInstrumentor
    from ._runtime.session.api import Session, session
    from ._runtime.session.recording import record
    from ._runtime.session.results import GpuStats, SessionResult, StepResult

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
_HOMES = {"MatchaInstrumentor": "instrumentor", "BenchmarkResult": "benchmark", "benchmark": "benchmark"}


def __getattr__(name: str) -> object:
    """Everything is loaded on first use, so that importing the package costs nothing."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "callbacks":
        return importlib.import_module(".callbacks", __name__)
    home = importlib.import_module(f"._runtime.{_HOMES.get(name, 'session')}", __name__)
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
