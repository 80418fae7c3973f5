"""Finds run files, and reads each line as a typed record. docs/run-file.md lists what it accepts.

msgspec decodes and checks an ordinary line. Any other line takes a slower way through the `json` module,
which salvages the whole records of a damaged line, and explains what is wrong with the rest.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import math
import operator
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from .._devices.ids import repeats_across_hosts
from .._files import PADDING, CutOffError, FileError, LineError, numbered_lines, open_bytes, open_text
from .model import RECORD_TYPES, SHORTEST_UUID, OtherRecord, Record, RecordError, StartRecord, wrong_value
from .usematcha import Sessions

_MOST_JOINED = 50_000  # records that follow another in its line, which are slow to read; the longest line holds fewer
_MOST_REPEATED_STARTS = 1000  # fewer than of other lines, since each makes its reader set up a process
_CHUNK_BYTES = 2**16  # that are decoded in one call, and that still fit in a core's cache
_LONGEST_ORDINARY_LINE = 2**18  # bytes; a longer one would be copied again with each chunk
_MOST_HELD_BACK = 10_000  # records: two steps of thousands of ranks, and a bound if a job never steps again

Warn = Callable[[str], None]
Entry = tuple[int, Record, str]
"""A line number, the record on that line, and the JSON that it came from."""

_ENDINGS = (".jsonl", ".jsonl.gz")
_PART = re.compile(r".+\.[0-9]+\.jsonl")
_RECORD_OPENING = re.compile(r'(?=\{"type": ?"\w{1,40}", ?"ts":)')
_RECORD_ENDING = re.compile(r'"process": ?"\w+"\}$')
_UNFINISHED_TOKEN = re.compile(r"[\w.+\\-]*")
_FLAGS = {"warmup", "incomplete", "shared", "covers_cpu"}
_DESCRIPTIONS: dict[object, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list[str]: "a list of strings",
}


class RunFileError(Exception):
    """A run file cannot be read. The message names the file and, where there is one, the line."""


class NotOrdinaryError(Exception):
    """A file needs the reader that mends lines and explains what is wrong with them."""


class _ColumnsRecord(OtherRecord, tag="columns"):
    """Every long file has one, which must not make it less than ordinary."""


class _NotARecordError(Exception):
    """Some text is not a JSON object with a type."""


def read_run_file(file: Path, warn: Warn) -> Iterator[Entry]:
    """Yield each record of a file or pipe, with its line number and its JSON. Raises RunFileError.

    A record may be cut off only where a killed job leaves one: at the end, or before a later process's first record.
    It is skipped with a warning. usematcha's records are completed, so that they read as ours do.
    """
    sessions = Sessions()
    held_back: list[Entry] = []  # while a record among them may still be corrected
    starts, distinct_starts = 0, set()
    try:
        for entry in _decode_file(file, warn):
            line, record, text = entry
            if isinstance(record, StartRecord):
                distinct_starts.add(hash(text))
                if (starts := starts + 1) - len(distinct_starts) > _MOST_REPEATED_STARTS:
                    raise error_at(
                        file, line, f"over {_MOST_REPEATED_STARTS:,} processes begin again with the same line"
                    )
            if record.process is None:
                try:
                    sessions.complete(record)
                except RecordError as error:
                    raise error_at(file, line, error) from None
            held_back.append(entry)
            if not sessions.undecided or len(held_back) >= _MOST_HELD_BACK:
                yield from held_back
                held_back.clear()
    except RunFileError:
        yield from held_back
        raise
    yield from held_back


def read_ordinary_file(file: Path) -> Iterator[tuple[int, Record]]:
    """Yield each record with its line number, checked as by `read_run_file` but twice as fast.

    Raises NotOrdinaryError at anything but whole, valid lines of our own format. `read_run_file` must then start again.
    """
    if not os.path.isfile(file):  # noqa: PTH113  a pipe cannot be read again, and Path.is_file can raise
        raise NotOrdinaryError
    first, rest = 1, b""
    try:
        with open_bytes(file) as stream:
            while len(rest) < _LONGEST_ORDINARY_LINE and (data := stream.read1(_CHUNK_BYTES)):
                lines, newline, rest = (rest + data).rpartition(b"\n")
                records = _chunk_decoder.decode_lines(lines) if b'"process"' in lines else []
                if len(records) != lines.count(b"\n") + len(newline) or not all(one.process for one in records):
                    raise NotOrdinaryError
                yield from enumerate(records, first)
                first += len(records)
    except (FileError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise NotOrdinaryError from None
    if rest or first == 1:
        raise NotOrdinaryError


def find_record(line: str) -> Record | None:
    """Return the first whole record in a line, whatever surrounds it. Raises RecordError if a field is wrong.

    It is for following a file that is still growing, where no line is worth stopping for.
    """
    if record := _decode_ordinary(line):
        return record
    openings = (opening.start() for opening in _RECORD_OPENING.finditer(line, 1))
    for start in (max(0, line.find("{")), *itertools.islice(openings, 2)):
        try:
            fields, _ = json.JSONDecoder().raw_decode(line, start)
        except (ValueError, RecursionError):
            continue
        if isinstance(fields, dict) and isinstance(fields.get("type"), str):
            return _typed(fields)
    return None


def is_unique_across_hosts(uuid: str) -> bool:
    """Say whether a GPU's id in a record can be trusted to name one device, whichever host wrote it."""
    return len(uuid) >= SHORTEST_UUID and not repeats_across_hosts(uuid)


def error_at(file: Path, line: int, problem: object) -> RunFileError:
    """Return the error for a problem in one line of a file."""
    return RunFileError(f"{file}, line {line}: {problem}")


# Finding the files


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


# Lines, whole or damaged


def _decode_file(file: Path, warn: Warn) -> Iterator[Entry]:
    cut_off: list[int] = []  # the lines whose records are cut off, since the last whole record
    is_empty, joined = True, 0
    try:
        for number, line in _numbered_lines(file):
            if not cut_off and (record := _decode_ordinary(line)):
                is_empty = False
                yield number, record, line
                continue
            if (joined := joined + max(0, line.count('{"type"') - 1)) > _MOST_JOINED:
                raise error_at(file, number, f"over {_MOST_JOINED:,} records lack a line of their own")
            for entry in _irregular_line(file, number, line, cut_off, warn):
                is_empty = False
                yield entry
    except CutOffError as error:
        if not cut_off:
            warn(f"{error}; read what comes before the cut")
            return
    if is_empty and not cut_off:
        raise RunFileError(f"{file}: the file is empty")
    _warn_of_cuts(file, cut_off, warn)


def _numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with open_text(file) as text:
            for number, line in numbered_lines(file, text):
                yield number, line
    except CutOffError:
        raise
    except LineError as error:
        raise RunFileError(error) from None
    except FileError as error:
        gzipped = Path(f"{file}.gz")  # a running job may have gzipped the part since it was listed
        if not (isinstance(error.__cause__, FileNotFoundError) and gzipped.exists()):
            raise RunFileError(f"{error}, after line {number}" if number else str(error)) from error
        yield from _numbered_lines(gzipped)


def _decode_ordinary(line: str) -> Record | None:
    """Return the record of a line that holds one valid record and nothing else, else None."""
    try:
        try:
            return _decoder.decode(line)
        except msgspec.ValidationError:  # as for every line that pandas has written back
            fields = _object_decoder.decode(line)
            return _typed(fields) if isinstance(fields.get("type"), str) else None
    except (msgspec.DecodeError, RecursionError, RecordError):
        return None


def _irregular_line(file: Path, number: int, line: str, cut_off: list[int], warn: Warn) -> Iterator[Entry]:
    """Yield the whole records of a line, and add it to `cut_off` for each that is not whole."""
    try:
        pieces = _split(line)
    except _NotARecordError as problem:
        if cut_off:
            raise _broken_off(file, cut_off[0]) from None
        if number == 1 and _RECORD_ENDING.search(line[-100:]) and '{"type"' not in line:
            raise error_at(file, 1, "it begins in the middle of a record, so earlier records are missing") from None
        shown = line.rstrip("\n")
        raise error_at(file, number, f"{problem}: {shown if len(shown) <= 60 else shown[:57] + '...'}") from None
    for text, fields in pieces:
        if fields is None:
            cut_off.append(number)
            continue
        is_start = issubclass(RECORD_TYPES.get(fields["type"], OtherRecord), StartRecord)
        if cut_off and cut_off[-1] != number and not is_start:
            raise _broken_off(file, cut_off[0])
        _warn_of_cuts(file, cut_off, warn)
        try:
            record = _typed(fields)
        except RecordError as error:
            raise error_at(file, number, error) from None
        yield number, record, text


def _split(line: str) -> list[tuple[str, dict[str, Any] | None]]:
    """Return the text and the fields of each record in a line, with None for the fields of one that is cut off."""
    with contextlib.suppress(_NotARecordError):
        if fields := _parse(text := line.strip(PADDING)):
            return [(text, fields)]
    # usematcha and `cat` carry on where the file ends, even in the middle of a line.
    return [(text, _parse(text)) for piece in _RECORD_OPENING.split(line) if (text := piece.strip(PADDING))]


def _parse(text: str) -> dict[str, Any] | None:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        ran_out = error.msg.startswith("Unterminated") or _UNFINISHED_TOKEN.fullmatch(text, error.pos)
        if text.startswith("{") and ran_out and not error.msg.startswith("Extra"):
            return None
        raise _NotARecordError("not JSON (a run file holds one JSON object per line, and no other output)") from None
    except RecursionError:
        raise _NotARecordError("nested too deeply") from None
    except ValueError:
        raise _NotARecordError("a number has too many digits") from None
    if not isinstance(fields, dict):
        raise _NotARecordError("not a JSON object")
    if not isinstance(fields.get("type"), str):
        raise _NotARecordError('not a run-file record, since it has no "type"')
    return fields


def _broken_off(file: Path, line: int) -> RunFileError:
    return error_at(file, line, "the record breaks off (a run file holds one JSON object per line)")


def _warn_of_cuts(file: Path, cut_off: list[int], warn: Warn) -> None:
    for line in cut_off:
        warn(f"{file}, line {line}: skipped a record that is cut off")
    cut_off.clear()


# Fields that are not as the writer left them


def _typed(fields: dict[str, Any]) -> Record:
    if not (kind := RECORD_TYPES.get(fields["type"])):
        return OtherRecord()
    fields = _restored(fields)
    for name, value in fields.items():
        if type(value) is dict:  # of names that the job chose
            fields[name] = {key: item for key, item in value.items() if item is not None}
        elif type(value) is list:
            fields[name] = [_restored(entry) if type(entry) is dict else entry for entry in value]
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise next(_problems("", fields, kind), RecordError(error)) from None


def _restored(fields: dict[str, Any]) -> dict[str, Any]:
    """Undo what pandas does to a file that it writes back: null for an absent field, 3.0 for 3, and 1.0 for true."""
    known = {name: value for name, value in fields.items() if value is not None}
    for name, value in known.items():
        if type(value) is float and math.isfinite(value):
            if name in _FLAGS and value in (0, 1):
                known[name] = bool(value)
            elif value.is_integer() or name.endswith("_ns"):  # 0.1.0 kept a time as the job gave it
                known[name] = int(value)
    return known


def _problems(name: str, value: object, kind: Any) -> Iterator[RecordError]:
    """Say which fields do not fit their types. msgspec's own message has neither the value nor a mapping's key."""
    usual = typing.get_args(kind)[0] if typing.get_origin(kind) in (typing.Union, types.UnionType) else kind
    if members := _members(name, value, usual):
        for member in members:
            yield from _problems(*member)
        return
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        yield wrong_value(name, _describe(usual), value)


def _members(name: str, value: object, kind: Any) -> list[tuple[str, object, Any]]:
    """Return the name, value and type of each member of an object, or of a list of objects."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(value, dict) and origin is dict:
        return [(key, item, arguments[1]) for key, item in value.items()]
    if isinstance(value, dict) and origin is None and issubclass(kind, msgspec.Struct):
        fields = (field for field in msgspec.structs.fields(kind) if field.required or field.name in value)
        return [(field.name, value.get(field.name), field.type) for field in fields]
    if isinstance(value, list) and origin is list and kind != list[str] and all(type(item) is dict for item in value):
        return [(name, item, arguments[0]) for item in value]
    return []


def _describe(kind: Any) -> str:
    origin = typing.get_origin(kind)
    if origin is typing.Annotated:
        return str(typing.get_args(kind)[1].description)
    return _DESCRIPTIONS.get(kind) or ("a list of objects" if origin is list else "an object")


_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(functools.reduce(operator.or_, RECORD_TYPES.values()))
_chunk_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(_decoder.type | _ColumnsRecord)
_object_decoder = msgspec.json.Decoder(dict[str, Any])
