"""The whole process stops for a while, as when a scheduler suspends it, and no part of the hardware is blamed."""

import math
import os
import signal
import time

import pytest

from opentelemetry_instrumentation_matcha._devices.nvml import NvmlBackend, NvmlDevice
from opentelemetry_instrumentation_matcha._meter.meter import wait_while_progressing
from support.bench import ENERGY
from support.jobs import INSTRUMENT
from support.nvml import IDLE_W, NOT_READY

HOUR_S = 3600


def suspend(bench, seconds):
    bench.host.draw(IDLE_W)
    bench.clock.pause(seconds)


def blamed(warnings):
    return [warning for warning in warnings() if "the process did not run" not in warning]


def suspend_in(monkeypatch, bench, owner, method, seconds):
    """The next call of a method takes that long, and nothing else runs meanwhile."""
    original, left = getattr(owner, method), [seconds]

    def paused(*arguments):
        result = original(*arguments)
        while left:
            suspend(bench, left.pop())
        return result

    monkeypatch.setattr(owner, method, paused)


@pytest.mark.parametrize(("seconds", "after_s"), [(1, 0), (10, 0), (HOUR_S, 6)])
@pytest.mark.parametrize("board", ["buffered", "lossy", "unbuffered", "averaging", "counter-only"])
def test_the_counter_bridges_a_pause(make_bench, warnings, board, seconds, after_s):
    with make_bench(board).running() as bench, bench.tracer.start_as_current_span("epoch"):
        bench.train(5.5, step_s=0.5)
        suspend(bench, seconds)
        bench.work(0)
        assert bench.values("hw.status", by="hw.state")["failed"] == 0
        bench.train(after_s, step_s=0.5)
    assert abs(bench.error(bench.run())) < 0.025
    assert abs(bench.error(*bench.spans("epoch"))) < 0.025
    assert "matcha.incomplete" not in bench.run().attributes
    assert blamed(warnings) == []


@pytest.mark.parametrize("seconds", [1, 10, HOUR_S])
def test_without_a_counter_the_pause_is_unknown_and_is_named(make_bench, warnings, seconds):
    with make_bench("no-counter").running() as bench:
        bench.train(3, step_s=0.5)
        with bench.tracer.start_as_current_span("interrupted"):
            suspend(bench, seconds)
            bench.work(0.2)
        bench.train(3, step_s=0.5)
    run = bench.run()
    known_j = bench.host.true_j(run.start_time, run.end_time) - seconds * IDLE_W
    assert (run.attributes[ENERGY], run.attributes["matcha.incomplete"]) == (pytest.approx(known_j, rel=0.02), True)
    assert ENERGY not in bench.spans("interrupted")[0].attributes
    (warning,) = warnings()
    assert f"the process did not run for {seconds:,} s" in warning


def test_a_short_pause_with_the_same_power_on_both_sides_is_no_gap(make_bench, warnings):
    """As when an import holds the GIL."""
    with make_bench("no-counter").running() as bench:
        bench.work(1)
        bench.clock.pause(2)
        bench.work(1)
    assert bench.values("hw.energy").popitem()[1] == pytest.approx(4 * IDLE_W, rel=0.01)
    assert warnings() == []


@pytest.mark.parametrize("board", ["averaging", "unbuffered"])
def test_pause_after_pause_does_not_discredit_the_counter(make_bench, warnings, board):
    with make_bench(board).running() as bench:
        for _ in range(20):
            bench.work(1, 600)
            suspend(bench, 1.5)
    assert abs(bench.error(bench.run())) < 0.01
    assert warnings() == []


def test_a_job_that_holds_the_gil_again_and_again_keeps_the_sampler_waiting(bench, warnings, monkeypatch):
    """Each call of the driver gives the GIL up, and reading the status takes many."""
    read_status = NvmlDevice.read_status

    def interrupted(device):
        for _ in range(25):
            bench.clock.pause(3)
            bench.clock.sleep(0.2)
        states.append(bench.values("hw.status", by="hw.state")["failed"])
        monkeypatch.setattr(NvmlDevice, "read_status", read_status)
        return read_status(device)

    states = []
    with bench.running():
        bench.train(2, step_s=0.5)
        monkeypatch.setattr(NvmlDevice, "read_status", interrupted)
        bench.train(90, step_s=0.5)
    assert (states, blamed(warnings)) == ([0], [])


def test_a_bounded_wait_ends_though_the_pauses_never_do(bench):
    began = bench.clock.now()
    bench.clock.repeat("other", lambda: 0.001)
    bench.clock.repeat("another thread", lambda: bench.clock.pause(1) or 0.002)
    assert not wait_while_progressing(bench.clock, bool, stall_s=2.5)
    assert bench.clock.now() - began < 30


@pytest.mark.parametrize("method", ["read_energy_j", "read_power_samples", "read_status"])
def test_a_pause_inside_a_call_of_the_driver(bench, warnings, monkeypatch, method):
    with bench.running():
        bench.train(4, step_s=0.5)
        suspend_in(monkeypatch, bench, NvmlDevice, method, HOUR_S)
        bench.work(5)
        bench.train(6, step_s=0.5)
    assert abs(bench.error(bench.run())) < 0.001
    assert "matcha.incomplete" not in bench.run().attributes
    assert blamed(warnings) == []


@pytest.mark.parametrize(("owner", "method"), [(NvmlBackend, "devices"), (NvmlDevice, "identify")])
def test_a_pause_during_start_up(make_bench, warnings, monkeypatch, owner, method):
    bench = make_bench("buffered", "buffered")
    suspend_in(monkeypatch, bench, owner, method, 10)
    with bench.running():
        bench.work(0.1)
        bench.train(3, step_s=0.5)
    assert all(ENERGY in span.attributes for span in bench.spans("step"))
    assert warnings() == []


def test_a_pause_during_the_last_readings(make_bench, warnings, monkeypatch):
    with make_bench("lossy").running() as bench:
        bench.train(4, step_s=0.5)
        suspend_in(monkeypatch, bench, NvmlDevice, "read_energy_j", 10)
    assert abs(bench.error(bench.run())) < 0.025
    assert bench.mean_error(bench.spans("step")) < 0.06
    assert warnings() == []


def test_a_pause_uses_up_none_of_a_bounded_wait(bench):
    began = bench.clock.now()
    bench.clock.repeat("other", lambda: 0.1)
    bench.clock.repeat("scheduler", lambda: bench.clock.pause(10))
    assert wait_while_progressing(bench.clock, lambda: bench.clock.now() > began + 11, stall_s=2.5, timeout_s=2.5)
    assert not wait_while_progressing(bench.clock, bool, stall_s=2.5, timeout_s=math.inf)


@pytest.mark.torch
@pytest.mark.parametrize("at_exit", [False, True])
def test_work_that_the_gpu_did_during_a_pause_keeps_its_times(make_bench, make_cuda, warnings, at_exit):
    bench = make_bench("lossy")  # whose buffer reaches back over the pause
    cuda = make_cuda(bench)
    with bench.running():
        bench.work(3)
        for _ in range(4):
            with bench.tracer.start_as_current_span("step"):
                cuda.launch("step", 1, 600, spread=0)
        if at_exit:
            bench.clock.repeat("scheduler", lambda: bench.clock.pause(10))
        else:
            bench.clock.pause(100)
            bench.work(6)
    seconds = [(span.end_time - span.start_time) / 1e9 for span in bench.spans("step")]
    assert seconds == pytest.approx([1] * 4, abs=0.01)
    assert "matcha.incomplete" not in bench.run().attributes
    assert blamed(warnings) == []


def test_a_sleeping_laptop_moves_only_the_wall_clock(bench, warnings):
    with bench.running():
        bench.train(4, step_s=0.5)
        bench.clock.unix_shift_ns += HOUR_S * 10**9
        bench.host.state.unix_offset_s += HOUR_S
        bench.host.reset_counter()
        bench.train(8, step_s=0.5)
    assert all(450 < span.attributes["matcha.avg_power_w"] < 650 for span in bench.spans())
    assert warnings() == []


def test_a_driver_that_fails_is_still_reported_between_pauses(bench, warnings):
    with bench.running():
        bench.train(3, step_s=0.5)
        bench.gpus[0].error = NOT_READY
        for _ in range(4):
            bench.work(2)
            suspend(bench, 10)
        bench.work(0)
        assert bench.values("hw.status", by="hw.state")["failed"] == 1
    assert any("gives no readings" in warning for warning in warnings())


@pytest.mark.usefixtures("preloaded_sdk")
def test_sigstop_is_not_blamed_on_the_driver(jobs):
    jobs.with_gpus(300)
    source = """
    import os, time
    from opentelemetry_instrumentation_matcha import session

    with session() as running:
        time.sleep(0.5)
        print(os.getpid(), flush=True)
        input()
        time.sleep(0.6)
    print(running.result.total_energy_j / running.result.total_duration_s)
    """
    job = jobs.start(INSTRUMENT, jobs.python, jobs.script(source))
    pid = int(job.stdout.readline())
    os.kill(pid, signal.SIGSTOP)
    time.sleep(6)
    os.kill(pid, signal.SIGCONT)
    job.stdin.write("\n")
    done = jobs.finish(job)
    assert (done.stderr, float(done.stdout)) == ("", pytest.approx(300, rel=0.05))


def test_a_counter_that_is_read_for_power_is_not_taken_to_fall_short(bench, warnings, monkeypatch):
    """As on AMD and Intel cards. The polls on both sides of each pause find the GPU busy, and the counter little."""
    monkeypatch.setattr(NvmlDevice, "counter_interval_s", 0.02)
    bench.gpus[0].update_s = bench.gpus[0].usage_window_s = bench.gpus[0].instant_window_s = 0.001
    with bench.running():
        for _ in range(12):
            bench.work(0.25, 600)
            suspend(bench, 0.65)
            bench.host.draw(600)
            bench.clock.pause(0.05)
        bench.work(3)
    assert abs(bench.error(bench.run())) < 0.02
    assert warnings() == []
