"""What a process wrote beyond its totals: the times of its steps, its spans, its kernels and its GPUs' state."""

from __future__ import annotations

import collections
import json
import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from .._energy.tariff import Tariff
from .._records import fields
from .._records.fields import Fields
from .process import EnergyBatch, Handlers, Process, StepBatch
from .step_insides import KernelLog, PhaseLog
from .step_log import extend_from_text


@dataclass
class GpuState:
    """From a GPU's entries in the `energy` records."""

    times: array[float] = field(default_factory=lambda: array("d"))  # of each utilisation
    utilization: array[float] = field(default_factory=lambda: array("f"))
    readings: int = 0
    has_had_power: bool = False
    silent_times: array[float] = field(default_factory=lambda: array("d"))  # of the later entries that have none
    throttled: collections.Counter[tuple[str, ...]] = field(default_factory=collections.Counter)  # readings, by reasons
    max_temperature_c: float | None = None
    power_limit_w: float | None = None

    def add(self, time: float, gpu: Fields) -> None:
        self.readings += 1
        self._note_power([time], is_known=gpu.get("power_w") is not None)
        if (utilization := fields.amount(gpu, "utilization")) is not None:
            self.times.append(time)
            self.utilization.append(utilization)
        if gpu.get("throttled"):
            self.throttled[tuple(fields.texts(gpu, "throttled"))] += 1
        celsius = fields.number(gpu, "temperature_c")
        if celsius is not None and (self.max_temperature_c is None or celsius > self.max_temperature_c):
            self.max_temperature_c = celsius
        self.power_limit_w = fields.amount(gpu, "power_limit_w") or self.power_limit_w

    def extend(self, times: Sequence[float], columns: Mapping[str, Sequence[str]]) -> None:
        self.readings += len(times)
        self._note_power(times, is_known="power_w" in columns)
        if "utilization" in columns:
            self.times.extend(times)
            extend_from_text(self.utilization, columns["utilization"])
        for reasons, readings in collections.Counter(columns.get("throttled", ())).items():
            self.throttled[tuple(json.loads(reasons))] += readings
        if "temperature_c" in columns:
            self.max_temperature_c = max(self.max_temperature_c or 0.0, *map(float, set(columns["temperature_c"])))

    def _note_power(self, times: Sequence[float], *, is_known: bool) -> None:
        if self.has_had_power and not is_known:
            self.silent_times.extend(times)
        self.has_had_power |= is_known


class SpanLog:
    """The spans on one GPU that are neither steps nor their phases."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.starts, self.ends, self.energy_j = array("d"), array("d"), array("d")

    def add(self, name: str, start: float, end: float, joules: float) -> None:
        self.names.append(name)
        self.starts.append(start)
        self.ends.append(end)
        self.energy_j.append(joules)


class DetailedProcess(Process):
    def __init__(self, start: Fields, file: Path) -> None:
        super().__init__(start, file)
        self.command = fields.texts(start, "cmd")
        self.tariff = Tariff()
        self.exit_code: float | None = None
        self.is_shared = False
        # One entry for each step record.
        self.step_numbers, self.step_ends, self.step_seconds = array("d"), array("d"), array("d")
        self.warmup_j = 0.0
        self.loss_times: dict[str, array[float]] = collections.defaultdict(lambda: array("d"))  # of its `metrics`
        self.states: dict[int, GpuState] = collections.defaultdict(GpuState)
        self.spans: dict[int, SpanLog] = collections.defaultdict(SpanLog)  # by GPU index
        self.phases = PhaseLog()
        self.kernels = KernelLog()
        self._span_names: dict[str, str] = {}  # so that spans of one name share one string

    @classmethod
    def handlers(cls) -> Handlers:
        return super().handlers() | {"phases": cls.add_phases, "kernels": cls.add_kernels}

    def add_step(self, record: Fields) -> None:
        super().add_step(record)
        number = fields.number(record, "step")
        self.step_numbers.append(math.nan if number is None else number)
        self.step_ends.append(self.steps.end)
        self.step_seconds.append(record.get("duration_s") or 0.0)
        if record.get("warmup"):
            self.warmup_j += record.get("energy_j") or 0.0
        for name, value in fields.mapping(record, "train_metrics").items():
            if value is not None and _is_loss(name):
                self.loss_times[name].append(self.steps.end)

    def add_steps(self, batch: StepBatch) -> None:
        super().add_steps(batch)
        if "end_ns" in batch.fields:
            ends = [float(nanoseconds) / 1e9 for nanoseconds in batch.fields["end_ns"]]
        else:
            ends = [datetime.fromisoformat(f"{quoted[1:-2]}+00:00").timestamp() for quoted in batch.fields["ts"]]
        extend_from_text(self.step_numbers, batch.fields["step"])
        self.step_ends.extend(ends)
        extend_from_text(self.step_seconds, batch.fields["duration_s"])
        for name in filter(_is_loss, batch.metrics):
            self.loss_times[name].extend(ends)

    def add_metric(self, record: Fields) -> None:
        super().add_metric(record)
        if record.get("value") is not None and _is_loss(name := record.get("name") or ""):
            self.loss_times[name].append(fields.moment(record, "end_ns"))

    def add_energy(self, record: Fields) -> None:
        super().add_energy(record)
        if not self.finished:
            time = self.start + self.running_s[-1]
            for gpu in record.get("gpus") or ():  # which has been checked
                self.states[int(gpu["idx"])].add(time, gpu)

    def add_energies(self, batch: EnergyBatch) -> None:
        super().add_energies(batch)
        if not self.finished:
            times = array("d", (self.start + seconds for seconds in self.running_s[-len(batch.duration_s) :]))
            for index in set().union(*batch.gpus.values()):
                self.states[index].extend(times, {name: of[index] for name, of in batch.gpus.items() if index in of})

    def add_end(self, record: Fields) -> None:
        super().add_end(record)
        self.tariff = Tariff(*(fields.amount(record, name) for name in Tariff._fields))
        self.exit_code, self.is_shared = fields.number(record, "exit_code"), fields.flag(record, "shared")

    def add_span(self, record: Fields) -> None:
        if fields.text(record, "role") == "phase":  # the running totals hold them
            return
        name = fields.text(record, "name") or "unnamed"
        name = self._span_names.setdefault(name, name)
        end = fields.moment(record, "end_ns")
        start_ns = fields.amount(record, "start_ns")
        start = end - (fields.amount(record, "duration_s") or 0.0) if start_ns is None else start_ns / 1e9
        by_gpu = {index: fields.amount(gpu, "energy_j") for index, gpu in fields.gpus(record)}
        if not by_gpu and (span_j := fields.amount(record, "energy_j")):  # it is for all of the process's
            by_gpu = dict.fromkeys(self.gpus or [0], span_j / max(1, len(self.gpus)))
        for index, joules in by_gpu.items():
            if joules:
                self.spans[index].add(name, start, end, joules)

    def add_phases(self, record: Fields) -> None:
        self.phases.add_totals(record)

    def add_kernels(self, record: Fields) -> None:
        self.kernels.add(record)


def _is_loss(name: str) -> bool:
    return "loss" in name.lower()
