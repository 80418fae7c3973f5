"""Follows a run file, or a folder of them, while a job writes it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
import stat
from pathlib import Path
from typing import BinaryIO

from .._files import GZIP_MAGIC, CutOffError, FileError, open_text
from .._meter.clock import Clock
from .._records.finding import find_files
from .._records.model import RecordError
from .._records.reader import MAX_LINE_LENGTH, RunFileError, find_record
from .progress import Progress
from .snapshot import Run

# Looks are as frequent as a small share of a core allows, since the monitor runs beside the job.
_CPU_SHARE, _SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.006, 0.5, 10.0
_LISTING_INTERVAL_S = 2.0  # listing a folder costs more than looking at the files that are known
_RECENT_S = 600.0  # a file that was last written longer than this before the newest is of an earlier run
# These bound the work of one look, however large the run is.
_MOST_FILES, _BYTES_PER_LOOK, _LEAST_BYTES_PER_FILE = 1024, 1 << 20, 1 << 16
_HEAD_LINES, _TAIL_LINES = 400, 1600  # about as much, of a file in which there is no seeking
_FINGERPRINT_BYTES = 256  # enough for the first record's time and run id, which tell one file from its replacement


class Follower:
    """Keeps `run` up to date from a task of its own, since a network file system can hang."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self.run = Run()
        self.has_read = False
        self._path = path
        self._clock = clock
        self._progress = Progress()
        self._tails: dict[Path, _Tail] = {}
        self._listing_due = clock.now()
        clock.repeat("run-file", self._look)

    def _look(self) -> float:
        began_cpu_s = self._clock.cpu_s()
        problems = [self._list_files(), *map(self._read, self._tails.values())]
        problems += [tail.bad_record for tail in self._tails.values()]
        run = self._progress.run(self._clock.time_ns() / 1e9)
        has_junk = any(tail.has_junk for tail in self._tails.values())
        if run.state == "waiting":
            problems.append(f"{self._path}: {'not a run file' if has_junk else 'it holds no record yet'}")
        elif has_junk:
            problems.append("skipped a line that is not a record")
        self.run = run._replace(problem=next(filter(None, problems), None))
        is_first, self.has_read = not self.has_read, True  # the first look has a backlog, which later ones do not
        affordable_s = 0.0 if is_first else (self._clock.cpu_s() - began_cpu_s) / _CPU_SHARE
        return min(max(affordable_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def _list_files(self) -> str | None:
        """Chooses the files to follow, if that is due, and returns what is wrong."""
        if self._tails and self._clock.now() < self._listing_due:
            return None
        self._listing_due = self._clock.now() + _LISTING_INTERVAL_S
        written_at = {}
        try:
            for file in find_files(self._path):
                with contextlib.suppress(OSError):  # gzipped since it was listed
                    written_at[file] = file.stat().st_mtime
        except RunFileError as error:
            return str(error)
        since = max(written_at.values(), default=0.0) - _RECENT_S
        recent = [file for file, time in written_at.items() if time >= since]
        if len(recent) > _MOST_FILES:
            return f"{self._path}: over {_MOST_FILES:,} files are in use, which is too many to follow"
        self._tails = {file: self._tails.get(file) or _Tail(file, self._progress) for file in recent}
        return None

    def _read(self, tail: _Tail) -> str | None:
        """Takes in what is new in one file, and returns what is wrong."""
        try:
            status = tail.file.stat()
            if not stat.S_ISREG(status.st_mode):  # reading a pipe would take its records from their real reader
                return f"{tail.file}: only a regular file or a folder can be followed"
            tail.read(status, max(_BYTES_PER_LOOK // len(self._tails), _LEAST_BYTES_PER_FILE))
        except FileNotFoundError:  # the next listing has what became of it
            pass
        except OSError as error:
            return f"{tail.file}: {error.strerror}"
        except FileError as error:
            return str(error)
        return None


class _Tail:
    """Passes on the new records of one file. However much is new, only its start and its end are read."""

    def __init__(self, file: Path, progress: Progress) -> None:
        self.file = file
        self.has_junk = False  # whether a whole line has held no record
        self.bad_record: str | None = None  # what was wrong with the last record that made no sense
        self._progress = progress
        self._version: tuple[int, ...] = ()
        self._fingerprint = b""
        self._offset = 0  # of the first line that has not been seen to end

    def read(self, status: os.stat_result, most_bytes: int) -> None:
        """Read on if the file has changed, or from its start if it has been replaced."""
        if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) == self._version:
            return
        with self.file.open("rb") as stream:
            fingerprint = stream.read(_FINGERPRINT_BYTES)
            if status.st_size < self._offset or not fingerprint.startswith(self._fingerprint):
                self._offset, self.has_junk, self.bad_record = 0, False, None
                self._progress.forget(self.file)
            self._fingerprint = fingerprint
            can_seek = not fingerprint.startswith(GZIP_MAGIC) and json.detect_encoding(fingerprint).startswith("utf-8")
            lines = self._new_lines(stream, status.st_size, most_bytes) if can_seek else _both_ends(self.file)
        self._version = version
        for line in lines:
            self._add(line)

    def _new_lines(self, stream: BinaryIO, size: int, most_bytes: int) -> list[str]:
        """The start has the processes' first records, and the end their latest steps."""
        stream.seek(self._offset)
        head = b""
        if size - self._offset > most_bytes:
            head = stream.read(most_bytes // 4).rpartition(b"\n")[0] + b"\n"
            stream.seek(size - most_bytes * 3 // 4)
            stream.readline(most_bytes // 2)  # the rest of a line whose beginning was skipped
            self._offset = stream.tell()
        data = stream.read(max(0, size - self._offset))
        self._offset += max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        return [line.decode(errors="replace") for line in (head + data).splitlines(keepends=True)]

    def _add(self, line: str) -> None:
        try:
            if record := find_record(line):
                self._progress.add(record, self.file)
            elif line.strip() and line.endswith(("\n", "\r")):  # else it may still be being written
                self.has_junk = True
        except RecordError as error:
            self.bad_record = f"skipped a record: {error}"


def _both_ends(file: Path) -> list[str]:
    """The first and last lines of a file in which there is no seeking. No job is writing such a file."""
    head: list[str] = []
    tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
    with contextlib.suppress(CutOffError), open_text(file) as text:
        lines = iter(lambda: text.readline(MAX_LINE_LENGTH), "")
        head.extend(itertools.islice(lines, _HEAD_LINES))
        tail.extend(lines)
    return [*head, *tail]
