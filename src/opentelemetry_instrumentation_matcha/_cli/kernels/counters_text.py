"""`matcha kernels counters` for people: a block for each kernel, without the lines that were not collected."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..._kernels.counters.join import Join, Traced
from ..._kernels.counters.model import Instruction, Kernel, Listing, samples_in
from ..._messages import printable
from ..._views.cells import UNKNOWN
from .terminal import clip, table

_LINES = {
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
_WASTE = {
    "divergent_branches": "divergent branches",
    "excess_sectors": "excess sectors",
    "excess_wavefronts": "excess wavefronts",
}
_MOST_REASONS, _MOST_INSTRUCTIONS, _MOST_ADVICE, _MOST_UNPROFILED = 4, 5, 2, 5
_INDENT = " " * 17


def as_text(kernels: Sequence[Kernel], joined: Join | None) -> Iterator[str]:
    for kernel in kernels:
        yield printable(kernel.name)
        for label, text in _lines(kernel, joined):
            if text:
                yield f"  {label}".ljust(len(_INDENT)) + text
        yield ""
    if joined and joined.unprofiled:
        yield "The trace's longest kernels that have no counters here:"
        yield from table([["", _share(one), clip(one.name)] for one in joined.unprofiled[:_MOST_UNPROFILED]])
        yield ""
    yield "ncu runs each launch alone, and by default with cold caches, so its times are not those of a real run."


def _lines(kernel: Kernel, joined: Join | None) -> Iterator[tuple[str, str]]:
    figures = kernel.figures
    if "dram_bytes_per_s" in figures:
        figures["dram_gb_per_s"] = figures["dram_bytes_per_s"] / 1e9
    if joined:
        traced = joined.found.get(kernel.name)
        yield "in the trace", _in_trace(traced) if traced else "not found"
    if len(kernel.launches) > 1:
        yield "means of", f"{len(kernel.launches)} launches"
    for label, forms in _LINES.items():
        yield label, ", ".join(form.format(figures[name]) for name, form in forms.items() if name in figures)
    yield "stalls", _stalls(kernel)
    yield "hottest", f"\n{_INDENT}".join(_hottest(kernel.listing))
    for advice in [one for one in kernel.advice if one.is_warning][:_MOST_ADVICE]:
        lines = textwrap.wrap(printable(" ".join(advice.text.split())), 100, max_lines=3, placeholder=" ...")
        yield "ncu advises", f"\n{_INDENT}".join(lines)


def _in_trace(traced: Traced) -> str:
    return f"{_share(traced)} of kernel time, {traced.total_us:,.1f} us in {traced.launches:,} launch(es)"


def _share(traced: Traced) -> str:
    return UNKNOWN if traced.share_pct is None else f"{traced.share_pct:.1f}%"


def _stalls(kernel: Kernel) -> str:
    whole = kernel.figures.get("cycles_per_instruction")
    if cycles := kernel.stall_cycles:
        return _reasons(cycles, "{:.1f}") + (f" of {whole:.1f}" if whole else "") + " cycles per instruction"
    samples: collections.Counter[str] = collections.Counter()
    for instruction in kernel.listing.values():
        samples.update(instruction.stall_samples)
    if samples and (total := samples_in(kernel.listing)):
        return _reasons({reason: count / total for reason, count in samples.most_common()}, "{:.0%}") + " of samples"
    return f"{whole:.1f} cycles per instruction; the raw page has the reasons" if whole else ""


def _reasons(amounts: Mapping[str, float], form: str) -> str:
    largest = list(amounts.items())[:_MOST_REASONS]
    return ", ".join(f"{reason.replace('_', ' ')} {form.format(amount)}" for reason, amount in largest)


def _hottest(listing: Listing) -> list[str]:
    """The instructions that warps wait at most, and those that waste most in each way."""
    counts = {offset: one.counts for offset, one in listing.items()}
    offsets = []
    for name, most in (("samples", _MOST_INSTRUCTIONS), *((waste, 1) for waste in _WASTE)):
        ranked = collections.Counter({offset: each[name] for offset, each in counts.items() if each.get(name)})
        offsets += [offset for offset, _ in ranked.most_common(most)]
    total = samples_in(listing)
    rows = [
        [f"{counts[at].get('samples', 0) / total:.1%}" if total else UNKNOWN, f"{at:04x}", _instruction(listing[at])]
        for at in dict.fromkeys(offsets)
    ]
    return table(rows)


def _instruction(instruction: Instruction) -> str:
    remarks = [reason.replace("_", " ") for reason, _ in instruction.stall_samples.most_common(1)]
    remarks += [
        f"{instruction.counts[name]:,} {words}" for name, words in _WASTE.items() if instruction.counts.get(name)
    ]
    if (threads := instruction.active_threads) is not None and threads < 31.5:
        remarks.append(f"{threads:.0f} threads")
    if source := instruction.source:
        remarks.append(f"{Path(source.file).name}:{source.number}")
    return printable(f"{instruction.sass:40}  {', '.join(remarks)}")
