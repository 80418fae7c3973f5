"""This module lists the kernels of a binary, with what each asks of the GPU.

A library is unpacked one fatbin at a time, and only the chosen kernels are disassembled.
"""

from __future__ import annotations

import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._files import FileError
from .. import toolkit
from ..occupancy import RESERVED_SHARED_MEMORY_BYTES
from .containers import PTX_REMEDY, BadBinaryError, Cubin, Extent, KernelSymbol, find_device_code, read_cubin
from .model import CompiledKernel
from .sass import disassemble, why_spills_are_unknown

# These keep the command to minutes. Listing one architecture of a 500 MB library takes about 20 s, and disassembly
# takes about a second for each cubin.
MAX_BYTES = 2 * 10**9
MAX_BYTES_WITHOUT_ARCH = 50 * 10**6
MAX_DISASSEMBLED_CUBINS = 32
MAX_DISASSEMBLED_INSTRUCTIONS = 500_000

_INSTRUCTION_BYTES = 16  # from Volta on
_FATBINS_FOR_HINT = 8  # each takes a run of cuobjdump, and a library's fatbins mostly have the same architectures
_CUBIN_NAME = re.compile(r"ELF file +\d+: (.*\.(sm_\d+[a-z]?)\.cubin)$", re.MULTILINE)
_RESOURCE_USAGE = re.compile(r"^ Function (.*):\n +(.*)", re.MULTILINE)

_Chosen = list[tuple[Cubin, dict[KernelSymbol, CompiledKernel]]]


@dataclass(frozen=True)
class Selection:
    """A selection chooses kernels by name and by architecture. None chooses all."""

    pattern: re.Pattern[str] | None = None
    arch: str | None = None

    def has_arch(self, arch: str) -> bool:
        """Tell whether an architecture is chosen. Choosing sm_90 takes in sm_90a."""
        return self.arch in (None, arch, f"sm_{_arch_number(arch)}")

    def has_kernel(self, symbol: KernelSymbol) -> bool:
        """Tell whether a kernel is chosen, by its demangled name or by its symbol."""
        return not self.pattern or any(map(self.pattern.search, (symbol.demangled, symbol.name)))


def read_binary(
    path: Path, selection: Selection, warn: Callable[[str], None], *, listing: bool
) -> list[CompiledKernel]:
    """Return the chosen kernels by name and architecture, or raise FileError or ToolError.

    A kernel that several source files compiled alike is given once. With `listing`, each keeps its instructions.
    """
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise BadBinaryError("not a regular file; name a cubin or a library")
        with path.open("rb") as file, tempfile.TemporaryDirectory(prefix="matcha-") as scratch:
            fatbins = find_device_code(Extent(file, 0, status.st_size))
            _check_size(fatbins, selection, Path(scratch))
            chosen, can_disassemble = _choose(fatbins, selection, Path(scratch))
            if not chosen:
                raise BadBinaryError(_why_none_is_chosen(fatbins, selection, Path(scratch)))
            problems = _add_disassembly(chosen, listing) if can_disassemble else [_too_many(chosen, listing)]
            for problem in dict.fromkeys(problems):
                warn(problem)
    except BadBinaryError as error:
        raise FileError(f"{path}: {error}") from error
    except OSError as error:
        raise FileError(f"{error.filename or path}: {error.strerror}") from error
    if any(cubin.is_relocatable for cubin, _ in chosen):
        warn("this code has not been linked yet, so its stack is unknown and its registers may still rise")
    distinct = _sorted_and_distinct([kernel for _, kernels in chosen for kernel in kernels.values()])
    listed = [instruction for kernel in distinct if kernel.disassembly for instruction in kernel.disassembly.listing]
    if listed and not any(instruction.location for instruction in listed):
        warn("there are no source lines; compile with -lineinfo to get them")
    return distinct


class _Fatbin:
    """This is a copy of one fatbin or cubin for cuobjdump to read, so that no tool meets the user's file name."""

    _NAME = "packed"

    def __init__(self, code: Extent, folder: Path) -> None:
        if not (copies := toolkit.find_all("cuobjdump")):
            raise toolkit.ToolError(f"NVIDIA's cuobjdump was not found; {toolkit.install_hint()}")
        self._program = copies[0]
        self._folder = folder
        (folder / self._NAME).write_bytes(code.read())

    def architectures(self) -> list[str]:
        """List the architecture of each cubin."""
        return [arch for _, arch in _CUBIN_NAME.findall(self._cuobjdump("--list-elf", self._NAME))]

    def has_ptx(self) -> bool:
        """Tell whether it holds any PTX."""
        return "PTX file" in self._cuobjdump("--list-ptx", self._NAME)

    def unpack(self, arch: str | None) -> Iterator[Cubin]:
        """Unpack the cubins whose architecture begins with `arch`, or all."""
        unpacked = _CUBIN_NAME.findall(self._cuobjdump("--extract-elf", f".{arch}" if arch else "all", self._NAME))
        if len(set(unpacked)) < len(unpacked):
            raise BadBinaryError("a fatbin has two cubins of one name, which cuobjdump cannot unpack")
        for number, (name, its_arch) in enumerate(unpacked):
            yield read_cubin((self._folder / Path(name).name).rename(self._folder / f"{number}.cubin"), its_arch)

    def kernels(self, cubin: Cubin) -> dict[KernelSymbol, CompiledKernel]:
        """Read the registers, stack and shared memory of the kernels in `cubin.symbols`."""
        usages = dict(_RESOURCE_USAGE.findall(self._cuobjdump("--dump-resource-usage", cubin.path.name)))
        return {symbol: _kernel(cubin, symbol, usages.get(symbol.name, "")) for symbol in cubin.symbols}

    def _cuobjdump(self, *arguments: str) -> str:
        try:
            return toolkit.run(self._program, *arguments, folder=self._folder)
        except toolkit.ToolError as error:
            problem = f"its device code is damaged, or of a kind that cuobjdump cannot read ({error})"
            raise BadBinaryError(problem) from error


def _kernel(cubin: Cubin, symbol: KernelSymbol, usage: str) -> CompiledKernel:
    figures = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}  # a stack can be UNKNOWN
    stack, shared = figures.get("STACK"), figures.get("SHARED")
    if cubin.is_relocatable:
        stack = None  # it reads 0 until the linker has worked it out
    elif shared and shared >= RESERVED_SHARED_MEMORY_BYTES and _arch_number(cubin.arch) >= 90:
        shared -= RESERVED_SHARED_MEMORY_BYTES  # cuobjdump includes it from sm_90 on, and ptxas never does
    return CompiledKernel(symbol.demangled, symbol.name, cubin.arch, figures.get("REG"), stack, shared)


def _check_size(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> None:
    size = sum(fatbin.size for fatbin in fatbins)
    if size > MAX_BYTES:
        raise BadBinaryError(
            f"over {MAX_BYTES // 10**9} GB of device code; inspect the object files that it was made of"
        )
    if size > MAX_BYTES_WITHOUT_ARCH and not selection.arch:
        raise BadBinaryError(
            f"{size // 10**6} MB of device code is too much to unpack for every architecture; "
            f"choose one with --arch, such as {_architectures(fatbins, scratch) or 'sm_90'}"
        )


def _choose(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> tuple[_Chosen, bool]:
    """Find the chosen kernels, and whether they are few enough to disassemble. Only then do their cubins stay."""
    chosen: _Chosen = []
    instructions, can_disassemble = 0, True
    for number, code in enumerate(fatbins):
        (folder := scratch / str(number)).mkdir()
        fatbin, chosen_before = _Fatbin(code, folder), len(chosen)
        for cubin in fatbin.unpack(selection.arch):
            cubin.symbols = list(filter(selection.has_kernel, cubin.symbols))
            if cubin.symbols and selection.has_arch(cubin.arch):
                chosen.append((cubin, fatbin.kernels(cubin)))
                instructions += sum(symbol.size for symbol in cubin.symbols) // _INSTRUCTION_BYTES
        can_disassemble = len(chosen) <= MAX_DISASSEMBLED_CUBINS and instructions <= MAX_DISASSEMBLED_INSTRUCTIONS
        if len(chosen) == chosen_before or not can_disassemble:
            shutil.rmtree(folder)
    return chosen, can_disassemble


def _add_disassembly(chosen: _Chosen, listing: bool) -> list[str]:
    """Disassemble the kernels, and return a warning for whatever stays unknown."""
    problems = []
    for cubin, kernels in chosen:
        try:
            results = disassemble(cubin, keep_listing=listing)
        except toolkit.ToolError as error:
            problems.append(f"the spills and instructions for {cubin.arch} are unknown: {error}")
            continue
        for symbol, disassembly in results.items():
            kernels[symbol].disassembly = disassembly
        if any(disassembly.spills is None for disassembly in results.values()):
            problems.append(f"some spills are unknown, since {why_spills_are_unknown(cubin)}")
    return problems


def _too_many(chosen: _Chosen, listing: bool) -> str:
    """Return the warning that nothing is disassembled. If a listing was asked for, that is an error instead."""
    problem = (
        f"{sum(len(kernels) for _, kernels in chosen):,} kernels are too much to disassemble (the limits are "
        f"{MAX_DISASSEMBLED_CUBINS} cubins and {MAX_DISASSEMBLED_INSTRUCTIONS:,} instructions)"
    )
    remedy = "choose fewer with --kernel and --arch"
    if listing:
        raise BadBinaryError(f"{problem}; {remedy}")
    return f"{problem}, so their spills and instructions are unknown; {remedy}"


def _why_none_is_chosen(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> str:
    if not fatbins:
        return "it has no CUDA device code"
    architectures = _architectures(fatbins, scratch)
    if not architectures and _Fatbin(fatbins[0], scratch).has_ptx():
        return f"it holds PTX alone, which `cuobjdump -xptx all` unpacks. {PTX_REMEDY}"
    matching = f" that matches '{selection.pattern.pattern}'" if selection.pattern else ""
    of_arch = f" for {selection.arch}; it has code for {architectures}" if selection.arch and architectures else ""
    return f"it has no compiled kernel{matching}{of_arch}"


def _architectures(fatbins: Sequence[Extent], scratch: Path) -> str:
    """List the architectures of the first few fatbins, as a hint."""
    found = {arch for code in fatbins[:_FATBINS_FOR_HINT] for arch in _Fatbin(code, scratch).architectures()}
    return ", ".join(sorted(found, key=lambda arch: (_arch_number(arch), arch)))


def _arch_number(arch: str) -> int:
    return int(re.sub(r"\D", "", arch))


def _sorted_and_distinct(kernels: Sequence[CompiledKernel]) -> list[CompiledKernel]:
    versions: dict[tuple[str, int, str], list[CompiledKernel]] = {}
    for kernel in kernels:
        if kernel not in (known := versions.setdefault((kernel.name, _arch_number(kernel.arch), kernel.arch), [])):
            known.append(kernel)
    return [kernel for key in sorted(versions) for kernel in versions[key]]
