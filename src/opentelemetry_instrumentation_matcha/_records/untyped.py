"""The reader of plain dicts, until its last caller has moved to the typed one."""  # MOVED

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .errors import RunFileError
from .lines import Lines

Record = dict[str, Any]
START_TYPES = ("session_start", "process_start")
RECORD_OPENING = re.compile(r'(?=\{"type": ?"\w{1,40}", ?"ts":)')

_PADDING = " \t\ufeff\0"  # a crash can leave zeros where the file system had not yet written
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]*")
_decode = json.JSONDecoder().raw_decode


class _NotARecordError(Exception):
    pass


def read_records(
    file: Path, warn: Callable[[str], None], shortcut: Callable[[str], bool] | None = None
) -> Iterator[tuple[int, Record]]:
    """Each record with its line number, from 1. Only `type` is checked, and types that are not known are included.

    A line may be cut off only where a killed job leaves one: at the end, or before a later process's first record.
    `shortcut` is offered each line first, and says whether it has dealt with it.
    """
    lines = Lines(file)
    cut_off: list[int] = []  # the lines whose excuse is still to come
    is_empty = True
    for number, line in enumerate(lines, 1):
        if shortcut and not cut_off and shortcut(line):
            continue
        record = _plain_record(line)
        if record and not cut_off:
            is_empty = False
            yield number, record
            continue
        for record in _salvage(file, number, line, cut_off):
            if record is None:
                cut_off.append(number)
                continue
            if cut_off and cut_off[-1] != number and record["type"] not in START_TYPES:
                raise _broken_off(file, cut_off[0])
            _report(file, cut_off, warn)
            is_empty = False
            yield number, record
    if cut_off:
        _report(file, cut_off, warn)
    elif lines.gzip_is_cut_off:
        warn(f"{file}: the gzip data is cut off; read what comes before the cut")
    elif is_empty:
        raise RunFileError(f"{file}: the file is empty")


def _plain_record(line: str) -> Record | None:
    """The fast path: a line that holds one record and nothing else."""
    try:
        record: Record
        record, end = _decode(line)
        return record if end == len(line) and type(record["type"]) is str else None
    except (ValueError, RecursionError, TypeError, KeyError):
        return None


def _salvage(file: Path, number: int, line: str, cut_off: list[int]) -> list[Record | None]:
    """The records of an irregular line, with None for one that is cut off."""
    # usematcha and `cat` carry on where the file ends, even in the middle of a line.
    pieces = [line] if _plain_record(line.strip(_PADDING)) else RECORD_OPENING.split(line)
    try:
        return [_parse(text) for piece in pieces if (text := piece.strip(_PADDING))]
    except _NotARecordError as problem:
        if cut_off:
            raise _broken_off(file, cut_off[0]) from None
        excerpt = line if len(line) <= 60 else f"{line[:57]}..."
        raise RunFileError(f"{file}, line {number}: {problem}: {excerpt}") from None


def _parse(text: str) -> Record | None:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        ran_out = error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(text, error.pos)
        if text.startswith("{") and ran_out and not error.msg.startswith("Extra"):
            return None
        raise _NotARecordError("not JSON (a run file holds one JSON object per line, and no other output)") from None
    except RecursionError:
        raise _NotARecordError("nested too deeply") from None
    except ValueError:
        raise _NotARecordError("a number has too many digits") from None
    if not isinstance(record, dict):
        raise _NotARecordError("not a JSON object")
    if not isinstance(record.get("type"), str):
        raise _NotARecordError('not a run-file record, since it has no "type"')
    return record


def _broken_off(file: Path, number: int) -> RunFileError:
    return RunFileError(f"{file}, line {number}: the record breaks off (a run file holds one JSON object per line)")


def _report(file: Path, cut_off: list[int], warn: Callable[[str], None]) -> None:
    for number in cut_off:
        warn(f"{file}, line {number}: skipped a record that is cut off")
    cut_off.clear()
