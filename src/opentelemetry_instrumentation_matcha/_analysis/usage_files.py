"""Reads any number of run files in flat memory, and yields their runs one at a time, with copies left out.

A run's processes may be in any of the files. So each file's excerpts go into a temporary database, which hands them
back by run id.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._records.reader import RunFileError, Warn, find_files
from .launches import attempts_of
from .process import Process
from .runs import Run, _group
from .usage_records import Excerpt, excerpts_of
from .wall_clock import remove_jumps

_FILES_PER_TASK = 16  # enough that handing them to a worker costs little beside reading them
_FILES_AT_ONCE = 1024  # bounds the results that wait in memory
_LEAST_FILES_FOR_WORKERS = 64  # fewer are usually read before workers would have started
_MOST_WORKERS = 8  # a login node is shared

_TABLES = f"""
    CREATE TABLE files (file BLOB PRIMARY KEY, position) WITHOUT ROWID;
    CREATE TABLE excerpts (file, position, {", ".join(Excerpt._fields)});
    CREATE INDEX by_run ON excerpts (run_id, identity, part, finished DESC, running_for_s DESC, length DESC);
"""
_BY_RUN = "SELECT * FROM excerpts ORDER BY run_id, identity, part, finished DESC, running_for_s DESC, length DESC"

Progress = Callable[[str, int, int], None]
"""Is told what is being done, how much of that is done, and how much there is."""


class _Reading(NamedTuple):
    """What came of reading one file."""

    excerpts: list[Excerpt]
    warnings: list[str]
    error: str | None = None


class RunFiles:
    """The run files in some paths.

    Args:
        paths: Files and folders.
        warn: Is given each warning, and the error of each file that is left out.
        progress: Is called for each file and each run.
    """

    def __init__(self, paths: Sequence[Path], warn: Warn, progress: Progress) -> None:
        self._paths, self._warn, self._progress = paths, warn, progress
        self.unreadable: list[str] = []  # the errors, each of which names its file
        self.found_a_run = False

    def runs(self, *, by_second: bool) -> Iterator[Run]:
        """Yield each run, exact at every minute or else every second. Raises RunFileError without room on the disk."""
        try:
            with contextlib.closing(sqlite3.connect("")) as database:  # a file that has no name, so none is left behind
                database.executescript(_TABLES)
                database.executemany("INSERT OR IGNORE INTO files VALUES (?, ?)", self._find())
                self._store(database, by_second=by_second)
                yield from self._load(database)
        except sqlite3.OperationalError as error:
            raise RunFileError(f"cannot write a temporary file: {error}; set TMPDIR to a folder with room") from error

    def _leave_out(self, error: str) -> None:
        self.unreadable.append(error)
        self._warn(error)

    def _find(self) -> Iterator[tuple[bytes, int]]:
        """Yield each file's name, with the position of its path among those given."""
        for position, path in enumerate(self._paths):
            is_empty = True
            try:
                for file in self._under(str(path), set()) if os.path.isdir(path) else find_files(path):  # noqa: PTH112
                    is_empty = False
                    yield os.fsencode(file), position
            except RunFileError as error:
                self._leave_out(str(error))
            else:
                if is_empty:
                    self._warn(f"{path}: no run file (*.jsonl or *.jsonl.gz) in this folder")

    def _under(self, folder: str, seen: set[tuple[int, int]]) -> Iterator[str]:
        """Unlike `find_files`, this holds no list, follows links to folders, and goes on past what it cannot open."""
        try:
            status = os.stat(folder)  # noqa: PTH116
            if (status.st_dev, status.st_ino) in seen:
                return
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                for entry in entries:
                    if entry.name.startswith("."):
                        continue
                    if os.path.isdir(entry):  # noqa: PTH112  unlike the entry's own method, it never raises
                        yield from self._under(entry.path, seen)
                    elif entry.name.endswith((".jsonl", ".jsonl.gz")) and not _is_empty(entry):
                        yield entry.path
        except OSError as error:
            self._leave_out(f"{folder}: {error.strerror}")

    def _store(self, database: sqlite3.Connection, *, by_second: bool) -> None:
        (total,) = database.execute("SELECT count(*) FROM files").fetchone()
        files, done = database.execute("SELECT * FROM files"), itertools.count(1)
        read = functools.partial(_read, by_second=by_second)
        insert = f"INSERT INTO excerpts VALUES (?, ?{', ?' * len(Excerpt._fields)})"
        with _mapper(total) as mapped:
            while batch := dict(files.fetchmany(_FILES_AT_ONCE)):
                for (file, position), reading in zip(batch.items(), mapped(read, batch), strict=True):
                    for warning in reading.warnings:
                        self._warn(warning)
                    if reading.error:
                        self._leave_out(reading.error)
                    database.executemany(insert, [(file, position, *excerpt) for excerpt in reading.excerpts])
                    self._progress("reading files", next(done), total)

    def _load(self, database: sqlite3.Connection) -> Iterator[Run]:
        (total,) = database.execute("SELECT count(DISTINCT run_id) FROM excerpts").fetchone()
        rows = ((file, position, Excerpt(*fields)) for file, position, *fields in database.execute(_BY_RUN))
        for done, (_, of_one_id) in enumerate(itertools.groupby(rows, lambda row: row[2].run_id), 1):
            self.found_a_run = True
            positions = _processes(of_one_id)
            remove_jumps(positions)
            for launches, is_doubtful in _group(positions):
                yield Run(launches, attempts_of(launches), self._paths[positions[launches[0].first]], is_doubtful)
            self._progress("adding runs", done, total)


def _is_empty(entry: os.DirEntry[str]) -> bool:
    """A process that was killed at once leaves an empty file. Reading any other says what is wrong with it."""
    with contextlib.suppress(OSError):
        return entry.stat().st_size == 0
    return False


def _read(file: bytes, *, by_second: bool) -> _Reading:
    warnings: list[str] = []
    try:
        return _Reading(excerpts_of(Path(os.fsdecode(file)), warnings.append, by_second=by_second), warnings)
    except RunFileError as error:
        return _Reading([], [], str(error))


def _processes(rows: Iterable[tuple[bytes, int, Excerpt]]) -> dict[Process, int]:
    """Build each process from the first copy of each of its parts, and return it with the position of its path."""
    by_identity: dict[str, Process] = {}
    positions = {}
    for file, position, excerpt in rows:
        process = by_identity.get(excerpt.identity)
        if process and process.parts[-1] == excerpt.part:
            continue
        start, records = excerpt.records()
        if process is None:
            process = Process(start, Path(os.fsdecode(file)), excerpt.line, detailed=False)
            process.resource = start.resource or {}
            by_identity[excerpt.identity], positions[process] = process, position
        elif process.finished:
            continue
        else:
            process.parts.append(excerpt.part)
        for record in records:
            process.add(record)
    return positions


# Reading on several cores


@contextlib.contextmanager
def _mapper(files: int) -> Iterator[Callable[[Callable[[bytes], _Reading], Iterable[bytes]], Iterator[_Reading]]]:
    """Yield a `map` that uses the cores, where that pays. Workers are forked, so they can read the shell's pipes."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 1
    if workers == 1 or files < _LEAST_FILES_FOR_WORKERS:
        yield map
        return
    pool = concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)
    try:
        yield functools.partial(pool.map, chunksize=_FILES_PER_TASK)
    except concurrent.futures.BrokenExecutor as error:
        raise RunFileError("a process that was reading files has been killed, perhaps for want of memory") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Make a worker end silently at Ctrl-C, and with its parent however that dies."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=wait, daemon=True).start()
