"""Writes the monitor's output: plainly to standard output, or to a live screen whose keyboard it also reads."""

from __future__ import annotations

import contextlib
import functools
import locale
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.control import Control
from rich.style import Style

from ..document import Line
from ..stdout import abandon_stdout

_KEYBOARD = 0  # standard input
_STALL_S = 0.5  # the longest that a reader may hold up the exit
_REPAINT_S = 10.0  # a full repaint now and then mends whatever another program has written
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"  # in case the terminal takes a character to be wider than rich does
_RESET_STYLE = "\x1b[0m"
_ASCII_SIGNS = str.maketrans("▁▂▃▄▅▆▇█━╸─┴┤│—…·°≥", "__..==##=--+||-~| >")


def is_terminal() -> bool:
    """Say whether standard output can show the live screen."""
    return sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def write(text: str) -> None:
    """Write to standard output at once, in ASCII unless the terminal expects UTF-8."""
    # Python writes UTF-8 in the C locale too, so the locale is asked as well.
    encodings = [sys.stdout.encoding or ""]
    if hasattr(locale, "nl_langinfo"):
        encodings.append(locale.nl_langinfo(locale.CODESET))
    is_unicode = all(name.lower().replace("-", "") == "utf8" for name in encodings)
    sys.stdout.write(text if is_unicode else in_ascii(text))
    sys.stdout.flush()


def write_plain(lines: Iterable[Line]) -> None:
    """Write lines without their styles."""
    write("".join(f"{''.join(span.text for span in line).rstrip()}\n" for line in lines))


def in_ascii(text: str) -> str:
    """Replace every other character with ASCII of the same width."""
    text = text.translate(_ASCII_SIGNS)
    return text if text.isascii() else "".join(c if c.isascii() else "?" * cell_len(c) for c in text)


def abandon_if_stalled() -> None:
    """Discard further output if its reader has stopped reading, which would hold up the exit."""
    if sys.platform != "win32" and not select.select([], [sys.stdout], [], _STALL_S)[1]:
        abandon_stdout()


class Terminal:
    """Takes over the terminal, draws only the lines that change, and gives it back as it was.

    rich supplies the control codes and styles. Its `Live` would write every line each time, and drawing through its
    `Console` takes several times as long.
    """

    def __init__(self) -> None:
        console = Console()
        self._has_styles, self._has_colour = console.color_system is not None, not console.no_color
        self._is_taken = False
        self._shown: Sequence[Line] = ()
        self._repaint_due = 0.0
        self._keyboard_mode: list[Any] | None = None  # as it was before we took it

    @property
    def size(self) -> tuple[int, int]:
        """The width and height by the terminal's own word. rich prefers COLUMNS and LINES, which miss a resize."""
        with contextlib.suppress(OSError):
            if all(size := os.get_terminal_size(sys.stdout.fileno())):
                return size.columns, size.lines
        return 80, 24

    def take(self) -> None:
        """Switch to the alternate screen, and have keys arrive without Enter."""
        self._is_taken, self._shown = True, ()
        if sys.platform != "win32" and self._keyboard_mode is None and _has_keyboard():
            import termios
            import tty

            self._keyboard_mode = termios.tcgetattr(_KEYBOARD)
            tty.setcbreak(_KEYBOARD, termios.TCSANOW)
        write(f"{Control.alt_screen(True)}{Control.show_cursor(False)}{_NO_WRAP}{Control.clear()}")

    def give_back(self) -> None:
        """Undo as much of `take` as was done, even if the terminal has hung up or stalled."""
        mode, self._keyboard_mode = self._keyboard_mode, None
        if sys.platform != "win32" and mode:
            import termios

            with contextlib.suppress(termios.error):
                termios.tcsetattr(_KEYBOARD, termios.TCSANOW, mode)
                termios.tcflush(_KEYBOARD, termios.TCIFLUSH)
        if self._is_taken:
            self._is_taken = False
            abandon_if_stalled()
            with contextlib.suppress(OSError):
                # It is cleared first, or after a resize tmux spills some of it into the shell's screen.
                write(f"{_RESET_STYLE}{Control.clear()}{_WRAP}{Control.show_cursor(True)}{Control.alt_screen(False)}")

    def listen(self, on_key: Callable[[str], None]) -> None:
        """Report each key in lower case, from a thread of its own."""

        def read() -> None:
            with contextlib.suppress(OSError):
                while keys := os.read(_KEYBOARD, 64):
                    if not keys.startswith(b"\x1b"):  # a function key's code has letters in it
                        for key in keys.decode("ascii", "ignore").lower():
                            on_key(key)

        if self._keyboard_mode:
            threading.Thread(target=read, name="matcha-keys", daemon=True).start()

    def draw(self, lines: Sequence[Line], *, afresh: bool = False) -> None:
        """Bring the screen up to date."""
        if afresh or len(lines) != len(self._shown) or time.monotonic() >= self._repaint_due:
            self._shown, self._repaint_due = [[]] * len(lines), time.monotonic() + _REPAINT_S
        rows = enumerate(zip(lines, self._shown, strict=True))
        changes = [f"{Control.move_to(0, row)}{self._styled(line)}" for row, (line, shown) in rows if line != shown]
        self._shown = lines
        write("".join(changes))

    def _styled(self, line: Line) -> str:
        return "".join(
            [_style(name, self._has_colour).render(text) if name and self._has_styles else text for text, name in line]
        )


@functools.cache
def _style(name: str, has_colour: bool) -> Style:
    return Style.parse(name) if has_colour else Style.parse(name).without_color


def _has_keyboard() -> bool:
    """A process in the background, as under `timeout`, is stopped if it touches the keyboard."""
    if not os.isatty(_KEYBOARD):
        return False
    try:
        return os.tcgetpgrp(_KEYBOARD) == os.getpgrp()
    except OSError:  # the terminal does not control this process
        return True
