"""Turns the records of some files into runs: each record goes to its process, and each process to its run.

A run id does not settle which processes belong together, since ids are reused. docs/run-file.md gives the rules.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .._records.model import LAUNCH_SPREAD_S, OtherRecord, RecordError, StartRecord
from .._records.reader import RunFileError, Warn, error_at, find_files, natural_order, read_run_file
from .process import Process


class Run(NamedTuple):
    """The processes of one job, with its restarts, in order of their start."""

    processes: list[Process]
    path: Path  # the first of the paths given that has some of it


def read_runs(paths: Sequence[Path], warn: Warn, *, detailed: bool = True) -> list[Run]:
    """Return the runs in some files and folders, in the order of the paths and then of time. Raises RunFileError."""
    files = [(file, position) for position, path in enumerate(paths) for file in find_files(path)]
    collector = _Collector(warn, detailed=detailed)
    # A shell lists part 10 before part 2.
    for file, position in sorted(files, key=lambda entry: natural_order(entry[0])):
        collector.add_file(file, position)
    for position, path in enumerate(paths):
        if position not in collector.positions_with_a_start:
            raise RunFileError(f"{path}: holds no run, since it has no session_start record")
    runs = [(min(map(collector.positions.__getitem__, run)), run) for run in _group(collector.positions)]
    return [Run(run, paths[position]) for position, run in sorted(runs, key=lambda one: (one[0], one[1][0].start))]


class _Collector:
    """Hands each record to the process that wrote it. A position is that of a path among those given."""

    def __init__(self, warn: Warn, *, detailed: bool) -> None:
        self.positions: dict[Process, int] = {}  # where each begins
        self.positions_with_a_start: set[int] = set()
        self._warn = warn
        self._detailed = detailed
        # Several have one run id and process id if a file is given twice.
        self._by_id: dict[Hashable, list[Process]] = collections.defaultdict(list)

    def add_file(self, file: Path, position: int) -> None:
        """Take in the records of one file."""
        writers: dict[Hashable, Process] = {}
        for line, record, _ in read_run_file(file, self._warn):
            key = record.process or (record.run_id,)
            try:
                if isinstance(record, StartRecord):
                    writers[key] = self._begin(record, file, position)
                elif writer := writers.get(key):
                    writer.add(record)
                elif not isinstance(record, OtherRecord):
                    raise RecordError(f"this {record.type} record has no session_start before it")
            except RecordError as error:
                raise error_at(file, line, error) from None

    def _begin(self, start: StartRecord, file: Path, position: int) -> Process:
        process = Process(start, file, detailed=self._detailed)
        if process.id:
            process = self._join_parts(process, position)
        self.positions.setdefault(process, position)
        self.positions_with_a_start.add(position)
        return process

    def _join_parts(self, new: Process, position: int) -> Process:
        """Return the process that `new` is a later part of, else `new`."""
        copies = self._by_id[new.run_id, new.id]
        earlier = [process for process in reversed(copies) if process.part < new.part] if new.part > 1 else []
        process = max(earlier, key=lambda process: self.positions[process] == position, default=new)
        if new.part != (process.part + 1 if earlier else 1):
            self._warn(f"{new.file}: part {new.part - 1} of this process is missing, so its steps are left out")
        if not earlier:
            copies.append(new)
        process.part = new.part
        return process


def _group(positions: Mapping[Process, int]) -> list[list[Process]]:
    """Sort processes into runs: by run id, by which copy and which concurrent job they are of, and then by time."""
    jobs = _number_concurrent_jobs(positions)
    groups: dict[Hashable, list[Process]] = collections.defaultdict(list)
    found_in: dict[Hashable, set[int]] = collections.defaultdict(set)
    for process in sorted(positions, key=positions.__getitem__):
        # A process that another path has already given is part of a copy of its run.
        copies = found_in[process.run_id, process.id or (process.hostname, process.start, *process.gpus.values())]
        copies.add(positions[process])
        groups[process.run_id, len(copies), jobs.get(process.owner_span_id, 0)].append(process)
    return [run for processes in groups.values() for run in _split_by_time(processes)]


def _number_concurrent_jobs(positions: Mapping[Process, int]) -> dict[str | None, int]:
    """Number, by the ids of their run spans, the jobs that ran side by side under one run id, as in a Slurm script.

    A host's part of a run has one owner without a rank, so two that are in different paths own different runs.
    """
    paths: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    jobs: dict[str | None, int] = {}
    for process, position in positions.items():
        if process.is_owner and process.rank is None and process.owner_span_id and process.owner_span_id not in jobs:
            seen = paths[process.run_id, process.hostname, process.attempt]
            jobs[process.owner_span_id] = seen.setdefault(position, len(seen))
    return jobs


def _split_by_time(processes: Iterable[Process]) -> list[list[Process]]:
    """Split processes of one run id into the runs that used it one after another."""
    runs: list[_GrowingRun] = []
    by_owner: dict[str, _GrowingRun] = {}
    for process in sorted(processes, key=lambda process: (process.start, not process.is_owner)):
        run = None if process.is_owner else by_owner.get(process.owner_span_id or "")
        if run is None:
            if not runs or not runs[-1].is_continued_by(process):
                runs.append(_GrowingRun())
            run = runs[-1]
        run.add(process)
        if process.owner_span_id:
            by_owner[process.owner_span_id] = run
    return [run.processes for run in runs]


class _GrowingRun:
    """A run to which processes are added in order of their start."""

    def __init__(self) -> None:
        self.processes: list[Process] = []
        self._by_host: dict[str, list[Process]] = collections.defaultdict(list)
        self._attempt = 0

    def add(self, process: Process) -> None:
        """Add the next process."""
        self.processes.append(process)
        self._by_host[process.hostname].append(process)
        self._attempt = max(self._attempt, process.attempt)

    def is_continued_by(self, new: Process) -> bool:
        """Say whether the next process belongs to this run."""
        on_its_host = self._by_host[new.hostname]
        if new.attempt > self._attempt or any(_overlap(other, new) for other in on_its_host):
            return True
        # Its host is done with this run, even if a slower one is not.
        if any(other.attempt >= new.attempt and not other.is_peer_of(new) for other in on_its_host):
            return False
        return any(_overlap(other, new) or new.start - other.start < LAUNCH_SPREAD_S for other in self.processes)


def _overlap(earlier: Process, later: Process) -> bool:
    return later.start < earlier.end or later.start == earlier.start
