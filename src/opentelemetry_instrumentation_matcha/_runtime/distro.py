"""Sets up the SDK under ``opentelemetry-instrument``, as opentelemetry-distro would, unless another package does.

That package is not a dependency because it pins opentelemetry-instrumentation, and pip searches without end when
only one of the two has a new release. Its names, ``distro`` and ``configurator``, select these when it is absent.
"""

from __future__ import annotations

import functools
import os

from opentelemetry import trace
from opentelemetry.instrumentation.distro import BaseDistro
from opentelemetry.util._importlib_metadata import entry_points  # the loader's own list, which it has already read

from .._log import warn_once

_DEFAULTS = {
    "OTEL_TRACES_EXPORTER": "otlp",
    "OTEL_METRICS_EXPORTER": "otlp",
    "OTEL_LOGS_EXPORTER": "otlp",
    "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
}


class _Distro(BaseDistro):
    def _configure(self, **kwargs: object) -> None:
        for name, value in _DEFAULTS.items():
            os.environ.setdefault(name, value)
        configure_sdk()  # now, because other packages' hooks may come before ours and expect an SDK


def distro() -> BaseDistro | None:
    """The loader takes the first distro in the order of the file system, but passes over None in silence."""
    return None if _others("distro") else _Distro()  # type: ignore[no-untyped-call]


@functools.cache
def configure_sdk() -> None:
    """Also a hook, for when the distro is not ours. As a configurator it would race others, with a warning."""
    if _others("configurator") or (_others("distro") and _has_provider()):
        return
    if (wanted := os.environ.get("OTEL_PYTHON_CONFIGURATOR", "configurator")) != "configurator":
        warn_once("configurator", f"OTEL_PYTHON_CONFIGURATOR={wanted!r} is not installed, so nothing is exported")
        return
    from opentelemetry.instrumentation.version import __version__
    from opentelemetry.sdk._configuration import _OTelSDKConfigurator  # which the SDK offers to distros

    _OTelSDKConfigurator().configure(auto_instrumentation_version=__version__)  # type: ignore[no-untyped-call]


def _others(kind: str) -> bool:
    """Whether the loader would take another package's distro or configurator."""
    wanted = os.environ.get(f"OTEL_PYTHON_{kind.upper()}")
    offered = entry_points(group=f"opentelemetry_{kind}")
    return any(entry.module != __name__ and wanted in (None, entry.name) for entry in offered)


def _has_provider() -> bool:
    """Some distros have no configurator, and set up the SDK themselves."""
    # With that variable, asking for the provider would install one that has no exporter.
    return "OTEL_PYTHON_TRACER_PROVIDER" not in os.environ and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider
    )
