"""Remembers which records of a run file an endpoint has acknowledged.

A record's mark is a digest of it and of all the records before it. A cursor is named after the file's first mark, and
holds the mark of each acknowledged record at that record's position. So the name and encoding of the run file do not
matter, and no damage to a cursor, nor a write that is cut short, can make an unsent record look sent.

Users have cursors on their disks, so a change to how a mark is made would have everything sent again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_MARK_BYTES = 8  # too many for two records to agree by chance
_HEADER = b"matcha upload cursor 1\n"
_canonical = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class CursorError(Exception):
    """A cursor cannot be kept. The message gives the remedy."""


class Mark(NamedTuple):
    """A record's place in its file, and a digest of the file up to there."""

    position: int
    digest: bytes


def next_mark(previous: Mark | None, text: str) -> Mark:
    """Makes the mark of the record with this JSON. It does not depend on how the JSON is spaced or escaped."""
    with contextlib.suppress(ValueError, RecursionError):  # the reader passes over unknown fields, however outsized
        text = _canonical(json.loads(text))
    position, before = (previous.position + 1, previous.digest) if previous else (0, b"")
    return Mark(position, hashlib.blake2b(before + text.encode(), digest_size=_MARK_BYTES).digest())


def cursor_folder() -> Path:
    """Gives the folder that holds a folder of cursors for each endpoint."""
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    if not state.is_absolute():  # the XDG specification says to ignore it then
        try:
            state = Path.home() / ".local" / "state"
        except RuntimeError:
            raise CursorError("there is no home folder to keep cursors in; set XDG_STATE_HOME to a folder") from None
    return state / "matcha" / "upload"


class Cursor:
    """The cursor of one run file at one endpoint, which is locked while it is open. `afresh` empties it."""

    def __init__(self, folder: Path, first: Mark, warn: Callable[[str], None], *, afresh: bool) -> None:
        self._path = folder / first.digest.hex()
        self._warn = warn
        with self._explaining_errors():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
            try:
                self._lock()
                if not self._has_header() or afresh:
                    self._clear()
            except BaseException:
                self.close()
                raise

    def has(self, mark: Mark) -> bool:
        """Whether the endpoint has acknowledged this record."""
        with self._explaining_errors():
            self._seek(mark)
            stored = self._file.read(_MARK_BYTES)
        if stored != mark.digest and any(stored):
            self._warn(f"it has changed since it was sent, or its cursor {self._path} is damaged; sending what differs")
        return stored == mark.digest

    def add(self, consecutive: Sequence[Mark]) -> None:
        """Notes that the endpoint has acknowledged these records."""
        with self._explaining_errors():
            self._seek(consecutive[0])
            self._file.write(b"".join(mark.digest for mark in consecutive))
            self._file.flush()

    def close(self) -> None:
        """Releases the cursor."""
        with contextlib.suppress(OSError):  # only a write that has already been reported can fail here
            self._file.close()

    def _seek(self, mark: Mark) -> None:
        self._file.seek(len(_HEADER) + mark.position * _MARK_BYTES)

    def _has_header(self) -> bool:
        if (header := self._file.read(len(_HEADER))) not in (_HEADER, b""):
            self._warn(f"its cursor {self._path} is damaged; sending it from the start")
        return header == _HEADER

    def _clear(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER)
        self._file.truncate()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CursorError("another upload is sending the same file to this endpoint; let it finish") from None
            except OSError:
                pass  # some network file systems have no locks

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CursorError(
                f"cannot keep a cursor in {self._path.parent}: {error.strerror}; "
                "set XDG_STATE_HOME to a folder that you can write to"
            ) from error
