"""This module finds the device code in a file, and the kernels in a cubin.

A library, program or object file has a fatbin for each source file, and a fatbin has a cubin for each architecture.
cuobjdump could find them too. But it unpacks a whole library at once, names cubins after their source files so that one
can overwrite another, and says of a file that is cut off only that it has no device code.
"""

from __future__ import annotations

import contextlib
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_ST_INFO_TYPE
from elftools.elf.sections import Section, SymbolTableSection

from ..names import demangle

PTX_REMEDY = "PTX has no registers or spills until it is compiled: `nvcc -cubin -arch=sm_90` does that"
_CUT_OFF = "the file is cut off or damaged; copy or build it again"

_ELF_MAGIC = b"\x7fELF"
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
_ARCHIVE_MAGIC = b"!<arch>\n"
_COMPRESSED_MAGICS = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, zip, xz and zstd
_HEAD_BYTES = 4096  # enough to get past the comments that precede the `.target` of PTX

_FATBIN_HEADER = struct.Struct("<6xHQ")  # the sizes of the header and of what follows it
_FATBIN_ALIGNMENT = 8
_MEMBER_HEADER = struct.Struct("48x10s2x")  # the size of an archive's member, in digits
_SYMBOL_FLAGS = struct.Struct("4xBB18x")  # `st_info` and `st_other`
_STO_CUDA_ENTRY = 0x10  # the bit of `st_other` that tells a kernel from a device function


class BadBinaryError(Exception):
    """A binary cannot be read. The caller puts the file's name before the message."""


class Extent(NamedTuple):
    """An extent is a range of bytes in an open file."""

    file: BinaryIO
    start: int
    size: int

    def part(self, offset: int, size: int) -> Extent:
        """Return a range within this one. If it does not fit, the file must be cut off."""
        if offset + size > self.size:
            raise BadBinaryError(_CUT_OFF)
        return Extent(self.file, self.start + offset, size)

    def read(self, limit: int | None = None) -> bytes:
        """Read all of the bytes, or the first `limit`."""
        self.file.seek(self.start)
        return self.file.read(self.size if limit is None else min(limit, self.size))


class KernelSymbol(NamedTuple):
    """A kernel symbol is a kernel's entry in the symbol table of a cubin."""

    name: str
    demangled: str
    number: int
    size: int  # with the functions that were compiled into its section, which follow its own code
    own_size: int


@dataclass
class Cubin:
    """A cubin is an ELF file that holds kernels for one architecture."""

    path: Path
    arch: str
    is_relocatable: bool
    marks_spills: bool
    symbols: list[KernelSymbol]


def find_device_code(file: Extent) -> list[Extent]:
    """Return a file's fatbins, or the file itself if it is a cubin."""
    head = file.read(_HEAD_BYTES)
    if head.startswith(_ELF_MAGIC):
        return _code_in_elf(file)
    if head.startswith(_FATBIN_MAGIC):
        return list(_fatbins(file))
    if head.startswith(_ARCHIVE_MAGIC):
        objects = [member for member in _archive_members(file) if member.read(len(_ELF_MAGIC)) == _ELF_MAGIC]
        return [code for member in objects for code in _code_in_elf(member)]
    if not head:
        raise BadBinaryError("the file is empty")
    if head.startswith(_COMPRESSED_MAGICS):
        raise BadBinaryError("the file is compressed; unpack it first")
    if b"\n.target sm_" in head:
        raise BadBinaryError(PTX_REMEDY)
    raise BadBinaryError("not a cubin, a fatbin, or a Linux library, program or object file")


def read_cubin(path: Path, arch: str) -> Cubin:
    """Read the header and the kernels' symbols of a cubin that cuobjdump has unpacked."""
    with path.open("rb") as file, _open_elf(extent := Extent(file, 0, path.stat().st_size)) as elf:
        # ptxas has marked spills since CUDA 12.6. Cubins up to ABI 7 give their toolkit as their version.
        toolkit = elf["e_version"] if isinstance(elf["e_version"], int) else 0
        marks_spills = elf["e_ident"]["EI_ABIVERSION"] > 7 or toolkit >= 126
        table = next(elf.iter_sections("SHT_SYMTAB"), None)
        symbols = _kernel_symbols(table, extent) if isinstance(table, SymbolTableSection) else []
        return Cubin(path, arch, elf["e_type"] == "ET_REL", marks_spills, symbols)


def _kernel_symbols(table: SymbolTableSection, cubin: Extent) -> list[KernelSymbol]:
    _content(table.stringtable, cubin)  # to check that the names are there
    # pyelftools drops NVIDIA's bit of `st_other`, so the flags come from the table's bytes. They also let us parse only
    # the functions, which are few of the symbols.
    flags = _SYMBOL_FLAGS.iter_unpack(_content(table, cubin).read())
    functions = [
        (number, table.get_symbol(number), other & _STO_CUDA_ENTRY)
        for number, (info, other) in enumerate(flags)
        if info & 0xF == ENUM_ST_INFO_TYPE["STT_FUNC"]
    ]
    first_callee: dict[object, int] = {}  # its offset, by section
    for _, symbol, _ in functions:
        if offset := symbol["st_value"]:
            first_callee[symbol["st_shndx"]] = min(offset, first_callee.get(symbol["st_shndx"], offset))
    kernels = []
    for number, symbol, is_kernel in functions:
        section, size = symbol["st_shndx"], symbol["st_size"]
        if is_kernel and section != "SHN_UNDEF":
            own_size = first_callee.get(section, size)
            kernels.append(KernelSymbol(symbol.name, demangle(symbol.name), number, size, own_size))
    return kernels


@contextlib.contextmanager
def _open_elf(extent: Extent) -> Iterator[ELFFile]:
    """Parse an ELF file. Whatever pyelftools cannot parse, now or in the `with` block, raises BadBinaryError."""
    try:
        # pyelftools reads from a stream's start, so a member of an archive needs a stream of its own.
        elf = ELFFile(io.BytesIO(extent.read()) if extent.start else extent.file)
        if elf.elfclass != 64 or not elf.little_endian:
            raise BadBinaryError("only 64-bit little-endian ELF files can be read")
        # pyelftools reads lazily, and takes a name that lies past the end for an empty one. So check the tables here.
        extent.part(elf["e_phoff"], elf["e_phentsize"] * elf["e_phnum"])
        if count := elf.num_sections():
            extent.part(elf["e_shoff"], elf["e_shentsize"] * count)
            _content(elf.get_section(elf.get_shstrndx()), extent)
        yield elf
    except (ELFError, struct.error, ValueError, OverflowError, OSError) as error:  # the last three: a wild seek
        raise BadBinaryError(_CUT_OFF) from error


def _content(section: Section, file: Extent) -> Extent:
    return file.part(section["sh_offset"], section["sh_size"])


def _code_in_elf(file: Extent) -> list[Extent]:
    with _open_elf(file) as elf:
        if elf["e_machine"] == "EM_CUDA":
            return [file]
        # The first has linked code, and the second has code that is still to be linked.
        section = elf.get_section_by_name(".nv_fatbin") or elf.get_section_by_name("__nv_relfatbin")
    return list(_fatbins(_content(section, file))) if section else []


def _fatbins(section: Extent) -> Iterator[Extent]:
    offset = 0
    while offset < section.size:
        head = section.part(offset, section.size - offset).read(_FATBIN_ALIGNMENT)
        if head.startswith(_FATBIN_MAGIC):
            size = max(sum(_FATBIN_HEADER.unpack(section.part(offset, _FATBIN_HEADER.size).read())), 1)
            yield section.part(offset, size)
            offset += size + -size % _FATBIN_ALIGNMENT
        elif not any(head):  # padding
            offset += _FATBIN_ALIGNMENT
        else:
            raise BadBinaryError("its device code is damaged")


def _archive_members(archive: Extent) -> Iterator[Extent]:
    offset = len(_ARCHIVE_MAGIC)
    while offset < archive.size:
        (digits,) = _MEMBER_HEADER.unpack(archive.part(offset, _MEMBER_HEADER.size).read())
        if not digits.strip().isdigit():
            raise BadBinaryError("the archive is damaged")
        member = archive.part(offset + _MEMBER_HEADER.size, int(digits))
        yield member
        offset += _MEMBER_HEADER.size + member.size + member.size % 2
