"""`matcha kernels inspect` for people: a row for each kernel, then its instruction mix and its SASS."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..._kernels.binaries import Code, Instruction, Kernel, Place
from ..._messages import printable
from ..._views.cells import UNKNOWN
from .terminal import clip, table

_HEADINGS = ("arch", "registers", "spill stores", "spill loads", "stack", "shared", "instructions", "tensor", "kernel")
_MOST_OPCODES = 8
_MOST_SOURCE_BYTES = 4 * 10**6


def as_text(kernels: Sequence[Kernel]) -> Iterator[str]:
    yield from table([_HEADINGS, *map(_row, kernels)])
    yield "Spills, stack and static shared memory are in bytes."
    for kernel in kernels:
        if code := kernel.code:
            yield ""
            yield f"{printable(kernel.name)}, {kernel.arch}"
            yield from _details(code)
            yield from _listing(code.listing)


def _row(kernel: Kernel) -> list[str]:
    code = kernel.code
    spills = code.spills if code and code.spills else (None, None)
    counts = (code.instruction_count, code.mix.get("tensor", 0)) if code else (None, None)
    figures = (kernel.registers, *spills, kernel.stack_bytes, kernel.shared_memory_bytes, *counts)
    remark = "  (it calls functions that spill)" if code and any(code.callee_spills or ()) else ""
    return [kernel.arch, *(UNKNOWN if one is None else f"{one:,}" for one in figures), clip(kernel.name) + remark]


def _details(code: Code) -> Iterator[str]:
    yield f"  mix      {_counts(code.mix).replace('_', ' ')}"
    yield f"  opcodes  {_counts(dict(list(code.opcodes.items())[:_MOST_OPCODES]))}"
    if (spills := code.callee_spills) and any(spills):
        yield f"  callees  {spills.store_bytes:,} bytes of spill stores, {spills.load_bytes:,} of spill loads"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _listing(instructions: Sequence[Instruction]) -> Iterator[str]:
    shown = None
    for one in instructions:
        yield from (f"  {printable(label)}:" for label in one.labels)
        if one.place and (one.place, one.inlined_at) != shown:
            shown = one.place, one.inlined_at
            call = f" (inlined at {_short(one.inlined_at)})" if one.inlined_at else ""
            yield printable(f"  // {_short(one.place)}{call}  {_source(one.place)}".rstrip())
        yield f"    {one.offset:04x}  {printable(one.text)}" + ("  // spill" if one.is_spill else "")


def _short(place: Place) -> str:
    return f"{Path(place.file).name}:{place.line}"


def _source(place: Place) -> str:
    return " ".join("".join(_lines(place.file)[max(place.line - 1, 0) : place.line]).split())


@functools.lru_cache(maxsize=64)
def _lines(file: str) -> list[str]:
    """As the file is now, if it is still where it was compiled."""
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(file)).is_file() and 0 < path.stat().st_size <= _MOST_SOURCE_BYTES:
            return path.read_text("utf-8-sig", errors="replace").split("\n")
    return []
