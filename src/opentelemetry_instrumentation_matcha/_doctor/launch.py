"""Starts an empty job under opentelemetry-instrument, to see whether matcha really loads."""

from __future__ import annotations

import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .findings import Finding, problem
from .installation import reinstall
from .redaction import redacted

_DEADLINE_S = 60.0  # imports from a cold network file system are this slow
_LAUNCHER = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"  # all that its script does
_JOB = """
import os, sys
from opentelemetry import trace
ours = sys.modules.get("opentelemetry_instrumentation_matcha._runtime.instrumentor")
if ours and ours.MatchaInstrumentor().is_instrumented_by_opentelemetry:
    print("\\nmatcha-loaded", type(trace.get_tracer_provider()).__name__, flush=True)
os._exit(0)
"""
# The trial must reach no network, read no device, and leave a real job's run and run file alone.
_WITHHELD = (
    "OTEL_PYTHON_MATCHA_",
    "MATCHA_",
    "_MATCHA_",
    "OTEL_EXPORTER_",
    "OTEL_CONFIG_FILE",
    "OTEL_EXPERIMENTAL_CONFIG_FILE",
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS",
)
_IMPOSED = {
    "OTEL_TRACES_EXPORTER": "none",
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_LOGS_EXPORTER": "none",
    "OTEL_PYTHON_MATCHA_BACKEND": "simulated",
}


class Launch(NamedTuple):
    failure: str | None


def attempt(environ: Mapping[str, str]) -> Launch:
    kept = {name: value for name, value in environ.items() if not name.startswith(_WITHHELD)}
    try:
        job = subprocess.run(
            [sys.executable, "-c", _LAUNCHER, sys.executable, "-c", _JOB],
            env=kept | _IMPOSED | {"OTEL_PYTHON_MATCHA_RUN_ID": f"doctor-{uuid.uuid4().hex}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_DEADLINE_S,
        )
    except subprocess.TimeoutExpired:
        return Launch(f"an empty job did not end within {_DEADLINE_S:g} s")
    except OSError as error:
        return Launch(f"Python cannot be started: {error}")
    failure = _failure(job)
    return Launch(failure and redacted(failure, environ))


def _failure(job: subprocess.CompletedProcess[str]) -> str | None:
    complaints = [line for line in job.stderr.splitlines() if line.strip()]
    if "matcha-loaded" not in job.stdout:
        return complaints[-1] if complaints else f"it was passed over in silence (exit status {job.returncode})"
    if "matcha-loaded ProxyTracerProvider" in job.stdout:
        return "nothing set up the SDK"
    return next((line for line in complaints if "matcha: failed" in line), None)  # we contain our own exceptions


def check(launch: Launch) -> Iterator[Finding]:
    if launch.failure:
        yield problem(
            "launch-failed",
            f"opentelemetry-instrument does not start matcha: {launch.failure.rstrip('.')}.",
            "`OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none opentelemetry-instrument python -c pass` shows "
            f"the whole error. Correct any OTEL_* variable that it names, or else the packages. {reinstall()}",
        )
