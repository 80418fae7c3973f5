"""This module lists the figures that we take from Nsight Compute, by each name that its pages and versions use."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

DURATION = "duration_us"
BRANCH_EFFICIENCY = "branch_efficiency_pct"
BANK_CONFLICTS_METRIC = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_PERCENT = {"%": 1.0}
_MICROSECONDS = {
    prefix + second: scale
    for prefix, scale in (("n", 1e-3), ("u", 1.0), ("m", 1e3), ("", 1e6))
    for second in ("s", "second")
}
_BYTES_PER_SECOND = {
    f"{prefix}byte/{second}": 1000.0**power
    for power, prefix in enumerate(("", "K", "M", "G", "T"))
    for second in ("s", "second")
}


class Figure(NamedTuple):
    """A figure is one number that describes a launch."""

    names: tuple[str, ...]  # metrics, as on the raw page, and labels, as on the details page
    units: Mapping[str, float] | None = None  # the scale of each; None for a plain number, which ncu never rescales
    is_rate: bool = True  # so that a long launch weighs more in its mean


FIGURES = {
    DURATION: Figure(("gpu__time_duration.sum", "Duration"), _MICROSECONDS, is_rate=False),
    "registers": Figure(("launch__registers_per_thread", "Registers Per Thread"), is_rate=False),
    "achieved_occupancy_pct": Figure(
        ("sm__warps_active.avg.pct_of_peak_sustained_active", "Achieved Occupancy"), _PERCENT
    ),
    "theoretical_occupancy_pct": Figure(("sm__maximum_warps_per_active_cycle_pct", "Theoretical Occupancy"), _PERCENT),
    "sm_throughput_pct": Figure(
        (f"sm__throughput{_OF_PEAK}", "Compute (SM) Throughput", "Compute (SM) [%]", "SM [%]"), _PERCENT
    ),
    "memory_throughput_pct": Figure(
        (f"gpu__compute_memory_throughput{_OF_PEAK}", "Memory Throughput", "Memory [%]"), _PERCENT
    ),
    "dram_throughput_pct": Figure(
        (f"gpu__dram_throughput{_OF_PEAK}", f"dram__throughput{_OF_PEAK}", "DRAM Throughput"), _PERCENT
    ),
    "dram_bytes_per_s": Figure(("dram__bytes.sum.per_second", "Memory Throughput"), _BYTES_PER_SECOND),
    "l1_hit_pct": Figure(("l1tex__t_sector_hit_rate.pct", "L1/TEX Hit Rate"), _PERCENT),
    "l2_hit_pct": Figure(("lts__t_sector_hit_rate.pct", "L2 Hit Rate"), _PERCENT),
    "tensor_active_pct": Figure(
        (
            f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
            f"sm__pipe_tensor_cycles_active_v2{_OF_PEAK}",
            "SM: Pipe Tensor Cycles Active",
        ),
        _PERCENT,
    ),
    "bank_conflicts": Figure((BANK_CONFLICTS_METRIC,), is_rate=False),
    "active_threads": Figure(("smsp__thread_inst_executed_per_inst_executed.ratio", "Avg. Active Threads Per Warp")),
    BRANCH_EFFICIENCY: Figure(("smsp__sass_average_branch_targets_threads_uniform.pct", "Branch Efficiency"), _PERCENT),
    "cycles_per_instruction": Figure(
        ("smsp__average_warp_latency_per_inst_issued.ratio", "Warp Cycles Per Issued Instruction")
    ),
}

DIVERGENT_BRANCHES = (
    "smsp__branch_targets_threads_divergent",
    "smsp__sass_branch_targets_threads_divergent.avg",
    "Avg. Divergent Branches",
)

# These are columns of the source page.
INSTRUCTION_COUNTS = {
    "# Samples": "samples",
    "Warp Stall Sampling (All Samples)": "samples",
    "Instructions Executed": "executed",
    "Thread Instructions Executed": "thread_executions",
    "Divergent Branches": "divergent_branches",
    "L2 Theoretical Sectors Global Excessive": "excess_sectors",
    "L1 Wavefronts Shared Excessive": "excess_wavefronts",
}

_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio|Stall ([\w ]+)", re.IGNORECASE)
_SAMPLED_STALL = re.compile(r"stall_(\w+)")
_ABBREVIATED_REASONS = {
    "dispatch": "dispatch_stall",
    "imc": "imc_miss",
    "lg": "lg_throttle",
    "long_sb": "long_scoreboard",
    "math": "math_pipe_throttle",
    "mio": "mio_throttle",
    "no_inst": "no_instruction",
    "short_sb": "short_scoreboard",
    "sleep": "sleeping",
    "tex": "tex_throttle",
}
_NO_STALL = "selected"  # the warp issued an instruction


@functools.lru_cache(maxsize=4096)
def figure_of(name: str, unit: str) -> tuple[str, float] | None:
    """Return a metric's key in `FIGURES` and the scale of its unit, or raise ValueError for a unit that is unknown.

    The unit also tells the two figures called `Memory Throughput` apart.
    """
    named = {key: figure for key, figure in FIGURES.items() if name.lower() in map(str.lower, figure.names)}
    for key, figure in named.items():
        if figure.units is None or unit in figure.units:
            return key, figure.units[unit] if figure.units else 1.0
    if named:
        raise ValueError(f"{name} has the unknown unit {unit!r}; export it with --print-units base")
    return None


def stall_reason(name: str) -> str | None:
    """Return the reason for stalling whose cycles a metric of the raw or the details page counts, if any."""
    found = _STALL.fullmatch(name)
    reason = (found[1] or found[2]).lower().replace(" ", "_") if found else None
    return None if reason == _NO_STALL else reason


def sampled_stall_reason(column: str) -> str | None:
    """Return the reason for stalling whose samples a column of the source page counts, if any."""
    found = _SAMPLED_STALL.fullmatch(column)
    return _ABBREVIATED_REASONS.get(found[1], found[1]) if found and found[1] != _NO_STALL else None
