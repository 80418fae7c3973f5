"""Enough of PEP 440 for OpenTelemetry's own pins. A broken environment is just the one that lacks `packaging`."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from importlib import metadata

_REQUIREMENT = re.compile(r"(opentelemetry[\w.-]*)\s*\(?([^;()]*)\)?")  # none with an extra or a marker
_CLAUSE = re.compile(r"([<>=!~]=|[<>])\s*([0-9][\w.]*)\s*(?:,|$)")
_VERSION = re.compile(r"([0-9]+(?:\.[0-9]+)*)(?:(a|b|rc)([0-9]+))?")
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "~=": operator.ge,
}


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def requirements(name: str) -> Iterator[tuple[str, str]]:
    """The OpenTelemetry packages that an installed one needs, each with its specifier."""
    for line in (metadata.requires(name) if installed(name) else None) or ():
        if match := _REQUIREMENT.fullmatch(line):
            yield match[1], match[2].replace(" ", "")


def satisfies(version: str, specifier: str) -> bool:
    for comparison, bound in _CLAUSE.findall(specifier):
        fixed = bound.count(".") if comparison == "~=" else 0
        have, want = _key(version), _key(bound)
        if not _COMPARISONS[comparison](have, want) or have[0][:fixed] != want[0][:fixed]:
            return False
    return True


def _key(version: str) -> tuple[list[int], str, int]:
    release, stage, number = match.groups() if (match := _VERSION.match(version)) else ("0", None, None)
    return [*map(int, release.split(".")), 0, 0, 0][:4], stage or "z", int(number or 0)  # a final release sorts last
