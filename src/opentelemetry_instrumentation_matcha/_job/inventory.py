"""The host's devices across all vendors, and which of them a process can see."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._devices import HOST_BACKEND, Backend, Identity, find_by_uuid
from .._meter.clock import Clock
from .._meter.discovery import Discovery
from .._meter.sensor import Sensor
from .framework import TorchView


class Found(NamedTuple):
    """None stands for a device that has not yet answered, and keeps its place."""

    accelerators: list[Sensor | None]
    visible: list[Sensor | None]
    by_ordinal: list[Sensor | None]  # those of the one vendor that the framework computes on
    host: list[Sensor]  # CPU packages and DRAM


class Inventory:
    def __init__(self, backends: Sequence[Backend], clock: Clock, torch: TorchView, *, reads_counter: bool) -> None:
        self._torch = torch
        self._discoveries: list[Discovery] = []
        for backend in backends:
            # On the caller's thread: a fork during an import on ours would leave that module locked in the child.
            backend.load()
            self._discoveries.append(Discovery(backend, self._discoveries.copy(), clock, reads_counter=reads_counter))

    @property
    def problems(self) -> str:
        return "; ".join(str(d.problem) for d in self._discoveries if d.problem) or "the driver does not answer"

    def visibility(self) -> dict[str, str]:
        names = (name for discovery in self._discoveries for name in discovery.backend.visibility_variables)
        return {name: value for name in names if (value := os.getenv(name)) is not None}

    def look(self, visibility: Mapping[str, str]) -> Found | None:
        """None while it is worth waiting for more."""
        found, by_vendor = Found([], [], [], []), {}
        for discovery in self._discoveries:
            if (sensors := discovery.sensors()) is None:
                return None
            if discovery.backend.name == HOST_BACKEND:
                found.host.extend(filter(None, sensors) if all(sensors) else ())  # some would pass for all
            elif sensors:
                found.accelerators.extend(sensors)
                found.visible.extend(visible := self._visible(discovery, sensors, visibility))
                by_vendor[discovery.backend.name] = visible
        candidates = [by_vendor.get(self._torch.vendor_backend() or "", []), *by_vendor.values()]
        found.by_ordinal.extend(next(filter(any, candidates), []))
        return found

    def stop(self) -> None:
        for discovery in self._discoveries:
            discovery.stop()

    def _visible(
        self, discovery: Discovery, sensors: list[Sensor | None], visibility: Mapping[str, str]
    ) -> list[Sensor | None]:
        """Once torch has asked CUDA, there is no need to infer it."""
        if not discovery.is_open:
            return [None]
        by_identity = {discovery.native[sensor]: sensor for sensor in sensors if sensor}
        known = list(by_identity)
        visible: list[Identity | None] = [
            find_by_uuid(f"GPU-{uuid}", known) or find_by_uuid(f"MIG-{uuid}", known)
            for uuid in self._torch.device_uuids()
        ]
        if not (visible and all(visible)):
            visible = discovery.backend.visible([discovery.native[s] if s else None for s in sensors], visibility)
        return [by_identity[gpu] if gpu else None for gpu in visible]
