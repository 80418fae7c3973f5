"""What the commands tell their user on standard error, apart from results."""

from __future__ import annotations

import contextlib
import sys


class CommandError(Exception):
    """Ends a command with status 1. Its message names the cause and, where there is one, the remedy."""


def say(message: str) -> None:
    """Writes one line to standard error, if there still is one."""
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or gone with its terminal
        sys.stderr.write(f"matcha: {printable(message)}\n")
        sys.stderr.flush()


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: float, noun: str) -> str:
    """Writes a count with its noun, as in 1 step or 1,200 steps."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
