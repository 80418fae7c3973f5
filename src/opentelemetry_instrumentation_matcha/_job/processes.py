"""Other processes on this host. Where there is no /proc, only their ids are known."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def birth(pid: int) -> str | None:
    """A mark that tells a living process from a later one with its id, or None if it has ended."""
    if Path("/proc/self/stat").exists():
        fields = _stat(pid)
        return fields[19] if fields and fields[0] != "Z" else None
    if sys.platform != "win32":  # there, any signal kills
        try:
            os.kill(pid, 0)
        except OSError:
            return None
    return ""


def descends_from(pid: int, ancestor: int) -> bool:
    while pid != ancestor and pid > 1 and (fields := _stat(pid)):
        pid = int(fields[1])
    return pid == ancestor


def _stat(pid: int) -> list[str] | None:
    """The fields of /proc/PID/stat that follow the command's name, which may hold anything."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
