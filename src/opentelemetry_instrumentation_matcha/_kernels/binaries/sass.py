"""Disassembles kernels, and counts their spills."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence

from . import tools
from .cubins import Cubin
from .elf import Entry
from .mix import mix_of
from .model import Code, Instruction, Place, Spills

_SHOWS_SPILLS_FROM = (13, 4, 92)
_MOST_LISTED_SYMBOLS = 10_000  # more would not fit in an argument
_SECTION = re.compile(r'^\s*\.section\s+\.text\.(.*?),"', re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/[\s{]*((?:@\S+\s+)?([\w.]+).*)")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_LABEL = re.compile(r"([.$]\S+):$")
_TARGET = re.compile(r"[(,\s]([.$][\w$]+)(?=[),\"])")
_ANNOTATION = re.compile(r'\(\*".*"\*\)')
_SPILL_MARK = '"SpillRefill"'
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
_STORE, _LOAD = "STL", "LDL"


def disassemble(cubin: Cubin, *, keep_listing: bool) -> dict[Entry, Code]:
    nvdisasm, text = _run_any(cubin, "--print-code", *(["--print-line-info-inline"] if keep_listing else []))
    marks_are_shown = cubin.marks_spills and tools.version(nvdisasm) >= _SHOWS_SPILLS_FROM
    _, *parts = _SECTION.split(text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    codes = {}
    for entry in cubin.entries:
        if instructions := _without_padding(list(_instructions(sections.get(entry.name, "")))):
            own = [one for one in instructions if one.offset < entry.own_size]
            calls_elsewhere = any(one.opcode.startswith("CALL.ABS") for one in instructions)
            opcodes = collections.Counter(one.base_opcode for one in instructions)
            codes[entry] = Code(
                mix=mix_of(opcodes),
                opcodes=dict(opcodes.most_common()),
                spills=_spills(own, marks_are_shown),
                callee_spills=None if calls_elsewhere else _spills(instructions[len(own) :], marks_are_shown),
                listing=instructions if keep_listing else (),
            )
    return codes


def _run_any(cubin: Cubin, *options: str) -> tuple[str, str]:
    if len(cubin.entries) <= _MOST_LISTED_SYMBOLS:
        options += ("--cuda-function-index", ",".join(str(entry.number) for entry in cubin.entries))
    refusals = []
    for nvdisasm in tools.copies("nvdisasm"):
        try:
            return nvdisasm, tools.run(nvdisasm, *options, cubin.path.name, folder=cubin.path.parent)
        except tools.ToolError as error:
            refusals.append(error)
    raise refusals[0] if refusals else tools.ToolError(f"NVIDIA's nvdisasm was not found; {tools.remedy()}")


def _instructions(section: str) -> Iterator[Instruction]:
    places: list[Place] = []  # innermost first. They hold until others are given.
    given: list[Place] = []
    labels: list[str] = []
    targets = set(_TARGET.findall(section))  # every spill has a label too
    for line in section.split("\n"):
        if found := _INSTRUCTION.match(line):
            places, given = given or places, []
            text = " ".join(_ANNOTATION.sub("", found[2]).split()).rstrip(" ;}")
            place, inlined_at = next(iter(places), None), places[-1] if len(places) > 1 else None
            yield Instruction(int(found[1], 16), text, found[3], _SPILL_MARK in line, place, inlined_at, tuple(labels))
            labels.clear()
        elif found := _PLACE.match(line):
            given.append(Place(found[1], int(found[2])))
        elif (found := _LABEL.match(line)) and found[1] in targets:
            labels.append(found[1])


def _without_padding(instructions: list[Instruction]) -> list[Instruction]:
    """A section ends with a branch to itself and NOPs, which never run."""
    while instructions and instructions[-1].opcode == "NOP":
        instructions.pop()
    if instructions and any(instructions[-1].text == f"BRA `({label})" for label in instructions[-1].labels):
        instructions.pop()
    return instructions


def _spills(instructions: Sequence[Instruction], marks_are_shown: bool) -> Spills | None:
    """Unmarked, a spill looks just like the use of a local array."""
    local = [one for one in instructions if one.base_opcode in (_STORE, _LOAD)]
    if local and not marks_are_shown and not any(one.is_spill for one in local):
        return None
    moved: collections.Counter[str] = collections.Counter()
    for one in local:
        if one.is_spill:
            moved[one.base_opcode] += next((_WIDTHS[word] for word in one.opcode.split(".") if word in _WIDTHS), 4)
    return Spills(moved[_STORE], moved[_LOAD])
