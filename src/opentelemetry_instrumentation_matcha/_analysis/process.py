"""What one process wrote, gathered from its records."""

from __future__ import annotations

import bisect
import collections
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._records import fields
from .._records.fields import FieldError, Fields
from .step_log import GpuColumns, StepLog, UsematchaStepLog, extend_from_text

SHORTEST_UUID = 32  # shorter ids, such as apple-gpu-0, repeat from host to host
_WIDEST_INTERPOLATION_S = 5.0


class Gpu(NamedTuple):
    key: str  # equal for the same device in any process
    name: str


class GpuTotal(NamedTuple):
    energy_j: float
    avg_power_w: float | None = None
    peak_power_w: float | None = None


@dataclass(frozen=True)
class Total:
    """From a `session_end`, or from an `energy` record."""

    energy_j: float | None
    duration_s: float
    avg_power_w: float | None
    peak_power_w: float | None
    gpus: dict[int, GpuTotal]
    incomplete: bool


class StepBatch(NamedTuple):
    """Many measured step records, as columns of text that is known to be valid."""

    fields: Mapping[str, Sequence[str]]
    gpu_energy_j: Mapping[int, Sequence[str]]
    metrics: Mapping[str, Sequence[str]]
    end: float


class EnergyBatch(NamedTuple):
    """Likewise for energy records, of which a later one will follow."""

    duration_s: Sequence[str]
    gpus: Mapping[str, Mapping[int, Sequence[str]]]  # by field, and then by index


Handlers = dict[str, Callable[[Any, Fields], None]]


class Process:
    def __init__(self, start: Fields, file: Path) -> None:
        self.file = file  # the first, if it has parts
        self.run_id = fields.text(start, "run_id") or ""
        self.id = fields.text(start, "process")  # usematcha's have none
        self.is_owner = start["type"] == "session_start"
        self.owner_span_id = fields.text(start, "span_id")
        self.hostname = fields.text(start, "hostname") or ""
        self.rank = fields.count(start, "rank")
        self.attempt = fields.count(start, "attempt") or 0
        self.part = fields.count(start, "part") or 1
        labels = fields.mapping(start, "labels")
        self.labels = {key: value for key in labels if (value := fields.text(labels, key)) is not None}
        self.energy_source = fields.text(start, "energy_source")
        self.start = fields.moment(start, "start_ns")
        self.finished = False
        self.total: Total | None = None
        self.steps = StepLog() if self.id else UsematchaStepLog()
        self.metrics: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))
        self.gpus: dict[int, Gpu] = {}
        self.ever_listed: dict[int, Gpu] = {}
        self.running_s = array("d")
        self.running_j = GpuColumns("d")
        self.add_gpus(start)

    @classmethod
    def handlers(cls) -> Handlers:
        """The method for each type of record that it reads."""
        return {
            "step": cls.add_step,
            "span": cls.add_span,
            "energy": cls.add_energy,
            "metric": cls.add_metric,
            "gpus": cls.add_gpus,
            "session_end": cls.add_end,
        }

    @property
    def end(self) -> float:
        """The last moment that its records reach."""
        return max(self.start + (self.total.duration_s if self.total else 0.0), self.steps.end)

    def gpu_key(self, index: int) -> str:
        return self.ever_listed[index].key if index in self.ever_listed else f"{self.hostname}/{index}"

    def add_gpus(self, record: Fields) -> None:
        self.gpus = {}
        for index, gpu in fields.gpus(record):
            uuid = fields.text(gpu, "uuid") or ""
            is_unique = len(uuid) >= SHORTEST_UUID and self.energy_source != "simulated"
            key = uuid if is_unique else f"{self.hostname}/{uuid or index}"
            self.gpus[index] = Gpu(key, fields.text(gpu, "name") or "unknown")
        self.ever_listed |= self.gpus

    def add_step(self, record: Fields) -> None:
        self.steps.add(record)
        metrics = fields.mapping(record, "train_metrics")
        for name in metrics:
            if (value := fields.number(metrics, name)) is not None:
                self.metrics[name].append(value)

    def add_steps(self, batch: StepBatch) -> None:
        self.steps.extend(batch.fields, batch.gpu_energy_j, batch.end)
        for name, column in batch.metrics.items():
            extend_from_text(self.metrics[name], column)

    def add_span(self, record: Fields) -> None:
        """No total needs spans. But they can be most of a file, and only a handled type takes the shortcut."""

    def add_metric(self, record: Fields) -> None:
        name, value = fields.text(record, "name"), fields.number(record, "value")
        if name and value is not None:
            self.metrics[name].append(value)

    def add_energy(self, record: Fields) -> None:
        if not self.finished:
            self._add_total(record, "running_energy_j")

    def add_energies(self, batch: EnergyBatch) -> None:
        if not self.finished:
            extend_from_text(self.running_s, batch.duration_s)
            self.running_j.extend(len(batch.duration_s), batch.gpus.get("energy_j", {}))

    def add_end(self, record: Fields) -> None:
        if self.finished:
            raise FieldError("a second session_end for one session_start")
        self._add_total(record, "total_energy_j")
        self.finished = True

    def energy_until(self, time: float) -> float | None:
        """What the GPUs of its total had used when steps began, or None without running totals close on both sides."""
        elapsed_s, times = time - self.start, self.running_s
        if not self.id or not self.total:
            return None
        if elapsed_s <= 0:
            return 0.0
        after = bisect.bisect_left(times, elapsed_s)
        if after == len(times):
            return self.total.energy_j
        before_s = times[after - 1] if after else 0.0
        columns = [column for index, column in self.running_j.by_index().items() if index in self.total.gpus]
        if not columns or times[after] - before_s > _WIDEST_INTERPOLATION_S:
            return None

        def total_at(row: int) -> float:
            return sum(column[row] for column in columns if row >= 0 and not math.isnan(column[row]))

        before_j, after_j = total_at(after - 1), total_at(after)
        # Power jumps where the steps begin, so the rate that follows fits better than the mean across the jump.
        next_s = times[after + 1] - times[after] if after + 2 < len(times) else 0.0
        if 0 < next_s <= _WIDEST_INTERPOLATION_S:
            watts = max(0.0, total_at(after + 1) - after_j) / next_s
            return max(before_j, after_j - watts * (times[after] - elapsed_s))
        return before_j + (after_j - before_j) * (elapsed_s - before_s) / (times[after] - before_s)

    def _add_total(self, record: Fields, name: str) -> None:
        listed = fields.gpus(record)
        # usematcha writes 0 J where a counter was reset or cannot be read.
        gpus = {
            index: GpuTotal(joules, fields.amount(gpu, "avg_power_w"), fields.amount(gpu, "peak_power_w"))
            for index, gpu in listed
            if (joules := fields.amount(gpu, "energy_j"))
        }
        share = self.running_j.add(listed)
        joules, duration_s = fields.amount(record, name), fields.amount(record, "duration_s")
        avg_w, peak_w = fields.amount(record, "avg_power_w"), fields.amount(record, "peak_power_w")
        self.total = Total(
            energy_j=joules * share if joules else None,
            duration_s=max(0.0, fields.moment(record, "end_ns") - self.start) if duration_s is None else duration_s,
            avg_power_w=avg_w * share if avg_w else None,
            peak_power_w=peak_w if peak_w and share == 1 else None,
            gpus=gpus,
            incomplete=fields.flag(record, "incomplete"),
        )
        self.running_s.append(self.total.duration_s)
        self.energy_source = fields.text(record, "energy_source") or self.energy_source
