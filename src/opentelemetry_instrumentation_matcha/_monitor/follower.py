"""Follows a run file, or a folder of them, while a job writes it, and works out how far the run has come.

`matcha diff` reads every record once the run is over. This sees only some of them, and keeps only the latest steps.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .._files import GZIP_MAGIC, CutOffError, FileError, numbered_lines, open_text
from .._meter.clock import Clock
from .._records.model import (
    MAX_AMOUNT,
    EnergyRecord,
    GpusRecord,
    OtherRecord,
    Record,
    RecordError,
    SessionEndRecord,
    SessionStartRecord,
    StartRecord,
    StepRecord,
)
from .._records.reader import RunFileError, find_files, find_record, is_unique_across_hosts
from .._records.token_kinds import kind_of_all
from .._records.usematcha import Sessions
from .snapshot import Run, share

# Looks are as frequent as a small share of a core allows, since the monitor runs beside the job.
_CPU_SHARE, _SHORTEST_INTERVAL_S, _LONGEST_INTERVAL_S = 0.006, 0.5, 10.0
_LISTING_INTERVAL_S = 2.0  # listing a folder costs more than looking at the files that are known
_RECENT_S = 600.0  # a file that was last written longer than this before the newest is of an earlier run
# These bound the work of one look, however large the run is.
_MOST_FILES, _BYTES_PER_LOOK, _LEAST_BYTES_PER_FILE = 1024, 1 << 20, 1 << 16
_HEAD_LINES, _TAIL_LINES = 400, 1600  # about as much, of a file in which there is no seeking
_FINGERPRINT_BYTES = 256  # enough for the first record's time and run id, which tell one file from its replacement

_MOST_PROCESSES = 4096  # keeps memory flat in a folder that many runs write to
_KEPT_STEPS = 300  # ranks write theirs up to five seconds apart, and at most 50 a second
_SILENCE_S = 15.0  # three times the longest that a running job holds a record back
_JUMP_S = 90.0  # of the wall clock; no record is held back this long, so a process's times go back no further


# Reading the files


class Follower:
    """Keeps `run` up to date from a task of its own, since a network file system can hang."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self.run = Run()
        self.has_read = False
        self._path = path
        self._clock = clock
        self._progress = _Progress()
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
        """Choose the files to follow, if that is due, and return what is wrong."""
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
        since = min(max(written_at.values(), default=0.0), time.time()) - _RECENT_S  # the clock may have been set back
        recent = [file for file, written in written_at.items() if written >= since]
        if len(recent) > _MOST_FILES:
            return f"{self._path}: over {_MOST_FILES:,} files are in use, which is too many to follow"
        self._tails = {file: self._tails.get(file) or _Tail(file, self._progress) for file in recent}
        return None

    def _read(self, tail: _Tail) -> str | None:
        """Take in what is new in one file, and return what is wrong."""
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

    def __init__(self, file: Path, progress: _Progress) -> None:
        self.file = file
        self.has_junk = False  # whether a whole line has held no record
        self.bad_record: str | None = None  # what was wrong with the last record that made no sense
        self._progress = progress
        self._sessions = Sessions()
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
                self._offset, self.has_junk, self.bad_record, self._sessions = 0, False, None, Sessions()
                self._progress.forget(self.file)
            self._fingerprint = fingerprint
            can_seek = not fingerprint.startswith(GZIP_MAGIC) and json.detect_encoding(fingerprint).startswith("utf-8")
            lines = self._new_lines(stream, status.st_size, most_bytes) if can_seek else _both_ends(self.file)
        self._version = version
        for line in lines:
            self._add(line)

    def _new_lines(self, stream: BinaryIO, size: int, most_bytes: int) -> list[str]:
        """Read what is new, or of too much the start, with the first records, and the end, with the latest steps."""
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
                if record.process is None:
                    self._sessions.complete(record)
                self._progress.add(record, self.file)
            elif line.strip() and line.endswith(("\n", "\r")):  # else it may still be being written
                self.has_junk = True
        except RecordError as error:
            self.bad_record = f"skipped a record: {error}"


def _both_ends(file: Path) -> list[str]:
    """Read the first and last lines of a file in which there is no seeking. No job is writing such a file."""
    head: list[str] = []
    tail: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)
    with contextlib.suppress(CutOffError), open_text(file) as text:
        for _, line in numbered_lines(file, text):
            (head if len(head) < _HEAD_LINES else tail).append(line)
    return [*head, *tail]


# The run's progress


def index_key(hostname: str | None, index: int) -> str:
    """Name a GPU whose UUID is missing, or is not unique across hosts."""
    return f"{hostname}/{index}"


class _Step(NamedTuple):
    """One step of one process, or several that were measured together."""

    number: int  # of the last
    size: int  # how many steps it holds
    end: float
    duration_s: float
    joules: Mapping[int, float]  # by GPU index, with 0 where there is no sound figure
    metrics: Mapping[str, float]
    tokens: int | None  # None for a warm-up, as are the next two
    samples: int | None
    token_kind: str | None


class _Process:
    """What one process of a run has written."""

    def __init__(self, run_id: str, file: Path, began: float) -> None:
        self.run_id, self.file = run_id, file
        self.began = self.wrote_at = began
        self.clock_offset_s = 0.0  # how far its wall clock has jumped since it began
        self._is_live = False  # whether it has been read from a file that is not gzipped
        self.hostname: str | None = None  # until its first record has been seen
        self.rank: int | None = None
        self.world_size: int | None = None
        self.gpu_keys: dict[int, str] = {}  # by index
        self.is_first_on_host = self.has_totals = self.finished = False
        self.steps: collections.deque[_Step] = collections.deque(maxlen=_KEPT_STEPS)
        self._repeats: collections.deque[_Step] = collections.deque(maxlen=_KEPT_STEPS)  # not yet added to a step

    def add(self, record: Record, file: Path) -> None:
        """Take in one of its records."""
        self._is_live |= file.suffix != ".gz"
        may_be_old = self._is_live and file.suffix == ".gz"  # a part is read again once it is gzipped
        is_stamped_now = isinstance(record, StepRecord | EnergyRecord | SessionEndRecord) and not may_be_old
        is_set_back = is_stamped_now and record.time_s < self.wrote_at - _JUMP_S
        self.wrote_at = record.time_s if is_set_back else max(self.wrote_at, record.time_s)
        if is_stamped_now and isinstance(record, EnergyRecord) and record.duration_s and self.hostname is not None:
            offset_s = record.time_s - record.duration_s - self.began
            self.clock_offset_s = offset_s if abs(offset_s) > _SILENCE_S else 0.0
        if isinstance(record, StepRecord) and record.step is not None:
            duration_s = max(record.duration_s or 0.0, 0.0)  # a job can end a span of its own before its start
            self.rank = self.rank if record.rank is None else record.rank  # it may learn its rank late
            joules, metrics = self._joules(record), record.train_metrics or {}
            work = (None, None, None) if record.warmup else (record.tokens, record.samples, record.token_kind)
            step = _Step(record.step, record.step_count, record.time_s, duration_s, joules, metrics, *work)
            if not self._has(step, may_be_old=may_be_old):
                self._add_step(step)
        elif isinstance(record, StartRecord):
            self.began, self.hostname = record.time_s, record.hostname or ""
            self.rank, self.world_size = record.rank, record.world_size
            self.is_first_on_host = isinstance(record, SessionStartRecord)
        if isinstance(record, StartRecord | GpusRecord):
            self.gpu_keys = {gpu.idx: index_key(self.hostname, gpu.idx) for gpu in record.gpus}
            if record.backend != "simulated":  # whose UUIDs are the same on every host
                self.gpu_keys |= {g.idx: g.uuid for g in record.gpus if g.uuid and is_unique_across_hosts(g.uuid)}
        self.has_totals |= isinstance(record, SessionStartRecord | EnergyRecord | SessionEndRecord)
        self.finished |= isinstance(record, SessionEndRecord)

    def find_step(self, number: int) -> _Step | None:
        """Find the step of that number, which may have been measured together with later ones."""
        return next((step for step in reversed(self.steps) if 0 <= step.number - number < step.size), None)

    def _joules(self, record: StepRecord) -> dict[int, float]:
        indices = self.gpu_keys or [0]  # a record that lists no GPU is for all of the process's
        listed = {gpu.idx: gpu.energy_j or 0.0 for gpu in record.gpus}
        joules = listed or dict.fromkeys(indices, (record.energy_j or 0.0) / len(indices))
        return dict.fromkeys(joules, 0.0) if record.warmup or record.incomplete else joules

    def _has(self, step: _Step, *, may_be_old: bool) -> bool:
        """Say whether a step is being read again. An earlier time alone may only show that the clock was set back."""
        if not self.steps:
            return False
        last = self.steps[-1]
        return (step.end, step.number) <= (last.end, last.number) and (may_be_old or step.number <= last.number)

    def _add_step(self, step: _Step) -> None:
        """Keep a step. As in `matcha diff`, usematcha's record of a repeated line counts towards the next."""
        if not step.size:
            self._repeats.append(step)
            return
        while self._repeats:
            repeat = self._repeats.pop()
            joules = {index: own and own + repeat.joules.get(index, 0.0) for index, own in step.joules.items()}
            step = step._replace(duration_s=step.duration_s + repeat.duration_s, joules=joules)
        self.steps.append(step)


class _Progress:
    """Collects the records of any number of runs, and describes the latest."""

    def __init__(self) -> None:
        self._processes: dict[tuple[str, str], _Process] = {}  # by run and process id
        self._offsets_s: dict[tuple[str, str | None], float] = {}  # of the clocks that have jumped, by run and host

    def add(self, record: Record, file: Path) -> None:
        """Take in a record from a file. Raises RecordError if it has no time."""
        if isinstance(record, OtherRecord):
            return
        key = (record.run_id or "", record.process or str(file))
        is_usematcha_start = not record.process and isinstance(record, SessionStartRecord)
        if key not in self._processes or is_usematcha_start:
            self._processes[key] = _Process(key[0], file, record.time_s)
        self._processes[key].add(record, file)
        if len(self._processes) > _MOST_PROCESSES:
            del self._processes[min(self._processes, key=lambda key: self._processes[key].wrote_at)]

    def forget(self, file: Path) -> None:
        """Drop what came from a file that has been replaced."""
        self._processes = {key: process for key, process in self._processes.items() if process.file != file}

    def run(self, now: float) -> Run:
        """Describe the latest run as it stands at a Unix time."""
        if not self._processes:
            return Run()
        owners = (process for process in self._processes.values() if process.has_totals)
        self._offsets_s = {(process.run_id, process.hostname): process.clock_offset_s for process in owners}
        run_id, processes = self._latest_run()
        stamps = [one for process in processes for one in (process.wrote_at, self._steady(process, process.wrote_at))]
        # Our own clock may or may not have jumped with a host's.
        age_s = max(0.0, now - max((stamp for stamp in stamps if stamp < now + _JUMP_S), default=now))
        reporters = [process for process in processes if process.has_totals]
        stepping = [process for process in processes if process.steps]
        silence_s = _SILENCE_S + 2 * max((process.steps[-1].duration_s for process in stepping), default=0.0)
        is_finished = reporters and all(process.finished for process in reporters)
        run = Run("finished" if is_finished else "silent" if age_s > silence_s else "running", None, run_id, age_s)
        if not stepping:
            return run
        ends = {process: self._steady(process, process.steps[-1].end) for process in stepping}
        latest = max(ends, key=ends.__getitem__)
        still_stepping = [process for process in stepping if ends[process] >= ends[latest] - silence_s]
        return _with_step_figures(run._replace(step=latest.steps[-1].number), still_stepping)

    def _steady(self, process: _Process, stamp: float) -> float:
        """Return one of a process's latest times as it would be had its host's clock not jumped."""
        return stamp - self._offsets_s.get((process.run_id, process.hostname), 0.0)

    def _latest_run(self) -> tuple[str, list[_Process]]:
        """Choose, of runs that write side by side, the one that began last, so that the screen keeps to one."""
        runs: dict[str, list[_Process]] = collections.defaultdict(list)
        for (run_id, _), process in self._processes.items():
            runs[run_id].append(process)
        wrote_at = {process: self._steady(process, process.wrote_at) for process in self._processes.values()}
        since = max(wrote_at.values()) - _SILENCE_S
        current = [run_id for run_id, its in runs.items() if max(wrote_at[process] for process in its) >= since]
        run_id = max(current, key=lambda run_id: max(process.began for process in runs[run_id]))
        # Ids are reused and jobs restarted, so only the processes of the latest launch count.
        launch = max((process.began for process in runs[run_id] if process.is_first_on_host), default=-math.inf)
        return run_id, [process for process in runs[run_id] if wrote_at[process] > launch or process.began >= launch]


def _with_step_figures(run: Run, stepping: Sequence[_Process]) -> Run:
    """Add the figures of the latest step that every rank has written, with each GPU counted once."""
    hosts_are_known = all(process.hostname is not None for process in stepping)

    def key_of(process: _Process, index: int) -> str:
        if not hosts_are_known:
            return index_key(str(process.file), index)
        return process.gpu_keys.get(index) or index_key(process.hostname, index)

    by_time = sorted(stepping, key=lambda process: process.steps[-1].end)
    claims = [(process, index) for process in by_time for index in process.steps[-1].joules]
    gpus = {key_of(*claim): claim for claim in claims}  # the process that stepped last speaks for a GPU
    ranks = dict.fromkeys(process for process, _ in gpus.values())
    # Ranks that share a GPU each have work of their own. Any other process there has only left the GPU to a later one.
    workers = {process.rank: process for process in by_time if process.rank is not None}
    everyone = [*workers.values(), *(rank for rank in ranks if rank.rank is None)]
    number = min(rank.steps[-1].number for rank in [*ranks, *everyone])
    steps = {rank: step for rank in ranks if (step := rank.find_step(number))}
    joules = [steps[rank].joules.get(index, 0.0) / steps[rank].size for rank, index in gpus.values() if rank in steps]
    # Without their first records, two ranks that both say GPU 0 may have one GPU or two.
    is_whole = len(steps) == len(ranks) and all(joules) and (hosts_are_known or len(gpus) == len(claims))
    logged = next((step.metrics for step in steps.values() if step.metrics), {})
    run = run._replace(
        energy_per_step_j=sum(joules) if is_whole else None,
        step_gpus=len(gpus) if is_whole else None,
        step_duration_s=max((step.duration_s / step.size for step in steps.values()), default=0.0) or None,
        train_metrics={name: value for name, value in logged.items() if math.isfinite(value)},
        gpu_keys=frozenset(gpus),
    )
    return _with_work(run, everyone, number)


def _with_work(run: Run, ranks: Sequence[_Process], number: int) -> Run:
    """Add the energy and throughput per token and per sample of one step, if every rank counted them."""
    steps = [step for rank in ranks if (step := rank.find_step(number))]
    if len(steps) < max(len(ranks), *(rank.world_size or 0 for rank in ranks)):
        return run

    def per_step(amounts: Sequence[int | None]) -> float | None:
        known = [n / step.size for n, step in zip(amounts, steps, strict=True) if n is not None and 0 <= n < MAX_AMOUNT]
        return (sum(known) or None) if len(known) == len(steps) else None

    tokens, samples = per_step([step.tokens for step in steps]), per_step([step.samples for step in steps])
    return run._replace(
        energy_per_token_j=share(run.energy_per_step_j, tokens),
        tokens_per_s=share(tokens, run.step_duration_s),
        token_kind=kind_of_all(step.token_kind for step in steps) if tokens else None,
        energy_per_sample_j=share(run.energy_per_step_j, samples),
        samples_per_s=share(samples, run.step_duration_s),
    )
