"""Writes a snapshot as JSON, with the run file's names. The keys are a promise, and the manual lists them."""

from __future__ import annotations

import json
from datetime import datetime, timezone

from ..._monitor.snapshot import Gpu, Run, Snapshot

_Fields = dict[str, object]


def snapshot_json(snapshot: Snapshot) -> str:
    """Write a snapshot as one line of JSON, in which whatever is unknown is absent."""
    time = datetime.fromtimestamp(snapshot.time, timezone.utc)
    fields: _Fields = {
        "ts": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "hostname": snapshot.hostname,
        "duration_s": snapshot.elapsed_s,
        "power_w": snapshot.power_w,
        "peak_power_w": snapshot.peak_power_w,
        "energy_j": snapshot.energy_j,
        "incomplete": snapshot.incomplete or None,
        "problem": snapshot.problem,
        "gpus": [_gpu(gpu) for gpu in snapshot.gpus],
        "host": _tidy(snapshot.host._asdict()) or None,
        "run": snapshot.run and _run(snapshot.run),
    }
    return json.dumps(_tidy(fields), separators=(",", ":"))


def _gpu(gpu: Gpu) -> _Fields:
    identity, status, details = gpu.identity, gpu.status, gpu.details
    has_process_list = gpu.processes or status.pids is not None
    fields: _Fields = {
        "idx": gpu.index,
        "uuid": identity and identity.uuid,
        "name": identity and identity.model,
        "backend": identity and identity.backend,
        "problem": gpu.problem,
        "power_w": gpu.power_w,
        "power_limit_w": status.power_limit_w,
        "energy_j": gpu.energy_j,
        "energy_source": gpu.energy_source,
        "incomplete": gpu.incomplete or None,
        "utilization": status.utilization,
        "tensor_utilization": status.tensor_utilization,
        "memory_used_bytes": status.memory_used_bytes,
        "memory_total_bytes": status.memory_total_bytes,
        "temperature_c": status.temperature_c,
        "fan_speed": details.fan_speed,
        "clocks_hz": dict(status.clocks_hz) or None,
        "throttled": gpu.throttled if status.throttled else None,
        "hlo_ops": list(details.hlo_ops) or None,
        "deviation": gpu.deviation,
        "straggler": gpu.straggler,
        "processes": [_tidy(process._asdict()) for process in gpu.processes] if has_process_list else None,
    }
    return _tidy(fields)


def _run(run: Run) -> _Fields:
    return _tidy({**run._asdict(), "train_metrics": dict(run.train_metrics) or None, "gpu_keys": None})


def _tidy(fields: _Fields) -> _Fields:
    known = {name: value for name, value in fields.items() if value is not None}
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in known.items()}
