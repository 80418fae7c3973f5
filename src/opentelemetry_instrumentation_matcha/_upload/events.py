"""Ties each record to the process that wrote it, and checks that it has all that OTLP needs.

Everything that can be wrong with a record is found here, so neither signal ever takes a record that the other refuses.
"""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, TraceFlags

from .. import _semconv as names
from .._records.model import (
    EnergyRecord,
    GpuEnergy,
    GpuReading,
    GpusRecord,
    KernelsRecord,
    MetricRecord,
    OtherRecord,
    PeriodRecord,
    PhasesRecord,
    Record,
    RecordError,
    SessionEndRecord,
    SessionStartRecord,
    SpanRecord,
    StartRecord,
    StepRecord,
)
from .._semconv import Attributes

ProcessKey = tuple[str, str | None]
"""A run's id, and the id of one of its processes."""


def known(attributes: Mapping[str, Any]) -> Attributes:
    """Leaves out the attributes whose value is None."""
    return {name: value for name, value in attributes.items() if value is not None}


def measured(value: float | None) -> float | None:
    """Gives None for 0 J or 0 W, which no GPU uses. usematcha writes that where it has no reading."""
    return value or None


def span_context(trace_id: int, span_id: int) -> SpanContext:
    """Makes the context of a sampled span."""
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))


def parse_id(digits: str | None) -> int | None:
    """Converts a trace's or a span's id. All zeros is OpenTelemetry's way to say that there is none."""
    return int(digits or "0", 16) or None


def stored_context(record: StartRecord | PeriodRecord | KernelsRecord | SessionEndRecord) -> SpanContext | None:
    """Gives the context of the span that a record names, if it names one."""
    trace_id, span_id = parse_id(record.trace_id), parse_id(record.span_id)
    return span_context(trace_id, span_id) if trace_id and span_id else None


class Process:
    """The process that wrote some records, as its start record describes it. Each part of its file has a new one."""

    def __init__(self, key: ProcessKey, start: StartRecord, earlier: Process | None) -> None:
        self.key = key
        self.is_usematcha = start.is_usematcha
        self.owns_run = isinstance(start, SessionStartRecord)
        self.start_ns = _time_ns(start, start.start_ns)
        self.part: int = start.part or 1
        self.follows_last_part: bool = earlier is not None and earlier.part + 1 == self.part
        self.rank = start.rank
        self.energy_source = start.energy_source
        self.backend: str | None = None
        self.spans_read = 0
        self._attempt = start.attempt
        self._gpus: dict[int, Attributes] = {}
        self._seed = ascii((key, start.hostname, self.start_ns))

        labels = {names.LABEL_PREFIX + name: value for name, value in start.labels.items()}
        self.run_attributes: Attributes = {names.RUN_ID: key[0], **labels}
        default = {"service.name": "matcha", "service.instance.id": str(uuid.UUID(bytes=self._digest("")[:16]))}
        self.resource = Resource(known({names.HOST_NAME: start.hostname}) | (start.resource or default))
        self.resource_length = len(ascii(dict(self.resource.attributes)))
        self.host_attributes = known({names.HOST_NAME: self.resource.attributes.get(names.HOST_NAME)})
        self.scope = InstrumentationScope(names.SCOPE, None if self.is_usematcha else start.matcha_version)
        self.run_span = stored_context(start) or (self.derive_context("run") if self.owns_run else None)
        self.run_parent_id = parse_id(start.parent_span_id) if self.owns_run else None
        self.add_gpus(start)

    @property
    def attributes(self) -> Attributes:
        """Those that say whose a span or a step's metric is."""
        return self.run_attributes | known({names.RANK: self.rank, names.ATTEMPT: self._attempt})

    def add_gpus(self, record: StartRecord | GpusRecord) -> None:
        """Learns the GPUs that a record lists. Earlier ones stay, for a step that was open when the list changed."""
        self.backend = record.backend or self.backend
        _require(record.gpus, "uuid")
        for gpu in record.gpus:
            self._gpus[gpu.idx] = known(
                {
                    names.HW_ID: gpu.uuid,
                    names.HW_TYPE: "gpu",
                    names.HW_NAME: f"{'tpu' if self.backend == 'tpu' else 'gpu'}{gpu.idx}",
                    names.HW_VENDOR: gpu.vendor,
                    names.HW_MODEL: gpu.name,
                }
            )

    def gpu_attributes(self, gpu: GpuEnergy | GpuReading) -> Attributes:
        """Gives the `hw.*` attributes of the GPU that an entry is about."""
        if gpu.idx not in self._gpus:
            raise RecordError(f"GPU {gpu.idx} is not among those that its process listed")
        return self._gpus[gpu.idx]

    def gpu_energies(self, gpus: Sequence[GpuEnergy]) -> list[tuple[Attributes, float]]:
        """Gives the attributes and the joules of each GPU whose energy was measured."""
        return [(self.gpu_attributes(gpu), joules) for gpu in gpus if (joules := measured(gpu.energy_j))]

    def derive_context(self, name: str) -> SpanContext:
        """Makes ids for a span that has none stored. Every upload derives the same ones from the same name."""
        digest = self._digest(name)
        return span_context(int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:24], "big"))

    def _digest(self, name: str) -> bytes:
        return hashlib.sha256(f"{self._seed} {name}".encode()).digest()


class Event(NamedTuple):
    """A record that can be sent, with its process and its times in Unix nanoseconds."""

    record: Record
    process: Process
    start_ns: int  # the same as `end_ns`, unless the record measures a step, a span or a run
    end_ns: int


class EventReader:
    """Turns the records of one or more files into events, and remembers the processes that it has met."""

    def __init__(self) -> None:
        self._processes: dict[ProcessKey, Process] = {}
        self._unended: set[ProcessKey] = set()

    def read(self, record: Record, text: str) -> Event | None:
        """Gives the event of a record and its JSON, or None if it holds no telemetry.

        Raises:
            RecordError: If the record cannot be sent.
        """
        if isinstance(record, OtherRecord):
            return None
        if "\\ud" in text or "\\uD" in text:
            record = _with_valid_unicode(record)
        if record.run_id is None:
            raise RecordError('"run_id" is missing')
        key = record.run_id, record.process
        process = self._processes.get(key)
        if isinstance(record, StartRecord):
            process = self._processes[key] = Process(key, record, process)
            if process.owns_run:
                self._unended.add(key)
            return Event(record, process, process.start_ns, process.start_ns)
        if not process:
            raise RecordError("no session_start or process_start of its process comes before it")
        if isinstance(record, GpusRecord):
            process.add_gpus(record)
            return None
        _check(record, process)
        event = Event(record, process, *_times(record, process))
        if isinstance(record, PeriodRecord):
            process.spans_read += 1
            process.rank = process.rank if record.rank is None else record.rank  # it may learn its rank late
        elif isinstance(record, SessionEndRecord):
            self._unended.discard(key)
        return event

    def unended_runs(self) -> set[str]:
        """Gives the ids of the runs that have started and have no `session_end`."""
        return {run_id for run_id, _ in self._unended}

    def forget(self) -> None:
        """Forgets every process, so that nothing builds on a file that could not be read to its end."""
        self._processes.clear()
        self._unended.clear()


def _with_valid_unicode(record: Record) -> Record:
    """Replaces half a surrogate pair, as from an undecodable label. JSON can hold one, and protobuf cannot."""
    encoded = json.dumps(msgspec.to_builtins(record), ensure_ascii=False).encode(errors="replace")
    return msgspec.convert(json.loads(encoded), type(record))


def _check(record: Record, process: Process) -> None:
    """Insists on the fields that other commands can do without."""
    if isinstance(record, StepRecord):
        _require([record], "step")
    elif isinstance(record, SpanRecord | MetricRecord):
        _require([record], "name")
    elif isinstance(record, PhasesRecord):
        _require(record.phases, "name", "energy_j")
    elif isinstance(record, KernelsRecord) and stored_context(record):
        _require(record.kernels, "name", "count", "total_us")
    if isinstance(record, PeriodRecord | EnergyRecord | SessionEndRecord):
        for gpu in record.gpus:
            process.gpu_attributes(gpu)


def _require(entries: Iterable[object], *fields: str) -> None:
    for entry in entries:
        for field in fields:
            if getattr(entry, field) is None:
                raise RecordError(f'"{field}" is missing')


def _times(record: Record, process: Process) -> tuple[int, int]:
    if not isinstance(record, PeriodRecord | SessionEndRecord):
        return (time_ns := _time_ns(record)), time_ns
    end_ns = _time_ns(record, record.end_ns)
    if isinstance(record, PeriodRecord) and record.start_ns:
        return record.start_ns, end_ns
    if isinstance(record, SessionEndRecord) and not process.is_usematcha:
        return process.start_ns, end_ns
    if record.duration_s is None:
        raise RecordError('"duration_s" is missing')
    if (start_ns := end_ns - round(record.duration_s * 1e9)) < 0:
        raise RecordError('"duration_s" reaches back before 1970')
    return start_ns, end_ns


def _time_ns(record: Record, exact_ns: int | None = None) -> int:
    """Gives the exact time if the record has one, and otherwise that of its `ts`."""
    time_ns = exact_ns or round(record.time_s * 1e6) * 1000  # a float holds the microseconds, but no more
    if not 0 < time_ns < 2**63:
        raise RecordError('"ts" must be a time between 1970 and 2262')
    return time_ns
