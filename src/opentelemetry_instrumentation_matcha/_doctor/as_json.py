"""The report for programs. Its shape is a promise (docs/doctor.md), so every key is spelt out here."""

from __future__ import annotations

from .checkup import Checkup
from .deadline import describe
from .devices import Found
from .sensors import Reading, Sensor


def as_json(checkup: Checkup) -> dict[str, object]:
    return {
        "ok": checkup.ok,
        "findings": [
            {"id": name, "severity": "problem" if is_problem else "advice", "message": message, "remedy": remedy}
            for name, message, remedy, is_problem in checkup.findings
        ],
        "backends": [
            {"name": name, "reason": error and describe(error)} for name, error in checkup.hardware.backends.items()
        ],
        "devices": [_device(found) for found in checkup.hardware.devices],
        "versions": checkup.versions,
        "instrumentor_loads": checkup.launch.failure is None,
        "exports": [
            {
                "signal": route.signal,
                "exporter": route.exporter,
                "endpoint": route.endpoint,
                "accepted": accepted,
                "reason": reason,
            }
            for route, accepted, reason in checkup.deliveries
        ],
    }


def _device(found: Found) -> dict[str, object]:
    identity, sensor = found.identity, found.sensor
    return {
        "index": found.index,
        "backend": found.backend,
        "id": identity and identity.uuid,
        "kind": identity and identity.kind,
        "model": identity and identity.model,
        "covers_cpu": identity and identity.covers_cpu,
        "used": found.used,
        "error": found.error and describe(found.error),
        "energy_source": found.energy_source,
        "shortest_span_s": sensor and _rounded(sensor.shortest_span_s),
        "counter_check": sensor and sensor.verdict,
        "readings": sensor and _readings(sensor),
        "hlo_ops": found.hlo_ops,
    }


def _readings(sensor: Sensor) -> dict[str, object]:
    return {"counter": _reading(sensor.counter), "samples": _reading(sensor.samples), "power": _reading(sensor.power)}


def _reading(reading: Reading) -> dict[str, object]:
    return {
        "error": reading.error,
        "update_period_s": _rounded(reading.update_period_s),
        "read_cost_s": _rounded(reading.read_cost_s),
    }


def _rounded(value: float | None) -> float | None:
    return value and float(f"{value:.3g}")
