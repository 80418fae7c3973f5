"""Takes over the terminal, draws only the lines that change, and gives it back as it was."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from rich.color import ColorSystem
from rich.console import Console
from rich.control import Control
from rich.style import Style

from .output import Output
from .text import Line

_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # in case the terminal takes a character to be wider than rich does
_REPAINT_S = 10.0  # which mends whatever another program has written
_KEYBOARD = 0


class Terminal:
    def __init__(self, output: Output) -> None:
        console = Console()
        self._output = output
        self._has_styles = console.color_system is not None
        self._has_colour = not console.no_color
        self._shown: Sequence[Line] = ()
        self._repaint_due = 0.0
        self._keyboard_mode: list[Any] | None = None
        self._is_taken = False

    @property
    def size(self) -> tuple[int, int]:
        """The terminal's own word, since COLUMNS and LINES do not follow a resize."""
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(sys.stdout.fileno())):
                return size.columns, size.lines
        return 80, 24

    def take(self) -> None:
        self._is_taken, self._shown = True, ()
        if sys.platform != "win32" and self._keyboard_mode is None and _has_keyboard():
            import termios
            import tty

            self._keyboard_mode = termios.tcgetattr(_KEYBOARD)
            tty.setcbreak(_KEYBOARD, termios.TCSANOW)
        self._output.write(f"{Control.alt_screen(True)}{Control.show_cursor(False)}{_NO_WRAP}{Control.clear()}")

    def give_back(self) -> None:
        mode, self._keyboard_mode = self._keyboard_mode, None
        if sys.platform != "win32" and mode:
            import termios

            with contextlib.suppress(termios.error):  # it has hung up
                termios.tcsetattr(_KEYBOARD, termios.TCSANOW, mode)
                termios.tcflush(_KEYBOARD, termios.TCIFLUSH)
        if self._is_taken:
            self._is_taken = False
            self._output.abandon_if_stalled()
            with contextlib.suppress(OSError):
                # Cleared first, or after a resize tmux spills some of it into the shell's screen.
                self._output.write(
                    f"\x1b[0m{Control.clear()}{_WRAP}{Control.show_cursor(True)}{Control.alt_screen(False)}"
                )

    def listen(self, on_key: Callable[[str], None]) -> None:
        def read() -> None:
            with contextlib.suppress(OSError):
                while keys := os.read(_KEYBOARD, 64):
                    if not keys.startswith(b"\x1b"):  # a function key's code has letters in it
                        for key in keys.decode("ascii", "ignore").lower():
                            on_key(key)

        if self._keyboard_mode:
            threading.Thread(target=read, name="matcha-keys", daemon=True).start()

    def draw(self, lines: Sequence[Line], *, afresh: bool = False) -> None:
        if afresh or len(lines) != len(self._shown) or time.monotonic() >= self._repaint_due:
            self._shown, self._repaint_due = [[]] * len(lines), time.monotonic() + _REPAINT_S
        changes = [
            f"{Control.move_to(0, row)}{self._styled(line)}"
            for row, (line, shown) in enumerate(zip(lines, self._shown, strict=True))
            if line != shown
        ]
        self._shown = lines
        self._output.write("".join(changes))

    def _styled(self, line: Line) -> str:
        system = ColorSystem.STANDARD if self._has_styles else None
        return "".join(
            _style(style, has_colour=self._has_colour).render(text, color_system=system) if style else text
            for text, style in line
        )


@functools.cache
def _style(name: str, *, has_colour: bool) -> Style:
    return Style.parse(name) if has_colour else Style.parse(name).without_color


def _has_keyboard() -> bool:
    """A process in the background, as under `timeout`, is stopped if it touches the keyboard."""
    if not os.isatty(_KEYBOARD):
        return False
    try:
        return os.tcgetpgrp(_KEYBOARD) == os.getpgrp()
    except OSError:  # the terminal does not control this process
        return True
