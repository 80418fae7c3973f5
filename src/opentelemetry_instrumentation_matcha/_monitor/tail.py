"""The new records of a file that may still be growing. However much is new, only its start and its end are read."""

from __future__ import annotations

import collections
import itertools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from .._records.lines import GZIP_MAGIC, Lines
from .._records.reader import RECORD_OPENING, Record

_HEAD_LINES, _TAIL_LINES = 400, 1600
_FINGERPRINT_BYTES = 256
_decode = json.JSONDecoder().raw_decode


class Tail:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.has_junk = False
        """Whether a whole line has held no record."""
        self._version: tuple[int, ...] = ()
        self._fingerprint = b""
        self._offset = 0  # of the first line that has not been seen to end

    def read(self, stat: os.stat_result, most_bytes: int) -> tuple[list[Record], bool]:
        """Some may be repeats. Also says whether the file has begun anew. Raises OSError or RunFileError."""
        if (version := (stat.st_ino, stat.st_size, stat.st_mtime_ns)) == self._version:
            return [], False
        with self.file.open("rb") as stream:
            fingerprint = stream.read(_FINGERPRINT_BYTES)
            if is_new := stat.st_size < self._offset or not fingerprint.startswith(self._fingerprint):
                self._offset, self.has_junk = 0, False
            self._fingerprint = fingerprint
            is_plain = not fingerprint.startswith(GZIP_MAGIC) and json.detect_encoding(fingerprint).startswith("utf-8")
            new_lines = self._new_lines(stream, stat.st_size, most_bytes) if is_plain else _ends(Lines(self.file))
        *lines, unfinished = new_lines
        self._version = version
        records = [_record(line) for line in lines if line.strip()]
        self.has_junk |= not all(records)
        return [record for record in (*records, _record(unfinished)) if record], is_new

    def _new_lines(self, stream: BinaryIO, size: int, most_bytes: int) -> list[str]:
        stream.seek(self._offset)
        head = b""
        if size - self._offset > most_bytes:
            head = stream.read(most_bytes // 4).rpartition(b"\n")[0] + b"\n"
            stream.seek(size - most_bytes * 3 // 4)
            stream.readline(most_bytes // 2)  # it has no beginning
            self._offset = stream.tell()
        data = stream.read(max(0, size - self._offset))
        self._offset += max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        return (head + data).decode(errors="replace").replace("\r", "\n").split("\n")


def _ends(lines: Iterable[str]) -> list[str]:
    """Of a file in which there is no seeking. No job is writing such a file."""
    rest = iter(lines)
    return [*itertools.islice(rest, _HEAD_LINES), *collections.deque(rest, maxlen=_TAIL_LINES)]


def _record(line: str) -> Record | None:
    """A killed job leaves half a line, and the next may carry on from there."""
    starts = itertools.chain([line.find("{")], (opening.start() for opening in RECORD_OPENING.finditer(line, 1)))
    for start in itertools.islice(starts, 3):
        try:
            record = _decode(line, max(start, 0))[0]
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict) and isinstance(record.get("type"), str):
            return record
    return None
