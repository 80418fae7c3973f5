"""Gathers snapshots on a task of its own, so that a blocked terminal loses no energy."""

from __future__ import annotations

import dataclasses
import math
import socket
from collections.abc import Callable
from pathlib import Path

from .._messages import CommandError
from .._meter.clock import Clock
from . import stragglers
from .devices import Devices
from .follower import Follower
from .history import History
from .host import HostReader
from .snapshot import Gpu, Process, Snapshot, mean, share

_GRAPHED_S, _SUSTAINED_S = 600, 10
_LONGEST_TICK_S, _FIRST_TICK_S = 1.0, 0.2
_FIRST_S = 1.6  # for a second of energy, which trails the readings
_POWER_WAIT_S = 3.0  # a sensor with only a counter takes two reads of it
_DRIVER_WAIT_S = 8.0  # without persistence mode, a driver wakes each GPU in turn


class Watch:
    """`deliver` gets a snapshot at each interval, or the error that ends the watch."""

    def __init__(
        self,
        devices: Devices,
        run_file: Path | None,
        interval_s: float,
        clock: Clock,
        deliver: Callable[[Snapshot | CommandError], None],
    ) -> None:
        self.latest: Snapshot | None = None
        self._devices = devices
        self._clock = clock
        self._deliver = deliver
        self._interval_s = interval_s
        self._tick_s = interval_s / math.ceil(interval_s / _LONGEST_TICK_S)
        self._began = clock.now()
        self._due: float | None = None
        self._hostname = socket.gethostname()
        self._host = HostReader(clock)
        self._follower = run_file and Follower(run_file, clock)
        self._history = History[str | int](_GRAPHED_S)
        self._utilization = History[int](_SUSTAINED_S)
        self._peak_w = 0.0
        clock.repeat("monitor", self._tick)

    def _tick(self) -> float | None:
        now = self._clock.now()
        try:
            has_looked = self._devices.find()
            if has_looked and self._devices.is_absent and not self._follower:
                raise CommandError(self._devices.problem)
        except CommandError as error:
            self._deliver(error)
            return None
        if not has_looked and not self.latest:
            return _FIRST_TICK_S / 10
        self.latest = snapshot = self._snapshot(now)
        if not snapshot.is_ready:
            self._deliver(snapshot)
            return _FIRST_TICK_S
        if (due := self._due or now) < now + self._tick_s / 2:
            due = max(due, now - self._tick_s / 2) + self._interval_s
            self._deliver(snapshot)
        self._due = due
        return (due - self._clock.now()) % self._tick_s

    def _is_ready(self, gpus: list[Gpu], now: float) -> bool:
        if self._due or now > self._began + _DRIVER_WAIT_S:
            return True
        if self._follower and not self._follower.has_read:
            return False
        has_power = all(gpu.power_w or gpu.problem or gpu.kind == "TPU" for gpu in gpus)
        return self._devices.is_absent or now >= self._devices.began + (_FIRST_S if has_power else _POWER_WAIT_S)

    def _snapshot(self, now: float) -> Snapshot:
        gpus = self._with_processes(self._devices.read())
        run = self._follower.run if self._follower else None
        keys = run.gpu_keys if run and run.state == "running" else frozenset()
        in_run = {gpu.index for gpu in gpus if gpu.identity and keys & {gpu.identity.uuid, self._place(gpu)}}
        self._utilization.add(now, {gpu.index: gpu.status.utilization for gpu in gpus})
        is_ready = self._is_ready(gpus, now)
        snapshot = Snapshot(
            time=self._clock.time_ns() / 1e9,
            hostname=self._hostname,
            elapsed_s=max(0.0, self._devices.energy_until - self._devices.began),
            gpus=stragglers.compare(gpus, self._utilization.series(), in_run) if is_ready else gpus,
            host=self._host.host,
            run=run,
            problem=self._devices.problem,
            is_ready=is_ready,
        )
        if is_ready:  # before that, power is of a shorter time and so peaks higher
            self._peak_w = max(self._peak_w, snapshot.power_w or 0.0)
        self._history.add(now - self._began, _graphed(snapshot))
        history, second = self._history.series(), self._history.second
        return dataclasses.replace(snapshot, peak_power_w=self._peak_w or None, history=history, second=second)

    def _place(self, gpu: Gpu) -> str:
        return f"{self._hostname}/{gpu.index}"

    def _with_processes(self, gpus: list[Gpu]) -> list[Gpu]:
        pids = [{*(gpu.status.pids or ()), *gpu.details.process_memory_bytes} for gpu in gpus]
        self._host.pids = frozenset().union(*pids)
        known = self._host.processes

        def on(gpu: Gpu, pid: int) -> Process:
            return known.get(pid, Process(pid))._replace(gpu_memory_bytes=gpu.details.process_memory_bytes.get(pid))

        return [
            dataclasses.replace(gpu, processes=[on(gpu, pid) for pid in sorted(its_pids)]) if its_pids else gpu
            for gpu, its_pids in zip(gpus, pids, strict=True)
        ]


def _graphed(snapshot: Snapshot) -> dict[str | int, float | None]:
    gpus, host = snapshot.gpus, snapshot.host
    return {
        "power": snapshot.power_w,
        "limit": snapshot.power_limit_w,
        "utilization": snapshot.utilization,
        "tensor": mean(gpu.status.tensor_utilization for gpu in gpus),
        "memory": share(snapshot.memory_used_bytes, snapshot.memory_total_bytes),
        "cpu": host.cpu_utilization,
        "ram": share(host.memory_used_bytes, host.memory_total_bytes),
        "step": snapshot.run.energy_per_step_j if snapshot.run and snapshot.run.state == "running" else None,
        **{gpu.index: gpu.status.utilization if gpu.kind == "TPU" else gpu.power_w for gpu in gpus},
    }
