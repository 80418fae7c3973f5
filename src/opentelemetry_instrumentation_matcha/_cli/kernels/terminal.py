"""What the subcommands share of reading flags and printing tables."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence

from ..._messages import printable


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def between(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
        return int(text)

    return parse


def clip(name: str, most: int = 100) -> str:
    name = printable(name.removeprefix("void ")[: most + 1])
    return name if len(name) <= most else f"{name[: most - 3]}..."


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Figures to the right, and the last column, which is text, to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in rows]
