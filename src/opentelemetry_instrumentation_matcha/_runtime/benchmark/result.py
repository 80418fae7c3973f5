from __future__ import annotations

from dataclasses import dataclass

from ..._outputs.summary import plain_decimal


@dataclass(frozen=True, kw_only=True)
class BenchmarkResult:
    """What one call costs, summed over the GPUs in `gpu_indices`. None is unknown."""

    energy_per_call_j: float | None = None
    """Gross: all that the GPUs drew."""
    spread_j: float | None = None
    """The half-width of its 95% interval. The sensor's own error is on top."""
    above_idle_per_call_j: float | None = None
    """Less what the GPUs would have drawn at rest."""
    above_idle_spread_j: float | None = None
    stable: bool = False
    """Whether `spread_j` came within the tolerance."""
    duration_per_call_s: float
    calls: int
    """Those that the figures rest on. More were made."""
    avg_power_w: float | None = None
    idle_power_w: float | None = None
    temperature_c: float | None = None
    """Of the hottest GPU, under the load."""
    busy: bool | None = None
    """Whether a GPU was seen working while the callable was not running."""
    energy_source: str | None = None
    gpu_indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        timing = f"{plain_decimal(self.duration_per_call_s * 1e3)} ms per call over {self.calls:,} calls"
        if self.energy_per_call_j is None:
            return f"energy unknown; {timing}"
        energy = f"{_joules(self.energy_per_call_j, self.spread_j)} per call"
        if self.above_idle_per_call_j is not None:
            energy += f", {_joules(self.above_idle_per_call_j, self.above_idle_spread_j)} above idle"
        notes = [self.energy_source, not self.stable and "NOT STABLE", self.busy and "GPU BUSY"]
        return "; ".join([energy, timing, *(note for note in notes if note)])


def _joules(value: float, spread: float | None) -> str:
    return f"{value:.4g} J" if spread is None else f"{value:.4g} +/- {spread:.2g} J"
