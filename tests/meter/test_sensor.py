"""Sensors are asked, and stopped, while another thread or a signal handler is at work on them."""

import os
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

from opentelemetry_instrumentation_matcha._devices.simulated import SimulatedBackend, SimulatedDevice
from opentelemetry_instrumentation_matcha._energy.schedule import Schedule
from opentelemetry_instrumentation_matcha._job.gpus import Claims
from opentelemetry_instrumentation_matcha._job.process import JobProcess, Role, random_id
from opentelemetry_instrumentation_matcha._meter.devices import JobDevices
from opentelemetry_instrumentation_matcha._meter.manual_clock import ManualClock
from opentelemetry_instrumentation_matcha._meter.sensor import RunningTotal, Sensor

STUCK_S = 30  # ends a test that would otherwise hang


def steady_device(clock):
    return SimulatedDevice(0, lambda unix: 300 * (unix - 1.7e9), lambda: clock.time_ns() / 1e9)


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


class InterruptedQueue(deque):
    """Calls a handler after the first reading is taken from it, as a signal can."""

    def __init__(self, handler):
        super().__init__()
        self._handlers = [handler]

    def popleft(self):
        reading = super().popleft()
        while self._handlers:
            self._handlers.pop()()
        return reading


@pytest.mark.parametrize("asker", ["the handler", "a thread that it waits for"])
def test_asking_during_a_signal_handler_neither_hangs_nor_disturbs_the_readings(asker):
    clock, answers = ManualClock(), []
    began, device = clock.now(), steady_device(clock)
    sensor = Sensor(device, device.identify(), clock, reads_counter=True)

    def ask():
        answers.append(sensor.take_readings())

    def ask_on_a_thread():
        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(STUCK_S)

    sensor.sampler.power_readings = InterruptedQueue(ask if asker == "the handler" else ask_on_a_thread)
    sensor.sampler.start("gpu0")
    clock.sleep(2)
    ask()
    assert answers == [False, True]
    assert sensor.estimate(began, began + 2).joules == pytest.approx(600, rel=0.005)


def test_stopping_in_the_middle_of_a_selection_leaves_nothing_sampled_or_claimed():
    clock = ManualClock()
    backends, process = [SimulatedBackend([steady_device(clock)])], JobProcess(random_id(), Role.OWNER, os.getpid())

    def visible(found, environ):
        devices.stop()
        return list(found)

    backends[0].visible = visible
    devices = JobDevices(process, lambda: backends, clock)
    devices.start()
    clock.sleep(5)
    (sensor,) = devices.selection.sampled
    assert sensor.sampler.readings == 0
    claims = Claims(f"{clock.world} {process.run_id}")
    assert claims.take(sensor.identity.uuid) is not False
    claims.release_all()
