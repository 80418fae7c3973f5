"""A sensor answers any thread while its settling task is at work."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from opentelemetry_instrumentation_matcha._devices.simulated import SimulatedDevice
from opentelemetry_instrumentation_matcha._energy.schedule import Schedule
from opentelemetry_instrumentation_matcha._meter.manual_clock import ManualClock
from opentelemetry_instrumentation_matcha._meter.sensor import RunningTotal, Sensor

STUCK_S = 30  # ends a test that would otherwise hang


class BlockingSchedule(Schedule):
    """Stops any fit midway, when it asks what the job was doing."""

    def __init__(self):
        super().__init__()
        self.is_fitting, self.may_finish = threading.Event(), threading.Event()

    def segments(self, start, end):
        self.is_fitting.set()
        self.may_finish.wait()
        return super().segments(start, end)


@pytest.mark.parametrize("reads_counter", [True, False])
def test_an_estimate_does_not_wait_for_a_fit(reads_counter):
    clock, schedule = ManualClock(), BlockingSchedule()
    began = clock.now()

    def joules_at(time):
        """300 W, and 500 W from the sixth second."""
        return 300 * time + 200 * max(0, time - began - 6)

    offset_s = clock.time_ns() / 1e9 - began
    device = SimulatedDevice(0, lambda unix: joules_at(unix - offset_s), lambda: clock.time_ns() / 1e9)
    sensor = Sensor(device, device.identify(), clock, reads_counter=reads_counter)
    total = RunningTotal(sensor, began)
    sensor.join(schedule, {})
    sensor.sampler.start("gpu0")
    clock.sleep(6)

    def ask():
        sensor.take_readings()
        energy = total.over(began, began + 8, estimated=True)
        return energy, sensor.error_j(energy, began, began + 8), sensor.mean_power_w(began + 6.5, began + 7)

    with ThreadPoolExecutor(2) as threads:
        try:
            settling = threads.submit(sensor.settle, clock.now())
            assert schedule.is_fitting.wait(STUCK_S)
            clock.sleep(2)  # these readings arrive during the fit
            energy, error_j, watts = threads.submit(ask).result(STUCK_S)
            assert not settling.done()
        finally:
            schedule.may_finish.set()
    settling.result()
    assert (energy.joules, energy.known_s, watts) == pytest.approx((2800, 8, 500), rel=0.005)
    assert 0 < error_j < 100

    clock.sleep(1)
    sensor.settle_all()
    assert sensor.energy(began, began + 8).joules == pytest.approx(2800, rel=0.005)
