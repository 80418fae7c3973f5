"""The host's devices, read by the meter's own samplers. Nothing is claimed, and no method here calls a driver."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from .._devices import HOST_BACKEND, Backend, Details, LostError, UnsupportedError, find_by_uuid
from .._devices.base import or_none
from .._energy import BRIDGE_S
from .._energy.tariff import Tariff
from .._messages import CommandError
from .._meter.clock import Clock
from .._meter.discovery import INDICES_PER_VENDOR, Discovery
from .._meter.reports import Books, Health
from .._meter.roster import Selection
from .._meter.sensor import Sensor
from .snapshot import Gpu, Problem

_POLLING_CPU_SHARE = 0.008
_STATUS_INTERVAL_S, _STATUS_LIFE_S = 1.0, 6.0
_DETAILS_INTERVAL_S = 5.0  # asking for its HLO ops can be expensive for a TPU's job
# On some cards each read of the counter erases 10 ms of energy for every reader. Once a few reads have given the
# power readings their scale, one in eight seconds keeps it.
_CALIBRATION_S, _SPARING_INTERVAL_S = 3.0, (7.5, 8.5)
_HISTORY_S = 30.0


class Devices:
    def __init__(
        self, backends: Sequence[Backend], wanted: Sequence[int | str] | None, interval_s: float, clock: Clock
    ) -> None:
        self.began = math.inf
        """When the first device answered."""
        self.energy_until = -math.inf
        self._wanted = wanted
        self._interval_s = interval_s
        self._clock = clock
        self._watched: dict[Sensor, _Watched] = {}
        self._unanswered: list[int] = []
        self._discoveries: list[Discovery] = []
        for backend in backends:
            if backend.name != HOST_BACKEND:
                backend.load()
                self._discoveries.append(Discovery(backend, self._discoveries.copy(), clock, reads_counter=True))

    @property
    def is_absent(self) -> bool:
        """Whether every driver has said that it has no device."""
        return all(discovery.sensors() == [] for discovery in self._discoveries)

    @property
    def problem(self) -> str | None:
        """Why there is no device, or why one of a vendor's is missing."""
        if self._watched:
            return next((f"a device is left out: {d.problem}" for d in self._discoveries if _left_out(d)), None)
        reasons = "; ".join(str(discovery.problem) for discovery in self._discoveries if discovery.problem)
        return f"no GPU was found ({reasons or 'the driver does not answer'}); `matcha doctor` says more"

    def find(self) -> bool:
        """Start on the devices that have answered. False while it is worth waiting for more."""
        by_vendor = [discovery.sensors() for discovery in self._discoveries]
        if None in by_vendor:
            return False
        sensors, self._unanswered = [], []
        for number, (discovery, found) in enumerate(
            pair for pair in zip(self._discoveries, by_vendor, strict=True) if pair[1]
        ):
            taken = {sensor.identity.index for sensor in found or () if sensor}
            for index, sensor in enumerate(found or (), number * INDICES_PER_VENDOR):
                if sensor:
                    sensors.append(sensor)
                elif discovery.is_open and index not in taken and (self._wanted is None or index in self._wanted):
                    self._unanswered.append(index)
        chosen = self._choose(sensors, are_all=all(all(found or ()) for found in by_vendor))
        now = self._clock.now()
        for sensor in chosen:
            sensor.sampler.power.cpu_share = _POLLING_CPU_SHARE / len(chosen)
            if sensor not in self._watched:
                self.began = min(self.began, now)
                self._watched[sensor] = _Watched(sensor, self._interval_s, self._clock, is_late=now > self.began)
        return True

    def read(self) -> list[Gpu]:
        now = self._clock.now()
        gpus = [watched.read(now) for watched in self._watched.values()]
        self.energy_until = max((watched.energy_until for watched in self._watched.values()), default=-math.inf)
        gpus += [Gpu(index, problem="no answer", incomplete=True) for index in self._unanswered]
        return sorted(gpus, key=lambda gpu: gpu.index)

    def _choose(self, sensors: list[Sensor], *, are_all: bool) -> list[Sensor]:
        if self._wanted is None or not sensors:
            return sensors
        by_index = {sensor.identity.index: sensor.identity for sensor in sensors}
        named = {
            name: by_index.get(name) if isinstance(name, int) else find_by_uuid(name, list(by_index.values()))
            for name in self._wanted
        }
        if are_all and (missing := [name for name, identity in named.items() if not identity]) and not self._watched:
            raise CommandError(
                f"--gpus names {missing[0]}, which is not exactly one GPU of this host; "
                f"its GPUs are {', '.join(map(str, by_index))}"
            )
        return [sensor for sensor in sensors if sensor.identity in named.values()]


def _left_out(discovery: Discovery) -> bool:
    """Only a device that is lost or forbidden gives up its place, and with it the chance to clear the problem."""
    found = discovery.sensors()
    return bool(found and all(found) and isinstance(discovery.problem, LostError | UnsupportedError))


class _Watched:
    def __init__(self, sensor: Sensor, interval_s: float, clock: Clock, *, is_late: bool) -> None:
        self.energy_until = self._began = clock.now()
        self._sensor = sensor
        self._books = Books(self._began, Tariff(None, None, None))
        self._selection = Selection(reported=((sensor, self._began),))
        self._has_gap = is_late
        self._details = Details()
        sensor.sampler.power.interval_s = interval_s
        sensor.sampler.status_interval_s = _STATUS_INTERVAL_S
        sensor.sampler.start(f"{sensor.identity.kind}{sensor.identity.index}")
        if hasattr(sensor.device, "read_details"):
            clock.repeat(f"details{sensor.identity.index}", self._read_details)

    def read(self, now: float) -> Gpu:
        sensor, sampler = self._sensor, self._sensor.sampler
        if now - self._began > _CALIBRATION_S and sampler.power.supported and not sensor.device.counter_interval_s:
            sampler.counter_interval_s = _SPARING_INTERVAL_S
        sensor.take_readings()
        sensor.timeline.settle(now)
        self._books.update(self._selection, now)
        sensor.timeline.forget(now - _HISTORY_S)
        (report,) = self._books.reports
        self.energy_until = report.energy_until
        if sampler.supported:
            is_silent = sensor.is_silent(now, BRIDGE_S) or report.health is Health.FAILED
        else:
            is_silent = now - max(sampler.status_at, self._began) > _STATUS_LIFE_S
        problem: Problem | None = "lost" if sensor.is_lost() else "no answer" if is_silent else None
        self._has_gap |= bool(problem) and sampler.supported
        gpu = Gpu(
            sensor.identity.index,
            sensor.identity,
            problem,
            energy_j=report.energy_j,
            energy_source=report.energy_source if report.energy_j else None,
            incomplete=self._has_gap,
        )
        if problem:
            return gpu
        return dataclasses.replace(
            gpu,
            power_w=report.power_w,
            sustained_power_w=report.sustained_power_w,
            status=report.status,
            details=self._details,
        )

    def _read_details(self) -> float:
        self._details = or_none(self._sensor.device.read_details) or Details()  # type: ignore[attr-defined]
        return _DETAILS_INTERVAL_S
