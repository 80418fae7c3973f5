"""Finds the run files that a path on the command line stands for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .reader import RunFileError

_ENDINGS = (".jsonl", ".jsonl.gz")
_PART = re.compile(r".+\.[0-9]+\.jsonl")


def find_files(path: Path) -> list[Path]:
    """Return the run files that a path stands for. Raises RunFileError if there are none.

    That is the file itself, a folder's run files, or the `run.<host>.jsonl` that a job wrote in place of `run.jsonl`.
    """
    try:
        if path.is_dir():
            files, problem = _in_order(_under(path)), "no run file (*.jsonl or *.jsonl.gz) in this folder"
        elif path.exists():
            return [path]
        else:
            files, problem = _in_order(_per_host(path)), "no such file or folder"
    except OSError as error:
        raise RunFileError(f"{error.filename or path}: {error.strerror}") from error
    if not files:
        raise RunFileError(f"{path}: {problem}")
    return files


def _under(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if name.endswith(_ENDINGS) and not name.startswith("."))


def _per_host(path: Path) -> Iterator[Path]:
    pattern = re.compile(rf"{re.escape(path.stem)}\..+{re.escape(path.suffix)}(\.gz)?")
    if path.parent.is_dir():
        yield from (file for file in path.parent.iterdir() if pattern.fullmatch(file.name) and file.is_file())


def _in_order(files: Iterable[Path]) -> list[Path]:
    found = {file for file in files if not _is_empty(file)}
    # A part's gzipped form is whole and final, while a plain one beside it may be left from an earlier copy.
    # Any other file may have grown since someone gzipped it.
    twins = [(file.with_suffix(""), file) for file in found if file.suffix == ".gz" and file.with_suffix("") in found]
    stale = {plain if _PART.fullmatch(plain.name) else gzipped for plain, gzipped in twins}
    return sorted(found - stale, key=natural_order)


def _is_empty(file: Path) -> bool:
    """A process that has just begun, or was killed at once, must not make the rest of its run unreadable."""
    try:
        return file.stat().st_size == 0
    except FileNotFoundError:  # gzipped since it was listed
        return False


def natural_order(file: Path) -> tuple[str, Path]:
    """Return a sort key that puts part 2 before part 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), str(file)), file
