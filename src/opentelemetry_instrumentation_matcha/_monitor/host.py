"""Reads the host's CPU and memory, and describes the processes on its devices. Without psutil it knows only ids."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from .._meter.clock import Clock
from .._records.redact import redact_command
from .snapshot import Gpu, Host, Process

try:
    import psutil
except ImportError:
    HAS_PSUTIL = False
else:
    HAS_PSUTIL = True

_T = TypeVar("_T")

_INTERVAL_S = 1.0  # the graphs have a value for each second
_SECOND_READING_S = 0.3  # a CPU's use takes two readings, so the second follows soon
_LONGEST_COMMAND = 500  # more than a terminal's line holds
_COMMAND_LIFE_S = 30.0  # a process can change its title, but that is rare and costly to read


class HostReader:
    """Keeps `host` and the processes' descriptions up to date.

    Processes have a task of their own, since reading the command of one that is stuck in a driver can hang.
    """

    def __init__(self, clock: Clock) -> None:
        self.host = Host()
        self._wanted_pids: frozenset[int] = frozenset()
        self._readers: dict[int, _ProcessReader] = {}
        self._processes: Mapping[int, Process] = {}
        if HAS_PSUTIL:
            clock.repeat("host", self._read_host)
            clock.repeat("processes", self._read_processes)

    def with_processes(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """Fill in each device's processes as far as they are known, and have them read from now on."""
        described = [dataclasses.replace(gpu, processes=self._processes_on(gpu)) for gpu in gpus]
        self._wanted_pids = frozenset(process.pid for gpu in described for process in gpu.processes)
        return described

    def _processes_on(self, gpu: Gpu) -> list[Process]:
        memory = gpu.details.process_memory_bytes
        pids = sorted({*(gpu.status.pids or ()), *memory})
        return [self._processes.get(pid, Process(pid))._replace(gpu_memory_bytes=memory.get(pid)) for pid in pids]

    def _read_host(self) -> float:
        is_first = self.host.memory_total_bytes is None
        percent, memory = psutil.cpu_percent(), psutil.virtual_memory()
        self.host = Host(
            cpu_count=os.cpu_count(),
            cpu_utilization=None if is_first else percent / 100,
            load_average=_optional(lambda: psutil.getloadavg()[0]),
            memory_used_bytes=memory.total - memory.available,
            memory_total_bytes=memory.total,
        )
        return _SECOND_READING_S if is_first else _INTERVAL_S

    def _read_processes(self) -> float:
        pids, known = self._wanted_pids, self._readers
        self._readers = {pid: known.get(pid) or _ProcessReader(pid) for pid in pids}
        self._processes = {pid: reader.read() for pid, reader in self._readers.items()}
        return 2 * _INTERVAL_S if pids and pids <= known.keys() else _SECOND_READING_S


class _ProcessReader:
    """Reads one process again and again, which psutil needs for its use of the CPU."""

    def __init__(self, pid: int) -> None:
        self._process = _optional(lambda: psutil.Process(pid))
        self._named = Process(pid)
        self._named_at = -math.inf

    def read(self) -> Process:
        """Describe the process as far as we may see it."""
        if not (process := self._process):  # it has ended, or is outside our container
            return self._named
        now, is_first = time.time(), self._named_at < 0
        with process.oneshot():
            if now - self._named_at > _COMMAND_LIFE_S:
                self._named = Process(process.pid, _optional(process.username), _command(process))
                self._named_at = now
            percent = _optional(process.cpu_percent)
            return self._named._replace(
                cpu_utilization=None if is_first or percent is None else percent / 100,
                host_memory_bytes=_optional(lambda: process.memory_info().rss) or None,
                elapsed_s=_optional(lambda: max(0.0, now - process.create_time())),
            )


def _command(process: psutil.Process) -> str | None:
    """Return the command line without its secrets, since screens get shared."""
    arguments = redact_command(_optional(process.cmdline) or [], os.environ)
    return " ".join(arguments).strip()[:_LONGEST_COMMAND] or _optional(process.name)


def _optional(read: Callable[[], _T]) -> _T | None:
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        return read()
    return None
