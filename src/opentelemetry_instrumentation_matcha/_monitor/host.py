"""The host's CPU and memory, and the processes on its devices. Without psutil only their ids are known."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from .._meter.clock import Clock
from .._records.redact import redact_command
from .snapshot import Host, Process

try:
    import psutil
except ImportError:
    HAS_PSUTIL = False
else:
    HAS_PSUTIL = True

_T = TypeVar("_T")

_FIRST_INTERVAL_S, _INTERVAL_S = 0.3, 1.0
_LONGEST_COMMAND = 500
_RENAMING_S = 30.0  # a process can change its title


class HostReader:
    """Processes have a task of their own, since reading the command of one that is stuck in a driver can hang."""

    def __init__(self, clock: Clock) -> None:
        self.host = Host()
        self.pids: frozenset[int] = frozenset()
        """Those to describe."""
        self.processes: Mapping[int, Process] = {}
        self._followed: dict[int, _Followed] = {}
        if HAS_PSUTIL:
            clock.repeat("host", self._read_host)
            clock.repeat("processes", self._read_processes)

    def _read_host(self) -> float:
        is_first = self.host.memory_total_bytes is None  # a rate takes two readings
        percent, memory = psutil.cpu_percent(), psutil.virtual_memory()
        self.host = Host(
            cpu_count=os.cpu_count(),
            cpu_utilization=None if is_first else percent / 100,
            load_average=_optional(lambda: psutil.getloadavg()[0]),
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
        )
        return _FIRST_INTERVAL_S if is_first else _INTERVAL_S

    def _read_processes(self) -> float:
        pids, known = self.pids, self._followed
        self._followed = {pid: known.get(pid) or _Followed(pid) for pid in pids}
        self.processes = {pid: followed.read() for pid, followed in self._followed.items()}
        return 2 * _INTERVAL_S if pids and pids <= known.keys() else _FIRST_INTERVAL_S


class _Followed:
    def __init__(self, pid: int) -> None:
        self._process = _optional(lambda: psutil.Process(pid))
        self._named = Process(pid)
        self._named_at = float("-inf")

    def read(self) -> Process:
        if not (process := self._process):  # it has ended, or is outside our container
            return self._named
        now, is_first = time.time(), self._named_at < 0
        with process.oneshot():
            if now - self._named_at > _RENAMING_S:
                self._named = Process(process.pid, _optional(process.username), _command(process))
                self._named_at = now
            percent = _optional(process.cpu_percent)
            return self._named._replace(
                cpu_utilization=None if is_first or percent is None else percent / 100,
                host_memory_bytes=_optional(lambda: process.memory_info().rss) or None,
                elapsed_s=_optional(lambda: max(0.0, now - process.create_time())),
            )


def _command(process: psutil.Process) -> str | None:
    """Without its secrets, since screens get shared."""
    arguments = redact_command(_optional(process.cmdline) or [], os.environ)
    return " ".join(arguments).strip()[:_LONGEST_COMMAND] or _optional(process.name)


def _optional(read: Callable[[], _T]) -> _T | None:
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        return read()
    return None
