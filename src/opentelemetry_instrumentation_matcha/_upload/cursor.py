"""Remembers which records of a run file an endpoint has acknowledged, and which were set aside.

A record's mark is a digest of it and of all the records before it. A cursor is named after the file's first mark, and
holds the mark of each such record at that record's position. So the name and encoding of the run file do not matter,
and no damage to a cursor, nor a write that is cut short, can make an unsent record look sent. A mark's last two bits
are flipped to say more about its record.

Users have cursors on their disks, so a change to how a mark is made would have everything sent again.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

_MARK_BYTES = 8  # too many for two records to agree by chance
_HEADER = b"matcha upload cursor 1\n"
_ENDS_BATCH, _SET_ASIDE = 1, 2
_canonical = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class CursorError(Exception):
    """A cursor cannot be kept. The message gives the remedy."""


class Entry(NamedTuple):
    """What a cursor knows of a record that needs no sending."""

    ends_batch: bool
    is_set_aside: bool


_ENTRIES = [Entry(bool(bits & _ENDS_BATCH), bool(bits & _SET_ASIDE)) for bits in range(4)]


class Marks(NamedTuple):
    """The marks of some records that follow each other, and the position of the first."""

    position: int
    digests: bytes


def next_mark(previous: bytes, text: str) -> bytes:
    """Makes the mark of the record with this JSON. It does not depend on how the JSON is spaced or escaped."""
    return hashlib.blake2b(previous + _respelt(text, is_first=not previous).encode(), digest_size=_MARK_BYTES).digest()


def _respelt(text: str, *, is_first: bool) -> str:
    """Spells JSON as the `json` module does, which is slow.

    A job writes with that module too, so most of its lines can differ only in their spaces. Lines that pandas or DuckDB
    has written back have nulls, and spell numbers in other ways.
    """
    try:
        if text.isascii() and not (is_first or "\\" in text or "null" in text or "\x7f" in text):
            return msgspec.json.format(text, indent=-1) if " " in text or "\t" in text else text.strip()
    except (msgspec.DecodeError, RecursionError):  # a loss of NaN, say
        pass
    with contextlib.suppress(ValueError, RecursionError):  # the reader passes over unknown fields, however outsized
        return _canonical(json.loads(text))
    return text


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

    def __init__(self, folder: Path, first: bytes, warn: Callable[[str], None], *, afresh: bool) -> None:
        self._path = folder / first.hex()
        self._warn = warn
        self._position = 0
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with contextlib.ExitStack() as on_error:
                self._file = os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")
                on_error.callback(self.close)
                self._lock()
                if not self._has_header() or afresh:
                    self._clear()
                self.length = (os.fstat(self._file.fileno()).st_size - len(_HEADER)) // _MARK_BYTES  # in records
                on_error.pop_all()
        except OSError as error:
            raise self._explained(error) from error

    def read(self, mark: bytes) -> Entry | None:
        """Looks up the file's next record, from the first on. None means that it has yet to be sent."""
        if self._position >= self.length:
            return None
        self._position += 1
        try:
            stored = self._file.read(_MARK_BYTES)
        except OSError as error:
            raise self._explained(error) from error
        if stored == mark:
            return _ENTRIES[0]
        if (bits := int.from_bytes(stored, "big") ^ int.from_bytes(mark, "big")) < len(_ENTRIES):
            return _ENTRIES[bits]
        if any(stored):
            self._warn(f"it has changed since it was sent, or its cursor {self._path} is damaged; sending what differs")
        return None

    def write(self, batch: Marks, *, set_aside: bool = False) -> None:
        """Notes that the records of a batch were acknowledged, or set aside. The cursor may have been closed."""
        data, lasts = bytearray(batch.digests), slice(_MARK_BYTES - 1, None, _MARK_BYTES)
        if set_aside:
            data[lasts] = bytes(last ^ _SET_ASIDE for last in data[lasts])
        data[-1] ^= _ENDS_BATCH
        try:
            with self._path.open("r+b") as file:
                file.seek(len(_HEADER) + batch.position * _MARK_BYTES)
                file.write(data)
        except OSError as error:
            raise self._explained(error) from error

    def close(self) -> None:
        """Releases the cursor."""
        with contextlib.suppress(OSError):  # only a write that has already been reported can fail here
            self._file.close()

    def _has_header(self) -> bool:
        if (header := self._file.read(len(_HEADER))) not in (_HEADER, b""):
            self._warn(f"its cursor {self._path} is damaged; sending it from the start")
        return header == _HEADER

    def _clear(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER)
        self._file.truncate()
        self._file.flush()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise CursorError("another upload is sending the same file to this endpoint; let it finish") from None
            except OSError:
                pass  # some network file systems have no locks

    def _explained(self, error: OSError) -> CursorError:
        return CursorError(
            f"cannot keep a cursor in {self._path.parent}: {error.strerror}; "
            "set XDG_STATE_HOME to a folder that you can write to"
        )
