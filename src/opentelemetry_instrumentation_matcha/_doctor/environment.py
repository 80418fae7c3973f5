"""Checks whether opentelemetry-instrument would start matcha, with the packages and variables that are here.

The packages are judged from their metadata alone. A trial launch then catches whatever no check knows about.
"""

from __future__ import annotations

import difflib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from .. import environment_variables
from .._hints import OURS, pip
from .._log import captured_warnings
from .._runtime.settings import read_settings
from .._upload.exporters import sdk_is_disabled
from .base import Finding, advice, problem, without_secrets

_ESSENTIAL_PACKAGES = ("opentelemetry-api", "opentelemetry-sdk", "opentelemetry-instrumentation")
_LISTED_PACKAGES = (OURS, *_ESSENTIAL_PACKAGES, "opentelemetry-distro", "opentelemetry-exporter-otlp")
_LAUNCHER = "opentelemetry-instrument"

_PREFIX = "OTEL_PYTHON_MATCHA_"
_SETTINGS = [name.removeprefix(_PREFIX) for name in vars(environment_variables) if name.startswith(_PREFIX)]
_KNOWN_VARIABLES = {*(_PREFIX + name for name in _SETTINGS), "MATCHA_BACKEND", "MATCHA_RUN_ID"}
_MEANT_FOR_US = re.compile(r"(OTEL_\w*?)?MATCHA_(\w+)", re.IGNORECASE)

_LAUNCH_TIMEOUT_S = 60.0  # imports from a cold network file system are this slow
_LAUNCHER_SCRIPT = "from opentelemetry.instrumentation.auto_instrumentation import run; run()"
_TRIAL_JOB = """
import os, sys
from opentelemetry import trace
ours = sys.modules.get("opentelemetry_instrumentation_matcha")
if ours and ours.MatchaInstrumentor().is_instrumented_by_opentelemetry:
    print("\\nmatcha-loaded", type(trace.get_tracer_provider()).__name__, flush=True)
os._exit(0)
"""
# The trial must reach no network, read no device, and leave a real job's run and run file alone.
_WITHHELD_FROM_TRIAL = (
    _PREFIX,
    "MATCHA_",
    "_MATCHA_",
    "OTEL_EXPORTER_",
    "OTEL_CONFIG_FILE",
    "OTEL_EXPERIMENTAL_CONFIG_FILE",
    "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS",
)
_SET_FOR_TRIAL = {
    "OTEL_TRACES_EXPORTER": "none",
    "OTEL_METRICS_EXPORTER": "none",
    "OTEL_LOGS_EXPORTER": "none",
    "OTEL_PYTHON_MATCHA_BACKEND": "simulated",
}


def versions() -> dict[str, str | None]:
    """Look up the versions of the packages that a bug report needs."""
    return {name: _installed(name) for name in _LISTED_PACKAGES}


def try_launch(environ: Mapping[str, str]) -> str | None:
    """Start an empty job under opentelemetry-instrument, and return why matcha did not load, if it did not."""
    kept = {name: value for name, value in environ.items() if not name.startswith(_WITHHELD_FROM_TRIAL)}
    try:
        job = subprocess.run(
            [sys.executable, "-c", _LAUNCHER_SCRIPT, sys.executable, "-c", _TRIAL_JOB],
            env=kept | _SET_FOR_TRIAL | {"OTEL_PYTHON_MATCHA_RUN_ID": f"doctor-{uuid.uuid4().hex}"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LAUNCH_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        return f"an empty job did not end within {_LAUNCH_TIMEOUT_S:g} s"
    except OSError as error:
        return f"Python cannot be started: {error}"
    failure = _why_not_loaded(job)
    return failure and without_secrets(failure)


def _why_not_loaded(job: subprocess.CompletedProcess[str]) -> str | None:
    errors = [line for line in job.stderr.splitlines() if line.strip()]
    if "matcha-loaded" not in job.stdout:
        return errors[-1] if errors else f"it was passed over in silence (exit status {job.returncode})"
    if "matcha-loaded ProxyTracerProvider" in job.stdout:
        return "nothing set up the SDK"
    return next((line for line in errors if "matcha: failed" in line), None)  # we contain our own exceptions


def check_startup(launch_failure: str | None) -> list[Finding]:
    """Say what would keep matcha from starting. A failed trial launch is a finding only if nothing else explains it."""
    findings = [
        *_check_versions(),
        *_check_entry_points(),
        *_check_launcher(),
        *_check_sitecustomize(),
        *_check_usematcha(),
        *_check_switches(),
    ]
    if launch_failure and not any(finding.is_problem for finding in findings):
        remedy = (
            f"`OTEL_TRACES_EXPORTER=none OTEL_METRICS_EXPORTER=none {_LAUNCHER} python -c pass` shows the whole "
            f"error. Correct any OTEL_* variable that it names, or else the packages. {_upgrade_dependencies()}"
        )
        message = f"{_LAUNCHER} does not start matcha: {launch_failure.rstrip('.')}."
        findings.append(problem("launch-failed", message, remedy))
    return findings


def check_settings() -> Iterator[Finding]:
    """Say which of matcha's variables would be ignored, for a bad value or a misspelt name."""
    for variable, value in sorted(os.environ.items()):
        if variable in _KNOWN_VARIABLES:
            with captured_warnings() as warnings:
                read_settings({}, {variable: value})
            for warning in warnings:
                yield advice("setting-invalid", f"{warning}.", f"Correct or unset {variable}.")
        elif match := _MEANT_FOR_US.fullmatch(variable):
            guesses = difflib.get_close_matches(match[2].upper(), _SETTINGS, n=1, cutoff=0.7)
            if guesses or match[1]:  # any other MATCHA_* may well be another program's
                remedy = f"Rename it to {_PREFIX}{guesses[0]}." if guesses else f"Use one of {', '.join(_SETTINGS)}."
                yield advice("setting-unknown", f"{variable} is not a setting, so it is ignored.", remedy)


def _check_versions() -> Iterator[Finding]:
    if missing := [name for name in _ESSENTIAL_PACKAGES if not _installed(name)]:
        yield problem("package-missing", f"Not installed: {', '.join(missing)}.", _upgrade_dependencies())
    if unmet := _unmet_requirements(OURS):
        yield problem("package-version", f"{'; '.join(unmet)}.", _upgrade_dependencies())
        return
    names = {name for dist in metadata.distributions() if (name := dist.name or "").startswith("opentelemetry")}
    # Such a mix often works, and the trial launch shows when it does not.
    if conflicts := [conflict for name in sorted(names) for conflict in _unmet_requirements(name)]:
        more = f", and `pip check` lists {len(conflicts) - 1} more" if conflicts[1:] else ""
        yield advice("package-conflict", f"{conflicts[0]}{more}.", _upgrade_dependencies())


def _check_entry_points() -> Iterator[Finding]:
    if "matcha" not in metadata.entry_points(group="opentelemetry_instrumentor").names:
        yield problem(
            "entry-point-missing",
            f"The `matcha` instrumentor is not registered, so {_LAUNCHER} would not load it.",
            f"{_reinstall_matcha()} A copy on PYTHONPATH is not enough.",
        )
    has_ours = "matcha" in metadata.entry_points(group="opentelemetry_pre_instrument").names
    for kind in ("distro", "configurator"):
        variable = f"OTEL_PYTHON_{kind.upper()}"
        names = metadata.entry_points(group=f"opentelemetry_{kind}").names | ({kind} if has_ours else set())
        if not names:
            yield problem(
                "distro-missing",
                f"Neither matcha's distro nor another is registered, so {_LAUNCHER} would export nothing.",
                _reinstall_matcha(),
            )
        elif (chosen := os.environ.get(variable)) is not None and chosen not in names:
            yield problem(
                "distro-missing",
                f"{variable}={chosen!r} names no installed {kind}, so {_LAUNCHER} would go without one.",
                f"Unset {variable}, or set it to {' or '.join(sorted(names))}.",
            )


def _check_launcher() -> Iterator[Finding]:
    if not (on_path := shutil.which(_LAUNCHER)):
        return
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    folders = [Path(sysconfig.get_path("scripts", scheme)) for scheme in schemes]
    if Path(on_path).resolve().parent not in [folder.resolve() for folder in folders]:
        yield advice(
            "foreign-launcher",
            f"The {_LAUNCHER} on PATH, {on_path}, is not this environment's. A job started with it and its "
            "`python` may not have matcha.",
            f"Activate this environment, or put {folders[0]} first on PATH.",
        )


def _check_sitecustomize() -> Iterator[Finding]:
    folders = [folder for folder in sys.path if not folder.rstrip(os.sep).endswith("auto_instrumentation")]
    spec = PathFinder.find_spec("sitecustomize", folders)
    # Debian and Homebrew keep one beside the standard library, which is not the user's to move.
    if spec and spec.origin and Path(spec.origin).parent != Path(sysconfig.get_path("stdlib")):
        yield advice(
            "sitecustomize-shadowed",
            f"{spec.origin} would not run under {_LAUNCHER}, whose own sitecustomize comes first.",
            "Move its code to a module that the job imports, or that a .pth file does.",
        )


def _check_usematcha() -> Iterator[Finding]:
    if _installed("usematcha"):
        yield advice(
            "usematcha-installed",
            "usematcha is installed too. Both provide the `matcha` command, and the last to be installed has it.",
            f"Run `{pip('uninstall', 'usematcha')}`, which takes the command with it. {_reinstall_matcha()}",
        )


def _check_switches() -> Iterator[Finding]:
    if sdk_is_disabled():
        yield problem("sdk-disabled", "OTEL_SDK_DISABLED is true, so nothing is exported.", "Unset OTEL_SDK_DISABLED.")
    variable = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
    for entry in sorted({entry.strip() for entry in os.environ.get(variable, "").split(",")} & {"matcha", "*"}):
        yield problem(
            "instrumentor-disabled",
            f"{variable} keeps {_LAUNCHER} from loading matcha.",
            f"Remove {entry!r} from {variable}.",
        )


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _requirements(package: str) -> Iterator[Requirement]:
    """Yield the OpenTelemetry packages that an installed package always needs."""
    for line in (metadata.requires(package) if _installed(package) else None) or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if requirement.name.startswith("opentelemetry") and not requirement.marker:
            yield requirement


def _unmet_requirements(package: str) -> list[str]:
    return [
        f"{package} needs {requirement}, but {version} is installed"
        for requirement in _requirements(package)
        if (version := _installed(requirement.name)) and not _satisfies(version, requirement)
    ]


def _satisfies(version: str, requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(Version(version), prereleases=True)  # contrib releases only betas
    except InvalidVersion:
        return not requirement.specifier


def _upgrade_dependencies() -> str:
    """Word a remedy with our bounds in it, or pip keeps, or backtracks to, a release that does not start."""
    wanted = [str(requirement) for requirement in _requirements(OURS)]
    return f"Run `{pip('install', '--upgrade', *wanted)}`." if wanted else _reinstall_matcha()


def _reinstall_matcha() -> str:
    flags = ("--force-reinstall", "--no-deps") if _installed(OURS) else ()
    return f"Run `{pip('install', *flags, '.')}` in a clone of matcha, or with its git URL for the dot."
