"""The fields of each type of record. Those that are None are unknown, and are left out when it is written."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._devices import Identity
from .._meter.period import Period, PhaseUse, SpanIds
from .._meter.reports import DeviceReport, RunTotals
from .._meter.sensor import weakest_source
from .._meter.window import Measurement
from .._records.redact import redact_command, redact_text
from .._version import __version__

FORMAT_VERSION = 1

Fields = dict[str, Any]


class Process(NamedTuple):
    """What a process's first record says of it."""

    command: Sequence[str]
    labels: Mapping[str, str]
    backend: str | None
    interval_ms: int
    rank: int | None
    attempt: int | None
    start_ns: int
    run_ids: SpanIds | None
    resource: Mapping[str, object]


class StepTotals:
    def __init__(self) -> None:
        self.steps = 0
        self.tokens: int | None = None
        self._measured = self._measured_tokens = 0
        self._energy_j = self._tokens_energy_j = 0.0

    def add(self, period: Period) -> None:
        if steps := period.steps:
            self.steps += steps.held
            if steps.tokens is not None:
                self.tokens = (self.tokens or 0) + steps.tokens
            if not steps.warmup and (joules := period.measurement.energy_j) is not None:
                self._measured += steps.held
                self._energy_j += joules
                self._measured_tokens += steps.tokens or 0
                self._tokens_energy_j += joules if steps.tokens else 0.0

    @property
    def energy_per_step_j(self) -> float | None:
        return self._energy_j / self._measured if self._measured else None

    @property
    def energy_per_token_j(self) -> float | None:
        return self._tokens_energy_j / self._measured_tokens if self._measured_tokens else None


def start(process: Process, gpus: Sequence[Identity], source: str | None) -> Fields:
    # The process detector puts the command line in the resource, unredacted.
    resource = {key: value for key, value in process.resource.items() if not key.startswith("process.command")}
    return {
        "matcha_version": __version__,
        "hostname": socket.gethostname(),
        "driver_version": gpus[0].driver_version if gpus else None,
        "interval_ms": process.interval_ms,
        "energy_source": source,
        "gpus": gpu_list(gpus),
        "cmd": redact_command(process.command, os.environ),
        "labels": dict(process.labels),
        "format_version": FORMAT_VERSION,
        "backend": process.backend,
        "pid": os.getpid(),
        "rank": process.rank,
        "attempt": process.attempt,
        "start_ns": process.start_ns,
        **_ids(process.run_ids),
        "resource": {key: redact_text(f"{key}={value}").partition("=")[2] for key, value in resource.items()} or None,
    }


def gpu_list(gpus: Iterable[Identity]) -> list[Fields]:
    return [{"idx": gpu.index, "uuid": gpu.uuid, "name": gpu.model, "vendor": gpu.vendor} for gpu in gpus]


def period(period: Period, rank: int | None) -> Fields:
    """A `step` or a `span`."""
    measurement, steps = period.measurement, period.steps
    energy_j = measurement.energy_j
    return {
        "step": steps and steps.last,
        "step_gap": steps and steps.held,
        "energy_j": _joules(energy_j),
        "energy_per_step_j": _joules(energy_j / steps.held) if steps and energy_j else None,
        "duration_s": round(measurement.end - measurement.start, 4),
        "host_duration_s": period.host_duration_s,
        **_power(measurement),
        "gpus": _gpu_uses(measurement),
        "train_metrics": dict(steps.values) if steps and steps.values else None,
        "tokens": steps and steps.tokens,
        "energy_per_token_j": _significant(energy_j / steps.tokens) if steps and steps.tokens and energy_j else None,
        "name": str(period.name),
        "role": None if steps else period.role,
        "scope": period.scope,
        "kind": period.kind,
        "start_ns": period.start_ns,
        "end_ns": period.end_ns,
        **_ids(period.ids),
        "rank": rank,
        "step_source": steps and steps.source.value,
        "energy_source": measurement.source,
        **_method(measurement),
        "warmup": (steps and steps.warmup) or None,
        **_circumstances(measurement),
    }


def energy(reports: Sequence[DeviceReport], duration_s: float) -> Fields:
    return {
        "duration_s": round(duration_s, 3),
        "running_energy_j": _joules(sum(report.energy_j or 0.0 for report in reports)),
        "energy_source": weakest_source(report.energy_source for report in reports),
        "gpus": [known(_gpu_state(report)) for report in reports],
    }


def phases(totals: Iterable[PhaseUse]) -> Fields:
    return {
        "phases": [
            {
                "name": name,
                "energy_j": _joules(joules),
                "energy_error_j": _joules(error_j),
                "duration_s": round(seconds, 6),
                "count": spans,
            }
            for name, joules, error_j, seconds, spans in totals
        ]
    }


def end(run: Period, totals: RunTotals, steps: StepTotals, exit_code: int | None) -> Fields:
    measurement, tariff = run.measurement, totals.tariff
    return {
        "total_energy_j": _joules(measurement.energy_j),
        "energy_wh": measurement.energy_j and round(measurement.energy_j / 3600, 4),
        "duration_s": round(measurement.end - measurement.start, 3),
        **_power(measurement),
        "total_samples": totals.readings,
        "total_steps": steps.steps,
        "energy_per_step_j": _joules(steps.energy_per_step_j),
        "energy_source": measurement.source,
        "gpus": _gpu_uses(measurement),
        **_method(measurement),
        **_circumstances(measurement),
        "total_tokens": steps.tokens,
        "energy_per_token_j": _significant(steps.energy_per_token_j),
        "cost": _significant(tariff.cost(measurement.energy_j)),
        "co2_g": _significant(tariff.co2_g(measurement.energy_j)),
        **tariff._asdict(),
        "end_ns": run.end_ns,
        **_ids(run.ids),
        "exit_code": exit_code,
    }


def columns() -> Fields:
    """Every field that a long file's first lines may lack, with a placeholder of its type."""
    real = (
        "energy_j energy_per_step_j duration_s avg_power_w peak_power_w running_energy_j total_energy_j energy_wh "
        "value energy_per_token_j cost co2_g price_per_kwh co2_g_per_kwh pue cpu_energy_j dram_energy_j "
        "energy_error_j"
    )
    whole = "step step_gap start_ns end_ns rank attempt total_samples total_steps exit_code tokens total_tokens"
    text = (
        "name role scope kind step_source energy_source trace_id span_id parent_span_id driver_version backend "
        "attribution"
    )
    gpu_real = "energy_j avg_power_w peak_power_w power_w power_limit_w utilization temperature_c"
    gpu = dict.fromkeys(gpu_real.split(), 0.0) | dict.fromkeys(["uuid", "name", "vendor"], "")
    kernel = {"name": "", "span_id": "", "total_us": 0.0, "apportioned_energy_j": 0.0}
    return {
        **dict.fromkeys(real.split(), 0.0),
        **dict.fromkeys(whole.split(), 0),
        **dict.fromkeys(text.split(), ""),
        **dict.fromkeys(["warmup", "incomplete", "shared", "covers_cpu"], False),
        "gpus": [gpu | {"idx": 0, "memory_used_bytes": 0, "throttled": [""]}],
        "phases": [{"name": "", "energy_j": 0.0, "energy_error_j": 0.0, "duration_s": 0.0, "count": 0}],
        **dict.fromkeys(["busy_us", "copy_us", "unassigned_us", "idle_energy_j", "copy_energy_j"], 0.0),
        **dict.fromkeys(["trigger", "trace", "cut_by"], ""),
        "kernels": [kernel | dict.fromkeys(["count", "start_ns", "end_ns"], 0)],
    }


def new_ids() -> SpanIds:
    """For a record of which no span was made, so that every replay of it agrees."""
    return SpanIds(int(os.urandom(16).hex(), 16), int(os.urandom(8).hex(), 16))


def known(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}


def _gpu_state(report: DeviceReport) -> Fields:
    status = report.status
    return {
        "idx": report.identity.index,
        "energy_j": _joules(report.energy_j),
        "power_w": _watts(report.power_w),
        "peak_power_w": _watts(report.peak_power_w),
        "power_limit_w": status.power_limit_w,
        "utilization": status.utilization,
        "temperature_c": status.temperature_c,
        "memory_used_bytes": status.memory_used_bytes,
        "throttled": [reason for reason, active in status.throttled.items() if active] if status.throttled else None,
    }


def _gpu_uses(measurement: Measurement) -> list[Fields]:
    return [
        {
            "idx": gpu.identity.index,
            "energy_j": _joules(gpu.energy_j),
            "avg_power_w": _watts(gpu.avg_power_w),
            "peak_power_w": _watts(gpu.peak_power_w),
        }
        for gpu in measurement.gpus
    ]


def _method(measurement: Measurement) -> Fields:
    return {"energy_error_j": _joules(measurement.error_j), "attribution": measurement.attribution}


def _circumstances(measurement: Measurement) -> Fields:
    return {
        "incomplete": measurement.incomplete or None,
        "shared": measurement.shared,
        "covers_cpu": measurement.covers_cpu or None,
        "cpu_energy_j": _joules(measurement.cpu_energy_j),
        "dram_energy_j": _joules(measurement.dram_energy_j),
    }


def _power(measurement: Measurement) -> Fields:
    return {"avg_power_w": _watts(measurement.avg_power_w), "peak_power_w": _watts(measurement.peak_power_w)}


def _ids(ids: SpanIds | None) -> Fields:
    ids = ids or new_ids()
    parent = ids.parent_id and f"{ids.parent_id:016x}"
    return {"trace_id": f"{ids.trace_id:032x}", "span_id": f"{ids.span_id:016x}", "parent_span_id": parent}


def _joules(value: float | None) -> float | None:
    """To the millijoule, but never rounded down to 0."""
    return (round(value, 3) or float(f"{value:.3g}")) if value else None


def _significant(value: float | None) -> float | None:
    return value and float(f"{value:.6g}")


def _watts(value: float | None) -> float | None:
    return value and round(value, 1)
