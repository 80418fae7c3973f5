"""Where the page is written. It replaces an earlier page, and nothing else."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..._messages import CommandError
from ..._records.reader import RunFileError, read_records

_RUN_FILE_ENDINGS = (".jsonl", ".jsonl.gz")
_PAGE_ENDINGS = (".html", ".htm")
_PAGE_OPENING = b"<!doctype html"


def check_target(path: Path) -> None:
    try:
        problem = _problem(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    if problem:
        raise CommandError(f"--html will not write to {path}, which {problem}; name a page, as in --html report.html")


def write_page(path: Path, page: str) -> None:
    """Whole or not at all, so that a full disk does not cost the earlier page."""
    check_target(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(page.encode())
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_name(f".matcha-{os.getpid()}.part")
        try:
            unfinished.write_bytes(page.encode())
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error


def _problem(path: Path) -> str | None:
    if path.is_dir():
        return "is a folder"
    real = Path(os.path.realpath(path))
    if any(one.name.lower().endswith(_RUN_FILE_ENDINGS) for one in (path, real)):
        return "has the name of a run file"
    if not path.is_file() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        if file.read(len(_PAGE_OPENING)).lower() == _PAGE_OPENING:
            return None
    with contextlib.suppress(RunFileError):
        if next(read_records(path, lambda _: None), None):
            return "is a run file"
    return None if real.name.lower().endswith(_PAGE_ENDINGS) else "exists and is not a page"


def _unwritable(path: Path, error: OSError) -> CommandError:
    return CommandError(f"cannot write {path}: {error.strerror}")
