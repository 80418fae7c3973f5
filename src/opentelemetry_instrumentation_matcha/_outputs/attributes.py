"""Measurements as attributes. Whatever is unknown is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _semconv as names
from .._meter.period import StepTally
from .._meter.reports import RunTotals
from .._meter.window import Measurement

Attributes = dict[str, str | bool | int | float | tuple[str, ...] | tuple[float, ...]]


def energy_attributes(measurement: Measurement) -> Attributes:
    gpus = measurement.gpus
    attributes = {
        names.ENERGY_J: measurement.energy_j,
        names.AVG_POWER_W: measurement.avg_power_w,
        names.PEAK_POWER_W: measurement.peak_power_w,
        names.ENERGY_ERROR_J: measurement.error_j,
        names.ATTRIBUTION: measurement.attribution,
        names.ENERGY_SOURCE: measurement.source,
        names.BACKEND: measurement.backend,
        names.GPU_IDS: tuple([gpu.identity.uuid for gpu in gpus]) or None,
        names.GPU_ENERGY_J: tuple([gpu.energy_j for gpu in gpus]) or None,
        names.GPU_SHARED: measurement.shared,
        names.GPU_COVERS_CPU: measurement.covers_cpu or None,
        names.CPU_ENERGY_J: measurement.cpu_energy_j,
        names.DRAM_ENERGY_J: measurement.dram_energy_j,
        names.INCOMPLETE: measurement.incomplete or None,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def total_attributes(totals: RunTotals) -> Attributes:
    joules, tariff = totals.measurement.energy_j, totals.tariff
    attributes = {
        names.ENERGY_WH: joules and joules / 3600,
        names.COST: tariff.cost(joules),
        names.CO2_G: tariff.co2_g(joules),
    }
    return energy_attributes(totals.measurement) | {name: v for name, v in attributes.items() if v is not None}


def kernel_attributes(kernel: Mapping[str, Any], source: str | None) -> Attributes:
    """From a row of a `kernels` record. Its energy has a name of its own, since the step's already holds it."""
    joules = kernel.get("apportioned_energy_j")
    attributes = {
        names.ROLE: "kernel",
        names.KERNEL_NAME: kernel["name"],
        names.KERNEL_COUNT: kernel["count"],
        names.KERNEL_TOTAL_US: kernel["total_us"],
        names.KERNEL_ENERGY_J: joules,
        names.ATTRIBUTION: None if joules is None else "apportioned",
        names.ENERGY_SOURCE: None if joules is None else source,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def step_attributes(measurement: Measurement, steps: StepTally) -> Attributes:
    attributes: Attributes = {
        names.STEP: steps.last,
        names.STEP_COUNT: steps.held,
        names.STEP_SOURCE: steps.source.value,
    }
    if measurement.energy_j is not None:
        attributes[names.ENERGY_PER_STEP_J] = measurement.energy_j / steps.held
    if steps.tokens is not None:
        attributes[names.TOKENS] = steps.tokens
    if steps.tokens and measurement.energy_j is not None:
        attributes[names.ENERGY_PER_TOKEN_J] = measurement.energy_j / steps.tokens
    if steps.warmup:
        attributes[names.WARMUP] = True
    for key, value in steps.values.items():
        attributes[names.TRAIN_METRIC_PREFIX + key] = value
    return attributes
