"""Reads what Linux's /proc says of other processes on this host."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

_STATE, _PARENT, _START_TIME = 0, 1, 19  # positions in what `_stat` gives; see proc(5)


def lineage(pid: int) -> Iterator[int]:
    """Yield a process's id and then those of its ancestors. Without /proc there is only the first."""
    yield pid
    while pid > 1 and (stat := _stat(pid)):
        yield (pid := int(stat[_PARENT]))


def command_line(pid: int) -> list[str]:
    """Return the words of a process's command line, or none if they cannot be read."""
    return os.fsdecode(_read(pid, "cmdline")).split("\0")[:-1]


def start_time(pid: int) -> str | None:
    """Return when a process started. It is empty where there is no /proc, and None if the process has ended."""
    if Path("/proc/self/stat").exists():
        stat = _stat(pid)
        return stat[_START_TIME] if stat and stat[_STATE] != "Z" else None
    if sys.platform != "win32":  # there, any signal kills
        try:
            os.kill(pid, 0)
        except OSError:
            return None
    return ""


def _stat(pid: int) -> list[str]:
    """Read the fields of /proc/PID/stat that follow the command's name, which may hold anything."""
    return _read(pid, "stat").rpartition(b")")[2].decode().split()


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
