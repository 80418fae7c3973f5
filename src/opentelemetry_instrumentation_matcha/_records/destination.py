"""Where a process's lines go: a file that it shares, parts of its own in a folder, or a stream."""

from __future__ import annotations

import contextlib
import gzip
import os
import re
import select
import socket
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from .._files import replace_file

_PART_BYTES = 16 * 2**20  # a part is gzipped in memory, and the last one while the job exits
_LONGEST_NAME = 80  # a run id and a host name must both fit in a file name's 255 bytes
_DESCRIPTOR = re.compile(r"/dev/(?:stdout|stderr|fd/([12]))")
_APPEND = os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)


class Destination(Protocol):
    """Somewhere to which lines can be appended."""

    def append(self, lines: bytes, header: Callable[[int | None], bytes]) -> None:
        """Write whole lines, after the `header` of the numbered part if they begin one. Raises OSError."""

    def close(self) -> None:
        """Finish what has been written. It never raises."""


def on_this_host(output: str, *, shared_by_hosts: bool) -> str:
    """Return the path that every process of the job on this host is to use. A folder's ends in a separator."""
    if output.endswith(("/", os.sep)) or os.path.isdir(output):  # noqa: PTH112  Path.is_dir can raise
        return output.rstrip("/" + os.sep) + os.sep
    path = Path(output)
    if shared_by_hosts and path.parts[1:2] != ("dev",):
        return str(path.with_name(f"{path.stem}.{file_safe(socket.gethostname())}{path.suffix}"))
    return output


def destination_at(path: str, run_id: str, process: str) -> Destination:
    """Return the destination of one process for a path that `on_this_host` gave."""
    if descriptor := _DESCRIPTOR.fullmatch(path):  # opened anew, it would have an offset of its own
        return Stream(int(descriptor[1] or 1 + path.endswith("err")))
    if path.endswith(os.sep):
        return _Parts(Path(path), f"{file_safe(run_id)}.{file_safe(socket.gethostname())}.{process}")
    return _SharedFile(Path(path))


class Stream:
    """A descriptor that stays open, such as stderr."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._has_header = False

    def __str__(self) -> str:
        return "the output stream"

    def append(self, lines: bytes, header: Callable[[int | None], bytes]) -> None:
        write_fully(self._descriptor, lines if self._has_header else header(None) + lines)
        self._has_header = True

    def close(self) -> None:
        pass


class _SharedFile:
    """A file to which every process of the job appends.

    It is opened for each write, so that a job which closes descriptors cannot make us write into a file of its own.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_header = False
        self._stream: Stream | None = None

    def __str__(self) -> str:
        return str(self._path)

    def append(self, lines: bytes, header: Callable[[int | None], bytes]) -> None:
        if self._stream is None and _is_stream(self._path):  # closing a pipe would end it for its reader
            self._stream = Stream(os.open(self._path, _APPEND | os.O_WRONLY))
        if self._stream:
            self._stream.append(lines, header)
            return
        _append(self._path, lambda size: lines if self._has_header and size else header(None) + lines)
        self._has_header = True

    def close(self) -> None:
        pass


class _Parts:
    """Numbered files of one process in a folder, each of which is gzipped when it is full."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._number = 1

    def __str__(self) -> str:
        return str(self._folder)

    def append(self, lines: bytes, header: Callable[[int | None], bytes]) -> None:
        if _append(self._part, lambda size: lines if size else header(self._number) + lines) >= _PART_BYTES:
            self.close()

    def close(self) -> None:
        """The plain part goes only once its gzipped copy is whole, so being killed here loses nothing."""
        part, self._number = self._part, self._number + 1
        with contextlib.suppress(OSError):  # it is as readable as it stands
            replace_file(part.with_name(f"{part.name}.gz"), gzip.compress(part.read_bytes(), compresslevel=3))
            part.unlink()

    @property
    def _part(self) -> Path:
        return self._folder / f"{self._name}.{self._number:04}.jsonl"


def _append(path: Path, lines_for: Callable[[int], bytes]) -> int:
    """Add lines, which may depend on the file's size, with one write. Returns the new size."""
    try:
        descriptor = os.open(path, _APPEND | os.O_RDWR, 0o666)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, _APPEND | os.O_RDWR, 0o666)
    try:
        size = os.lseek(descriptor, 0, os.SEEK_END)
        lines = lines_for(size)
        if size and os.lseek(descriptor, size - 1, os.SEEK_SET) >= 0 and os.read(descriptor, 1) != b"\n":
            lines = b"\n" + lines  # an earlier writer was cut off
        written = 0
        try:
            while written < len(lines):
                written += os.write(descriptor, lines[written:])
        except OSError:
            if os.fstat(descriptor).st_size == size + written:  # take our fragment back, if no one has written since
                os.ftruncate(descriptor, size)
            raise
        return size + written
    finally:
        os.close(descriptor)


def write_fully(descriptor: int, data: bytes) -> None:
    """Write all of the data to a descriptor, waiting for room if need be. Raises OSError."""
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
            select.select([], [descriptor], [])


def _is_stream(path: Path) -> bool:
    try:
        return not stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False


def file_safe(text: str) -> str:
    """Return a form of the text that can be part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).lstrip(".")[:_LONGEST_NAME] or "_"
