"""Ties each record to the process that wrote it, and checks that it has all that OTLP needs.

Everything that can be wrong with a record is found here, so neither signal ever takes a record that the other refuses.
"""

from __future__ import annotations

import hashlib
import json
import uuid
from collections.abc import Iterable, Sequence

import msgspec

from .. import _semconv as names
from .._devices.ids import repeats_across_hosts
from .._records.model import (
    MAX_INTEGER,
    EnergyRecord,
    GpuEnergy,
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
    wrong_value,
)
from .._semconv import Attributes, known
from .encoding import encode_resource, encode_scope

ProcessKey = tuple[str, str | None]
"""A run's id, and the id of one of its processes."""

SpanIds = tuple[bytes, bytes]
"""The id of a trace, and that of a span in it."""

_Extent = dict[type[Record], tuple[int, int]]
"""The first and last time of each type of record in one copy of a process's file."""

# A union that is written inside `isinstance` is built anew for every record.
_WITH_ENERGY = PeriodRecord | EnergyRecord | SessionEndRecord
_WITH_DURATION = PeriodRecord | SessionEndRecord
_OUTLINE = StartRecord | GpusRecord | SessionEndRecord
_WITH_IDS = PeriodRecord | StartRecord | KernelsRecord | SessionEndRecord


def measured(value: float | None) -> float | None:
    """Gives None for 0 J or 0 W, which no GPU uses. usematcha writes that where it has no reading."""
    return value or None


def int64(value: int | None) -> int | None:
    """Gives None for a number that OTLP cannot carry, as the live job's exporter leaves it out too."""
    return value if value is not None and abs(value) <= MAX_INTEGER else None


def parse_id(digits: str | None, name: str = "span_id", length: int = 16) -> bytes | None:
    """Converts a trace's or a span's id, or raises `RecordError`. All zeros is OpenTelemetry's way to say none."""
    if digits is None:
        return None
    try:
        if len(digits) == length and len(parsed := bytes.fromhex(digits)) * 2 == length:  # which passes over spaces
            return parsed if any(parsed) else None
    except ValueError:
        pass
    raise wrong_value(name, f"{length} hex digits", digits)


def _stored_ids(record: Record) -> tuple[SpanIds | None, bytes | None]:
    """Gives the ids of the span that a record names, if it names one, and the id of its parent."""
    if not isinstance(record, _WITH_IDS):
        return None, None
    trace_id, span_id = parse_id(record.trace_id, "trace_id", 32), parse_id(record.span_id)
    parent = getattr(record, "parent_span_id", None)
    return (trace_id, span_id) if trace_id and span_id else None, parse_id(parent, "parent_span_id")


class Process:
    """The process that wrote some records, as its start record describes it. Each part of its file has a new one."""

    def __init__(self, key: ProcessKey, start: StartRecord, earlier: Process | None, copies: list[_Extent]) -> None:
        self.key = key
        self.is_usematcha = start.is_usematcha
        self.owns_run = isinstance(start, SessionStartRecord)
        self.start_ns = _time_ns(start, "start_ns")
        self.part: int = start.part or 1
        self.follows_last_part: bool = earlier is not None and earlier.part + 1 == self.part
        self.rank = start.rank
        self.energy_source = start.energy_source
        self.backend: str | None = None
        self.spans_read = 0
        self._extent: _Extent = {}
        self._earlier_copies = copies.copy()
        copies.append(self._extent)
        self.attempt = start.attempt
        self._hostname = start.hostname
        self.gpus: dict[int, Attributes] = {}  # the `hw.*` attributes, by index
        self.gpu_lists = 0  # read so far
        self._seed = ascii((key, start.hostname, self.start_ns))

        labels = {names.LABEL_PREFIX + name: value for name, value in start.labels.items()}
        self.run_attributes: Attributes = {names.RUN_ID: key[0], **labels}
        default = {"service.name": "matcha", "service.instance.id": str(uuid.UUID(bytes=self._digest("")[:16]))}
        stored = start.resource or {}  # which names no service if the job had no SDK
        resource = known({names.HOST_NAME: start.hostname}) | ({} if "service.name" in stored else default) | stored
        self.resource = encode_resource(resource)
        self.host_attributes = names.point_attributes(resource)
        self.scope = encode_scope(names.SCOPE, None if self.is_usematcha else start.matcha_version)
        ids, parent_id = _stored_ids(start)
        self.run_span = ids or (self.derive_ids("run") if self.owns_run else None)
        self.run_parent_id = parent_id if self.owns_run else None
        self.add_gpus(start)

    @property
    def attributes(self) -> Attributes:
        """Those that say whose a span or a step's metric is."""
        return self.run_attributes | known({names.RANK: self.rank, names.ATTEMPT: self.attempt})

    def add_gpus(self, record: StartRecord | GpusRecord) -> None:
        """Learns the GPUs that a record lists. Earlier ones stay, for a step that was open when the list changed."""
        self.gpu_lists += 1
        self.backend = record.backend or self.backend
        kind = "tpu" if self.backend == "tpu" else "gpu"
        for gpu in record.gpus:
            gpu_id = gpu.uuid or ""
            if repeats_across_hosts(gpu_id) or (self.backend == "simulated" and "@" not in gpu_id):  # in older files
                gpu_id = f"{gpu_id or gpu.idx}@{self._hostname}"
            self.gpus[gpu.idx] = names.device_attributes(kind, gpu.idx, gpu_id, gpu.vendor, gpu.name)

    def gpu_energies(self, gpus: Sequence[GpuEnergy]) -> list[tuple[Attributes, float]]:
        """Gives the attributes and the joules of each GPU whose energy was measured."""
        return [(self.gpus[gpu.idx], gpu.energy_j) for gpu in gpus if gpu.energy_j]

    def read(self, record: Record) -> Event:
        """Makes the event of the process's next record, or raises `RecordError`."""
        for gpu in record.gpus if isinstance(record, _WITH_ENERGY) else ():
            if gpu.idx not in self.gpus:
                raise RecordError(f"GPU {gpu.idx} is not among those that its process listed")
        ids, parent_id = _stored_ids(record)
        start_ns, end_ns = _times(record, self)
        if isinstance(record, PeriodRecord):
            self.spans_read += 1
            self.rank = self.rank if record.rank is None else record.rank  # it may learn its rank late
        kind = type(record)
        first_ns, last_ns = self._extent.get(kind, (end_ns, end_ns))
        self._extent[kind] = (first_ns, end_ns) if end_ns >= last_ns else (min(first_ns, end_ns), last_ns)
        is_repeat = False
        for copy in self._earlier_copies:
            is_repeat |= kind in copy and copy[kind][0] <= end_ns <= copy[kind][1]
        return Event(record, self, ids, parent_id, start_ns, end_ns, is_repeat)

    def derive_ids(self, name: str) -> SpanIds:
        """Makes ids for a span that has none stored. Every upload derives the same ones from the same name."""
        digest = self._digest(name)
        return digest[:16], digest[16:24]

    def _digest(self, name: str) -> bytes:
        return hashlib.sha256(f"{self._seed} {name}".encode()).digest()


class Event(msgspec.Struct, frozen=True):
    """A record that can be sent, with its process and its times in Unix nanoseconds."""

    record: Record
    process: Process
    ids: SpanIds | None  # of the span that it names
    parent_id: bytes | None
    start_ns: int  # the same as `end_ns`, unless the record measures a step, a span or a run
    end_ns: int
    is_repeat: bool  # of a record that has been read before, as when a file is joined to its own copy


class EventReader:
    """Turns the records of one or more files into events, and remembers the processes that it has met."""

    def __init__(self) -> None:
        self._processes: dict[ProcessKey, Process] = {}
        self._unended: set[ProcessKey] = set()
        self._copies: dict[str, list[_Extent]] = {}  # by the JSON of the start record, which copies share

    def read(self, record: Record, text: str) -> Event | None:
        """Gives the event of a record and its JSON, or None if it holds no telemetry.

        Raises:
            RecordError: If the record cannot be sent.
        """
        if isinstance(record, OtherRecord):
            return None
        if "\\" in text and "\\ud" in text.lower():
            record = _with_valid_unicode(record)
        _check(record)
        key = record.run_id or "", record.process
        process = self._processes.get(key)
        if isinstance(record, StartRecord):
            process = self._processes[key] = Process(key, record, process, self._copies.setdefault(text.strip(), []))
            if process.owns_run:
                self._unended.add(key)
            return process.read(record)
        if not process:
            raise RecordError("no session_start or process_start of its process comes before it")
        if isinstance(record, GpusRecord):
            process.add_gpus(record)
            return None
        if isinstance(record, SessionEndRecord):
            self._unended.discard(key)
        return process.read(record)

    def skim(self, record: Record, text: str) -> None:
        """Reads only what `unended_runs` needs."""
        if isinstance(record, _OUTLINE):
            self.read(record, text)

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


def _check(record: Record) -> None:
    """Insists on the fields that other commands can do without."""
    if record.run_id is None:
        raise _missing("run_id")
    if isinstance(record, StepRecord):
        if record.step is None:
            raise _missing("step")
    elif isinstance(record, StartRecord | GpusRecord):
        _require(record.gpus, "uuid")
    elif isinstance(record, SpanRecord | MetricRecord):
        _require([record], "name")
    elif isinstance(record, PhasesRecord):
        _require(record.phases, "name", "energy_j")
    elif isinstance(record, KernelsRecord) and _stored_ids(record)[0]:
        _require(record.kernels, "name", "count", "total_us")
        for kernel in record.kernels:
            parse_id(kernel.span_id)
            _exact_ns(kernel, "start_ns")
            _exact_ns(kernel, "end_ns")


def _require(entries: Iterable[object], *fields: str) -> None:
    for entry in entries:
        for field in fields:
            if getattr(entry, field) is None:
                raise _missing(field)


def _missing(field: str) -> RecordError:
    return RecordError(f'"{field}" is missing')


def _times(record: Record, process: Process) -> tuple[int, int]:
    if isinstance(record, PeriodRecord):  # most records, which need none of what follows
        start_ns, end_ns = record.start_ns, record.end_ns
        if start_ns and end_ns and 0 < start_ns <= end_ns <= MAX_INTEGER:
            return start_ns, end_ns
    end_ns = process.start_ns if isinstance(record, StartRecord) else _time_ns(record, "end_ns")
    if not isinstance(record, _WITH_DURATION):
        return end_ns, end_ns
    if start_ns := _exact_ns(record, "start_ns"):
        return start_ns, end_ns
    if isinstance(record, SessionEndRecord) and not process.is_usematcha:
        return process.start_ns, end_ns
    if record.duration_s is None:
        raise _missing("duration_s")
    if (start_ns := end_ns - round(record.duration_s * 1e9)) < 0:
        raise RecordError('"duration_s" reaches back before 1970')
    return start_ns, end_ns


def _time_ns(record: Record, name: str) -> int:
    """Gives the time in the field `name` if the record has it, and otherwise that of its `ts`."""
    time_ns = _exact_ns(record, name) or round(record.time_s * 1e6) * 1000  # a float holds microseconds, but no more
    if not 0 < time_ns <= MAX_INTEGER:
        raise RecordError('"ts" must be a time between 1970 and 2262')
    return time_ns


def _exact_ns(entry: object, name: str) -> int | None:
    time_ns: int | None = getattr(entry, name, None)
    if time_ns is not None and not 0 < time_ns <= MAX_INTEGER:
        raise wrong_value(name, "a time between 1970 and 2262", time_ns)
    return time_ns
