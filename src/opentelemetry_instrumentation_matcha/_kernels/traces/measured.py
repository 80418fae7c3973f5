"""What a run file says that a trace's GPUs used while it was recorded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..._records import fields
from ..._records.reader import START_TYPES, Record, RunFileError, find_files, read_records
from .model import Trace

_LEAST_COVERAGE = 0.99
_ROUNDING = 1e-3


class NotMeasuredError(Exception):
    """Its message says why the run file has no figure for the trace."""


class Measured(NamedTuple):
    energy_j: float
    gpus: list[int]
    records: str  # the type that it came from
    is_simulated: bool


@dataclass
class _Sum:
    """Of the parts of periods that lie in the window."""

    joules: float = 0.0
    seconds: float = 0.0


@dataclass
class _Process:
    host: str | None
    pid: int | None
    rank: int | None
    began_s: float
    is_simulated: bool
    ranks_gpus: set[int] = field(default_factory=set)  # those of its steps
    steps: dict[int, _Sum] = field(default_factory=dict)
    totals: dict[int, _Sum] = field(default_factory=dict)
    latest: dict[int, tuple[float, float]] = field(default_factory=dict)  # each GPU's running total, and its time


def check_run(run: Path, warn: Callable[[str], None]) -> None:
    """Raises RunFileError. It is for when no energy is wanted of it, so that a wrong path is still told of."""
    next(read_records(find_files(run)[0], warn), None)


def measured_energy(run: Path, trace: Trace, gpus: Collection[int] | None, warn: Callable[[str], None]) -> Measured:
    """Raises RunFileError or NotMeasuredError. Steps are used if they cover the trace, as they are finer."""
    start_ns, end_ns = trace.window_ns
    reading = _Reading((trace.base_ns + start_ns) / 1e9, (trace.base_ns + end_ns) / 1e9)
    for file in find_files(run):
        for line, record in read_records(file, warn):
            try:
                reading.add(record)
            except fields.FieldError as error:
                raise RunFileError(f"{file}, line {line}: {error}") from None
    processes = [process for process in reading.processes if process.steps or process.totals]
    if not processes:
        raise NotMeasuredError(f"{run} has no energy for the time of the trace; is it of the same run?")
    own = _likeliest(processes, trace)
    if len({process.host for process in own}) > 1:
        raise NotMeasuredError(f"{run} covers several hosts; name the file of the trace's host")
    on_host = [process for process in processes if process.host == own[0].host]
    chosen = sorted(gpus or {i for p in own for i in p.ranks_gpus} or {i for p in on_host for i in p.totals})
    used = len({activity.device for activity in trace.activities})
    if len(chosen) < used or (len(chosen) > used and not gpus):
        raise NotMeasuredError(f"the trace has {used} GPU(s) and the run has {chosen}; name the trace's with --gpus")
    for kind, sums in (("step", [p.steps for p in (*own, *on_host)]), ("energy", [p.totals for p in on_host])):
        if (joules := reading.total(chosen, sums)) is not None:
            return Measured(joules, chosen, kind, any(process.is_simulated for process in own))
    raise NotMeasuredError(f"{run} does not cover the whole time of the trace on GPU(s) {chosen}")


def _likeliest(processes: list[_Process], trace: Trace) -> list[_Process]:
    """The process that wrote the trace, or all that may have. Containers repeat process ids, so the rank is first."""
    pids = {activity.call.thread[0] for activity in trace.activities if activity.call}
    ranked = [process for process in processes if process.rank is not None and process.rank == trace.rank] or processes
    return [process for process in ranked if process.pid in pids] or ranked


class _Reading:
    def __init__(self, start_s: float, end_s: float) -> None:
        self.processes: list[_Process] = []
        self._start_s, self._end_s = start_s, end_s
        self._current: dict[tuple[str | None, str | None], _Process] = {}

    def add(self, record: Record) -> None:
        kind, key = record["type"], (fields.text(record, "run_id"), fields.text(record, "process"))
        process = self._current.get(key)
        if kind in START_TYPES and not (process and key[1]):  # each part of a folder repeats it
            self.processes.append(_begun(record))
            self._current[key] = self.processes[-1]
        elif process and kind == "step":
            self._add_step(process, record)
        elif process and kind in ("energy", "session_end"):
            self._add_totals(process, record)

    def total(self, gpus: Iterable[int], sums: Sequence[dict[int, _Sum]]) -> float | None:
        """None unless each GPU is covered, and covered once."""
        window_s = self._end_s - self._start_s
        candidates = [[of[gpu] for of in sums if gpu in of] for gpu in gpus]
        whole = [[s for s in of if _LEAST_COVERAGE <= s.seconds / window_s <= 1 + _ROUNDING] for of in candidates]
        return sum(of[0].joules * window_s / of[0].seconds for of in whole) if all(whole) else None

    def _add_step(self, process: _Process, record: Record) -> None:
        end_s = fields.moment(record, "end_ns")
        start_ns = fields.amount(record, "start_ns")
        start_s = start_ns / 1e9 if start_ns else end_s - (fields.amount(record, "duration_s") or 0.0)
        for index, gpu in fields.gpus(record):
            process.ranks_gpus.add(index)
            if joules := fields.amount(gpu, "energy_j"):
                self._add_period(process.steps, index, start_s, end_s, joules)
        if (rank := fields.count(record, "rank")) is not None:
            process.rank = rank

    def _add_totals(self, process: _Process, record: Record) -> None:
        time_s = fields.moment(record, "end_ns")
        for index, gpu in fields.gpus(record):
            before_s, before_j = process.latest.get(index, (process.began_s, 0.0))
            if (joules := fields.amount(gpu, "energy_j")) and time_s > before_s:
                process.latest[index] = time_s, joules
                if joules > before_j:  # or the sensor was silent
                    self._add_period(process.totals, index, before_s, time_s, joules - before_j)

    def _add_period(self, sums: dict[int, _Sum], gpu: int, start_s: float, end_s: float, joules: float) -> None:
        if (inside_s := min(end_s, self._end_s) - max(start_s, self._start_s)) > 0:
            total = sums.setdefault(gpu, _Sum())
            total.joules += joules * inside_s / (end_s - start_s)
            total.seconds += inside_s


def _begun(record: Record) -> _Process:
    return _Process(
        fields.text(record, "hostname"),
        fields.count(record, "pid"),
        fields.count(record, "rank"),
        fields.moment(record, "start_ns"),
        is_simulated=fields.text(record, "energy_source") == "simulated",
    )
