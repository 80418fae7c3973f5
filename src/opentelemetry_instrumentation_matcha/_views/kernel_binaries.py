"""This module shows the result of `matcha kernels inspect`, as JSON and as text."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .._kernels.binaries.model import CompiledKernel, Disassembly, Instruction, Location
from .document import Block, Document, Group, Lines, Row, Table
from .figures import formatted
from .kernel_summary import Json, kernel_label

_HEADINGS = ("arch", "registers", "spill stores", "spill loads", "stack", "shared", "instructions", "tensor", "kernel")
_SHOWN_OPCODES = 8  # to fit on one line
_MAX_SOURCE_BYTES = 4 * 10**6  # a binary can name any file as its source


def binary_json(kernels: Sequence[CompiledKernel]) -> Json:
    """Return the kernels as JSON. Its fields are a promise: add to them, and change none."""
    return {"kernels": [_kernel_json(kernel) for kernel in kernels]}


def _kernel_json(kernel: CompiledKernel) -> Json:
    code = kernel.disassembly
    spills, callee_spills = (code.spills, code.callee_spills) if code else (None, None)
    return {
        "name": kernel.name,
        "symbol": kernel.symbol,
        "arch": kernel.arch,
        "registers": kernel.registers,
        "spill_bytes": spills.store_bytes if spills else None,
        "spill_load_bytes": spills.load_bytes if spills else None,
        "callee_spill_bytes": callee_spills.store_bytes if callee_spills else None,
        "stack_bytes": kernel.stack_bytes,
        "shared_memory_bytes": kernel.shared_memory_bytes,
        "instruction_count": code.instruction_count if code else None,
        "instruction_mix": code.mix if code else None,
        "opcodes": code.opcodes if code else None,
        "instructions": [_instruction_json(one) for one in code.listing] if code and code.listing else None,
    }


def _instruction_json(instruction: Instruction) -> Json:
    location, call = instruction.location, instruction.inlined_at
    return {
        "offset": instruction.offset,
        "sass": instruction.text,
        "labels": instruction.labels,
        "is_spill": instruction.is_spill,
        "file": location.file if location else None,
        "line": location.line if location else None,
        "inlined_at": {"file": call.file, "line": call.line} if call else None,
    }


def binary_document(kernels: Sequence[CompiledKernel]) -> Block:
    """Lay out a table with a row for each kernel, and then each one's instruction mix and any SASS."""
    table = Table(_HEADINGS, [_row(kernel) for kernel in kernels], left=(-1,))
    details = [
        Lines(f"{kernel.name}, {kernel.arch}", *_mix(code), *_listing(code.listing))
        for kernel in kernels
        if (code := kernel.disassembly)
    ]
    return Document(Group(table, Lines("Spills, stack and static shared memory are in bytes.")), *details)


def _row(kernel: CompiledKernel) -> Row:
    code = kernel.disassembly
    spills = code.spills if code and code.spills else (None, None)
    counts = (code.instruction_count, code.mix.get("tensor", 0)) if code else (None, None)
    figures = (kernel.registers, *spills, kernel.stack_bytes, kernel.shared_memory_bytes, *counts)
    remark = "  (it calls functions that spill)" if code and any(code.callee_spills or ()) else ""
    return Row([kernel.arch, *(formatted(one, "{:,.0f}") for one in figures), kernel_label(kernel.name) + remark])


def _mix(code: Disassembly) -> Iterator[str]:
    yield f"  mix      {_counts(code.mix.items()).replace('_', ' ')}"
    yield f"  opcodes  {_counts(list(code.opcodes.items())[:_SHOWN_OPCODES])}"
    if (spills := code.callee_spills) and any(spills):
        yield f"  callees  {spills.store_bytes:,} bytes of spill stores, {spills.load_bytes:,} of spill loads"


def _counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts)


def _listing(instructions: Sequence[Instruction]) -> Iterator[str]:
    shown = None
    for one in instructions:
        yield from (f"  {label}:" for label in one.labels)
        if one.location and (one.location, one.inlined_at) != shown:
            shown = one.location, one.inlined_at
            call = f" (inlined at {_short(one.inlined_at)})" if one.inlined_at else ""
            yield f"  // {_short(one.location)}{call}  {_source_text(one.location)}"
        yield f"    {one.offset:04x}  {one.text}" + ("  // spill" if one.is_spill else "")


def _short(location: Location) -> str:
    return f"{Path(location.file).name}:{location.line}"


def _source_text(location: Location) -> str:
    lines = _source_lines(location.file)
    return " ".join(lines[location.line - 1].split()) if 0 < location.line <= len(lines) else ""


@functools.lru_cache(maxsize=64)
def _source_lines(file: str) -> list[str]:
    """Read a source file as it is now, if it is still where it was compiled."""
    with contextlib.suppress(OSError, ValueError):
        if (path := Path(file)).is_file() and 0 < path.stat().st_size <= _MAX_SOURCE_BYTES:
            return path.read_text("utf-8-sig", errors="replace").split("\n")
    return []
