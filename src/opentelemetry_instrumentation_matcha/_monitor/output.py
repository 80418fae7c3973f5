"""Standard output, in whatever characters it can carry."""

from __future__ import annotations

import contextlib
import locale
import os
import select
import sys
from collections.abc import Iterable, Iterator

from .._messages import CommandError
from .text import Line, in_ascii

_STALL_S = 0.5


class Output:
    def __init__(self) -> None:
        if sys.stdout is None:
            raise CommandError("there is nowhere to print, as standard output is closed")
        # Python writes UTF-8 in the C locale too, where the terminal may not expect it.
        encodings = [sys.stdout.encoding or ""]
        if hasattr(locale, "nl_langinfo"):
            encodings.append(locale.nl_langinfo(locale.CODESET))
        self._is_unicode = all(name.lower().replace("-", "") == "utf8" for name in encodings)

    @property
    def is_screen(self) -> bool:
        return sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")

    def write(self, text: str) -> None:
        sys.stdout.write(text if self._is_unicode else in_ascii(text))
        sys.stdout.flush()

    def write_plain(self, lines: Iterable[Line]) -> None:
        self.write("".join(f"{''.join(span.text for span in line).rstrip()}\n" for line in lines))

    @contextlib.contextmanager
    def until_its_reader_leaves(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._abandon()
            if not isinstance(error, BrokenPipeError):  # `| head` has seen enough
                raise CommandError(f"cannot write the result: {error.strerror}") from error

    def abandon_if_stalled(self) -> None:
        """A reader that has stopped reading must not hold up the exit."""
        if sys.platform != "win32" and not select.select([], [sys.stdout], [], _STALL_S)[1]:
            self._abandon()

    def _abandon(self) -> None:
        """Python flushes again at exit, and would complain or wait."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
