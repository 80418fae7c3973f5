"""Samples the job's devices in the background, and settles the energy of windows of time."""

from .._energy import Activity
from .boundaries import Boundaries, SyncedBoundaries
from .clock import Clock, SystemClock, Task
from .framework import TorchView, wait_for_torch
from .gpu_clock import GpuClockBoundaries
from .job import attempt, launcher_within, spans_hosts
from .lineage import OWNER_VARIABLE, Lineage, Role, random_id
from .meter import Meter
from .notices import Notices, send_notice
from .period import Observer, Period, PhaseName, PhaseUse, SpanIds, StepTally
from .progress import Progress, StepSource
from .reports import Books, DeviceReport, Health, RunTotals
from .roster import Roster, Scope
from .sensor import Sensor, drain, weakest_source
from .values import MOST_VALUES, TOKENS, ValueLog
from .window import GpuUse, Measurement, Timing, Window

__all__ = [
    "MOST_VALUES",
    "OWNER_VARIABLE",
    "TOKENS",
    "Activity",
    "Books",
    "Boundaries",
    "Clock",
    "DeviceReport",
    "GpuClockBoundaries",
    "GpuUse",
    "Health",
    "Lineage",
    "Measurement",
    "Meter",
    "Notices",
    "Observer",
    "Period",
    "PhaseName",
    "PhaseUse",
    "Progress",
    "Role",
    "Roster",
    "RunTotals",
    "Scope",
    "Sensor",
    "SpanIds",
    "StepSource",
    "StepTally",
    "SyncedBoundaries",
    "SystemClock",
    "Task",
    "Timing",
    "TorchView",
    "ValueLog",
    "Window",
    "attempt",
    "drain",
    "launcher_within",
    "random_id",
    "send_notice",
    "spans_hosts",
    "wait_for_torch",
    "weakest_source",
]
