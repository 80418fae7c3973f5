"""Progress on stderr: one redrawn line on a terminal, and elsewhere a plain line now and then."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable

from .._messages import say

_REDRAW_S = 0.2
_LOG_S = 10.0


class Progress:
    def __init__(self, total_lines: int, describe: Callable[[], str]) -> None:
        self._total_lines = total_lines
        self._describe = describe
        self._on_terminal = bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        self._is_drawn = False
        self._due = 0.0
        self._warnings: set[str] = set()

    def reach(self, lines: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (_REDRAW_S if self._on_terminal else _LOG_S)
        position = f"{100 * lines // self._total_lines}%" if lines <= self._total_lines else f"line {lines:,}"
        text = f"uploading, {position}: {self._describe()}"
        if self._on_terminal:
            self._draw(f"matcha: {text}")
        else:
            say(text)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.erase()
            say(message)

    def erase(self) -> None:
        if self._is_drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        self._is_drawn = bool(text)
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            sys.stderr.write(f"\r{text[: columns - 1]}\x1b[K")  # a line that wraps cannot be redrawn
            sys.stderr.flush()
