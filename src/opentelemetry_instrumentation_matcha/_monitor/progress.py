"""How far the latest run has come, from whichever of its records have been seen."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._analysis.process import SHORTEST_UUID
from .._records import fields
from .._records.fields import FieldError, Fields
from .._records.reader import START_TYPES
from .snapshot import Run

_MOST_WRITERS = 4096
_KEPT_STEPS = 300  # ranks write theirs up to five seconds apart, and at most 50 a second
_SILENCE_S = 15.0


class _Step(NamedTuple):
    end: float
    duration_s: float | None
    number: int
    gap: int  # how many steps it holds
    record: Fields


class _Writer:
    """One process of a run."""

    def __init__(self, file: Path, time: float) -> None:
        self.file = file
        self.began = self.wrote_at = time
        self.hostname: str | None = None  # until its first record has been seen
        self.gpus: dict[int, str] = {}  # the key of each index
        self.is_first_on_host = self.has_totals = self.finished = False
        self.steps: collections.deque[_Step] = collections.deque(maxlen=_KEPT_STEPS)

    def add(self, record: Fields, time: float) -> None:
        kind = record["type"]
        self.wrote_at = max(self.wrote_at, time)
        if kind == "step" and (number := fields.count(record, "step")) is not None:
            if not self.steps or time >= self.steps[-1].end:  # a part is read again once it is gzipped
                duration_s, gap = fields.amount(record, "duration_s"), fields.count(record, "step_gap") or 1
                self.steps.append(_Step(time, duration_s, number, gap, record))
        elif kind in START_TYPES:
            self.began = fields.moment(record, "start_ns")
            self.hostname = fields.text(record, "hostname") or ""
            self.is_first_on_host = kind == "session_start"
        if kind in (*START_TYPES, "gpus"):
            uuids = {index: fields.text(gpu, "uuid") or "" for index, gpu in fields.gpus(record)}
            self.gpus = {i: uuid if len(uuid) >= SHORTEST_UUID else self.place(i) for i, uuid in uuids.items()}
        self.has_totals |= kind in ("session_start", "energy", "session_end")
        self.finished |= kind == "session_end"

    def place(self, index: int) -> str:
        return f"{self.hostname}/{index}"

    def stepping_gpus(self) -> list[int]:
        return [index for index, _ in fields.gpus(self.steps[-1].record)] or list(self.gpus) or [0]


class Progress:
    def __init__(self) -> None:
        self.problem: str | None = None
        self._writers: dict[tuple[str, str], _Writer] = {}

    def add(self, record: Fields, file: Path) -> None:
        if record["type"] == "columns":  # placeholders
            return
        with self._skipping_nonsense():
            process, time = fields.text(record, "process"), fields.moment(record, "end_ns")
            key = (fields.text(record, "run_id") or "", process or str(file))
            if key not in self._writers or (not process and record["type"] == "session_start"):  # as in usematcha
                self._writers[key] = _Writer(file, time)
                if len(self._writers) > _MOST_WRITERS:
                    del self._writers[min(self._writers, key=lambda key: self._writers[key].wrote_at)]
            self._writers[key].add(record, time)

    def forget(self, file: Path) -> None:
        self.problem = None
        self._writers = {key: writer for key, writer in self._writers.items() if writer.file != file}

    def run(self, now: float) -> Run:
        if not self._writers:
            return Run()
        run_id, writers = self._latest()
        age_s = max(0.0, now - max(writer.wrote_at for writer in writers))
        owners = [writer for writer in writers if writer.has_totals]
        stepping = [writer for writer in writers if writer.steps]
        patience_s = _SILENCE_S + 2 * max((writer.steps[-1].duration_s or 0.0 for writer in stepping), default=0.0)
        run = Run("silent" if age_s > patience_s else "running", run_id=run_id, age_s=age_s)
        if owners and all(owner.finished for owner in owners):
            run = run._replace(state="finished")
        if stepping:
            latest = max((writer.steps[-1] for writer in stepping), key=lambda step: step.end)
            run = run._replace(step=latest.number)
            stepping = [writer for writer in stepping if writer.steps[-1].end >= latest.end - patience_s]
            with self._skipping_nonsense():
                run = _with_latest_step(run, stepping)
        return run

    @contextlib.contextmanager
    def _skipping_nonsense(self) -> Iterator[None]:
        try:
            yield
        except FieldError as error:
            self.problem = f"skipped a record: {error}"

    def _latest(self) -> tuple[str, list[_Writer]]:
        """Of runs that write side by side, the one that began last, so that the screen does not flit between them."""
        runs: dict[str, list[_Writer]] = collections.defaultdict(list)
        for (run_id, _), writer in self._writers.items():
            runs[run_id].append(writer)
        newest = max(writer.wrote_at for writer in self._writers.values())
        current = [run_id for run_id, its in runs.items() if max(w.wrote_at for w in its) >= newest - _SILENCE_S]
        run_id = max(current, key=lambda run_id: max(writer.began for writer in runs[run_id]))
        # Ids are reused, and jobs restarted.
        launch = max((writer.began for writer in runs[run_id] if writer.is_first_on_host), default=-math.inf)
        return run_id, [w for w in runs[run_id] if w.wrote_at > launch or w.began >= launch]


def _with_latest_step(run: Run, stepping: Sequence[_Writer]) -> Run:
    """Adds the figures of the latest step that every rank has written, with each GPU counted once."""
    are_known = all(writer.hostname is not None for writer in stepping)
    claims = [
        (writer.gpus.get(index, writer.place(index)) if are_known else f"{writer.file}/{index}", writer, index)
        for writer in sorted(stepping, key=lambda writer: writer.steps[-1].end)
        for index in writer.stepping_gpus()
    ]
    holders = {key: (writer, index) for key, writer, index in claims}
    number = min(writer.steps[-1].number for writer, _ in holders.values())
    steps = {writer: _holding(writer, number) for writer, _ in holders.values()}
    joules = [_joules_per_step(step, index, writer) for writer, index in holders.values() if (step := steps[writer])]
    # Without their first records, two ranks that both say GPU 0 may have one GPU or two.
    is_whole = len(joules) == len(holders) and all(joules) and (are_known or len(holders) == len(claims))
    shown = [step for step in steps.values() if step]
    logged = next(filter(None, (fields.mapping(step.record, "train_metrics") for step in shown)), {})
    return run._replace(
        energy_per_step_j=sum(filter(None, joules)) if is_whole else None,
        step_gpus=len(holders) if is_whole else None,
        step_duration_s=max((step.duration_s or 0.0) / step.gap for step in shown) or None,
        train_metrics={name: v for name, v in logged.items() if type(v) in (int, float) and abs(v) < 1e300},
        gpu_keys=frozenset(holders),
    )


def _holding(writer: _Writer, number: int) -> _Step | None:
    for step in reversed(writer.steps):
        if step.number - step.gap < number <= step.number:
            return step
    return None


def _joules_per_step(step: _Step, index: int, writer: _Writer) -> float | None:
    record = step.record
    if fields.flag(record, "warmup") or fields.flag(record, "incomplete"):
        return None
    if gpus := dict(fields.gpus(record)):
        return (fields.amount(gpus.get(index, {}), "energy_j") or 0.0) / step.gap
    return (fields.amount(record, "energy_j") or 0.0) / step.gap / len(writer.stepping_gpus())
