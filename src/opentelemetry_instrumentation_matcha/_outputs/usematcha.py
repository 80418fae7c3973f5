"""usematcha's `matcha_*` series, by their old names and labels, for the dashboards that are built on them."""

from __future__ import annotations

import functools
import statistics
import threading
from collections.abc import Callable, Iterable, Iterator

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from .._job.process import JobProcess
from .._meter.accounts import DeviceReport
from .._meter.meter import Meter
from .._meter.sensor import weakest_source
from .._meter.window import Measurement
from .._records.value_names import gauge_name
from .._semconv import MOST_VALUES
from .._version import __version__
from .pipeline import LoggedValues, Output, Pipeline, Steps
from .step_progress import GpuStep, Progress, Step, in_turn

_Points = Iterable[tuple[float | None, dict[str, str]]]


class UsematchaOutput(Output):
    """Keeps usematcha's series. It is told of a log's steps by `add_steps`, and of the job's own by `follow`.

    With `counts_steps`, as under `wrap`, the session's energy is that of its steps.
    Otherwise it is the run's.
    """

    def __init__(
        self, provider: MeterProvider, process: JobProcess, meter: Meter, pipeline: Pipeline, *, counts_steps: bool
    ) -> None:
        self._scope = provider.get_meter("matcha", __version__)
        self._logged_values = pipeline.latest_values
        self._meter = meter
        self._counts_steps = counts_steps
        self._labels = {**process.labels, "run_id": process.run_id}
        self._logged = self._estimated = Progress()
        self._own: Progress | None = None
        self._shown: dict[str, float] = {}  # the counters' last values
        self._keys: set[str] = set()
        self._adding_keys = threading.Lock()
        self._add_device_series()
        self._add_step_series()
        self._add("info", "", "Build information", self._info)
        self._add("steps_total", "", "Training steps observed", self._steps_total)
        self._add("session_energy_joules_total", "J", "Energy of the steps, or of the run", self._session_energy)
        self._add("session_duration_seconds", "s", "Time since the run began", lambda: [(self._duration_s(), {})])

    def add_steps(self, steps: Steps, measurement: Measurement) -> None:
        """Count a log's settled steps."""
        self._logged = self._logged.plus(steps, measurement)

    def add_estimate(self, steps: Steps, estimate: Measurement) -> None:
        """Show a log's steps that are not settled yet, for the few seconds until the first is."""
        if not self._logged.latest:
            self._estimated = self._estimated.plus(steps, estimate)

    def follow(self, own: Progress) -> None:
        """Take the progress of a job that counts its own steps."""
        self._own = own
        self._add_value_series()

    def add_values(self, logged: LoggedValues) -> None:
        self._add_value_series()

    def energy_source(self) -> str | None:
        """Say how the run's energy is being obtained."""
        return weakest_source(report.energy_source for report in self._meter.run.reports)

    def _add_device_series(self) -> None:
        def add(name: str, unit: str, description: str, read: Callable[[DeviceReport], float | None]) -> None:
            def points() -> _Points:
                return [(read(gpu), _label(gpu.identity.index)) for gpu in self._meter.run.reports]

            self._add(name, unit, description, points)

        add("gpu_utilization_ratio", "", "Fraction of the time that a kernel ran", lambda gpu: gpu.status.utilization)
        add("gpu_temperature_celsius", "Cel", "Temperature of the die", lambda gpu: gpu.status.temperature_c)
        add("gpu_memory_used_bytes", "By", "Memory in use", lambda gpu: gpu.status.memory_used_bytes)
        add("gpu_energy_joules_total", "J", "Energy used since the run began", lambda gpu: gpu.energy_j)
        self._add("gpu_power_watts", "W", "Power over the last second", self._power_by_gpu)
        self._add("power_watts", "W", "Power of all GPUs", lambda: [(self._sum(lambda gpu: gpu.power_w), {})])

    def _add_step_series(self) -> None:
        """Where a log line covers several steps, these give the mean of them."""

        def add(name: str, unit: str, what: str, read: Callable[[Step], float | None]) -> None:
            def points() -> _Points:
                return [(read(step), {})] if (step := self._progress().latest) else []

            self._add(f"step_{name}", unit, f"{what} of the latest step", points)

        def add_by_gpu(name: str, unit: str, what: str, read: Callable[[GpuStep, Step], float | None]) -> None:
            def points() -> _Points:
                step = self._progress().latest
                return [(read(gpu, step), _label(gpu.gpu_index)) for gpu in step.gpus.values()] if step else []

            self._add(f"step_gpu_{name}", unit, f"{what} in the latest step", points)

        def add_sum(name: str, unit: str, what: str, read: Callable[[GpuStep], float]) -> None:
            add(name, unit, what, lambda step: sum(map(read, step.gpus.values())) if step.gpus else None)

        add("number", "", "Number", lambda step: step.number)
        add("duration_seconds", "s", "Duration", lambda step: step.duration_s)
        add_sum("energy_joules", "J", "Energy", lambda gpu: gpu.energy_j)
        add_sum("avg_power_watts", "W", "Mean power", lambda gpu: gpu.avg_power_w)
        add_sum("peak_power_watts", "W", "Peak power", lambda gpu: gpu.peak_power_w)
        add_by_gpu("energy_joules", "J", "Energy", lambda gpu, _: gpu.energy_j)
        add_by_gpu("peak_power_watts", "W", "Peak power", lambda gpu, _: gpu.peak_power_w)
        add_by_gpu("energy_deviation_ratio", "", "Energy relative to the median GPU's", _deviation)

    def _add_value_series(self) -> None:
        with self._adding_keys:
            for key in self._values():
                if key not in self._keys and len(self._keys) < MOST_VALUES:
                    self._keys.add(key)
                    points = functools.partial(self._value, key)
                    self._add(f"metric_{gauge_name(key)}", "", "As the job last logged it", points, kind="gauge")

    def _add(self, name: str, unit: str, description: str, points: Callable[[], _Points], kind: str = "") -> None:
        def observe(options: CallbackOptions) -> Iterator[Observation]:
            shared = self._labels | ({"backend": backend} if (backend := self._meter.devices.backend) else {})
            return (Observation(value, shared | labels) for value, labels in points() if value is not None)

        kind = kind or ("counter" if name.endswith("_total") else "gauge")
        getattr(self._scope, f"create_observable_{kind}")(f"matcha_{name}", [observe], unit, description)

    def _info(self) -> _Points:
        source = self.energy_source()
        return [(1, {"version": __version__} | ({"energy_source": source} if source else {}))]

    def _progress(self) -> Progress:
        """Return the job's steps. A log's count only until the job takes over, and its estimates until they settle."""
        if self._own:
            return in_turn([self._logged, self._own])
        if self._estimated.end > self._logged.end:
            return self._estimated._replace(energy_j=self._logged.energy_j)
        return self._logged

    def _values(self) -> dict[str, float]:
        return {**self._logged_values, **(self._own.values if self._own else {})}

    def _value(self, key: str) -> _Points:
        return [(self._values().get(key), {})]

    def _steps_total(self) -> _Points:
        return self._never_falling("steps", self._progress().steps)

    def _session_energy(self) -> _Points:
        if self._counts_steps:
            return self._never_falling("joules", sum(self._progress().energy_j.values()))
        return [(self._sum(lambda gpu: gpu.energy_j), {})]

    def _never_falling(self, counter: str, value: float) -> _Points:
        """Give a sum over steps, which is unknown until there is one. Prometheus would take a fall for a restart."""
        self._shown[counter] = max(value, self._shown.get(counter, 0))
        return [(self._shown[counter] or None, {})]

    def _power_by_gpu(self) -> _Points:
        return [
            (gpu.power_w, _label(gpu.identity.index) | {"name": gpu.identity.model, "uuid": gpu.identity.uuid})
            for gpu in self._meter.run.reports
        ]

    def _sum(self, read: Callable[[DeviceReport], float | None]) -> float | None:
        values = [read(gpu) for gpu in self._meter.run.reports]
        return sum(filter(None, values)) if values and None not in values else None

    def _duration_s(self) -> float:
        totals = self._meter.run.totals
        return (totals.measurement.end if totals else self._meter.clock.now()) - self._meter.devices.began


def _label(gpu_index: int) -> dict[str, str]:
    return {"gpu": str(gpu_index)}


def _deviation(gpu: GpuStep, step: Step) -> float | None:
    energies = [other.energy_j for other in step.gpus.values()]
    return gpu.energy_j / statistics.median(energies) - 1 if len(energies) > 1 else None
