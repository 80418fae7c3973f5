"""These types hold what a binary tells of its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Location(NamedTuple):
    """A location is a line in a source file."""

    file: str
    line: int


class Instruction(NamedTuple):
    """An instruction is one line of SASS, the GPU's machine code."""

    offset: int
    text: str
    opcode: str  # with its modifiers, as in `STL.64`
    is_spill: bool
    location: Location | None
    inlined_at: Location | None  # the outermost call, if `location` is in an inlined function
    labels: tuple[str, ...]

    @property
    def base_opcode(self) -> str:
        return self.opcode.partition(".")[0]


class Spills(NamedTuple):
    """These are the bytes that spill and refill registers. Each instruction counts once, as it does for ptxas."""

    store_bytes: int
    load_bytes: int


@dataclass(frozen=True)
class Disassembly:
    """A disassembly holds the facts about a kernel that only its instructions show."""

    mix: Mapping[str, int]  # instructions by kind of work, the commonest first
    opcodes: Mapping[str, int]  # the commonest first
    spills: Spills | None
    callee_spills: Spills | None
    listing: Sequence[Instruction] = field(compare=False)  # empty unless it was asked for

    @property
    def instruction_count(self) -> int:
        return sum(self.opcodes.values())


@dataclass
class CompiledKernel:
    """A compiled kernel is one kernel's code for one architecture. What is unknown is None."""

    name: str
    symbol: str
    arch: str
    registers: int | None
    stack_bytes: int | None
    shared_memory_bytes: int | None  # static, without what the driver reserves
    disassembly: Disassembly | None = None
