"""What is installed, judged from metadata alone."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from .._hints import OURS, pip
from .findings import Finding, advice, problem
from .versions import installed, requirements, satisfies

_ESSENTIAL = ("opentelemetry-api", "opentelemetry-sdk", "opentelemetry-instrumentation")
_SHOWN = (OURS, *_ESSENTIAL, "opentelemetry-distro", "opentelemetry-exporter-otlp")
_LAUNCHER = "opentelemetry-instrument"


def versions() -> dict[str, str | None]:
    return {name: installed(name) for name in _SHOWN}


def reinstall() -> str:
    """With our bounds spelt out, since pip otherwise keeps, or backtracks to, a release that does not start."""
    wanted = [name + specifier for name, specifier in requirements(OURS)]
    return f"Run `{pip('install', '--upgrade', *wanted)}`." if wanted else _reinstall_ours()


def _reinstall_ours() -> str:
    flags = ("--force-reinstall", "--no-deps") if installed(OURS) else ()
    return f"Run `{pip('install', *flags, '.')}` in a clone of matcha, or with its git URL for the dot."


def check(environ: Mapping[str, str]) -> Iterator[Finding]:
    yield from _check_versions()
    yield from _check_entry_points(environ)
    yield from _check_launcher(environ)
    yield from _check_sitecustomize()
    if installed("usematcha"):
        yield advice(
            "usematcha-installed",
            "usematcha is installed too. Both provide the `matcha` command, and the last to be installed has it.",
            f"Run `{pip('uninstall', 'usematcha')}`, which takes the command with it. {_reinstall_ours()}",
        )


def _check_versions() -> Iterator[Finding]:
    if missing := [name for name in _ESSENTIAL if not installed(name)]:
        yield problem("package-missing", f"Not installed: {', '.join(missing)}.", reinstall())
    if unmet := _unmet(OURS):
        yield problem("package-version", f"{'; '.join(unmet)}.", reinstall())
        return
    names = {name for dist in metadata.distributions() if (name := dist.name or "").startswith("opentelemetry")}
    # Such a mix often works, and the trial launch shows when it does not.
    if conflicts := [conflict for name in sorted(names) for conflict in _unmet(name)]:
        more = f", and `pip check` lists {len(conflicts) - 1} more" if conflicts[1:] else ""
        yield advice("package-conflict", f"{conflicts[0]}{more}.", reinstall())


def _unmet(dependant: str) -> list[str]:
    return [
        f"{dependant} needs {name}{specifier}, but {version} is installed"
        for name, specifier in requirements(dependant)
        if (version := installed(name)) and not satisfies(version, specifier)
    ]


def _check_entry_points(environ: Mapping[str, str]) -> Iterator[Finding]:
    if "matcha" not in metadata.entry_points(group="opentelemetry_instrumentor").names:
        yield problem(
            "entry-point-missing",
            f"The `matcha` instrumentor is not registered, so {_LAUNCHER} would not load it.",
            f"{_reinstall_ours()} A copy on PYTHONPATH is not enough.",
        )
    has_ours = "matcha" in metadata.entry_points(group="opentelemetry_pre_instrument").names
    for kind in ("distro", "configurator"):
        variable = f"OTEL_PYTHON_{kind.upper()}"
        names = metadata.entry_points(group=f"opentelemetry_{kind}").names | ({kind} if has_ours else set())
        if not names:
            yield problem(
                "distro-missing",
                f"Neither matcha's distro nor another is registered, so {_LAUNCHER} would export nothing.",
                _reinstall_ours(),
            )
        elif variable in environ and environ[variable] not in names:
            yield problem(
                "distro-missing",
                f"{variable}={environ[variable]!r} names no installed {kind}, so {_LAUNCHER} would go without one.",
                f"Unset {variable}, or set it to {' or '.join(sorted(names))}.",
            )


def _check_launcher(environ: Mapping[str, str]) -> Iterator[Finding]:
    if not (on_path := shutil.which(_LAUNCHER, path=environ.get("PATH"))):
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
