"""What the commands tell their user, apart from results."""

from __future__ import annotations

import contextlib
import sys


class CommandError(Exception):
    """Ends a command with status 1. Its message names the cause and, where there is one, the remedy."""


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed, or gone with its terminal
        sys.stderr.write(f"matcha: {printable(message)}\n")
        sys.stderr.flush()


def printable(text: str) -> str:
    """With control characters spelt out, so that text from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
