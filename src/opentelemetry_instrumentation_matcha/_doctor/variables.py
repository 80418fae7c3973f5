"""Variables that switch matcha off, or that it would ignore."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Mapping

from .. import environment_variables
from .._runtime.settings import read_settings
from .findings import Finding, advice, overheard, problem

_PREFIX = "OTEL_PYTHON_MATCHA_"
_SETTINGS = [name.removeprefix(_PREFIX) for name in vars(environment_variables) if name.startswith(_PREFIX)]
_KNOWN = {*(_PREFIX + name for name in _SETTINGS), "MATCHA_BACKEND", "MATCHA_RUN_ID"}
_MEANT_FOR_US = re.compile(r"(OTEL_\w*?)?MATCHA_(\w+)", re.IGNORECASE)


def sdk_is_disabled(environ: Mapping[str, str]) -> bool:
    return environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


def check_switches(environ: Mapping[str, str]) -> Iterator[Finding]:
    if sdk_is_disabled(environ):
        yield problem("sdk-disabled", "OTEL_SDK_DISABLED is true, so nothing is exported.", "Unset OTEL_SDK_DISABLED.")
    variable = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
    for entry in sorted({entry.strip() for entry in environ.get(variable, "").split(",")} & {"matcha", "*"}):
        yield problem(
            "instrumentor-disabled",
            f"{variable} keeps opentelemetry-instrument from loading matcha.",
            f"Remove {entry!r} from {variable}.",
        )


def check_settings(environ: Mapping[str, str]) -> Iterator[Finding]:
    for variable, value in sorted(environ.items()):
        if variable in _KNOWN:
            with overheard() as complaints:
                read_settings({}, {variable: value})
            for complaint in complaints:
                yield advice("setting-invalid", f"{complaint}.", f"Correct or unset {variable}.")
        elif match := _MEANT_FOR_US.fullmatch(variable):
            guesses = difflib.get_close_matches(match[2].upper(), _SETTINGS, n=1, cutoff=0.7)
            if guesses or match[1]:  # any other MATCHA_* may well be another program's
                remedy = f"Rename it to {_PREFIX}{guesses[0]}." if guesses else f"Use one of {', '.join(_SETTINGS)}."
                yield advice("setting-unknown", f"{variable} is not a setting, so it is ignored.", remedy)
