"""The run file's records, as types. docs/run-file.md says what each field means.

A field's type says which values are valid, and the reader checks every line against it. Fields are declared in the
order in which they are written, which begins as usematcha's does. None stands for a field that is absent.
"""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Annotated

from msgspec import Meta, Struct, field

FORMAT_VERSION = 1
SHORTEST_UUID = 32  # shorter GPU ids, such as apple-gpu-0, repeat from host to host
LAUNCH_SPREAD_S = 60.0  # between the starts of one launch's processes, by clocks that need not agree

_MAX_AMOUNT = 1e30  # far above any real figure, and low enough that no sum or square of such figures overflows
_MAX_INTEGER = 2**63 - 1  # the most that OTLP can carry

# The descriptions complete the reader's message: "<field>" must be ...
Amount = Annotated[float, Meta(ge=0, lt=_MAX_AMOUNT, description="a finite number that is not negative")]
Number = Annotated[float, Meta(gt=-_MAX_AMOUNT, lt=_MAX_AMOUNT, description="a finite number")]
Count = Annotated[int, Meta(ge=0, le=_MAX_INTEGER, description="a whole number that is not negative")]
Integer = Annotated[int, Meta(ge=-_MAX_INTEGER, le=_MAX_INTEGER, description="a whole number")]
UnixNs = Annotated[int, Meta(ge=0, le=_MAX_INTEGER, description="a time between 1970 and 2262")]
TraceId = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{32}\Z", description="32 hex digits")]
SpanId = Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{16}\Z", description="16 hex digits")]


class RecordError(Exception):
    """A record makes no sense. Whoever knows its file and line adds them to the message."""


class GpuInfo(Struct, gc=False):
    """One of the GPUs that a process measures. Other entries name it by `idx` alone."""

    idx: Count
    uuid: str | None = None
    name: str | None = None
    vendor: str | None = None


class GpuEnergy(Struct, gc=False):
    """What one GPU used in a step, a span or a whole run."""

    idx: Count
    energy_j: Amount | None = None
    avg_power_w: Amount | None = None
    peak_power_w: Amount | None = None


class GpuReading(Struct, gc=False):
    """One GPU's energy so far, and its state at that moment."""

    idx: Count
    energy_j: Amount | None = None
    power_w: Amount | None = None
    peak_power_w: Amount | None = None
    power_limit_w: Amount | None = None
    utilization: Amount | None = None
    temperature_c: Number | None = None
    memory_used_bytes: Count | None = None
    throttled: list[str] | None = None


class PhaseTotal(Struct, gc=False):
    """What one phase of the steps has used so far."""

    name: str | None = None
    energy_j: Amount | None = None
    energy_error_j: Amount | None = None
    duration_s: Amount | None = None
    count: Count | None = None


class KernelTotal(Struct, gc=False):
    """The launches of one kernel in a profiled step."""

    name: str | None = None
    count: Count | None = None
    total_us: Amount | None = None
    apportioned_energy_j: Amount | None = None
    start_ns: UnixNs | None = None
    end_ns: UnixNs | None = None
    span_id: SpanId | None = None


class Record(Struct, kw_only=True, gc=False, tag_field="type"):
    """One line of a run file. The writer fills in these three fields, so whoever builds a record leaves them out."""

    ts: datetime | None = None
    run_id: str | None = None
    process: str | None = None  # usematcha writes none, so the reader makes one up for processes that overlap

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def time_s(self) -> float:
        """The record's moment in Unix seconds, as exactly as it is known. Raises RecordError if it has none."""
        return self._seconds(None)

    def _seconds(self, unix_ns: int | None) -> float:
        if unix_ns is not None:
            return unix_ns / 1e9
        if self.ts is None:
            raise RecordError('"ts" is missing')
        return (self.ts if self.ts.tzinfo else self.ts.replace(tzinfo=timezone.utc)).timestamp()


class StartRecord(Record, kw_only=True):
    """A process's first record, which is repeated at the top of each part in a folder."""

    matcha_version: str | None = None
    hostname: str | None = None
    driver_version: str | None = None
    interval_ms: Number | None = None
    energy_source: str | None = None
    gpus: list[GpuInfo] = field(default_factory=list)
    cmd: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    format_version: Count | None = None
    backend: str | None = None
    pid: Count | None = None
    rank: Count | None = None
    attempt: Count | None = None
    start_ns: UnixNs | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    parent_span_id: SpanId | None = None
    resource: dict[str, str] | None = None
    part: Count | None = None

    @property
    def time_s(self) -> float:
        return self._seconds(self.start_ns)

    @property
    def is_usematcha(self) -> bool:
        return self.format_version is None


class SessionStartRecord(StartRecord, tag="session_start"):
    """The first record of a process that owns the run on its host."""


class ProcessStartRecord(StartRecord, tag="process_start"):
    """The first record of an owner's descendant, such as one of torchrun's ranks."""


class GpusRecord(Record, kw_only=True, tag="gpus"):
    """A new list of the process's GPUs, which replaces the one before."""

    gpus: list[GpuInfo] = field(default_factory=list)
    backend: str | None = None


class PeriodRecord(Record, kw_only=True):
    """A measured stretch of time, which matches one span."""

    step: Integer | None = None  # steps only
    step_gap: Count | None = None  # steps only
    energy_j: Amount | None = None
    energy_per_step_j: Amount | None = None  # steps only
    duration_s: Number | None = None  # a job can give a span of its own an end before its start
    host_duration_s: Number | None = None
    avg_power_w: Amount | None = None
    peak_power_w: Amount | None = None
    gpus: list[GpuEnergy] = field(default_factory=list)
    train_metrics: dict[str, float] | None = None  # steps only; a loss can be NaN or infinite
    tokens: Count | None = None
    energy_per_token_j: Amount | None = None
    name: str | None = None
    role: str | None = None  # spans only
    scope: str | None = None
    kind: str | None = None
    start_ns: UnixNs | None = None
    end_ns: UnixNs | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    parent_span_id: SpanId | None = None
    rank: Count | None = None
    step_source: str | None = None  # steps only
    energy_source: str | None = None
    energy_error_j: Amount | None = None
    attribution: str | None = None
    warmup: bool = False  # steps only
    incomplete: bool = False
    shared: bool | None = None
    covers_cpu: bool = False
    cpu_energy_j: Amount | None = None
    dram_energy_j: Amount | None = None

    @property
    def time_s(self) -> float:
        return self._seconds(self.end_ns)

    @property
    def start_s(self) -> float:
        return self.time_s - (self.duration_s or 0.0) if self.start_ns is None else self.start_ns / 1e9


class StepRecord(PeriodRecord, tag="step"):
    """One step, or several that were measured together."""

    @property
    def step_count(self) -> int:
        """How many steps the record holds. It is 0 where usematcha took another rank's copy of a line for a step."""
        return 1 if self.step_gap is None else self.step_gap


class SpanRecord(PeriodRecord, tag="span"):
    """An evaluation, a checkpoint, a phase of a step, or a span of the job's own."""


class PhasesRecord(Record, kw_only=True, tag="phases"):
    """The process's running totals by phase."""

    phases: list[PhaseTotal] = field(default_factory=list)


class MetricRecord(Record, kw_only=True, tag="metric"):
    """A value that belongs to no step, such as a validation loss."""

    name: str | None = None
    value: float | None = None
    step: Integer | None = None


class EnergyRecord(Record, kw_only=True, tag="energy"):
    """The running totals of the GPUs that the process reports."""

    duration_s: Amount | None = None
    running_energy_j: Amount | None = None
    energy_source: str | None = None
    gpus: list[GpuReading] = field(default_factory=list)


class KernelsRecord(Record, kw_only=True, tag="kernels"):
    """The kernels that one profiled step launched."""

    rank: Count | None = None
    step: Integer | None = None
    step_gap: Count | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    duration_s: Amount | None = None
    energy_j: Amount | None = None
    energy_source: str | None = None
    trigger: str | None = None
    trace: str | None = None
    incomplete: bool = False
    busy_us: Amount | None = None
    copy_us: Amount | None = None
    idle_energy_j: Amount | None = None
    copy_energy_j: Amount | None = None
    kernels: list[KernelTotal] = field(default_factory=list)
    unassigned_us: Amount | None = None
    cut_by: str | None = None


class SessionEndRecord(Record, kw_only=True, tag="session_end"):
    """The final totals of the GPUs that the process reports."""

    total_energy_j: Amount | None = None
    energy_wh: Amount | None = None
    duration_s: Amount | None = None
    avg_power_w: Amount | None = None
    peak_power_w: Amount | None = None
    total_samples: Count | None = None
    total_steps: Count | None = None
    energy_per_step_j: Amount | None = None
    energy_source: str | None = None
    gpus: list[GpuEnergy] = field(default_factory=list)
    energy_error_j: Amount | None = None
    attribution: str | None = None
    incomplete: bool = False
    shared: bool | None = None
    covers_cpu: bool = False
    cpu_energy_j: Amount | None = None
    dram_energy_j: Amount | None = None
    total_tokens: Count | None = None
    energy_per_token_j: Amount | None = None
    cost: Amount | None = None
    co2_g: Amount | None = None
    price_per_kwh: Amount | None = None
    co2_g_per_kwh: Amount | None = None
    pue: Amount | None = None
    end_ns: UnixNs | None = None
    trace_id: TraceId | None = None
    span_id: SpanId | None = None
    parent_span_id: SpanId | None = None
    exit_code: Integer | None = None

    @property
    def time_s(self) -> float:
        return self._seconds(self.end_ns)


class OtherRecord(Record):
    """A record that holds no measurement: `columns`, or a type that a later version has added."""


RECORD_TYPES: dict[str, type[Record]] = {
    str(kind.__struct_config__.tag): kind
    for kind in (
        SessionStartRecord,
        ProcessStartRecord,
        GpusRecord,
        StepRecord,
        SpanRecord,
        PhasesRecord,
        MetricRecord,
        EnergyRecord,
        KernelsRecord,
        SessionEndRecord,
    )
}
