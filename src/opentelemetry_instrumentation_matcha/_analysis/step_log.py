"""One process's step records, in arrays."""

from __future__ import annotations

import collections
import math
import struct
from array import array
from collections.abc import Iterator, Mapping, Sequence

from .._records import fields
from .._records.fields import Fields

_LAG_STEPS = 8  # how far one rank's log lines may trail another's
_INSTANT = 0.1  # of a step: a line that follows this soon closed no step


class GpuColumns:
    """A column of joules for each GPU index, with a row for each record. NaN is unknown."""

    def __init__(self, typecode: str) -> None:
        self._columns: dict[int, array[float]] = collections.defaultdict(lambda: array(typecode))
        self._rows = 0

    def add(self, gpus: list[tuple[int, Fields]]) -> float:
        """Returns the share of the record's energy that is not a repeat, as it is after usematcha's `--gpus 0,0`."""
        row, listed_j, repeated_j = self._rows, 0.0, 0.0
        self._rows += 1
        for index, gpu in gpus:
            if (joules := fields.amount(gpu, "energy_j")) is None:
                continue
            listed_j += joules
            column = self._columns[index]
            if len(column) == row:
                column.append(joules)
            elif len(column) > row:
                repeated_j += joules
            else:
                _pad(column, row).append(joules)
        return 1 - repeated_j / listed_j if repeated_j else 1.0

    def extend(self, rows: int, columns: Mapping[int, Sequence[str]]) -> None:
        for index, column in columns.items():
            extend_from_text(_pad(self._columns[index], self._rows), column)
        self._rows += rows

    def by_index(self) -> dict[int, array[float]]:
        return {index: _pad(column, self._rows) for index, column in self._columns.items()}


def extend_from_text(column: array[float], texts: Sequence[str]) -> None:
    """In one piece, which is much faster than `extend`."""
    column.frombytes(struct.pack(f"{len(texts)}{column.typecode}", *map(float, texts)))


def _pad(column: array[float], length: int) -> array[float]:
    column.extend(array(column.typecode, [math.nan]) * (length - len(column)))
    return column


class StepLog:
    def __init__(self) -> None:
        self.counts = array("q")  # of the steps in each record
        self.energy_j = array("d")  # NaN for a warm-up, and where it is unknown
        self.gpu_energy_j = GpuColumns("f")  # only their ratios are used
        self.start = math.inf
        self.measured_from = math.inf  # the start of the first record that is no warm-up
        self.end = -math.inf

    def add(self, record: Fields) -> None:
        self.end = fields.moment(record, "end_ns")
        duration_s = fields.amount(record, "duration_s") or 0.0
        joules = fields.amount(record, "energy_j")
        warmup = fields.flag(record, "warmup")
        if self.measured_from == math.inf:
            self.start = min(self.start, self.end - duration_s)
            self.measured_from = math.inf if warmup else self.end - duration_s
        share = self.gpu_energy_j.add([] if warmup else fields.gpus(record))
        self.energy_j.append(math.nan if warmup or joules is None else joules * share)
        gap = fields.count(record, "step_gap")
        self.counts.append(self._count(self._number(record), 1 if gap is None else gap, duration_s))

    def extend(self, columns: Mapping[str, Sequence[str]], gpus: Mapping[int, Sequence[str]], end: float) -> None:
        """Add many measured records, as columns of text that is known to be valid."""
        self.end = end
        self.gpu_energy_j.extend(len(columns["step"]), gpus)
        extend_from_text(self.energy_j, columns["energy_j"])
        self.counts.extend(self._counts(columns))

    def _counts(self, columns: Mapping[str, Sequence[str]]) -> Iterator[int]:
        return map(int, columns["step_gap"])

    def _number(self, record: Fields) -> int | None:
        return None  # our step numbers are the job's own affair

    def _count(self, step: int | None, gap: int, duration_s: float) -> int:
        return gap


class UsematchaStepLog(StepLog):
    """usematcha takes every rank's copy of a log line for a step. Such a record keeps its energy, and counts for 0."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: collections.deque[int] = collections.deque(maxlen=_LAG_STEPS)
        self._step_s = 0.0
        self._first_record_s = 0.0

    def _number(self, record: Fields) -> int | None:
        return fields.count(record, "step")

    def _counts(self, columns: Mapping[str, Sequence[str]]) -> Iterator[int]:
        return map(self._count, map(int, columns["step"]), super()._counts(columns), map(float, columns["duration_s"]))

    def _count(self, step: int | None, gap: int, duration_s: float) -> int:
        recent = self._recent
        if step is None or not gap:
            return gap
        if not recent:
            self._first_record_s = duration_s
        elif step > recent[-1]:
            gap = min(gap, step - recent[-1])  # its own gap may start from a trailing rank's number
        elif step == recent[-1] or (step in recent and duration_s < _INSTANT * self._step_s):
            # The line that opened the first window left no record, so its copy shows only once ranks are seen to echo.
            if len(recent) == 2 and self._first_record_s < _INSTANT * self._step_s:
                self.counts[0] = 0
            return 0
        recent.append(step)
        self._step_s = duration_s / gap
        return gap
