"""Spans that come faster than they can be measured. benchmarks/flood.py has real threads and real times."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace import SpanProcessor

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._meter.clock import WallTime
from opentelemetry_instrumentation_matcha._meter.manual_clock import ManualClock
from opentelemetry_instrumentation_matcha._meter.meter import Meter
from opentelemetry_instrumentation_matcha._meter.window import Timing, Window
from opentelemetry_instrumentation_matcha._runtime.providers import Providers
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from support.bench import ENERGY
from support.floods import Flood
from support.jobs import records_in
from support.nvml import DRIVER_NOT_LOADED, NOT_READY

WATTS = 500


def dropped(bench):
    return bench.values("matcha.dropped", by="matcha.reason")


def unmeasured(spans):
    return sum(ENERGY not in span.attributes for span in spans)


def current_run():
    (runtime,) = shared_runtime._users
    return runtime.run


@pytest.fixture
def steady(make_bench):
    def make(gpus=1):
        bench = make_bench(*["buffered"] * gpus)
        for gpu in range(gpus):
            bench.gpus[gpu].edges[0].watts = WATTS
        return bench

    return make


@pytest.mark.parametrize(
    ("name", "per_second", "measuring_s", "gpus"),
    [("step", 2000, 1e-3, 1), ("work", 8000, 5e-4, 1), ("step", 4000, 2e-3, 8)],
)
def test_spans_are_on_time_and_all_that_is_shed_is_counted(
    steady, monkeypatch, warnings, tmp_path, name, per_second, measuring_s, gpus
):
    bench, path = steady(gpus), tmp_path / "run.jsonl"
    flood = Flood(bench, monkeypatch, measuring_s=measuring_s)
    with bench.running(output=path):
        flood.open_spans(name, per_second)
        bench.work(6)
        flood.stop()
        ended_at = bench.clock.now()
    assert bench.clock.now() - ended_at < 1.5  # which leaves as long for the export
    spans = bench.spans(name)
    assert {span.name for span in bench.spans()} == {name, "train.run"}
    assert len(spans) == flood.count(name)
    assert max(flood.delays_s) <= 5
    assert 0 < unmeasured(spans) == dropped(bench)["span_energy"] < len(spans)
    assert abs(bench.error(bench.run(), range(gpus))) < 0.01
    (warning,) = warnings()
    assert "faster than they can be measured" in warning
    if name == "step":
        records = records_in(path, "step")
        timed = bench.points("matcha.train.step.duration")[0].count
        assert sum(record["step_gap"] for record in records) == timed + dropped(bench)["step_timing"] == len(spans)
        assert [record["step"] for record in records] == sorted(record["step"] for record in records)
        assert sum(record["energy_j"] for record in records) == pytest.approx(bench.run().attributes[ENERGY], rel=0.05)


def test_spans_are_measured_early_and_roughly_before_any_is_shed(steady, monkeypatch, warnings):
    bench = steady()
    flood = Flood(bench, monkeypatch, measuring_s=2e-4)
    with bench.running():
        flood.open_spans("step", 2000)
        for watts in (500, 500, 500, 500, 200, 650, 300, 500):
            bench.work(1, watts)
        flood.stop()
    steps, late = bench.spans("step"), slice(-300, None)
    assert (unmeasured(steps), warnings()) == (0, [])
    assert max(flood.delays_s[late]) < 1.5
    assert bench.mean_error(steps[late]) < 0.03
    misses_j = [abs(span.attributes[ENERGY] - bench.host.true_j(span.start_time, span.end_time)) for span in steps]
    assert sum(miss > span.attributes["matcha.energy_error_j"] for miss, span in zip(misses_j, steps, strict=True)) < 9


def test_measuring_is_as_usual_again_after_a_flood(steady, monkeypatch):
    bench = steady()
    flood = Flood(bench, monkeypatch, measuring_s=5e-4)
    with bench.running():
        flood.open_spans("work", 10_000)
        bench.work(2)
        flood.stop()
        bench.work(2)
        bench.train(6, step_s=0.5)
    steps = bench.spans("step")
    assert min(flood.delays_s[-len(steps) - 1 :][:3]) > 1.5  # they waited for the counter
    assert bench.mean_error(steps) < 0.01


def test_steps_keep_their_energy_in_a_flood_of_other_spans(steady, monkeypatch):
    bench = steady()
    flood = Flood(bench, monkeypatch, measuring_s=1e-3)
    with bench.running(), bench.tracer.start_as_current_span("epoch"):
        flood.open_spans("work", 10_000)
        flood.open_spans("step", 40)
        bench.work(6)
        flood.stop()
        bench.work(0.5)
    assert unmeasured(bench.spans("work")) > flood.count("work") / 2
    assert bench.mean_error(bench.spans("step") + bench.spans("epoch")) < 0.035


def test_shed_steps_keep_their_tokens_and_leave_out_the_time_between_them(steady, monkeypatch, tmp_path):
    bench, path = steady(), tmp_path / "run.jsonl"
    flood = Flood(bench, monkeypatch, measuring_s=1e-3)
    with bench.running(output=path):
        flood.open_spans("step", 5000, inside=0.5, each=lambda: matcha.record(tokens=7))
        bench.work(5)
        flood.stop()
    records = records_in(path, "step")
    assert max(record["step_gap"] for record in records) > 10
    assert {record["tokens"] / record["step_gap"] for record in records} == {7}
    assert records_in(path, "session_end")[0]["energy_per_step_j"] == pytest.approx(WATTS * 0.002, rel=0.04)


def test_a_sessions_steps_share_spans_and_add_up(steady, monkeypatch):
    bench = steady()
    flood = Flood(bench, monkeypatch, measuring_s=1e-3)
    with bench.running(), matcha.session() as running:
        numbers = iter(range(10, 10_001, 10))

        def step():
            running.step_end(number := next(numbers))
            if number < 10_000:
                running.step_begin()
                return 0.004
            return None

        running.step_begin()
        bench.work(0.004)
        bench.clock.repeat("job", step)
        bench.work(4.1)
    spans = [span.attributes for span in bench.spans("train.step")]
    assert len(spans) < sum(span["matcha.step_count"] for span in spans) == running.result.total_steps == 1000
    assert sum(span[ENERGY] for span in spans) == pytest.approx(4 * WATTS, rel=0.06)  # hardly calibrated yet
    assert max(flood.delays_s) <= 5


def test_the_run_ends_soon_while_the_job_goes_on_and_later_spans_pass_straight_through(steady, monkeypatch):
    bench = steady()
    flood = Flood(bench, monkeypatch, measuring_s=2e-3)
    with bench.running():
        flood.open_spans("step", 3000)
        late = bench.tracer.start_span("late")
        bench.work(1)  # before the tasks have found out how slow they are
        began, ended = bench.clock.now(), flood.count("step")
        assert current_run().finish()
        assert bench.clock.now() - began < 1.5
        assert len(bench.spans("step")) == flood.count("step") > ended
        late.end()
        assert dict(bench.spans("late")[0].attributes) == {}
        flood.stop()
    before_end = [span for span in bench.spans("step") if span.end_time <= bench.run().end_time]
    assert unmeasured(before_end) == dropped(bench)["span_energy"]


def test_shed_spans_wait_for_room_in_a_batch_processor_but_not_beyond_the_delay(steady, monkeypatch):
    bench, room, without_room = steady(), [0], []

    class Batch(SpanProcessor):
        def on_end(self, span):
            without_room.extend([bench.clock.now()] * (room[0] <= 0))
            room[0] -= 1

    def export():
        room[0] = 100
        return 1.0

    monkeypatch.setattr(Providers, "have_room", lambda self: room[0] > 0)
    bench.provider.add_span_processor(Batch())
    flood, began = Flood(bench, monkeypatch, measuring_s=1e-3), bench.clock.now()
    with bench.running():
        bench.clock.repeat("exporter", export)
        flood.open_spans("work", 6000)
        bench.work(9)
        flood.stop()
    assert min(without_room) > began + 3
    assert max(flood.delays_s) <= 5


def test_a_thread_switch_between_the_two_clocks_does_not_move_a_span():
    """It used to put the end of a brief span before its start, which left it without energy."""

    class Interrupted(ManualClock):
        def time_ns(self):
            self.pause(switches.pop() if switches else 0)
            return super().time_ns()

    switches = []
    clock = Interrupted()
    wall, ended_at, end_ns = WallTime(clock), clock.now(), clock.time_ns()
    switches += [0.005, 0.005]
    assert wall.monotonic(end_ns) == pytest.approx(ended_at, abs=1e-6)


@pytest.mark.parametrize(
    ("start_s", "end_s", "reason"),
    [(-3600, -3599, "outside the time"), (-1, 3600, "outside the time"), (-1, -2, "ended before it began")],
)
def test_a_span_whose_times_cannot_be_measured_is_counted_and_explained(bench, warnings, start_s, end_s, reason):
    with bench.running():
        bench.work(3)
        now = bench.clock.time_ns()
        bench.tracer.start_span("work", start_time=now + start_s * 10**9).end(now + end_s * 10**9)
        bench.work(1)
    (warning,) = warnings()
    assert reason in warning
    assert dropped(bench)["span_energy"] == 1


@pytest.mark.parametrize("trouble", ["short outage", "no driver", "no measurement"])
def test_every_span_without_energy_is_counted_and_warned_of(make_bench, warnings, monkeypatch, trouble):
    bench = make_bench("no-counter")
    if trouble == "no driver":
        bench.host.state.init_error = DRIVER_NOT_LOADED
    elif trouble == "no measurement":
        monkeypatch.setattr(Meter, "_deliver", lambda *arguments: None)
    with bench.running():
        bench.train(1, step_s=0.5)
        bench.gpus[0].error = NOT_READY * (trouble == "short outage")
        bench.train(3, step_s=0.5)
        bench.gpus[0].error = 0
        bench.train(1, step_s=0.5)
    assert 0 < unmeasured(bench.spans("step")) == dropped(bench)["span_energy"]
    assert len(warnings()) == 1


def test_an_estimate_goes_by_the_hosts_clock_while_the_settling_task_has_the_lock(steady):
    bench = steady()
    with bench.running(), ThreadPoolExecutor(1) as threads:
        bench.work(3)
        meter, may_end = current_run().meter, threading.Event()
        window, now = Window(bench.clock.now() - 1, Timing.MARKED), bench.clock.now() - 0.5
        free = meter.estimate(window, now)
        threads.submit(meter._lag_lock.acquire).result()
        releasing = threads.submit(lambda: (may_end.wait(30), meter._lag_lock.release()))
        held = meter.estimate(window, now)
        assert not releasing.done()
        may_end.set()
    assert held.energy_j == free.energy_j == pytest.approx(WATTS / 2, rel=0.03)
    assert held.error_j > 10 * free.error_j
