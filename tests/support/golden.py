"""Turns data into text that is the same on every machine, and short enough to read in a diff."""

import json
from collections.abc import Mapping

_WIDTH = 200


def plain(value, masked=()):
    """Floats have 6 significant digits, and the value of each key in `masked` is a star."""
    if isinstance(value, Mapping):
        return {key: "*" if key in masked else plain(item, masked) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, masked) for item in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def line(value, masked=(), **options):
    return json.dumps(plain(value, masked), separators=(",", ":"), ensure_ascii=False, **options)


def outline(value, indent=""):
    """JSON in which whatever fits on a line stays on one."""
    text, inner = line(value), indent + " "
    if len(text) > _WIDTH and isinstance(value, dict):
        items = [f"{inner}{line(key)}:{outline(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(items) + "}"
    if len(text) > _WIDTH and isinstance(value, list) and isinstance(value[0], dict | list):
        return "[\n" + ",\n".join(inner + outline(item, inner) for item in value) + "]"
    return text


def grouped(rows):
    """Rows of (heading, detail), with each heading once, in sorted order."""
    groups = {}
    for heading, detail in rows:
        groups.setdefault(heading, []).append(f"  {detail}\n")
    return "".join(f"{heading}\n{''.join(details)}" for heading, details in sorted(groups.items()))
