"""usematcha's `matcha_*` series, by their old names and labels, for the dashboards that are built on them."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from .._job.process import JobProcess
from .._meter.accounts import DeviceReport
from .._meter.meter import Meter
from .._meter.sensor import weakest_source
from .._meter.window import GpuUse, Measurement
from .._version import __version__
from .pipeline import LoggedValues, Output, Pipeline, Steps

_Points = Iterable[tuple[float | None, dict[str, str]]]


class _Step(NamedTuple):
    """The latest step, or the steps of the latest log line."""

    steps: Steps
    measurement: Measurement


class UsematchaOutput(Output):
    """Keeps usematcha's series. It is told of steps by `add_steps`, as it also shows those that get no span.

    With `counts_steps`, as under `wrap`, the session's energy is that of its steps.
    Otherwise it is the run's.
    """

    def __init__(
        self, provider: MeterProvider, process: JobProcess, meter: Meter, pipeline: Pipeline, *, counts_steps: bool
    ) -> None:
        self._scope = provider.get_meter("matcha", __version__)
        self._values = pipeline.latest_values
        self._meter = meter
        self._counts_steps = counts_steps
        self._labels = {**process.labels, "run_id": process.run_id}
        self._step: _Step | None = None
        self._steps = self._estimated_steps = 0
        self._steps_j: float | None = None
        self._keys: set[str] = set()
        self._add_device_series()
        self._add_step_series()
        self._add("info", "", "Build information", self._info)
        self._add("steps_total", "", "Training steps observed", lambda: [(max(self._steps, self._estimated_steps), {})])
        self._add("session_energy_joules_total", "J", "Energy of the steps, or of the run", self._session_energy)
        self._add("session_duration_seconds", "s", "Time since the run began", lambda: [(self._duration_s(), {})])

    def add_steps(self, steps: Steps, measurement: Measurement) -> None:
        """Count settled steps."""
        if not steps.is_warmup:
            if not self._step or measurement.end >= self._step.measurement.end:
                self._step = _Step(steps, measurement)
            self._steps += steps.count
            if measurement.energy_j is not None:
                self._steps_j = (self._steps_j or 0.0) + measurement.energy_j

    def add_estimate(self, steps: Steps, estimate: Measurement) -> None:
        """Show steps that are not settled yet, for the few seconds until the first is."""
        if not self._steps:
            self._step = _Step(steps, estimate)
            self._estimated_steps += steps.count

    def add_values(self, logged: LoggedValues) -> None:
        for key in self._values.copy().keys() - self._keys:
            self._keys.add(key)
            self._add(
                f"metric_{key}", "", "As the job last logged it", functools.partial(self._value, key), kind="gauge"
            )

    def energy_source(self) -> str | None:
        """Say how the run's energy is being obtained."""
        return weakest_source(report.energy_source for report in self._meter.run.reports)

    def _add_device_series(self) -> None:
        def add(name: str, unit: str, description: str, read: Callable[[DeviceReport], float | None]) -> None:
            self._add(name, unit, description, lambda: [(read(gpu), _label(gpu)) for gpu in self._meter.run.reports])

        add("gpu_utilization_ratio", "", "Fraction of the time that a kernel ran", lambda gpu: gpu.status.utilization)
        add("gpu_temperature_celsius", "Cel", "Temperature of the die", lambda gpu: gpu.status.temperature_c)
        add("gpu_memory_used_bytes", "By", "Memory in use", lambda gpu: gpu.status.memory_used_bytes)
        add("gpu_energy_joules_total", "J", "Energy used since the run began", lambda gpu: gpu.energy_j)
        self._add("gpu_power_watts", "W", "Power over the last second", self._power_by_gpu)
        self._add("power_watts", "W", "Power of all GPUs", lambda: [(self._sum(lambda gpu: gpu.power_w), {})])

    def _add_step_series(self) -> None:
        """Where a log line covers several steps, these give the mean of them."""

        def add(name: str, unit: str, what: str, read: Callable[[Measurement, Steps], float | None]) -> None:
            def points() -> _Points:
                return [(read(step.measurement, step.steps), {})] if (step := self._step) else []

            self._add(f"step_{name}", unit, f"{what} of the latest step", points)

        def add_by_gpu(name: str, unit: str, what: str, read: Callable[[GpuUse, _Step], float | None]) -> None:
            def points() -> _Points:
                return [(read(gpu, step), _label(gpu)) for gpu in step.measurement.gpus] if (step := self._step) else []

            self._add(f"step_gpu_{name}", unit, f"{what} in the latest step", points)

        add("number", "", "Number", lambda _, steps: steps.last)
        add("energy_joules", "J", "Energy", lambda used, steps: used.energy_j and used.energy_j / steps.count)
        add("duration_seconds", "s", "Duration", lambda used, steps: used.duration_s / steps.count)
        add("avg_power_watts", "W", "Mean power", lambda used, _: used.avg_power_w)
        add("peak_power_watts", "W", "Peak power", lambda used, _: used.peak_power_w)
        add_by_gpu("energy_joules", "J", "Energy", lambda gpu, step: gpu.energy_j / step.steps.count)
        add_by_gpu("peak_power_watts", "W", "Peak power", lambda gpu, _: gpu.peak_power_w)
        add_by_gpu("energy_deviation_ratio", "", "Energy relative to the median GPU's", _deviation)

    def _add(self, name: str, unit: str, description: str, points: Callable[[], _Points], kind: str = "") -> None:
        def observe(options: CallbackOptions) -> Iterator[Observation]:
            shared = self._labels | ({"backend": backend} if (backend := self._meter.devices.backend) else {})
            return (Observation(value, shared | labels) for value, labels in points() if value is not None)

        kind = kind or ("counter" if name.endswith("_total") else "gauge")
        getattr(self._scope, f"create_observable_{kind}")(f"matcha_{name}", [observe], unit, description)

    def _info(self) -> _Points:
        source = self.energy_source()
        return [(1, {"version": __version__} | ({"energy_source": source} if source else {}))]

    def _value(self, key: str) -> _Points:
        return [(self._values[key], {})]

    def _session_energy(self) -> _Points:
        return [(self._steps_j if self._counts_steps else self._sum(lambda gpu: gpu.energy_j), {})]

    def _power_by_gpu(self) -> _Points:
        reports = self._meter.run.reports
        return [(gpu.power_w, _label(gpu) | {"name": gpu.identity.model, "uuid": gpu.identity.uuid}) for gpu in reports]

    def _sum(self, read: Callable[[DeviceReport], float | None]) -> float | None:
        values = [read(gpu) for gpu in self._meter.run.reports]
        return sum(filter(None, values)) if values and None not in values else None

    def _duration_s(self) -> float:
        totals = self._meter.run.totals
        return (totals.measurement.end if totals else self._meter.clock.now()) - self._meter.devices.began


def _label(gpu: DeviceReport | GpuUse) -> dict[str, str]:
    return {"gpu": str(gpu.identity.index)}


def _deviation(gpu: GpuUse, step: _Step) -> float | None:
    energies = [other.energy_j for other in step.measurement.gpus]
    return gpu.energy_j / statistics.median(energies) - 1 if len(energies) > 1 else None
