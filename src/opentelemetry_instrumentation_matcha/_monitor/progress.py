"""Works out how far the latest run has come, from whichever of its records have been seen."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from pathlib import Path

from .._records.model import (
    SHORTEST_UUID,
    EnergyRecord,
    GpusRecord,
    OtherRecord,
    Record,
    SessionEndRecord,
    SessionStartRecord,
    StartRecord,
    StepRecord,
)
from .snapshot import Run

_MOST_PROCESSES = 4096  # keeps memory flat in a folder that many runs write to
_KEPT_STEPS = 300  # ranks write theirs up to five seconds apart, and at most 50 a second
_SILENCE_S = 15.0  # three times the longest that a running job holds a record back


def index_key(hostname: str | None, index: int) -> str:
    """Name a GPU whose UUID is missing, or is too short to be unique across hosts."""
    return f"{hostname}/{index}"


class _Process:
    """What one process of a run has written."""

    def __init__(self, file: Path, time: float) -> None:
        self.file = file
        self.began = self.wrote_at = time
        self.hostname: str | None = None  # until its first record has been seen
        self.gpu_keys: dict[int, str] = {}  # by index
        self.is_first_on_host = self.has_totals = self.finished = False
        self.steps: collections.deque[StepRecord] = collections.deque(maxlen=_KEPT_STEPS)

    @property
    def last_step(self) -> StepRecord:
        return self.steps[-1]

    @property
    def stepping_gpus(self) -> list[int]:
        return [gpu.idx for gpu in self.last_step.gpus] or list(self.gpu_keys) or [0]

    def add(self, record: Record) -> None:
        """Take in one of its records."""
        self.wrote_at = max(self.wrote_at, record.time_s)
        if isinstance(record, StepRecord) and record.step is not None:
            if not self.steps or record.time_s >= self.last_step.time_s:  # a part is read again once it is gzipped
                self.steps.append(record)
        elif isinstance(record, StartRecord):
            self.began, self.hostname = record.time_s, record.hostname or ""
            self.is_first_on_host = isinstance(record, SessionStartRecord)
        if isinstance(record, StartRecord | GpusRecord):
            self.gpu_keys = {
                gpu.idx: gpu.uuid if gpu.uuid and len(gpu.uuid) >= SHORTEST_UUID else index_key(self.hostname, gpu.idx)
                for gpu in record.gpus
            }
        self.has_totals |= isinstance(record, SessionStartRecord | EnergyRecord | SessionEndRecord)
        self.finished |= isinstance(record, SessionEndRecord)

    def record_of(self, number: int) -> StepRecord | None:
        """Find the record that holds a step, which may be one of several that were measured together."""
        return next((step for step in reversed(self.steps) if 0 <= _number(step) - number < _count(step)), None)


class Progress:
    """Collects the records of any number of runs, and describes the latest."""

    def __init__(self) -> None:
        self._processes: dict[tuple[str, str], _Process] = {}  # by run and process id

    def add(self, record: Record, file: Path) -> None:
        """Take in a record from a file. Raises RecordError if it has no time."""
        if isinstance(record, OtherRecord):
            return
        key = (record.run_id or "", record.process or str(file))
        is_usematcha_start = not record.process and isinstance(record, SessionStartRecord)
        if key not in self._processes or is_usematcha_start:
            self._processes[key] = _Process(file, record.time_s)
        self._processes[key].add(record)
        if len(self._processes) > _MOST_PROCESSES:
            del self._processes[min(self._processes, key=lambda key: self._processes[key].wrote_at)]

    def forget(self, file: Path) -> None:
        """Drop what came from a file that has been replaced."""
        self._processes = {key: process for key, process in self._processes.items() if process.file != file}

    def run(self, now: float) -> Run:
        """Describe the latest run as it stands at a Unix time."""
        if not self._processes:
            return Run()
        run_id, processes = self._latest_run()
        age_s = max(0.0, now - max(process.wrote_at for process in processes))
        owners = [process for process in processes if process.has_totals]
        stepping = [process for process in processes if process.steps]
        silence_s = _SILENCE_S + 2 * max((_duration_s(process.last_step) for process in stepping), default=0.0)
        is_finished = owners and all(owner.finished for owner in owners)
        run = Run("finished" if is_finished else "silent" if age_s > silence_s else "running", None, run_id, age_s)
        if not stepping:
            return run
        latest = max((process.last_step for process in stepping), key=lambda step: step.time_s)
        still_stepping = [process for process in stepping if process.last_step.time_s >= latest.time_s - silence_s]
        return _with_step_figures(run._replace(step=latest.step), still_stepping)

    def _latest_run(self) -> tuple[str, list[_Process]]:
        """Of runs that write side by side it is the one that began last, so that the screen keeps to one."""
        runs: dict[str, list[_Process]] = collections.defaultdict(list)
        for (run_id, _), process in self._processes.items():
            runs[run_id].append(process)
        newest = max(process.wrote_at for process in self._processes.values())
        current = [run_id for run_id, its in runs.items() if max(p.wrote_at for p in its) >= newest - _SILENCE_S]
        run_id = max(current, key=lambda run_id: max(process.began for process in runs[run_id]))
        # Ids are reused and jobs restarted, so only the processes of the latest launch count.
        launch = max((process.began for process in runs[run_id] if process.is_first_on_host), default=-math.inf)
        return run_id, [process for process in runs[run_id] if process.wrote_at > launch or process.began >= launch]


def _with_step_figures(run: Run, stepping: Sequence[_Process]) -> Run:
    """Adds the figures of the latest step that every rank has written, with each GPU counted once."""
    hosts_are_known = all(process.hostname is not None for process in stepping)

    def key_of(process: _Process, index: int) -> str:
        if not hosts_are_known:
            return index_key(str(process.file), index)
        return process.gpu_keys.get(index) or index_key(process.hostname, index)

    by_time = sorted(stepping, key=lambda process: process.last_step.time_s)
    claims = [(process, index) for process in by_time for index in process.stepping_gpus]
    gpus = {key_of(*claim): claim for claim in claims}  # the process that stepped last speaks for a GPU
    number = min(_number(process.last_step) for process, _ in gpus.values())
    records = {process: process.record_of(number) for process, _ in gpus.values()}
    joules = [_joules_per_step(records[process], index, process) for process, index in gpus.values()]
    # Without their first records, two ranks that both say GPU 0 may have one GPU or two.
    is_whole = all(joules) and (hosts_are_known or len(gpus) == len(claims))
    steps = [record for record in records.values() if record]
    logged = next((step.train_metrics for step in steps if step.train_metrics), {})
    return run._replace(
        energy_per_step_j=sum(joules) if is_whole else None,
        step_gpus=len(gpus) if is_whole else None,
        step_duration_s=max(_duration_s(step) / _count(step) for step in steps) or None,
        train_metrics={name: value for name, value in logged.items() if math.isfinite(value)},
        gpu_keys=frozenset(gpus),
    )


def _joules_per_step(step: StepRecord | None, index: int, process: _Process) -> float:
    """One GPU's part of a step, or 0 if it has no sound figure."""
    if step is None or step.warmup or step.incomplete:
        return 0.0
    if step.gpus:
        return next((gpu.energy_j or 0.0 for gpu in step.gpus if gpu.idx == index), 0.0) / _count(step)
    return (step.energy_j or 0.0) / _count(step) / len(process.stepping_gpus)


def _number(step: StepRecord) -> int:
    return step.step or 0  # only numbered steps are kept


def _duration_s(step: StepRecord) -> float:
    return max(step.duration_s or 0.0, 0.0)  # a job can end a span of its own before its start


def _count(step: StepRecord) -> int:
    return step.step_gap or 1
