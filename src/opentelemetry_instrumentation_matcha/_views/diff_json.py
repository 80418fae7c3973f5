"""`matcha diff --json`. Its fields are a promise: add to them, and change none."""

from __future__ import annotations

import json
from collections.abc import Mapping

from .._analysis.comparison import Change
from .._analysis.summary import RunSummary


def as_json(runs: Mapping[str, RunSummary]) -> str:
    baseline = next(iter(runs.values()))
    entries = [
        run_fields(name, run) | {"change": None if run is baseline else _change(Change.between(baseline, run))}
        for name, run in runs.items()
    ]
    return json.dumps({"runs": entries}, indent=2)


def run_fields(name: str, run: RunSummary) -> dict[str, object]:
    split, deviation = run.split, run.steps.max_gpu_deviation
    return {
        "name": name,
        "run_id": run.run_id,
        "hostnames": run.hostnames,
        "gpu_names": run.gpu_names,
        "labels": run.labels,
        "energy_source": run.energy_source,
        "finished": run.finished,
        "duration_s": tidy(run.duration_s),
        "total_energy_j": tidy(run.total_energy_j),
        "total_is_lower_bound": run.total_is_lower_bound,
        "avg_power_w": tidy(run.avg_power_w),
        "peak_power_w": tidy(run.peak_power_w),
        "total_steps": run.steps.total_steps,
        "energy_per_step_j": tidy(run.energy_per_step_j),
        "startup_energy_j": tidy(split.startup_j if split else None),
        "steps_energy_j": tidy(split.steps_j if split else None),
        "rest_energy_j": tidy(split.rest_j if split else None),
        "train_metrics": {name: float(f"{median:.15g}") for name, median in run.metric_medians.items()},
        "max_gpu_deviation_pct": tidy(None if deviation is None else round(deviation * 100, 3)),
    }


def _change(change: Change) -> dict[str, object]:
    return {
        "total_energy_pct": tidy(change.total_energy_pct),
        "energy_per_step_pct": tidy(change.energy_per_step_pct),
        "noise_pct": tidy(change.noise_pct),
        "stands_out": change.stands_out,
    }


def tidy(value: float | None) -> float | None:
    return None if value is None else round(float(value), 6)
