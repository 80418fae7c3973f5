"""Prints a command's result to a standard output that may be closed, a pipe whose reader has left, or not UTF-8."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator

from .._messages import CommandError
from .document import Block
from .figures import AT_LEAST, LEVELS, UNKNOWN

# Below the one a report's tables no longer fit, and above the other its prose is hard to read.
_LEAST_WIDTH, _MOST_WIDTH = 60, 110
_PIPE_WIDTH = 100
_ASCII_SIGNS = {UNKNOWN: "-", AT_LEAST: ">", "±": "+/-", "·": "|", "…": "~", "°": " "}
_ASCII_SIGNS |= zip(LEVELS, "_.:-=+*#", strict=True)


def print_document(document: Block, width: int | None = None) -> None:
    """Prints a document at the terminal's width or the given one, and in colour only to a terminal that wants it."""
    width = width or min(max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, _LEAST_WIDTH), _MOST_WIDTH)
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print_text(document.text(width, colour=colour))


def print_json(result: object) -> None:
    """Prints a result as indented JSON, which is ASCII and so suits any encoding."""
    print_text(json.dumps(result, indent=2))


def print_text(text: str) -> None:
    """Prints text, with ASCII in place of the signs that the encoding lacks."""
    if sys.stdout is None:  # closed by the caller, who wants only the status
        return
    encoding = sys.stdout.encoding or "utf-8"
    for sign, plain in _ASCII_SIGNS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    with handling_write_errors():
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


@contextlib.contextmanager
def handling_write_errors() -> Iterator[None]:
    """Ends its body quietly if the reader leaves, as `| head` does, and with a `CommandError` if a write fails."""
    try:
        yield
    except OSError as error:
        abandon_stdout()
        if not isinstance(error, BrokenPipeError):
            raise CommandError(f"cannot write the result: {error.strerror}") from error


def abandon_stdout() -> None:
    """Discards what is still to be written, since Python flushes again at exit and would complain or wait."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
