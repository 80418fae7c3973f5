"""Sets up the SDK under ``opentelemetry-instrument``, as opentelemetry-distro would, unless another package does.

That package is not a dependency because it pins opentelemetry-instrumentation, and pip searches without end when
only one of the two has a new release. Its names, ``distro`` and ``configurator``, select these when it is absent.
"""

from __future__ import annotations

import functools
import os

from opentelemetry import trace
from opentelemetry.instrumentation.distro import BaseDistro

from .. import _sdk_internals
from .._job.resource import scheduler_attributes
from .._log import warn_once

_DEFAULTS = {
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_METRICS_EXPORTER": "otlp",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
}


class _Distro(BaseDistro):
    """Exports every signal over OTLP unless the variables say otherwise."""

    def _configure(self, **kwargs: object) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        configure_sdk()  # now, because other packages' hooks may come before ours and expect an SDK


def distro() -> BaseDistro | None:
    """Return ours, or None if there is another. The loader takes the first that it finds, but passes over None."""
    return None if _others("distro") else _Distro()  # type: ignore[no-untyped-call]


@functools.cache
def configure_sdk() -> None:
    """Set up the SDK once. This is also a hook for when the distro is not ours; a configurator would race others."""
    if _others("configurator") or (_others("distro") and _has_provider()):
        return
    if (wanted := os.environ.get("OTEL_PYTHON_CONFIGURATOR", "configurator")) != "configurator":
        warn_once("configurator", f"OTEL_PYTHON_CONFIGURATOR={wanted!r} is not installed, so nothing is exported")
        return
    from opentelemetry.instrumentation.version import __version__

    _sdk_internals.configure_sdk(__version__, scheduler_attributes())


def _others(kind: str) -> bool:
    """Say whether the loader would take another package's distro or configurator."""
    wanted = os.environ.get(f"OTEL_PYTHON_{kind.upper()}")
    offered = _sdk_internals.loader_entry_points(f"opentelemetry_{kind}")
    return any(entry.module != __name__ and wanted in (None, entry.name) for entry in offered)


def _has_provider() -> bool:
    """Some distros have no configurator, and set up the SDK themselves."""
    # With that variable, asking for the provider would install one that has no exporter.
    return "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )
