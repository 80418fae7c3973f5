"""A binary's kernels. A library is taken a fatbin at a time, and only the chosen kernels are disassembled."""

from __future__ import annotations

import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import KernelFileError
from . import tools
from .containers import PTX_REMEDY, device_code
from .cubins import Cubin, Fatbin, generation
from .elf import BadFileError, Entry, Extent
from .model import Kernel
from .sass import disassemble

MOST_BYTES = 2 * 10**9
MOST_BYTES_WITHOUT_ARCH = 50 * 10**6
MOST_DISASSEMBLED_CUBINS = 32
MOST_DISASSEMBLED_INSTRUCTIONS = 500_000
_INSTRUCTION_BYTES = 16
_FATBINS_TO_DESCRIBE = 8
_NARROW_DOWN = "choose fewer with --kernel and --arch"

_Chosen = list[tuple[Cubin, dict[Entry, Kernel]]]


@dataclass(frozen=True)
class Selection:
    pattern: re.Pattern[str] | None = None
    arch: str | None = None  # sm_90 takes in sm_90a

    def has_arch(self, arch: str) -> bool:
        return self.arch in (None, arch, f"sm_{generation(arch)}")

    def has_kernel(self, *names: str) -> bool:
        return not self.pattern or any(map(self.pattern.search, names))


def read_binary(path: Path, selection: Selection, warn: Callable[[str], None], *, listing: bool) -> list[Kernel]:
    """Sorted by name and architecture. A kernel that several source files compiled alike is given once."""
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise BadFileError("not a regular file; name a cubin or a library")
        with path.open("rb") as file, tempfile.TemporaryDirectory(prefix="matcha-") as scratch:
            fatbins = device_code(Extent(file, 0, status.st_size))
            _check_size(fatbins, selection, Path(scratch))
            chosen, is_small = _choose(fatbins, selection, Path(scratch))
            if not chosen:
                raise BadFileError(_why_none(fatbins, selection, Path(scratch)))
            for problem in dict.fromkeys(_add_code(chosen, listing) if is_small else _go_without_code(chosen, listing)):
                warn(problem)
    except (BadFileError, tools.ToolError) as error:
        raise KernelFileError(f"{path}: {error}") from error
    except OSError as error:
        raise KernelFileError(f"{error.filename or path}: {error.strerror}") from error
    if any(cubin.is_relocatable for cubin, _ in chosen):
        warn("this code has not been linked yet, so its stack is unknown and its registers may still rise")
    return _distinct([kernel for _, kernels in chosen for kernel in kernels.values()])


def _check_size(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> None:
    size = sum(fatbin.size for fatbin in fatbins)
    if size > MOST_BYTES:
        raise BadFileError(
            f"over {MOST_BYTES // 10**9} GB of device code; inspect the object files that it was made of"
        )
    if size > MOST_BYTES_WITHOUT_ARCH and not selection.arch:
        raise BadFileError(
            f"{size // 10**6} MB of device code is too much to unpack for every architecture; "
            f"choose one with --arch, such as {_architectures(fatbins, scratch) or 'sm_90'}"
        )


def _choose(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> tuple[_Chosen, bool]:
    """Also whether they are few enough to disassemble. Only then do their cubins stay on disk."""
    chosen: _Chosen = []
    instructions, is_small = 0, True
    for number, code in enumerate(fatbins):
        (folder := scratch / str(number)).mkdir()
        fatbin, before = Fatbin(code, folder), len(chosen)
        for cubin in fatbin.unpack(selection.arch):
            cubin.entries = {one: name for one, name in cubin.entries.items() if selection.has_kernel(name, one.name)}
            if cubin.entries and selection.has_arch(cubin.arch):
                chosen.append((cubin, fatbin.kernels(cubin)))
                instructions += sum(entry.size for entry in cubin.entries) // _INSTRUCTION_BYTES
        is_small = len(chosen) <= MOST_DISASSEMBLED_CUBINS and instructions <= MOST_DISASSEMBLED_INSTRUCTIONS
        if len(chosen) == before or not is_small:
            shutil.rmtree(folder)
    return chosen, is_small


def _add_code(chosen: _Chosen, listing: bool) -> Iterator[str]:
    """Yields what stays unknown, and why."""
    for cubin, kernels in chosen:
        try:
            codes = disassemble(cubin, keep_listing=listing)
        except tools.ToolError as error:
            yield f"the spills and instructions for {cubin.arch} are unknown: {error}"
            continue
        for entry, code in codes.items():
            kernels[entry].code = code
            if code.spills is None and cubin.marks_spills:
                yield f"some spills are unknown, since this nvdisasm is older than 13.4.92; {tools.remedy()}"
            elif code.spills is None:
                yield "some spills are unknown, since compilers before CUDA 12.6 do not mark them"


def _go_without_code(chosen: _Chosen, listing: bool) -> Iterator[str]:
    excess = (
        f"{sum(len(kernels) for _, kernels in chosen):,} kernels are too much to disassemble (the limits are "
        f"{MOST_DISASSEMBLED_CUBINS} cubins and {MOST_DISASSEMBLED_INSTRUCTIONS:,} instructions)"
    )
    if listing:
        raise BadFileError(f"{excess}; {_NARROW_DOWN}")
    yield f"{excess}, so their spills and instructions are unknown; {_NARROW_DOWN}"


def _why_none(fatbins: Sequence[Extent], selection: Selection, scratch: Path) -> str:
    if not fatbins:
        return "it has no CUDA device code"
    architectures = _architectures(fatbins, scratch)
    if not architectures and Fatbin(fatbins[0], scratch).has_ptx():
        return f"it holds PTX alone, which `cuobjdump -xptx all` unpacks. {PTX_REMEDY}"
    matching = f" that matches '{selection.pattern.pattern}'" if selection.pattern else ""
    of_arch = f" for {selection.arch}; it has code for {architectures}" if selection.arch and architectures else ""
    return f"it has no compiled kernel{matching}{of_arch}"


def _architectures(fatbins: Sequence[Extent], scratch: Path) -> str:
    """Those of the first few fatbins, as a hint."""
    found = {arch for code in fatbins[:_FATBINS_TO_DESCRIBE] for arch in Fatbin(code, scratch).architectures()}
    return ", ".join(sorted(found, key=lambda arch: (generation(arch), arch)))


def _distinct(kernels: Sequence[Kernel]) -> list[Kernel]:
    versions: dict[tuple[str, int, str], list[Kernel]] = {}
    for kernel in kernels:
        if kernel not in (known := versions.setdefault((kernel.name, generation(kernel.arch), kernel.arch), [])):
            known.append(kernel)
    return [kernel for key in sorted(versions) for kernel in versions[key]]
