"""Simulates GPUs, for demonstrations and tests. They are used only on request, and their figures say so."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .base import Backend, Device, Identity, PowerReading, Status, UnsupportedError

# A plausible data-centre card, with a buffer of samples like NVML's.
IDLE_W, LIMIT_W = 60.0, 400.0
_SAMPLE_SPACING_S = 0.02
_BUFFERED_SAMPLES = 120
_MEMORY_BYTES = 40 * 2**30


def simulated_uuid(index: int) -> str:
    """Return the UUID of the simulated GPU with an index."""
    return f"GPU-00000000-0000-4000-8000-{index:012}"


def swell(index: int) -> Callable[[float], float]:
    """Return the energy curve of a load that swings between 250 and 350 W.

    It depends on the time alone, so that processes agree.
    """
    return lambda time: 300.0 * time - 50.0 * math.cos(time + index)


class SimulatedDevice(Device):
    """An exact counter and a buffer of power samples, over a given energy curve.

    Args:
        joules_at: The energy used up to a time on `clock`. It may raise DeviceError.
        clock: Unix time in seconds.
        uuid: Its id, if that is not to be the same on every host.
    """

    counter_age_s = 0.0

    def __init__(
        self, index: int, joules_at: Callable[[float], float], clock: Callable[[], float], uuid: str | None = None
    ) -> None:
        self._index = index
        self._uuid = uuid or simulated_uuid(index)
        self._joules_at = joules_at
        self._clock = clock
        self._last_sample = 0

    def identify(self) -> Identity:
        return Identity(self._uuid, self._index, "Simulated GPU", "simulated", SimulatedBackend.name)

    def read_energy_j(self) -> float:
        return self._joules_at(self._clock())

    def read_power(self) -> PowerReading:
        return PowerReading(self._watts_at(self._clock()))

    def read_power_samples(self) -> Sequence[tuple[float, float]]:
        newest = int(self._clock() / _SAMPLE_SPACING_S)
        first = max(self._last_sample, newest - _BUFFERED_SAMPLES) + 1
        times = [number * _SAMPLE_SPACING_S for number in range(first, newest + 1)]
        samples = [(time, self._watts_at(time)) for time in times]
        self._last_sample = newest
        return samples

    def read_status(self) -> Status:
        load = min(1.0, max(0.0, (self._watts_at(self._clock()) - IDLE_W) / (LIMIT_W - IDLE_W)))
        return Status(
            temperature_c=round(35 + 40 * load),
            utilization=round(load, 2),
            memory_used_bytes=_MEMORY_BYTES // 2,
            memory_total_bytes=_MEMORY_BYTES,
            power_limit_w=LIMIT_W,
        )

    def _watts_at(self, time: float) -> float:
        window_s = _SAMPLE_SPACING_S / 2
        return (self._joules_at(time) - self._joules_at(time - window_s)) / window_s


class SimulatedBackend(Backend):
    """A back end that offers the devices that it is given."""

    name = "simulated"

    def __init__(self, devices: Sequence[Device]) -> None:
        self._devices = devices

    def is_present(self) -> bool:
        return True

    def devices(self) -> Sequence[Device]:
        if not self._devices:
            raise UnsupportedError("the simulation has no GPU")
        return self._devices
