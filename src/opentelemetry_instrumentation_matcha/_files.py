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

GZIP_MAGIC = b"\x1f\x8b"


class FileError(Exception):
    """A file cannot be read. The message names it and says why."""


class CutOffError(FileError):
    """A gzipped file ends early. Every whole line before the cut has been handed over."""


class _LenientGzipFile(gzip.GzipFile):
    """Ends where the gzip data does, whatever follows, when it is read in lines or chunks."""

    _has_ended = False

    def read1(self, size: int = -1) -> bytes:
        try:
            return b"" if self._has_ended else super().read1(size)
        except gzip.BadGzipFile as error:
            if not str(error).startswith("Not a gzipped file"):
                raise
            self._has_ended = True
            return b""


@contextlib.contextmanager
def open_text(path: Path, *, ignore_trailing_bytes: bool = False) -> Iterator[io.TextIOWrapper]:
    """Open a file or pipe as text, whether it is plain or gzipped, and in UTF-8 or UTF-16.

    Any line ending reads as a newline. A failure to open or to read the file is raised as `FileError`.
    So are bytes that follow the gzip data, unless they are to be ignored, as `gzip -d` does.
    """
    gunzip = _LenientGzipFile if ignore_trailing_bytes else gzip.GzipFile
    try:
        with path.open("rb") as file:
            stream = gunzip(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
            with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="replace") as text:
                yield text
    except EOFError as error:
        raise CutOffError(f"{path}: the gzip data is cut off") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise FileError(f"{path}: the gzip data is damaged") from error
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def replace_file(path: Path, data: bytes) -> None:
    """Write a file whole or not at all, so that a full disk does not cost the earlier one. Raises OSError."""
    unfinished = path.with_name(f".matcha-{os.urandom(6).hex()}.part")
    try:
        unfinished.write_bytes(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
