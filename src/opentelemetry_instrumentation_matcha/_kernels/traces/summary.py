"""A trace summed up, as the JSON of `matcha kernels summary`. Whatever is unknown is left out."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..._outputs.records import Fields, known
from ..occupancy import Multiprocessor, Occupancy, theoretical_occupancy
from .apportion import Apportioned
from .busy import Busy, busy_ns, by_device, span_ns
from .model import Activity, Kind, Launch, Trace
from .origins import Origin, find_origins
from .reader import STEP_PREFIX
from .totals import Totals, totals_by, totals_by_name

_PERCENTILES = {"min_us": 0, "p50_us": 50, "p90_us": 90, "p95_us": 95, "p99_us": 99, "max_us": 100}
_SUMS = ("count", "total_us", "apportioned_energy_j")
_NOWHERE = Origin()


def summarize(trace: Trace, energy: Apportioned | None = None) -> Fields:
    return _Summary(trace, energy).as_json()


class _Summary:
    def __init__(self, trace: Trace, energy: Apportioned | None) -> None:
        self._trace = trace
        self._energy = energy
        self._kernels = trace.kernels
        origins = find_origins(trace)
        self._origins = {a: origins[a.call] if a.call else _NOWHERE for a in trace.activities}
        self._multiprocessors = {device: Multiprocessor.of(values) for device, values in trace.devices.items()}

    def as_json(self) -> Fields:
        activities, kernels = self._trace.activities, self._kernels
        devices, span = {device: Busy.of(own) for device, own in by_device(activities).items()}, span_ns(activities)
        launched = [activity for activity in activities if activity.call]
        copies = totals_by_name(activity for activity in activities if activity.kind is Kind.COPY)
        return {
            "kernel_count": len(kernels),
            "kernel_total_us": Totals(kernels).total_us,
            **_times(Busy.sum(devices.values()), span, len(devices)),
            "devices": [self._device(device, busy, span) for device, busy in devices.items()],
            "launched": {
                "count": len(launched),
                **_times(Busy.of(launched), span_ns(launched), len(by_device(launched))),
            },
            "unassigned": self._row(Totals([kernel for kernel in kernels if not kernel.call])),
            "kernels": [self._kernel(name, totals) for name, totals in totals_by_name(kernels).items()],
            "copies": [self._row(totals, name=name) | _bytes(totals) for name, totals in copies.items()],
            "collectives": self._collectives(),
            "operators": self._by_origin(lambda origin: origin.operator),
            "scopes": self._scopes(),
            "call_sites": self._by_origin(lambda origin: origin.call_site),
            "steps": self._steps(),
        }

    def _row(self, totals: Totals, **identity: Any) -> Fields:
        joules = self._energy.joules(totals.activities) if self._energy else None
        return known({**identity, "count": totals.count, "total_us": totals.total_us, "apportioned_energy_j": joules})

    def _device(self, device: int | str, busy: Busy, span: int) -> Fields:
        name = self._trace.devices.get(device, {}).get("name")
        return known({"id": device, "name": str(name) if name else None, **_times(busy, span, 1)})

    def _kernel(self, name: str, totals: Totals) -> Fields:
        launches = [
            known(launch._asdict()) | self._row(own) | _occupancy_fields(self._occupancy(device, launch))
            for (device, launch), own in totals_by(lambda a: (a.device, a.launch), totals.activities).items()
            if launch
        ]
        return (
            self._row(totals, name=name, kind=totals.activities[0].kind.value)
            | {"mean_us": round(totals.total_us / totals.count, 3)}
            | {key: totals.percentile_us(percent) for key, percent in _PERCENTILES.items()}
            # The launch that took the most time stands for the kernel.
            | {key: value for launch in launches[:1] for key, value in launch.items() if key not in _SUMS}
            | ({"launches": launches} if launches else {})
        )

    def _occupancy(self, device: int | str, launch: Launch) -> Occupancy | None:
        sm = self._multiprocessors.get(device)
        if not (sm and launch.block) or launch.registers is None or launch.shared_memory_bytes is None:
            return None
        occupancy = theoretical_occupancy(sm, math.prod(launch.block), launch.registers, launch.shared_memory_bytes)
        return occupancy if occupancy.blocks else None  # it did run, so the trace misdescribes it

    def _collectives(self) -> list[Fields]:
        groups = totals_by(lambda kernel: kernel.collective, self._kernels)
        return [
            self._row(totals, **collective._asdict()) | {"max_us": totals.percentile_us(100)}
            for collective, totals in groups.items()
            if collective
        ]

    def _by_origin(self, key: Callable[[Origin], str | None]) -> list[Fields]:
        groups = totals_by(lambda kernel: key(self._origins[kernel]), self._kernels)
        return [self._row(totals, name=name) for name, totals in groups.items() if name is not None]

    def _scopes(self) -> list[Fields]:
        """Each includes those inside it."""
        groups: dict[str, list[Activity]] = {}
        for kernel in self._kernels:
            for name in dict.fromkeys(self._origins[kernel].scopes):
                groups.setdefault(name, []).append(kernel)
        rows = [self._row(Totals(kernels), name=name) for name, kernels in groups.items()]
        return sorted(rows, key=lambda row: -row["total_us"])

    def _steps(self) -> list[Fields]:
        groups = totals_by(lambda activity: self._origins[activity].step, self._trace.activities)
        rows = []
        for name in dict.fromkeys(step.name for step in self._trace.steps):
            activities, number = groups[name].activities if name in groups else [], name.removeprefix(STEP_PREFIX)
            kernels = Totals([activity for activity in activities if activity.kind is not Kind.COPY])
            row = self._row(kernels, name=name, step=int(number) if number.isdecimal() and len(number) < 19 else None)
            rows.append(row | {"busy_us": busy_ns(activities) / 1000})
        return rows


def _times(busy: Busy, span: int, gpus: int) -> Fields:
    times = {"span": span, "busy": busy.total, "idle": gpus * span - busy.total, **busy._asdict()}
    del times["total"]
    return {f"{name}_us": nanoseconds / 1000 for name, nanoseconds in times.items()}


def _bytes(copies: Totals) -> Fields:
    sizes = [copy.size_bytes for copy in copies.activities if copy.size_bytes is not None]
    return {"bytes": sum(sizes)} if len(sizes) == copies.count else {}


def _occupancy_fields(occupancy: Occupancy | None) -> Fields:
    if not occupancy:
        return {}
    return {
        "theoretical_occupancy": occupancy.fraction,
        "blocks_per_sm": occupancy.blocks,
        "occupancy_limited_by": occupancy.limited_by,
    }
