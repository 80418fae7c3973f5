"""Reduces a run file to the few records that settle what each of its processes used, and when.

Every line is read and checked. Of each minute, the first and last running totals are kept, and the steps between the
first and the last become one record. Every time zone's day begins on a minute, so a split at a date loses nothing.
"""

from __future__ import annotations

import collections
import math
import pickle
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from .._records.model import (
    MAX_INTEGER,
    EnergyRecord,
    GpuEnergy,
    GpusRecord,
    OtherRecord,
    Record,
    RecordError,
    SessionEndRecord,
    StartRecord,
    StepRecord,
)
from .._records.reader import RunFileError, Warn, error_at, read_run_file
from .process import Process, known_sum

_MOST_MERGED = 1000  # steps that wait for their minute's end, which never comes if their times are all alike
_LAST_TIME_S = 2**32  # in 2106; a later time is damage, and would be split into days without end


class Excerpt(NamedTuple):
    """The records that are kept of one process in one file."""

    run_id: str
    identity: str  # the same for every copy of the process
    part: int
    # Of several copies, the fullest is the highest in these three.
    finished: bool
    running_for_s: float
    length: int
    line: int
    packed: bytes

    def records(self) -> tuple[StartRecord, list[Record]]:
        """Return its start record, and the others."""
        start, records = pickle.loads(self.packed)
        return start, records


def excerpts_of(file: Path, warn: Warn, *, by_second: bool) -> list[Excerpt]:
    """Return an excerpt for each start record, with a second in place of a minute if asked. Raises RunFileError."""
    excerpts = []
    writers: dict[Hashable, _Condenser] = {}
    for line, record, _ in read_run_file(file, warn):
        key = record.process or (record.run_id,)
        if isinstance(record, StartRecord):
            if earlier := writers.get(key):
                excerpts.append(earlier.excerpt())
            try:
                writers[key] = _Condenser(record, file, line, by_second=by_second)
            except RecordError as error:
                raise error_at(file, line, error) from None
        elif writer := writers.get(key):
            writer.add(line, record)
        elif not isinstance(record, OtherRecord):
            problem = f"this {record.type} record has no session_start before it, so earlier records are missing"
            raise error_at(file, line, problem)
    if not writers:
        raise RunFileError(f"{file}: holds no run, since it has no session_start record")
    return excerpts + [writer.excerpt() for writer in writers.values()]


class _Condenser:
    """Chooses among one process's records as they come."""

    def __init__(self, start: StartRecord, file: Path, line: int, *, by_second: bool) -> None:
        self._start, self._file, self._line = start, file, line
        self._stamp_length, self._period_s = (
            (len("2026-01-31T12:00:00"), 1) if by_second else (len("2026-01-31T12:00"), 60)
        )
        self._length = 0
        self._kept: list[tuple[int, Record]] = []
        self._steps: list[tuple[int, StepRecord]] = []  # those of the current minute
        self._totals: list[tuple[int, EnergyRecord]] = []
        self._step_minute, self._total_minute = "", 0.0
        self._start_s = start.time_s

    def add(self, line: int, record: Record) -> None:
        self._length += 1
        if type(record) is StepRecord:
            minute = str(record.ts)[: self._stamp_length]
            if minute != self._step_minute or len(self._steps) == _MOST_MERGED:
                self._keep_steps()
                self._step_minute = minute
            self._steps.append((line, record))
        elif type(record) is EnergyRecord:
            total_minute = (self._start_s + (record.duration_s or math.nan)) // self._period_s
            if total_minute != self._total_minute:
                self._keep_totals()
                self._total_minute = total_minute
            self._totals[1:] = [(line, record)]
        elif isinstance(record, GpusRecord | SessionEndRecord):
            self._keep_totals()
            self._kept.append((line, record))

    def excerpt(self) -> Excerpt:
        """Raises RunFileError if the records make no process, so that a file counts whole or not at all."""
        self._keep_steps()
        self._keep_totals()
        start, line = self._start, self._line
        try:
            process = Process(start, self._file, line, detailed=False)
            for line, record in self._kept:  # noqa: B007  the error names it
                process.add(record)
        except RecordError as error:
            raise error_at(self._file, line, error) from None
        if not 0 <= process.start <= process.end < _LAST_TIME_S:
            raise error_at(self._file, self._line, "this process has a time before 1970 or after 2105")
        identity = ascii((process.start, process.id or (process.hostname, *process.gpus.values())))
        packed = pickle.dumps((start, [record for _, record in self._kept]))
        reach = process.finished, process.running_for_s, self._length
        return Excerpt(ascii(process.run_id), identity, process.parts[0], *reach, self._line, packed)

    def _keep_totals(self) -> None:
        self._kept += self._totals
        self._totals = []

    def _keep_steps(self) -> None:
        steps, self._steps = self._steps, []
        # A warm-up's energy is no part of the steps' sum, and a negative duration may be damage.
        plain = [step for _, step in steps[1:-1] if not step.warmup and (step.duration_s or 0.0) >= 0]
        if len(plain) == len(steps) - 2 > 1 and not _repeats_a_gpu(plain[0]):
            steps[1:-1] = [(steps[-2][0], _merged(plain))]
        self._kept += steps


def _repeats_a_gpu(step: StepRecord) -> bool:
    """Say whether it lists a GPU twice, as after usematcha's `--gpus 0,0`."""
    return len({gpu.idx for gpu in step.gpus}) < len(step.gpus)


def _merged(steps: Sequence[StepRecord]) -> StepRecord:
    """Return one record for several steps in a row."""
    by_gpu: dict[int, float] = collections.defaultdict(float)
    for step in steps:
        for gpu in step.gpus:
            if gpu.energy_j is not None:
                by_gpu[gpu.idx] += gpu.energy_j
    return msgspec.structs.replace(
        steps[-1],
        step_gap=min(sum(step.step_count for step in steps), MAX_INTEGER),
        energy_j=known_sum(step.energy_j for step in steps),
        duration_s=sum(step.duration_s or 0.0 for step in steps),
        gpus=[GpuEnergy(index, joules) for index, joules in by_gpu.items()],
    )
