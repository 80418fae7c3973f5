"""The instrumentor, which is how `opentelemetry-instrument` starts us."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

from .._log import Contained, warn_once
from .exit import last_exports
from .runtime import Runtime, shared_runtime


class MatchaInstrumentor(BaseInstrumentor):
    """Puts GPU energy on spans and metrics. ``opentelemetry-instrument`` calls it for you.

    ``instrument()`` takes ``tracer_provider`` and ``meter_provider``, and each setting of
    :mod:`~opentelemetry_instrumentation_matcha.environment_variables` in lower case. Without providers it uses the
    global ones, even if they are installed later. It never raises. ``uninstrument()`` ends the run and removes
    every hook and thread.

    Example::

        MatchaInstrumentor().instrument(labels={"config": "baseline"})
    """

    _runtime: Runtime | None = None  # on the class, because this is a singleton whose __init__ runs on each call

    def instrumentation_dependencies(self) -> Collection[str]:
        return []  # the GPU metrics need no framework

    def _instrument(self, **kwargs: Any) -> None:
        with Contained("starting"):
            self._runtime, is_new = shared_runtime.acquire(kwargs)
            self._runtime.watch_for_steps()
            if kwargs and not is_new:
                warn_once("late instrument", "a session began this run, so the arguments of instrument() are ignored")

    def _uninstrument(self, **kwargs: Any) -> None:
        runtime, self._runtime = self._runtime, None
        with Contained("stopping"):
            if runtime:
                runtime.stop_watching()
                shared_runtime.release(runtime)
                if not shared_runtime.current():
                    last_exports.remove()
