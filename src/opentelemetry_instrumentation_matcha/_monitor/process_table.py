"""The processes on each device: a line each, or two to a line where there are too few lines for that."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from .._views.cells import UNKNOWN, words
from . import text
from .snapshot import Gpu, Process, Snapshot
from .text import ALARM, FAINT, GAP, STRONG, Line, Span, memory, percent

_NARROWEST_HALF = 38
_LONGEST_USER = 10
_INTERPRETER = re.compile(r"^python[0-9.]* (-[a-zA-Z] )*(?=\S)")
_FOLDERS = re.compile(r"^\S*/(?=[^\s/])")

_Entry = tuple[Gpu, Process]
_COLUMNS: dict[str, Callable[[Process], str]] = {
    "PID": lambda process: str(process.pid),
    "USER": lambda process: words(process.user)[:_LONGEST_USER],
    "GPU MEM": lambda process: memory(process.gpu_memory_bytes),
    "CPU": lambda process: percent(process.cpu_utilization).rjust(4),
    "RAM": lambda process: memory(process.host_memory_bytes),
    "TIME": lambda process: UNKNOWN if process.elapsed_s is None else text.clock_time(process.elapsed_s),
}
_BRIEF_COLUMNS = ("PID", "CPU", "RAM")


def lines_wanted(snapshot: Snapshot) -> int:
    return 1 + sum(len(gpu.processes) for gpu in snapshot.gpus)


def process_table(snapshot: Snapshot, width: int, height: int) -> list[Line]:
    entries = [(gpu, process) for gpu in snapshot.gpus for process in gpu.processes]
    if not entries:
        is_known = any(gpu.status.pids is not None for gpu in snapshot.gpus)
        return [[Span("The driver lists no process", FAINT)]] if is_known and height > 0 else []
    if height < 2:
        return []
    halves = 2 if len(entries) >= height and width >= 2 * _NARROWEST_HALF else 1
    room = halves * (height - 1)
    hidden = len(entries) - room + 1 if len(entries) > room else 0
    if hidden:
        kept = sorted(range(len(entries)), key=lambda position: _urgency(entries[position]))[: room - 1]
        entries = [entries[position] for position in sorted(kept)]
    each_width = (width - len(GAP)) // 2 if halves == 2 else width
    heading, *rows = _rows(snapshot.kind, entries, is_brief=each_width < 70)
    if hidden:
        rows.append([Span(f"  … and {hidden} more; press p", FAINT)])
    depth = math.ceil(len(rows) / halves)
    parts = [[heading, *rows[start : start + depth], []] for start in range(0, len(rows), depth)]
    return [text.joined(text.fit(part[line], each_width) for part in parts) for line in range(depth + 1)]


def _urgency(entry: _Entry) -> tuple[bool, float, float]:
    gpu, process = entry
    return not gpu.straggler, -(process.gpu_memory_bytes or 0), -(process.cpu_utilization or 0)


def _rows(kind: str, entries: Sequence[_Entry], *, is_brief: bool) -> list[Line]:
    columns = [[kind, *(str(gpu.index) for gpu, _ in entries)]]
    for heading in _BRIEF_COLUMNS if is_brief else _COLUMNS:
        cells = [_COLUMNS[heading](process) for _, process in entries]
        if {cell.strip() for cell in cells} != {UNKNOWN}:
            columns.append([heading, *cells])
    widths = [max(map(text.cell_len, column)) for column in columns]
    commands = ["COMMAND", *(_command(process, is_brief=is_brief) for _, process in entries)]
    styles = [FAINT, *(ALARM if gpu.straggler else "" for gpu, _ in entries)]
    gap = " " if is_brief else GAP
    rows = []
    for style, command, (index, *cells) in zip(styles, commands, zip(*columns, strict=True), strict=True):
        figures = (" " * (width - text.cell_len(cell)) + cell for cell, width in zip(cells, widths[1:], strict=True))
        rows.append([Span(index.rjust(widths[0]), style or STRONG), Span(gap.join(["", *figures, command]), style)])
    return rows


def _command(process: Process, *, is_brief: bool) -> str:
    """Without what would push the script's name out of sight."""
    command = _FOLDERS.sub("", process.command or "")
    return words(_FOLDERS.sub("", _INTERPRETER.sub("", command)) if is_brief else command)
