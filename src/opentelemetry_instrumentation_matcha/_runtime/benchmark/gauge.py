"""A benchmark's use of a meter: that of the process's run if it has one, and otherwise one of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator

from ..._devices.backends import choose_backends
from ..._devices.base import Identity, Status
from ..._job.process import JobProcess as Lineage
from ..._job.process import Role, random_id
from ..._meter.clock import SystemClock
from ..._meter.devices import JobDevices as Roster
from ..._meter.devices import Scope
from ..._meter.gpu_clock import Boundaries
from ..._meter.meter import Meter
from ..._meter.sensor import Sensor
from ..._meter.window import Measurement, Window
from ..runtime import Runtime, shared_runtime
from ..settings import read_settings

_READ_INTERVAL_S = 0.25
_SETTLING_WAIT_S = 1.0


class Stretch(Window):
    """A period, and the calls that were made and finished in it."""

    def __init__(self, start: float) -> None:
        super().__init__(start)
        self.calls = 0
        self.measurement: Measurement | None = None

    def settled(self, measurement: Measurement) -> None:
        self.measurement = measurement


class Gauge:
    def __init__(self, meter: Meter, scope: Scope) -> None:
        self.clock = meter.clock
        self._meter = meter
        self._scope = scope

    @property
    def sensors(self) -> tuple[Sensor, ...]:
        selection = self._meter.devices.selection
        return selection.of(self._scope) if selection and not self._meter.closed else ()

    def begin(self, start: float) -> Stretch:
        stretch = Stretch(start)
        stretch.scope = self._scope
        self._meter.open(stretch)
        return stretch

    def end(self, stretch: Stretch) -> None:
        self._meter.close(stretch, self.clock.now())

    def settle(self) -> None:
        self._meter.flush(_SETTLING_WAIT_S)

    def read(self, stretch: Stretch) -> Measurement:
        """The settled figure, or until there is one, an estimate."""
        return stretch.measurement or self._meter.estimate(stretch, stretch.end)

    def ask_for_status(self) -> None:
        self._meter.devices.torch.look_at_thread(self.clock.now())  # a rank's GPU is its thread's current one
        for sensor in self.sensors:
            sensor.sampler.refresh_status()

    def status(self, since: float) -> dict[Identity, Status]:
        return {s.identity: s.sampler.status for s in self.sensors if s.sampler.status and s.sampler.status_at >= since}


@contextlib.contextmanager
def open_gauge(gpus: tuple[int | str, ...] | None) -> Iterator[Gauge]:
    runtime, scope = shared_runtime.current(), Scope(gpus, read_interval_s=_READ_INTERVAL_S)
    with _borrowed_meter(runtime) if runtime else _own_meter(gpus) as meter:
        try:
            meter.add_scope(scope)
            yield Gauge(meter, scope)
        finally:
            meter.remove_scope(scope)


@contextlib.contextmanager
def _borrowed_meter(runtime: Runtime) -> Iterator[Meter]:
    """A second reader would cost some counters energy. The run's steps are paused, since these calls are not steps."""
    with runtime.run.tracker.paused():
        yield runtime.run.meter


@contextlib.contextmanager
def _own_meter(gpus: tuple[int | str, ...] | None) -> Iterator[Meter]:
    """It belongs to no run, so nothing is exported or written."""
    settings, clock = read_settings({}, os.environ), SystemClock()
    settings = dataclasses.replace(settings, gpus=gpus or settings.gpus)
    backends = choose_backends(settings.backend, [gpu for gpu in settings.gpus or () if isinstance(gpu, int)])
    process = Lineage(random_id(), Role.OWNER, os.getpid())
    roster = Roster(process, lambda: backends, clock, gpus=settings.gpus, read_interval_s=settings.read_interval_s)
    meter = Meter(roster, clock, Boundaries(clock), settings.tariff)
    try:
        yield meter
    finally:
        meter.finish()
