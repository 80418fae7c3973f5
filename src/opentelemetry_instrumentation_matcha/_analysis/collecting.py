"""Hands each record of some files to the process that wrote it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from pathlib import Path

from .._records import fields
from .._records.fields import FieldError, Fields
from .._records.finding import natural_order
from .._records.reader import START_TYPES, RunFileError, find_files, read_records
from .._records.shortcut import Shortcut
from .grouping import LAUNCH_SPREAD_S
from .process import Process

_STAMP_ERROR_S = 0.002


def read_processes(
    paths: Sequence[Path], warn: Callable[[str], None], kind: type[Process] = Process
) -> dict[Process, int]:
    """Every process, with the position of the path that it begins in."""
    files = [(file, position) for position, path in enumerate(paths) for file in find_files(path)]
    collector = _Collector(warn, kind)
    # A shell lists part 10 before part 2.
    for file, position in sorted(files, key=lambda entry: natural_order(entry[0])):
        collector.read(file, position)
    for position, path in enumerate(paths):
        if position not in collector.positions_with_a_start:
            raise RunFileError(f"{path}: holds no run, since it has no session_start record")
    return collector.positions


class _Collector:
    def __init__(self, warn: Callable[[str], None], kind: type[Process]) -> None:
        self.positions: dict[Process, int] = {}
        self.positions_with_a_start: set[int] = set()
        self._warn = warn
        self._kind = kind
        self._handlers = kind.handlers()
        self._by_id: dict[str, list[Process]] = collections.defaultdict(list)  # several, if a file is given twice

    def read(self, file: Path, position: int) -> None:
        ours: dict[str, Process] = {}
        usematchas = _UsematchaSessions()
        shortcut = Shortcut()
        line = 0
        try:
            for line, record in read_records(file, self._warn, shortcut.take):  # noqa: B007
                if record["type"] in START_TYPES:
                    shortcut.reset()
                    process = self._kind(record, file)
                    if process.id:
                        process = ours[process.id] = self._continued(process, file, position)
                    else:
                        usematchas.open(process)
                    self.positions.setdefault(process, position)
                    self.positions_with_a_start.add(position)
                elif handle := self._handlers.get(record["type"]):
                    process_id = fields.text(record, "process")
                    writer = ours.get(process_id) if process_id else usematchas.writer_of(record)
                    if not writer:
                        raise FieldError(f"this {record['type']} record has no session_start before it")
                    shortcut.before_decoded(writer, record)
                    handle(writer, record)
                    if process_id or usematchas.is_alone(writer):
                        shortcut.learn(writer, record)
            shortcut.reset()
        except FieldError as error:
            raise RunFileError(f"{file}, line {line}: {error}") from None

    def _continued(self, new: Process, file: Path, position: int) -> Process:
        """The process that `new` is a later part of, else `new`."""
        copies = self._by_id[f"{new.run_id} {new.id}"]
        earlier = [process for process in reversed(copies) if process.part < new.part]
        process = max(earlier, key=lambda process: self.positions[process] == position, default=new)
        if new.part != (process.part + 1 if earlier else 1):
            self._warn(f"{file}: part {new.part - 1} of this process is missing, so its steps are left out")
        if not earlier:
            copies.append(new)
        process.part = new.part
        return process


class _UsematchaSessions:
    """Its records name no process, so those of ranks that share a file and a run id are told apart by their times."""

    def __init__(self) -> None:
        self._latest_first: dict[str, list[Process]] = {}

    def open(self, new: Process) -> None:
        others = self._latest_first.get(new.run_id, [])
        self._latest_first[new.run_id] = [new, *(other for other in others if not other.finished)]

    def is_alone(self, session: Process) -> bool:
        return len(self._latest_first[session.run_id]) == 1

    def writer_of(self, record: Fields) -> Process | None:
        sessions = self._latest_first.get(fields.text(record, "run_id") or "")
        if not sessions or len(sessions) == 1:
            return sessions[0] if sessions else None
        indices = {index for index, _ in fields.gpus(record)}
        running = [one for one in sessions if not one.finished and indices <= one.gpus.keys()] or sessions
        end, duration_s = fields.moment(record, "end_ns"), fields.amount(record, "duration_s") or 0.0
        if record["type"] == "session_end":
            return min(running, key=lambda one: abs(end - duration_s - one.start))
        # One session's windows never overlap. A session that has long been silent was killed.
        middle = end - duration_s / 2 + _STAMP_ERROR_S
        alive = (one for one in running if one.end > running[0].start - LAUNCH_SPREAD_S)
        return next((one for one in alive if one.steps.end <= middle), running[0])
