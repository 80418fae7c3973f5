"""Opens the text files that commands read, such as run files and traces, and replaces those that they write."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

GZIP_MAGIC = b"\x1f\x8b"

# These limits keep a small or empty file from taking minutes to read. docs/run-file.md states them.
MAX_LINE_LENGTH = 8_000_000  # bounds the memory that a file without line breaks can take
# gzip shrinks lines that differ by 230 times at the very most, and real files by 10 to 100.
_MOST_EXPANSION, _ANY_EXPANSION_BYTES = 250, 16 * 10**6
_MOST_EMPTY_GZIP_BYTES = 10**6  # of padding and of members that hold nothing, which are slow to pass over
# Blank and repeated lines are filler. Each counts for at least a share of the characters, as it takes time to read.
_MOST_FILLER, _MOST_BLANK_LINES, _MOST_REPEATED_LINES = 20_000_000, 500_000, 50_000
_FILLER_PER_LINE = 4000  # characters that each other line makes up for, so that a long file may have filler throughout
_REMEMBERED_LINES = 8192  # gzip looks back 32 KB, so lines that repeat further apart do not make a file small
PADDING = " \t\n\ufeff\0"  # a crash can leave zeros where the file system had not yet written


class FileError(Exception):
    """A file cannot be read. The message names it and says why."""


class CutOffError(FileError):
    """A gzipped file ends early. Every whole line before the cut has been handed over."""


class LineError(FileError):
    """A file's lines are beyond a limit. The message names the line."""


class _LimitError(Exception):
    """Gzip data is beyond a limit. The message says which."""


class _GzipSource:
    """Hands a file to gzip, and compares the bytes that go in with those that come out."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._packed = self._unpacked = self._empty = 0

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        self._packed += len(data)
        self._empty += len(data)
        if self._empty > _MOST_EMPTY_GZIP_BYTES:
            raise _LimitError(f"too much of the gzip data holds nothing; the limit is {_MOST_EMPTY_GZIP_BYTES:,} bytes")
        return data

    def count_output(self, size: int) -> None:
        self._unpacked += size
        self._empty = max(0, self._empty - 2 * size)  # data that does not shrink takes a little more than its size
        if self._unpacked > max(_ANY_EXPANSION_BYTES, _MOST_EXPANSION * self._packed):
            raise _LimitError(f"the gzip data expands too far; the limit is {_MOST_EXPANSION} times its size")


class _GzipFile(gzip.GzipFile):
    """Keeps to the limits, when it is read in lines or chunks."""

    def __init__(self, file: BinaryIO, *, ignore_trailing_bytes: bool) -> None:
        self._source = _GzipSource(file)
        self._ignores_trailing_bytes, self._has_ended = ignore_trailing_bytes, False
        super().__init__(mode="rb", fileobj=self._source)  # type: ignore[call-overload]

    def read1(self, size: int = -1) -> bytes:
        try:
            data = b"" if self._has_ended else super().read1(size)
        except gzip.BadGzipFile as error:
            if not (self._ignores_trailing_bytes and str(error).startswith("Not a gzipped file")):
                raise
            self._has_ended, data = True, b""
        self._source.count_output(len(data))
        return data


@contextlib.contextmanager
def open_text(path: Path, *, ignore_trailing_bytes: bool = False) -> Iterator[io.TextIOWrapper]:
    """Open a file or pipe as text, whether it is plain or gzipped, and in UTF-8 or UTF-16.

    Any line ending reads as a newline. A failure to open or to read the file is raised as `FileError`.
    So are bytes that follow the gzip data, unless they are to be ignored, as `gzip -d` does.
    """
    with (
        open_bytes(path, ignore_trailing_bytes=ignore_trailing_bytes) as stream,
        io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace") as text,
    ):
        yield text


@contextlib.contextmanager
def open_bytes(path: Path, *, ignore_trailing_bytes: bool = False) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    """Open a file as `open_text` does, without decoding it. Only `read1` keeps to the limits."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(GZIP_MAGIC)
            yield _GzipFile(file, ignore_trailing_bytes=ignore_trailing_bytes) if is_gzipped else file
    except EOFError as error:
        raise CutOffError(f"{path}: the gzip data is cut off") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is damaged") from error
    except _LimitError as error:
        raise FileError(f"{path}: {error}") from error
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def numbered_lines(path: Path, text: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the lines of an open file that are not blank. Raises LineError for an endless one, or endless filler."""
    recent: set[int] = set()
    number = filler = 0
    while line := text.readline(MAX_LINE_LENGTH + 1):
        number += 1
        if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
            raise LineError(f"{path}, line {number}: over {MAX_LINE_LENGTH:,} characters long")
        is_blank = not line.lstrip(PADDING)
        if is_blank or hash(line) in recent:
            most = _MOST_BLANK_LINES if is_blank else _MOST_REPEATED_LINES
            filler += max(len(line), _MOST_FILLER // most)
            if filler > _MOST_FILLER:
                raise LineError(
                    f"{path}, line {number}: too many {'blank' if is_blank else 'repeated'} lines; "
                    f"the limit is {most:,} lines or {_MOST_FILLER:,} characters of them"
                )
        else:
            filler = filler and max(0, filler - _FILLER_PER_LINE)
            if len(recent) == _REMEMBERED_LINES:
                recent.clear()
            recent.add(hash(line))
        if not is_blank:
            yield number, line


def replace_file(path: Path, data: bytes) -> None:
    """Write a file whole or not at all, so that a full disk does not cost the earlier one. Raises OSError."""
    unfinished = path.with_name(f".matcha-{os.urandom(6).hex()}.part")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
