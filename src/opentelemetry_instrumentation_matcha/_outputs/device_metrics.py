"""The per-device metrics, each as a function of what the meter last saw."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from .. import _semconv as names
from .._meter.reports import DeviceReport, Health
from .attributes import Attributes

Points = Iterable[tuple[float | None, Attributes]]

HOST_METRICS = (names.HW_ENERGY, names.HW_POWER)
_HW_TYPES = {"gpu": "gpu", "tpu": "gpu", "cpu": "cpu", "dram": "memory"}  # the conventions have no other accelerator


class DeviceMetric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "up_down_counter"]
    unit: str
    description: str
    points: Callable[[DeviceReport, Sequence[DeviceReport]], Points]  # given one GPU, and all that are reported


def device_attributes(report: DeviceReport) -> Attributes:
    device = report.identity
    attributes: Attributes = {
        names.HW_ID: device.uuid,
        names.HW_TYPE: _HW_TYPES[device.kind],
        names.HW_NAME: f"{device.kind}{device.index}",
        names.HW_VENDOR: device.vendor,
        names.HW_MODEL: device.model,
    }
    return attributes | {names.GPU_COVERS_CPU: True} if device.covers_cpu else attributes


def _one(value: float | None) -> Points:
    return [(value, {})]


def _each(attribute: str, values: Mapping[str, int]) -> Points:
    return [(int(value), {attribute: key}) for key, value in values.items()]


def _memory_utilization(gpu: DeviceReport, _: Sequence[DeviceReport]) -> Points:
    used, total = gpu.status.memory_used_bytes, gpu.status.memory_total_bytes
    return _one(used / total if used is not None and total else None)


def _power_deviation(gpu: DeviceReport, gpus: Sequence[DeviceReport]) -> Points:
    powers = [other.sustained_power_w for other in gpus if other.sustained_power_w]
    return _one(gpu.sustained_power_w / statistics.median(powers) - 1 if gpu.sustained_power_w and powers[1:] else None)


# fmt: off
DEVICE_METRICS = (
    DeviceMetric(names.HW_ENERGY, "counter", "J", "Energy used since the run began",
                 lambda gpu, _: _one(gpu.energy_j)),
    DeviceMetric(names.HW_POWER, "gauge", "W", "Power over the last second",
                 lambda gpu, _: _one(gpu.power_w)),
    DeviceMetric(names.HW_TEMPERATURE, "gauge", "Cel", "Temperature of the die",
                 lambda gpu, _: _one(gpu.status.temperature_c)),
    DeviceMetric(names.HW_STATUS, "up_down_counter", "1", "1 for the state that the GPU is in, 0 for the others",
                 lambda gpu, _: _each(names.HW_STATE, {health.value: health is gpu.health for health in Health})),
    DeviceMetric(names.HW_ERRORS, "counter", "{error}", "Memory errors since the run began",
                 lambda gpu, _: _each(names.ERROR_TYPE, gpu.errors)),
    DeviceMetric(names.GPU_UTILIZATION, "gauge", "1", "Fraction of the time that a kernel was running",
                 lambda gpu, _: [(gpu.status.utilization, {names.HW_GPU_TASK: "general"})]),
    DeviceMetric(names.GPU_MEMORY_USAGE, "up_down_counter", "By", "Memory in use",
                 lambda gpu, _: _one(gpu.status.memory_used_bytes)),
    DeviceMetric(names.GPU_MEMORY_LIMIT, "up_down_counter", "By", "Memory fitted",
                 lambda gpu, _: _one(gpu.status.memory_total_bytes)),
    DeviceMetric(names.GPU_MEMORY_UTILIZATION, "gauge", "1", "Fraction of the memory in use",
                 _memory_utilization),
    DeviceMetric(names.GPU_TENSOR_UTILIZATION, "gauge", "1", "Fraction of a TPU's TensorCores in use",
                 lambda gpu, _: _one(gpu.status.tensor_utilization)),
    DeviceMetric(names.GPU_POWER_LIMIT, "gauge", "W", "The power limit in force",
                 lambda gpu, _: _one(gpu.status.power_limit_w)),
    DeviceMetric(names.GPU_CLOCK, "gauge", "Hz", "Clock frequency",
                 lambda gpu, _: _each(names.CLOCK_DOMAIN, gpu.status.clocks_hz)),
    DeviceMetric(names.GPU_THROTTLED, "gauge", "", "1 while the clocks are held down for this reason",
                 lambda gpu, _: _each(names.REASON, gpu.status.throttled)),
    DeviceMetric(names.GPU_PCIE_GENERATION, "gauge", "", "Current generation of the PCIe link",
                 lambda gpu, _: _one(gpu.status.pcie_generation)),
    DeviceMetric(names.GPU_POWER_DEVIATION, "gauge", "1", "Power over ten seconds, relative to the median GPU's",
                 _power_deviation),
    DeviceMetric(names.SAMPLER_ERRORS, "counter", "{error}", "Driver calls that failed",
                 lambda gpu, _: _one(gpu.failed_reads)),
)
# fmt: on
