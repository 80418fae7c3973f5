"""Reads sysfs attributes, with the kernel's errors turned into ours."""

from __future__ import annotations

import errno
import os
from pathlib import Path

from .base import DeviceError, LostError, UnsupportedError, or_none

_ERRORS = {
    errno.ENOENT: LostError,
    errno.ENODEV: LostError,
    errno.EACCES: UnsupportedError,
    errno.EPERM: UnsupportedError,
    errno.EOPNOTSUPP: UnsupportedError,
}


def read_text(path: Path) -> str:
    """Read the first page of a file.

    This takes three system calls, where `open` makes twice as many and each yields the GIL.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _ERRORS.get(error.errno or 0, DeviceError)(f"cannot read {path}: {error.strerror}") from error


def read_count(path: Path) -> int:
    """Read an attribute that is never negative."""
    text = read_text(path)
    if not text.isdecimal() or int(text) >= 2**63 - 1:
        raise DeviceError(f"{path} holds {text[:30]!r}, which is not a reading")
    return int(text)


def optional_text(path: Path) -> str | None:
    """Read an attribute, or return None if that fails."""
    return or_none(read_text, path)


def optional_count(path: Path) -> int | None:
    """Read an attribute that is never negative, or return None if that fails."""
    return or_none(read_count, path)


def children(folder: Path, prefix: str = "") -> list[Path]:
    """List the entries whose names begin with `prefix`, sorted. A folder that is missing or hidden has none."""
    try:
        return sorted(entry for entry in folder.iterdir() if entry.name.startswith(prefix))
    except OSError:
        return []
