"""Follows a run file, or a folder of them, on a task of its own: a network file system can hang."""

from __future__ import annotations

import contextlib
import stat
from pathlib import Path

from .._meter.clock import Clock
from .._records.reader import RunFileError, find_files
from .progress import Progress
from .snapshot import Run
from .tail import Tail

_SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.5, 10.0
_CPU_SHARE = 0.006
_LISTING_INTERVAL_S = 2.0
_RECENT_S = 600.0  # a file that was last written longer than this before the newest is of an earlier run
_MOST_FILES = 1024
_BYTES_PER_PASS, _LEAST_BYTES_PER_FILE = 1 << 20, 1 << 16


class Follower:
    def __init__(self, path: Path, clock: Clock) -> None:
        self.run = Run()
        self.has_read = False
        self._path = path
        self._clock = clock
        self._progress = Progress()
        self._tails: dict[Path, Tail] = {}
        self._listing_due = clock.now()
        clock.repeat("run-file", self._follow)

    def _follow(self) -> float:
        began_cpu_s, problem = self._clock.cpu_s(), None
        try:
            if not self._tails or self._clock.now() >= self._listing_due:
                self._listing_due = self._clock.now() + _LISTING_INTERVAL_S
                self._tails = {file: self._tails.get(file) or Tail(file) for file in self._recent_files()}
        except RunFileError as error:
            problem = str(error)
        problems = [problem, *map(self._read, self._tails.values())]
        run = self._progress.run(self._clock.time_ns() / 1e9)
        has_junk = any(tail.has_junk for tail in self._tails.values())
        problems.append(self._progress.problem)
        if run.state == "waiting":
            problems.append(f"{self._path}: {'not a run file' if has_junk else 'it holds no record yet'}")
        elif has_junk:
            problems.append("skipped a line that is not a record")
        self.run = run._replace(problem=next(filter(None, problems), None))
        is_first, self.has_read = not self.has_read, True
        affordable_s = 0.0 if is_first else (self._clock.cpu_s() - began_cpu_s) / _CPU_SHARE
        return min(max(affordable_s, _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def _recent_files(self) -> list[Path]:
        written_at = {}
        for file in find_files(self._path):
            with contextlib.suppress(OSError):  # gzipped since it was listed
                written_at[file] = file.stat().st_mtime
        since = max(written_at.values(), default=0.0) - _RECENT_S
        recent = [file for file, time in written_at.items() if time >= since]
        if len(recent) > _MOST_FILES:
            raise RunFileError(f"{self._path}: over {_MOST_FILES:,} files are in use, which is too many to follow")
        return recent

    def _read(self, tail: Tail) -> str | None:
        """Returns what is wrong, if anything."""
        try:
            status = tail.file.stat()
            if not stat.S_ISREG(status.st_mode):  # reading a pipe would take its records from their real reader
                return f"{tail.file}: only a regular file or a folder can be followed"
            records, is_new = tail.read(status, max(_BYTES_PER_PASS // len(self._tails), _LEAST_BYTES_PER_FILE))
        except FileNotFoundError:  # the next listing has what became of it
            return None
        except OSError as error:
            return f"{tail.file}: {error.strerror}"
        except RunFileError as error:
            return str(error)
        if is_new:
            self._progress.forget(tail.file)
        for record in records:
            self._progress.add(record, tail.file)
        return None
