"""This module reads the CSV that ncu exports, also after a spreadsheet has saved it or among the job's output.

ncu calls each layout a page. The raw page has a row for each launch. The details page has a row for each metric or
piece of advice. The source page has a row for each instruction, alone or under its line of source.
"""

from __future__ import annotations

import collections
import csv
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..._files import FileError
from ..names import demangle
from . import metrics, ncu
from .model import Advice, Instruction, Launch, LaunchKey, Listing, Profile, SourceLine, samples_in

MAX_CHARACTERS = 10**9  # what is read stays in memory
# A small gzip can hold millions of lines of filler: messages, lines too short for a row, and copies of the line before.
# Rows that repeat further apart are real, as launches can be alike.
_MAX_FILLER_LINES, _SHORTEST_ROW = 500_000, 16
_MAX_LINES_BEFORE_TABLE = 1_000_000  # so that a large file of another kind is soon refused

_FIRST_CELL = re.compile(r'\s*"?(ID|Kernel Name|File Path|File Name|Address|Line No)\s*"?\s*([,;\t])', re.IGNORECASE)
_MESSAGE = re.compile(r"==[A-Z]+== ")
_LAUNCH_ID = re.compile(r"\d+(\.0)?")  # pandas saves it as a float, since the row of units has none
_WARNING_TYPES = ("WRN", "OPT")
_FILE_TITLES = ("File Path", "File Name")
_KERNEL_TITLES = ("Kernel Name", "Function Name")
_SOURCE_HEADERS = ("Address", "Line No")

_NO_NUMBER = {"", "-", "n/a", "nan", "-nan", "inf", "no data", "(!) n/a", "(!) nan"}
_INSTANCE_VALUES = re.compile(r"(?<=\d) \(.*")  # those of single units, after their total
_DIGIT_SPACING = re.compile(r"[\s'\u2019]")
_NUMBER_WITH_POINT = re.compile(r"(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d+)?(e[+-]?\d+)?")
_COUNT_WITH_DECIMAL_COMMA = re.compile(r"\d+(\.\d{3})+|[\d.]+,(\d\d?|\d{4,}|\d+[eE].*)")
_SWAP_SEPARATORS = str.maketrans(",.", ".,")


class NoCountersError(FileError):
    """A page has no counters, as opposed to ones that cannot be read."""


def read_pages(name: object, lines: Iterable[str]) -> Profile:
    """Read whichever pages some lines of CSV hold, or raise FileError with `name` for the file."""
    rows, launches, source = _Rows(lines), _LaunchPages(), _SourcePage()
    page: _LaunchPages | _SourcePage | None = None
    try:
        for row in rows:
            if launches.is_header(row):
                page = launches
            elif source.is_title(row):
                page = source
            if page:
                page.add(row, rows.line_number)
        profile = Profile(launches.finish(), source.finish())
    except ValueError as error:
        line = error.line if isinstance(error, _CellError) else rows.line_number
        raise FileError(f"{name}, line {line}: {error}") from None
    if profile.launches or profile.listings:
        return profile
    if rows.is_blank:
        problem = "the file is empty"
    elif rows.errors:
        problem = f"it holds no counters, since ncu failed: {ncu.explain(rows.errors)}"
    elif page:
        problem = "it has a header and no kernel; it is cut off or edited, or nothing was profiled"
    else:
        problem = "not a report of Nsight Compute, nor the CSV of its raw, details or source page"
    raise NoCountersError(f"{name}: {problem}")


class _Rows:
    """These are the rows of CSV from the first header on, without ncu's messages. Damage raises ValueError."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.line_number = 0
        self.is_blank = True
        self.errors: list[str] = []  # the first few that ncu printed
        self._lines = self._without_messages(lines)

    def __iter__(self) -> Iterator[list[str]]:
        for line in itertools.islice(self._lines, _MAX_LINES_BEFORE_TABLE):
            # Plenty of other tables begin with an ID.
            if (first := _FIRST_CELL.match(line)) and (first[1].upper() != "ID" or "kernel name" in line.lower()):
                yield from self._table(itertools.chain([line], self._lines), delimiter=first[2])

    def _table(self, lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
        try:
            for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True):
                if any(cells := [cell.strip() for cell in row]):
                    yield cells
        except csv.Error as error:
            raise ValueError(f"the CSV is cut off or damaged ({error})") from None

    def _without_messages(self, lines: Iterable[str]) -> Iterator[str]:
        size, filler, before = 0, 0, ""
        for self.line_number, line in enumerate(lines, 1):
            if (size := size + len(line)) > MAX_CHARACTERS:
                raise ValueError(f"over {MAX_CHARACTERS // 10**9} GB; export fewer launches")
            is_message = bool(_MESSAGE.match(line))
            filler += is_message or len(line.strip()) < _SHORTEST_ROW or line == before
            if filler > _MAX_FILLER_LINES:
                raise ValueError(f"over {_MAX_FILLER_LINES:,} lines hold no new counters")
            self.is_blank, before = self.is_blank and not line.strip(), line
            if not is_message:
                yield line.lstrip("\ufeff").replace("\0", "")  # files that were joined have a BOM in the middle
            elif len(self.errors) < ncu.MAX_ERRORS:
                self.errors += ncu.errors_in([line])


# The raw and details pages


class _Cell(NamedTuple):
    """A cell holds a number that is parsed at the end, once it is known how this file writes numbers."""

    text: str
    line: int
    into: dict[str, float]
    key: str
    scale: float


class _CellError(ValueError):
    """A cell on an earlier line is not a number."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class _LaunchPages:
    """This collects launches from the rows of raw and details pages."""

    def __init__(self) -> None:
        self._launches: dict[LaunchKey, Launch] = {}
        self._cells: list[_Cell] = []
        self._header: Sequence[str] = ()
        self._columns: dict[str, int] = {}  # by their names in lower case
        self._units: Sequence[str] | None = None
        self._other_width = 0  # of the last row that was not the page's own

    @staticmethod
    def is_header(row: Sequence[str]) -> bool:
        """Tell whether a row begins one of these pages."""
        return row[0].lower() == "id" and "kernel name" in map(str.lower, row)

    def add(self, row: Sequence[str], line: int) -> None:
        """Take in the next row, or raise ValueError."""
        is_details = "metric name" in self._columns
        if self.is_header(row):
            self._begin(row)
        elif not row[0] and not is_details and self._units is None:
            self._units = [*row, *[""] * len(self._header)]
        elif not _LAUNCH_ID.fullmatch(row[0]):  # the job's output, or the header of a section's own table
            self._other_width = len(row)
        elif len(row) < (self._columns["metric value"] + 1 if is_details else len(self._header)):
            if len(row) != self._other_width:
                raise ValueError("the row is cut off")
        elif any(row[len(self._header) :]):
            raise ValueError("the row has more cells than the header")
        else:
            self._other_width = 0
            (self._add_details if is_details else self._add_raw)(self._launch_of(row), row, line)

    def finish(self) -> dict[LaunchKey, Launch]:
        """Parse the numbers, and return the launches."""
        decimal_comma = _has_decimal_commas(cell.text for cell in self._cells)
        for cell in self._cells:
            try:
                if (value := _number(cell.text, decimal_comma)) is not None:
                    cell.into.setdefault(cell.key, value * cell.scale)
            except ValueError as error:
                raise _CellError(str(error), cell.line) from None
        for launch in self._launches.values():
            if launch.figures.get(metrics.BRANCH_EFFICIENCY) == 0 and not launch.diverges:
                del launch.figures[metrics.BRANCH_EFFICIENCY]  # it is 0 / 0, since the kernel took no branch
        return self._launches

    def _begin(self, header: Sequence[str]) -> None:
        self._columns = {name.lower(): position for position, name in enumerate(header) if name}
        self._header, self._units = header[: max(self._columns.values()) + 1], None
        if "metric name" in self._columns and not {"metric unit", "metric value"} <= self._columns.keys():
            raise ValueError("the header is cut off, or has no `Metric Unit` or `Metric Value`")

    def _launch_of(self, row: Sequence[str]) -> Launch:
        if not (name := self._get(row, "kernel name")):
            raise ValueError("the kernel has no name")
        key = LaunchKey(int(row[0].partition(".")[0]), self._get(row, "process id").removesuffix(".0"), demangle(name))
        if key not in self._launches:
            self._launches[key] = Launch(_shape(self._get(row, "grid size")), _shape(self._get(row, "block size")))
        return self._launches[key]

    def _add_raw(self, launch: Launch, row: Sequence[str], line: int) -> None:
        if self._units is None:
            raise ValueError("the row of units, which follows the raw page's header, is missing")
        for name, unit, text in zip(self._header, self._units, row, strict=False):
            self._add_metric(launch, name, unit, text, line)

    def _add_details(self, launch: Launch, row: Sequence[str], line: int) -> None:
        if name := self._get(row, "metric name"):
            self._add_metric(launch, name, self._get(row, "metric unit"), self._get(row, "metric value"), line)
        elif text := self._get(row, "rule description"):
            speedup = self._get(row, "estimated speedup")
            percent = _number(speedup.lstrip("-"), decimal_comma="," in speedup)  # it is never in the thousands
            is_warning = self._get(row, "rule type") in _WARNING_TYPES
            advice = Advice(self._get(row, "rule name"), is_warning, text, None if speedup.startswith("-") else percent)
            if advice not in launch.advice:
                launch.advice.append(advice)

    def _add_metric(self, launch: Launch, name: str, unit: str, text: str, line: int) -> None:
        if not any(map(str.isdecimal, text)):  # `n/a`, which has no unit either
            return
        if figure := metrics.figure_of(name, unit):
            self._cells.append(_Cell(text, line, launch.figures, *figure))
        elif reason := metrics.stall_reason(name):
            self._cells.append(_Cell(text, line, launch.stall_cycles, reason, 1.0))
        elif name in metrics.DIVERGENT_BRANCHES and re.search("[1-9]", text):
            launch.diverges = True

    def _get(self, row: Sequence[str], column: str) -> str:
        position = self._columns.get(column, len(row))
        return row[position] if position < len(row) else ""


def _shape(text: str) -> tuple[int, ...] | None:
    found = re.fullmatch(r"\((\d+), *(\d+), *(\d+)\)", text)
    return tuple(map(int, found.groups())) if found else None


# The source page


class _SourcePage:
    """This collects each kernel's instructions from the rows of source pages, adding up its launches."""

    def __init__(self) -> None:
        self._totals: dict[str, dict[object, Listing]] = {}  # by kernel, and then by its sequence of opcodes
        self._open_launches: dict[str, dict[int, Instruction]] = {}  # by kernel, and then by address
        self._open_files: dict[str, set[str]] = collections.defaultdict(set)  # those that each has had a table for
        self._kernel: str | None = None
        self._file = ""
        self._source_line: SourceLine | None = None
        self._width = self._address_column = 0
        self._count_columns: dict[str, int] = {}
        self._stall_columns: dict[str, int] = {}

    @staticmethod
    def is_title(row: Sequence[str]) -> bool:
        """Tell whether a row is one of those that precede a table of this page."""
        return row[0] in (*_FILE_TITLES, *_KERNEL_TITLES, *_SOURCE_HEADERS) and len(row) > 1

    def add(self, row: Sequence[str], line: int) -> None:
        """Take in the next row, or raise ValueError."""
        if len(row) > 1 and row[0] in _FILE_TITLES:
            self._file = row[1]
        elif len(row) > 1 and row[0] in _KERNEL_TITLES:
            self._kernel = demangle(row[1])
        elif self.is_title(row):
            self._begin_table(row)
        elif len(row) > 1 and row[0].isdecimal() and self._address_column:
            self._source_line = SourceLine(self._file, int(row[0]))
        elif self._width and len(row) > self._address_column and row[self._address_column].startswith("0x"):
            self._add_instruction(row)

    def finish(self) -> dict[str, Listing]:
        """Return each kernel's listing.

        Where different code ran under one name, as when Triton tunes a kernel, it is that with the most samples.
        """
        for kernel in list(self._open_launches):
            self._end_launch(kernel)
        return {kernel: max(versions.values(), key=samples_in) for kernel, versions in self._totals.items()}

    def _begin_table(self, header: Sequence[str]) -> None:
        if "Address" not in header or "Source" not in header[header.index("Address") :]:
            raise ValueError("this view has no instructions; export it with --print-source sass, or cuda,sass")
        if self._kernel is None:
            raise ValueError("the row that names the kernel is missing")
        self._width, self._address_column, self._source_line = len(header), header.index("Address"), None
        columns = list(enumerate(header))
        self._count_columns = {count: at for at, name in columns if (count := metrics.INSTRUCTION_COUNTS.get(name))}
        self._stall_columns = {reason: at for at, name in columns if (reason := metrics.sampled_stall_reason(name))}
        if self._file in self._open_files[self._kernel]:  # a launch has only one table for each of its files
            self._end_launch(self._kernel)
        self._open_files[self._kernel].add(self._file)

    def _add_instruction(self, row: Sequence[str]) -> None:
        if len(row) < self._width:
            raise ValueError("the row is cut off")
        address, sass = int(row[self._address_column], 16), " ".join(row[self._address_column + 1].split())
        instruction = Instruction(address, sass, source=self._source_line)
        for name, position in self._count_columns.items():
            if (count := _count(row[position])) is not None:
                instruction.counts[name] = count
        for reason, position in self._stall_columns.items():
            if samples := _count(row[position]):
                instruction.stall_samples[reason] = samples
        # Inlined code may be listed under several lines, and counts once.
        self._open_launches.setdefault(self._kernel or "", {}).setdefault(address, instruction)

    def _end_launch(self, kernel: str) -> None:
        """Add a launch to the earlier ones of the same code, which another process has at another address."""
        self._open_files[kernel].clear()
        if not (by_address := self._open_launches.pop(kernel, None)):
            return
        first = min(by_address)
        launch = {address - first: by_address[address] for address in sorted(by_address)}
        code = tuple((offset, _opcode(one)) for offset, one in launch.items())  # operands would hold addresses
        if (totals := self._totals.setdefault(kernel, {}).setdefault(code, launch)) is launch:
            return
        for offset, instruction in launch.items():
            totals[offset].stall_samples += instruction.stall_samples
            for name, count in instruction.counts.items():
                totals[offset].counts[name] = totals[offset].counts.get(name, 0) + count


def _opcode(instruction: Instruction) -> str:
    return next((word for word in instruction.sass.split() if not word.startswith("@")), "")


# Numbers, as ncu prints them in the user's locale and as a spreadsheet saves them again


def _has_decimal_commas(cells: Iterable[str]) -> bool:
    """Decide by the cells that can be read in only one way, since `1,234` could be either."""
    return sum((_parse(cell, True) is not None) - (_parse(cell, False) is not None) for cell in cells) > 0


def _number(cell: str, decimal_comma: bool) -> float | None:
    if cell.strip().lower() in _NO_NUMBER:
        return None
    if (value := _parse(cell, decimal_comma)) is None:
        raise ValueError(f"{cell[:40]!r} is not a number such as {'1.234,5' if decimal_comma else '1,234.5'}")
    return value


def _count(cell: str) -> int | None:
    """Parse a whole number, in which a separator before three digits can only group thousands."""
    if cell.isdecimal():
        return int(cell)
    value = _number(cell, decimal_comma=bool(_COUNT_WITH_DECIMAL_COMMA.fullmatch(cell)))
    return None if value is None else round(value)


def _parse(cell: str, decimal_comma: bool) -> float | None:
    text = _DIGIT_SPACING.sub("", _INSTANCE_VALUES.sub("", cell)).lower()
    text = text.translate(_SWAP_SEPARATORS) if decimal_comma else text
    if _NUMBER_WITH_POINT.fullmatch(text) and math.isfinite(value := float(text.replace(",", ""))):
        return value
    return None
