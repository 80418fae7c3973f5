"""This module disassembles kernels with nvdisasm, and counts their instructions and spills."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping, Sequence

from .. import toolkit
from .containers import Cubin, KernelSymbol
from .model import Disassembly, Instruction, Location, Spills

_FIRST_VERSION_TO_SHOW_SPILLS = (13, 4, 92)
_MAX_LISTED_SYMBOLS = 10_000  # more would not fit in one argument

_SECTION = re.compile(r'^\s*\.section\s+\.text\.(.*?),"', re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/[\s{]*((?:@\S+\s+)?([\w.]+).*)")
_LOCATION = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_LABEL = re.compile(r"([.$]\S+):$")
_BRANCH_TARGET = re.compile(r"[(,\s]([.$][\w$]+)(?=[),\"])")
_ANNOTATION = re.compile(r'\(\*".*"\*\)')
_SPILL_MARK = '"SpillRefill"'
_WIDTH_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}  # by modifier; otherwise 4

# These follow the instruction set tables of NVIDIA's binary utilities.
_OPCODES = {
    "fp64": "DADD DFMA DMNMX DMUL DSETP",
    "fp32": "FADD FADD2 FADD32I FCHK FFMA FFMA2 FFMA32I FMNMX FMNMX3 FMUL FMUL2 FMUL32I FSEL FSET FSETP FSWZADD",
    "fp16": "HADD2 HADD2_32I HFMA2 HFMA2_32I HMNMX2 HMUL2 HMUL2_32I HSET2 HSETP2 VHMNMX",
    "special_function": "MUFU",
    "integer": "BMSK BREV FLO IABS IADD IADD3 IADD32I IDP IDP4A IMAD IMNMX IMUL IMUL32I ISCADD ISCADD32I ISETP LEA LOP "
    "LOP3 LOP32I PLOP3 POPC PSETP SGXT SHF SHL SHR VABSDIFF VABSDIFF4 VIADD VIADDMNMX VIMNMX VIMNMX3 XMAD",
    "conversion": "F2F F2FP F2I F2IP FRND I2F I2FP I2I I2IP",
    "move": "CS2R MOV MOV32I MOVM P2R PRMT R2P R2UR S2R S2UR SEL",
    "global_memory": "ATOM ATOMG LD LDG LDGSTS RED REDG ST STG UBLKCP UBLKPF UBLKRED UTMALDG UTMAPF UTMAREDG UTMASTG",
    "shared_memory": "ATOMS LDS LDSM REDAS STAS STS STSM",
    "local_memory": "LDL STL",
    "constant_memory": "LDC LDCU",
    "synchronization": "ARRIVES BAR DEPBAR ELECT ERRBAR FENCE LDGDEPBAR MATCH MEMBAR REDUX SHFL SYNCS VOTE VOTEU "
    "WARPGROUP WARPSYNC",
    "control": "BPT BRA BREAK BRX BRXU BSSY BSYNC CALL EXIT JMP JMX JMXU KILL NANOSLEEP NOP RET YIELD",
}
_KINDS = {opcode: kind for kind, opcodes in _OPCODES.items() for opcode in opcodes.split()}


def disassemble(cubin: Cubin, *, keep_listing: bool) -> dict[KernelSymbol, Disassembly]:
    """Disassemble the kernels in `cubin.symbols`, or raise ToolError."""
    nvdisasm, text = _run_nvdisasm(cubin, keep_listing)
    spills_are_marked = cubin.marks_spills and toolkit.version(nvdisasm) >= _FIRST_VERSION_TO_SHOW_SPILLS
    _, *parts = _SECTION.split(text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    results = {}
    for symbol in cubin.symbols:
        if instructions := _without_padding(list(_parse_section(sections.get(symbol.name, "")))):
            own = [one for one in instructions if one.offset < symbol.own_size]
            calls_other_sections = any(one.opcode.startswith("CALL.ABS") for one in instructions)
            opcodes = collections.Counter(one.base_opcode for one in instructions)
            results[symbol] = Disassembly(
                mix=_mix(opcodes),
                opcodes=dict(opcodes.most_common()),
                spills=_spills(own, spills_are_marked),
                callee_spills=None if calls_other_sections else _spills(instructions[len(own) :], spills_are_marked),
                listing=instructions if keep_listing else (),
            )
    return results


def why_spills_are_unknown(cubin: Cubin) -> str:
    """Explain a disassembly of this cubin whose `spills` is None."""
    if not cubin.marks_spills:
        return "compilers before CUDA 12.6 do not mark them"
    needed = ".".join(map(str, _FIRST_VERSION_TO_SHOW_SPILLS))
    return f"this nvdisasm is older than {needed}; {toolkit.install_hint()}"


def _run_nvdisasm(cubin: Cubin, with_locations: bool) -> tuple[str, str]:
    """Return the first copy of nvdisasm that accepts the cubin, and what it prints."""
    options = ["--print-code", "--print-line-info-inline"] if with_locations else ["--print-code"]
    if len(cubin.symbols) <= _MAX_LISTED_SYMBOLS:
        options += ["--cuda-function-index", ",".join(str(symbol.number) for symbol in cubin.symbols)]
    errors = []
    for nvdisasm in toolkit.find_all("nvdisasm"):
        try:
            return nvdisasm, toolkit.run(nvdisasm, *options, cubin.path.name, folder=cubin.path.parent)
        except toolkit.ToolError as error:
            errors.append(error)
    raise errors[0] if errors else toolkit.ToolError(f"NVIDIA's nvdisasm was not found; {toolkit.install_hint()}")


def _parse_section(section: str) -> Iterator[Instruction]:
    locations: list[Location] = []  # innermost first; they apply until others are given
    new_locations: list[Location] = []
    labels: list[str] = []
    targets = set(_BRANCH_TARGET.findall(section))  # every spill has a label too, which nothing jumps to
    for line in section.split("\n"):
        if found := _INSTRUCTION.match(line):
            locations, new_locations = new_locations or locations, []
            yield Instruction(
                offset=int(found[1], 16),
                text=" ".join(_ANNOTATION.sub("", found[2]).split()).rstrip(" ;}"),
                opcode=found[3],
                is_spill=_SPILL_MARK in line,
                location=locations[0] if locations else None,
                inlined_at=locations[-1] if len(locations) > 1 else None,
                labels=tuple(labels),
            )
            labels.clear()
        elif found := _LOCATION.match(line):
            new_locations.append(Location(found[1], int(found[2])))
        elif (found := _LABEL.match(line)) and found[1] in targets:
            labels.append(found[1])


def _without_padding(instructions: list[Instruction]) -> list[Instruction]:
    """Drop the branch to itself and the NOPs that end a section, which never run."""
    while instructions and instructions[-1].opcode == "NOP":
        instructions.pop()
    if instructions and any(instructions[-1].text == f"BRA `({label})" for label in instructions[-1].labels):
        instructions.pop()
    return instructions


def _mix(opcodes: Mapping[str, int]) -> dict[str, int]:
    """Add up opcodes by their kind of work. They come without modifiers, since `HFMA2.MMA` uses no tensor core."""
    mix: collections.Counter[str] = collections.Counter()
    for opcode, count in opcodes.items():
        kind = _KINDS.get(opcode) or _KINDS.get(opcode.removeprefix("U"), "other")  # U is for the uniform datapath
        mix["tensor" if opcode.endswith("MMA") else kind] += count
    return dict(mix.most_common())


def _spills(instructions: Sequence[Instruction], spills_are_marked: bool) -> Spills | None:
    """Add up the spills, or return None if, for lack of marks, they cannot be told from the use of a local array."""
    local = [one for one in instructions if one.base_opcode in ("STL", "LDL")]
    spills = [one for one in local if one.is_spill]
    if local and not spills and not spills_are_marked:
        return None
    moved: collections.Counter[str] = collections.Counter()
    for one in spills:
        moved[one.base_opcode] += next(filter(None, map(_WIDTH_BYTES.get, one.opcode.split("."))), 4)
    return Spills(moved["STL"], moved["LDL"])
