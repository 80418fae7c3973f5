"""This module shows the result of `matcha kernels counters`, as JSON and as text."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .._analysis.kernel_summary import TraceShare, TraceShares
from .._kernels.counters.metrics import FIGURES
from .._kernels.counters.model import Instruction, Listing, ProfiledKernel, samples_in
from .._messages import printable
from .document import Block, Document, Fields, Group, Indented, Lines, Row, Table
from .figures import UNKNOWN, formatted
from .kernel_summary import Json, kernel_label

_FIGURE_LINES = {
    "launch": {"duration_us": "{:,.1f} us", "registers": "{:.0f} registers"},
    "occupancy": {"achieved_occupancy_pct": "{:.2f}% achieved", "theoretical_occupancy_pct": "{:.2f}% theoretical"},
    "throughput": {
        "sm_throughput_pct": "SM {:.2f}%",
        "memory_throughput_pct": "memory {:.2f}%",
        "dram_throughput_pct": "DRAM {:.2f}%",
        "dram_gb_per_s": "{:,.1f} GB/s",
    },
    "cache hits": {"l1_hit_pct": "L1 {:.2f}%", "l2_hit_pct": "L2 {:.2f}%"},
    "tensor cores": {"tensor_active_pct": "active {:.2f}% of the time"},
    "shared memory": {"bank_conflicts": "{:,.0f} bank conflicts"},
    "divergence": {
        "active_threads": "{:.1f} of 32 threads active",
        "branch_efficiency_pct": "{:.2f}% of branches uniform",
    },
}
_WASTE_COUNTS = ("divergent_branches", "excess_sectors", "excess_wavefronts")
_LABEL_WIDTH = 15
# The text shows only this many of each, and the JSON has all.
_SHOWN_REASONS, _SHOWN_INSTRUCTIONS, _SHOWN_ADVICE, _SHOWN_UNPROFILED = 4, 5, 2, 5


def counters_json(kernels: Sequence[ProfiledKernel], shares: TraceShares | None) -> Json:
    """Return the kernels as JSON. Its fields are a promise: add to them, and change none."""
    return {
        "kernels": [_kernel_json(kernel, shares.profiled.get(kernel.name) if shares else None) for kernel in kernels],
        "unprofiled": [_share_json(share) for share in shares.unprofiled] if shares else None,
    }


def _kernel_json(kernel: ProfiledKernel, share: TraceShare | None) -> Json:
    return {
        "name": kernel.name,
        "count": len(kernel.launches) or None,
        **_figures_json(kernel.figures),
        "stall_cycles": {reason: _rounded(cycles) for reason, cycles in kernel.stall_cycles.items()} or None,
        "trace": _share_json(share) if share else None,
        "advice": [{"rule": one.rule, "text": one.text, "speedup_pct": one.speedup_pct} for one in kernel.advice],
        "launches": [
            {"id": key.number, "grid": launch.grid, "block": launch.block, **_figures_json(launch.figures)}
            for key, launch in kernel.launches.items()
        ],
        "instructions": [_instruction_json(offset, one) for offset, one in kernel.listing.items()] or None,
    }


def _figures_json(figures: Mapping[str, float]) -> Json:
    return {name: _rounded(figures.get(name)) for name in FIGURES}


def _share_json(share: TraceShare) -> Json:
    name, count, total_us, share_pct = share
    return {"name": name, "count": count, "total_us": total_us, "share_pct": _rounded(share_pct)}


def _instruction_json(offset: int, instruction: Instruction) -> Json:
    source = instruction.source
    return {
        "offset": offset,
        "sass": instruction.sass,
        "file": source.file if source else None,
        "line": source.number if source else None,
        **{name: instruction.counts.get(name) for name in ("samples", "executed", *_WASTE_COUNTS)},
        "active_threads": _rounded(instruction.active_threads),
        "stall_samples": dict(instruction.stall_samples.most_common()) if "samples" in instruction.counts else None,
    }


def _rounded(value: float | None) -> float | None:
    """Drop the noise that taking a mean leaves, and write a whole number as one."""
    if value is None:
        return None
    return round(value) if (value := round(value, 6)).is_integer() else value


def counters_document(kernels: Sequence[ProfiledKernel], shares: TraceShares | None) -> Block:
    """Lay out a block for each kernel, without the lines whose counters were not collected."""
    return Document(
        *(Group(Lines(one.name), Indented(Fields(list(_fields(one, shares)), _LABEL_WIDTH))) for one in kernels),
        _unprofiled(shares.unprofiled[:_SHOWN_UNPROFILED]) if shares and shares.unprofiled else None,
        Lines("ncu runs each launch alone, and by default with cold caches, so its times are not those of a real run."),
    )


def _fields(kernel: ProfiledKernel, shares: TraceShares | None) -> Iterator[tuple[str, Block]]:
    figures = kernel.figures
    if "dram_bytes_per_s" in figures:
        figures["dram_gb_per_s"] = figures["dram_bytes_per_s"] / 1e9
    if shares:
        yield "in the trace", Lines(_in_trace(shares.profiled.get(kernel.name)))
    if len(kernel.launches) > 1:
        yield "means of", Lines(f"{len(kernel.launches)} launches")
    for label, templates in _FIGURE_LINES.items():
        if texts := [template.format(figures[name]) for name, template in templates.items() if name in figures]:
            yield label, Lines(", ".join(texts))
    if stalls := _stalls(kernel):
        yield "stalls", Lines(stalls)
    if rows := _hottest(kernel.listing):
        yield "hottest", Table([], rows, left=(-1,))
    for advice in [one for one in kernel.advice if one.is_warning][:_SHOWN_ADVICE]:
        lines = textwrap.wrap(printable(" ".join(advice.text.split())), 100, max_lines=3, placeholder=" ...")
        yield "ncu advises", Lines(*lines)


def _in_trace(share: TraceShare | None) -> str:
    if not share:
        return "not found"
    return f"{_percent(share)} of kernel time, {share.total_us:,.1f} us in {share.launches:,} launch(es)"


def _unprofiled(shares: Sequence[TraceShare]) -> Block:
    table = Table([], [Row([_percent(share), kernel_label(share.name)]) for share in shares], left=(-1,))
    return Group(Lines("The trace's longest kernels that have no counters here:"), Indented(table))


def _percent(share: TraceShare) -> str:
    return formatted(share.share_pct, "{:.1f}%")


def _stalls(kernel: ProfiledKernel) -> str:
    """Give the main reasons for stalls, in cycles if those were collected and otherwise by their share of samples."""
    whole = kernel.figures.get("cycles_per_instruction")
    if cycles := kernel.stall_cycles:
        return _reasons(cycles, "{:.1f}") + (f" of {whole:.1f}" if whole else "") + " cycles per instruction"
    samples: collections.Counter[str] = collections.Counter()
    for instruction in kernel.listing.values():
        samples.update(instruction.stall_samples)
    if samples and (total := samples_in(kernel.listing)):
        return _reasons({reason: count / total for reason, count in samples.most_common()}, "{:.0%}") + " of samples"
    return f"{whole:.1f} cycles per instruction; the raw page has the reasons" if whole else ""


def _reasons(amounts: Mapping[str, float], template: str) -> str:
    largest = list(amounts.items())[:_SHOWN_REASONS]
    return ", ".join(f"{_words(reason)} {template.format(amount)}" for reason, amount in largest)


def _hottest(listing: Listing) -> list[Row]:
    """List the instructions at which warps wait most, and the one that wastes most in each way."""
    offsets = []
    for name, shown in (("samples", _SHOWN_INSTRUCTIONS), *((waste, 1) for waste in _WASTE_COUNTS)):
        ranked = collections.Counter({at: one.counts[name] for at, one in listing.items() if one.counts.get(name)})
        offsets += [offset for offset, _ in ranked.most_common(shown)]
    total, rows = samples_in(listing), []
    for offset in dict.fromkeys(offsets):
        share = f"{listing[offset].counts.get('samples', 0) / total:.1%}" if total else UNKNOWN
        rows.append(Row([share, f"{offset:04x}", _with_remarks(listing[offset])]))
    return rows


def _with_remarks(instruction: Instruction) -> str:
    remarks = [_words(reason) for reason, _ in instruction.stall_samples.most_common(1)]
    remarks += [f"{count:,} {_words(name)}" for name in _WASTE_COUNTS if (count := instruction.counts.get(name))]
    if (threads := instruction.active_threads) is not None and round(threads) < 32:
        remarks.append(f"{threads:.0f} threads")
    if source := instruction.source:
        remarks.append(f"{Path(source.file).name}:{source.number}")
    return f"{instruction.sass:40}  {', '.join(remarks)}"


def _words(name: str) -> str:
    return name.replace("_", " ")
