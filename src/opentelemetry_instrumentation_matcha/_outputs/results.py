"""Measurements as Python objects, for sessions and callbacks.

None means unknown. The fields that usematcha had come first, in its order.
"""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from .._meter.sensor import weakest_source
from .._meter.window import Measurement
from .summary import plain_decimal
from .work import per_unit


@dataclass
class GpuStats:
    """One GPU's part of a step or session. `idx` is as nvidia-smi numbers it."""

    idx: int
    energy_j: float
    avg_power_w: float
    peak_power_w: float

    def _repr_html_(self) -> str:
        return _html("GPU energy", [], [self])


@dataclass
class StepResult:
    """The energy of one step. Until it is `settled`, its figures are an estimate from the readings so far."""

    step: int
    energy_j: float | None
    duration_s: float
    avg_power_w: float | None
    peak_power_w: float | None
    per_gpu: list[GpuStats] = field(default_factory=list)
    settled: bool = True
    tokens: int | None = None
    cost: float | None = None
    co2_g: float | None = None
    energy_source: str | None = None
    energy_error_j: float | None = None
    attribution: str | None = None
    samples: int | None = None
    token_kind: str | None = None

    def __post_init__(self) -> None:
        self._settle: Callable[[float], StepResult | None] | None = None

    @property
    def energy_per_token_j(self) -> float | None:
        return per_unit(self.energy_j, self.tokens)

    @property
    def energy_per_sample_j(self) -> float | None:
        return per_unit(self.energy_j, self.samples)

    @property
    def tokens_per_s(self) -> float | None:
        return self.tokens / self.duration_s if self.tokens and self.duration_s > 0 else None

    @property
    def samples_per_s(self) -> float | None:
        return self.samples / self.duration_s if self.samples and self.duration_s > 0 else None

    def wait(self, timeout_s: float = 5.0) -> StepResult:
        """Return the settled result, as on the step's span, or this one if that is not had in time.

        It waits for the GPU to finish the step, and then for a power reading, which takes some tens of milliseconds.
        """
        return (self._settle and self._settle(timeout_s)) or self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_settle": None}

    def _repr_html_(self) -> str:
        rows = [
            ("Energy", _figure(self.energy_j, "J") or "unknown"),
            ("Duration", _figure(self.duration_s, "s")),
            *_shared_rows(self),
        ]
        return _html(f"Step {self.step}" + ("" if self.settled else " (estimate)"), rows, self.per_gpu)


@dataclass
class SessionResult:
    """The settled totals of a session. The figures per step, token and sample leave out a warm-up step."""

    gpu_name: str
    total_energy_j: float | None
    total_duration_s: float
    avg_power_w: float | None
    peak_power_w: float | None
    total_samples: int
    energy_source: str = "counter"
    backend: str = "nvml"
    per_gpu: list[GpuStats] = field(default_factory=list)
    total_steps: int = 0
    energy_per_step_j: float | None = None
    total_tokens: int | None = None
    energy_per_token_j: float | None = None
    cost: float | None = None
    co2_g: float | None = None
    incomplete: bool = False
    run_id: str | None = None
    cpu_energy_j: float | None = None
    dram_energy_j: float | None = None
    energy_error_j: float | None = None
    token_kind: str | None = None
    tokens_per_s: float | None = None
    total_train_samples: int | None = None  # `total_samples` is usematcha's count of power readings
    energy_per_sample_j: float | None = None
    samples_per_s: float | None = None

    @property
    def energy_wh(self) -> float | None:
        return None if self.total_energy_j is None else self.total_energy_j / 3600

    def _repr_html_(self) -> str:
        total = self.energy_wh and f"{_figure(self.total_energy_j, 'J')} ({_figure(self.energy_wh, 'Wh')})"
        rows = [
            ("Energy", f"{total}{', incomplete' if self.incomplete else ''}" if total else "unknown"),
            ("Duration", _figure(self.total_duration_s, "s")),
            ("CPU energy", _figure(self.cpu_energy_j, "J")),
            ("DRAM energy", _figure(self.dram_energy_j, "J")),
            ("Steps", f"{self.total_steps:,}" if self.total_steps else None),
            ("Energy per step", _figure(self.energy_per_step_j, "J")),
            *_shared_rows(self),
        ]
        return _html(self.gpu_name or "No GPU", rows, self.per_gpu)


def gpu_stats(measurement: Measurement, steps: int = 1) -> list[GpuStats]:
    """Return each GPU's part of a measurement, or of the mean of the steps that it holds."""
    return [GpuStats(g.identity.index, g.energy_j / steps, g.avg_power_w, g.peak_power_w) for g in measurement.gpus]


def add_up(first: SessionResult, second: SessionResult) -> SessionResult:
    """Return the totals of two parts of a session, without the figures of their steps."""
    parts = (first, second)
    measured = [part for part in parts if part.total_energy_j is not None]
    named = (measured or parts)[-1]

    def total(name: str) -> Any:
        return sum(known) if (known := [v for part in parts if (v := getattr(part, name)) is not None]) else None

    def host_total(name: str) -> Any:
        """It has no mark of being incomplete, so it is whole or unknown."""
        return None if any(getattr(part, name) is None for part in parts) else total(name)

    gpus = [gpu for part in parts for gpu in part.per_gpu]
    per_gpu = [_add_up_gpu([gpu for gpu in gpus if gpu.idx == idx]) for idx in dict.fromkeys(g.idx for g in gpus)]
    return SessionResult(
        named.gpu_name,
        total("total_energy_j"),
        total("total_duration_s"),
        _mean_power_w([(part.total_energy_j, part.avg_power_w) for part in measured]),
        max(part.peak_power_w or 0.0 for part in parts) or None,
        total("total_samples"),
        weakest_source(part.energy_source for part in measured) or named.energy_source,
        named.backend,
        per_gpu,
        total_tokens=total("total_tokens"),
        total_train_samples=total("total_train_samples"),
        cost=total("cost"),
        co2_g=total("co2_g"),
        incomplete=first.incomplete or second.incomplete or len(measured) == 1,
        run_id=first.run_id,
        cpu_energy_j=host_total("cpu_energy_j"),
        dram_energy_j=host_total("dram_energy_j"),
        energy_error_j=total("energy_error_j"),  # as they are, since one sensor errs the same way in both
    )


def _add_up_gpu(parts: list[GpuStats]) -> GpuStats:
    watts = _mean_power_w([(part.energy_j, part.avg_power_w) for part in parts]) or 0.0
    return GpuStats(parts[0].idx, sum(part.energy_j for part in parts), watts, max(p.peak_power_w for p in parts))


def _mean_power_w(parts: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Take each part's joules and mean watts. Its duration would not do, as it includes any gap in the readings."""
    known = [(joules, joules / watts) for joules, watts in parts if joules and watts]
    return sum(joules for joules, _ in known) / sum(seconds for _, seconds in known) if known else None


def _shared_rows(result: StepResult | SessionResult) -> list[tuple[str, str | None]]:
    return [
        ("Error (95%)", (result.energy_error_j and f"± {_figure(result.energy_error_j, 'J')}") or None),
        ("Energy per token", _figure(result.energy_per_token_j, "J")),
        ("Tokens per second", _figure(result.tokens_per_s, "")),
        ("Energy per sample", _figure(result.energy_per_sample_j, "J")),
        ("Samples per second", _figure(result.samples_per_s, "")),
        ("Mean power", _figure(result.avg_power_w, "W")),
        ("Peak power", _figure(result.peak_power_w, "W")),
        ("Cost", _figure(result.cost, "")),
        ("CO₂", _figure(result.co2_g, "g")),
        ("Source", result.energy_source),
    ]


def _figure(value: float | None, unit: str) -> str | None:
    return None if value is None else f"{f'{value:,.0f}' if value >= 100 else plain_decimal(value)} {unit}".strip()


def _html(title: str, rows: Iterable[tuple[str, str | None]], gpus: list[GpuStats]) -> str:
    rows = list(rows)
    for gpu in gpus if len(gpus) > 1 or not rows else ():
        power = f"mean {_figure(gpu.avg_power_w, 'W')}, peak {_figure(gpu.peak_power_w, 'W')}"
        rows.append((f"GPU {gpu.idx}", f"{_figure(gpu.energy_j, 'J')}, {power}"))
    cells = "".join(
        f'<tr><th style="text-align:left">{html.escape(name)}</th><td>{html.escape(text)}</td></tr>'
        for name, text in rows
        if text
    )
    return f'<table><caption style="text-align:left">{html.escape(title)}</caption>{cells}</table>'
