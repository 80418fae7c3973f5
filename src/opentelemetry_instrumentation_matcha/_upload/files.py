"""The files to send, and how long each is."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path

from .._records.finding import natural_order
from .._records.lines import Lines
from .._records.reader import RunFileError, find_files


def count_lines_of_files(paths: Iterable[Path]) -> dict[Path, int]:
    """In order, each once. A process's parts build on each other, and a shell puts part 10 before part 2."""
    files = {file.resolve(): file for path in paths for file in find_files(path)}
    return {file: _count_lines(file) for file in sorted(files.values(), key=natural_order)}


def _count_lines(file: Path) -> int:
    with contextlib.suppress(RunFileError):  # reported when its turn comes
        if file.is_file():  # a pipe can be read only once
            return sum(1 for _ in Lines(file))
    return 0
