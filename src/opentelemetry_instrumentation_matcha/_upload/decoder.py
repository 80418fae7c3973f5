"""Turns each record into an event, with the attributes that a live run gives it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from opentelemetry.trace import SpanKind

from .. import _semconv as names
from .._meter.progress import StepSource
from .._outputs.attributes import Attributes
from .._outputs.records import known
from .._records.reader import START_TYPES, Record
from . import fields
from .events import Event, Reading, Span, Steps
from .fields import FieldError, Fields
from .kernels import kernel_spans
from .process import Process, ProcessKey, process_key, stored_context


class Decoder:
    def __init__(self) -> None:
        self._processes: dict[ProcessKey, Process] = {}
        self._unended: dict[ProcessKey, Process] = {}
        self._spans_in_part: Counter[ProcessKey] = Counter()
        self._usematcha_totals: dict[ProcessKey, dict[object, float]] = {}

    def decode(self, record: Record) -> Event | None:
        """None for a record that holds no telemetry, or is of a later version's type."""
        kind = record["type"]
        if kind in START_TYPES:
            return self._start(record)
        if kind not in ("gpus", "step", "span", "metric", "phases", "energy", "kernels", "session_end"):
            return None
        if not (process := self._processes.get(process_key(record))):
            raise FieldError("no session_start or process_start of its process comes before it")
        if kind == "gpus":
            process.learn_gpus(record)
            return None
        return self._event(Event(process, fields.time_ns(record, "end_ns")), record)

    def _event(self, event: Event, record: Record) -> Event:
        kind, process = record["type"], event.process
        if kind == "step":
            self._step(event, record)
        elif kind == "span":
            self._span(event, record)
        elif kind == "metric":
            name = names.TRAIN_METRIC_PREFIX + fields.required(fields.text, record, "name")
            event.logged = {} if (value := fields.logged_value(record, "value")) is None else {name: value}
        elif kind == "phases":
            event.phases = {
                fields.required(fields.text, phase, "name"): float(fields.required(fields.amount, phase, "energy_j"))
                for phase in fields.objects(record, "phases")
            }
        elif kind == "kernels":
            event.kernels = list(kernel_spans(process, record))
        elif kind == "energy":
            event.readings = [_reading(process.device(index), gpu) for index, gpu in fields.gpus(record)]
        else:
            self._end(event, record)
        return event

    def _span(self, event: Event, record: Fields) -> None:
        role = {names.ROLE: fields.text(record, "role") or "other"}
        name = fields.required(fields.text, record, "name")
        stands_alone = fields.text(record, "scope") is None and record.get("parent_span_id") is None
        event.span = self._window(event, record, name, known(role), linked=stands_alone)

    def unended_runs(self) -> set[str]:
        return {run_id for run_id, _ in self._unended}

    def forget(self) -> None:
        """After a file that could not be read to its end, so that the next part does not build on it."""
        self._processes.clear()
        self._unended.clear()

    def _start(self, record: Fields) -> Event:
        process = Process(record)
        earlier = self._processes.get(process.key)
        process.follows_its_last_part = earlier is not None and earlier.part + 1 == process.part
        self._processes[process.key] = process
        if process.owns_run:
            self._unended[process.key] = process
        self._spans_in_part.pop(process.key, None)
        self._usematcha_totals.pop(process.key, None)
        return Event(process, process.start_ns, is_first=True)

    def _step(self, event: Event, record: Fields) -> None:
        process, number = event.process, fields.count(record, "step_gap") or 1
        source = fields.text(record, "step_source") or StepSource.LOG.value
        energy_j = _measured(record, "energy_j")
        tokens = event.tokens = fields.count(record, "tokens")
        logged = fields.mapping(fields.logged_value, record, "train_metrics")
        event.logged = {names.TRAIN_METRIC_PREFIX + key: value for key, value in logged.items()}
        attributes = {
            names.ROLE: "step",
            names.STEP: fields.required(fields.count, record, "step"),
            names.STEP_COUNT: number,
            names.STEP_SOURCE: source,
            names.ENERGY_PER_STEP_J: energy_j and energy_j / number,
            names.WARMUP: fields.flag(record, "warmup") or None,
            names.TOKENS: tokens,
            names.ENERGY_PER_TOKEN_J: energy_j / tokens if energy_j and tokens else None,
            **event.logged,
        }
        name, is_automatic = fields.text(record, "name") or names.STEP_SPAN, source != StepSource.SPAN.value
        span = event.span = self._window(event, record, name, known(attributes), linked=is_automatic)
        if not fields.flag(record, "warmup") and span.end_ns >= span.start_ns:
            event.steps = Steps(number, span.start_ns, (span.end_ns - span.start_ns) / 1e9, energy_j)
        if process.is_usematcha:  # which stores no running totals
            totals = self._usematcha_totals.setdefault(process.key, {})
            event.readings = list(_running_totals(totals, _gpu_energies(process, record)))

    def _window(self, event: Event, record: Fields, name: str, attributes: Attributes, *, linked: bool = False) -> Span:
        process = event.process
        self._spans_in_part[process.key] += 1
        if (rank := fields.count(record, "rank")) is not None:  # a process may learn it after its first record
            process.rank = rank
        return Span(
            name,
            stored_context(record) or process.derive_context(f"{process.part}.{self._spans_in_part[process.key]}"),
            fields.hex_id(record, "parent_span_id", 16),
            process.run_span if linked else None,
            fields.nanoseconds(record, "start_ns") or _start_ns(event, record),
            event.time_ns,
            process.identity() | _energy_attributes(process, record, "energy_j") | attributes,
            fields.text(record, "scope"),
            SpanKind.__members__.get(fields.text(record, "kind") or "", SpanKind.INTERNAL),
        )

    def _end(self, event: Event, record: Fields) -> None:
        process, energy_j = event.process, _measured(record, "total_energy_j")
        bill = {names.COST: _real(fields.amount(record, "cost")), names.CO2_G: _real(fields.amount(record, "co2_g"))}
        attributes = known({names.ROLE: "run", names.ENERGY_WH: energy_j and energy_j / 3600, **bill})
        event.span = Span(
            names.RUN_SPAN,
            (process.owns_run and process.run_span) or stored_context(record) or process.derive_context("run"),
            fields.hex_id(record, "parent_span_id", 16) or process.run_parent_id,
            None,
            _start_ns(event, record) if process.is_usematcha else process.start_ns,
            event.time_ns,
            process.identity() | _energy_attributes(process, record, "total_energy_j") | attributes,
        )
        gpus = _gpu_energies(process, record)
        event.readings = [Reading(device, {names.HW_ENERGY: joules}) for device, joules in gpus]
        event.is_last = True
        self._unended.pop(process.key, None)


def _start_ns(event: Event, record: Fields) -> int:
    if (start_ns := event.time_ns - round(fields.required(fields.amount, record, "duration_s") * 1e9)) < 0:
        raise FieldError('"duration_s" reaches back before 1970')
    return start_ns


def _measured(record: Fields, name: str) -> float | None:
    """No GPU uses 0 J or 0 W. usematcha writes that where it has no reading."""
    return _real(fields.amount(record, name)) or None


def _real(value: float | None) -> float | None:
    """A series keeps one type, though JSON may spell 300.0 as 300."""
    return None if value is None else float(value)


def _gpu_energies(process: Process, record: Fields) -> list[tuple[Attributes, float]]:
    energies = ((process.device(index), _measured(gpu, "energy_j")) for index, gpu in fields.gpus(record))
    return [(device, joules) for device, joules in energies if joules is not None]


def _running_totals(totals: dict[object, float], energies: list[tuple[Attributes, float]]) -> Iterator[Reading]:
    for device, joules in energies:
        total = totals[device[names.HW_ID]] = totals.get(device[names.HW_ID], 0.0) + joules
        yield Reading(device, {names.HW_ENERGY: total})


def _energy_attributes(process: Process, record: Fields, energy_field: str) -> Attributes:
    energy_j, gpus = _measured(record, energy_field), _gpu_energies(process, record)
    source = fields.text(record, "energy_source")
    shared = None if record.get("shared") is None else fields.flag(record, "shared")
    attributes = {
        names.HOST_DURATION_S: _real(fields.amount(record, "host_duration_s")),
        names.GPU_SHARED: shared,
        names.INCOMPLETE: fields.flag(record, "incomplete") or None,
        names.GPU_COVERS_CPU: fields.flag(record, "covers_cpu") or None,
        names.CPU_ENERGY_J: _measured(record, "cpu_energy_j"),
        names.DRAM_ENERGY_J: _measured(record, "dram_energy_j"),
    }
    if energy_j is None and not gpus:
        return known(attributes)
    return known(
        {
            names.ENERGY_J: energy_j,
            names.AVG_POWER_W: _measured(record, "avg_power_w"),
            names.PEAK_POWER_W: _measured(record, "peak_power_w"),
            names.ATTRIBUTION: fields.text(record, "attribution"),
            names.ENERGY_ERROR_J: _measured(record, "energy_error_j"),
            names.ENERGY_SOURCE: source or process.energy_source,
            names.BACKEND: process.backend,
            names.GPU_IDS: tuple(device[names.HW_ID] for device, _ in gpus) or None,
            names.GPU_ENERGY_J: tuple(joules for _, joules in gpus) or None,
            **attributes,
        }
    )


def _reading(device: Attributes, gpu: Fields) -> Reading:
    values = {
        names.HW_ENERGY: _measured(gpu, "energy_j"),
        names.HW_POWER: _measured(gpu, "power_w"),
        names.HW_TEMPERATURE: _real(fields.number(gpu, "temperature_c")),
        names.GPU_POWER_LIMIT: _measured(gpu, "power_limit_w"),
        names.GPU_UTILIZATION: _real(fields.amount(gpu, "utilization")),
        names.GPU_MEMORY_USAGE: fields.count(gpu, "memory_used_bytes"),
    }
    readings = {name: value for name, value in values.items() if value is not None}
    return Reading(device, readings, fields.texts(gpu, "throttled"))
