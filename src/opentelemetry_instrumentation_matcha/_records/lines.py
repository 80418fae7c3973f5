"""A file's lines as text, whatever its compression and encoding. It never seeks, so a pipe will do."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .errors import RunFileError

MAX_LINE_LENGTH = 8_000_000
GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 16
_GZIP_FRAMING = 16 + zlib.MAX_WBITS


class Lines:
    def __init__(self, file: Path) -> None:
        self._file = file
        self.gzip_is_cut_off = False  # known once the last line has been read

    def __iter__(self) -> Iterator[str]:
        count, unfinished = 0, ""
        try:
            with self._open() as stream:
                for text in _decode(self._chunks(stream)):
                    lines = (unfinished + text).split("\n")
                    if len(lines[0]) > MAX_LINE_LENGTH:  # the others fit in a chunk
                        raise RunFileError(f"{self._file}, line {count + 1}: over {MAX_LINE_LENGTH:,} characters long")
                    unfinished = lines.pop()
                    count += len(lines)
                    yield from lines
        except OSError as error:
            raise RunFileError(f"{self._file}: {error.strerror}") from error
        except zlib.error as error:
            raise RunFileError(f"{self._file}: the gzip data is damaged after line {count}") from error
        yield unfinished

    def _open(self) -> BinaryIO:
        try:
            return self._file.open("rb")
        except FileNotFoundError:  # a running job may have gzipped the part since it was listed
            return Path(f"{self._file}.gz").open("rb")

    def _chunks(self, stream: BinaryIO) -> Iterator[bytes]:
        first = stream.read(_CHUNK_BYTES)
        chunks = itertools.chain([first], iter(lambda: stream.read(_CHUNK_BYTES), b""))
        return self._inflate(chunks) if first.startswith(GZIP_MAGIC) else chunks

    def _inflate(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Unlike the gzip module, it hands over all that precedes a cut."""
        member = zlib.decompressobj(_GZIP_FRAMING)
        for data in chunks:
            while data:
                if member.eof:
                    if not (data := data.lstrip(b"\0")):  # padding
                        break
                    member = zlib.decompressobj(_GZIP_FRAMING)
                yield member.decompress(data, _CHUNK_BYTES)
                data = member.unused_data if member.eof else member.unconsumed_tail
        if not member.eof:
            self.gzip_is_cut_off = True
            yield member.flush()


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(filter(None, chunks), b"")
    characters = codecs.getincrementaldecoder(json.detect_encoding(first))(errors="replace")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    yield from map(decoder.decode, itertools.chain([first], chunks))
    yield decoder.decode(b"", final=True)
