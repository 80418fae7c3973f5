"""Sessions as a notebook uses them: one after another, one inside another, and one in several parts."""

import signal
import threading

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._analysis.summary import summarize_runs
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from support.jobs import records_in
from support.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST


def near(value):
    return pytest.approx(value, rel=0.03)


def train(bench, session, steps, watts):
    for _ in range(steps):
        with session.step(session.steps_completed + 1):
            bench.work(1, watts)
            matcha.record(tokens=100)


def test_running_a_cell_again_stops_its_earlier_session(bench, tmp_path, warnings):
    def cell():
        session = matcha.Session(output=tmp_path / "run.jsonl").start()
        train(bench, session, 3, 400)
        session.step_begin()  # and is interrupted
        bench.work(2, 100)
        return session

    with bench.alone():
        first, second, third = cell(), cell(), cell()
        assert [session.is_running for session in (first, second, third)] == [False, False, True]
        third.stop()
        assert shared_runtime.current() is None
    results = [session.stop() for session in (first, second, third)]
    assert [(result.total_energy_j, result.total_steps) for result in results] == [(near(1400), 3)] * 3
    assert [result.incomplete for result in results] == [True, True, False]
    assert [run.total_energy_j for run in summarize_runs([tmp_path / "run.jsonl"], pytest.fail)] == near([1400] * 3)
    assert len(bench.spans("train.run")) == 3
    assert ["an earlier session was still running" in warning for warning in warnings()] == [True]


def test_a_block_neither_stops_a_session_nor_is_stopped(bench, warnings):
    with bench.alone():
        outer = matcha.Session().start()
        bench.work(5, 100)
        with matcha.session() as middle, outer:
            bench.work(5, 200)
            inner = matcha.Session().start()
            bench.work(5, 400)
            inner.stop()
            bench.work(5, 100)
    assert [each.result.total_energy_j for each in (outer, middle, inner)] == near([4000, 3500, 2000])
    assert (bench.run().attributes["matcha.energy_j"], warnings()) == (near(4000), [])


def test_sessions_on_other_gpus_or_threads_run_side_by_side(make_bench, warnings):
    bench = make_bench("buffered", "buffered")
    with bench.alone():
        sessions = [matcha.Session(gpu).start() for gpu in (0, 1)]
        thread = threading.Thread(target=lambda: sessions.append(matcha.Session(1).start()))
        thread.start()
        thread.join()
        bench.host.draw(200, gpu=1)
        bench.work(20, 500)
        assert [session.stop().total_energy_j for session in sessions] == near([10_000, 4000, 4000])
    assert warnings() == []


def test_nested_sessions_each_count_their_own_steps_and_the_run_counts_the_outer(bench):
    with bench.alone(), matcha.session() as epochs:
        for epoch in (1, 2):
            with epochs.step(epoch), matcha.session() as batches:
                train(bench, batches, 4, 300)
    figures = [(r.total_steps, r.energy_per_step_j, r.total_tokens) for r in (epochs.result, batches.result)]
    assert figures == [(2, near(1200), 800), (4, near(300), 400)]
    assert bench.steps() == [(1, "session"), (2, "session")]


@pytest.mark.parametrize("how", ["alone", "running"])
def test_the_parts_of_a_session_add_up_without_the_pauses(bench, tmp_path, how):
    session, results = matcha.Session(output=tmp_path / "run.jsonl", price_per_kwh=360), []
    with getattr(bench, how)():
        for steps, watts in ((10, 500), (30, 200), (10, 400)):
            bench.work(100, 600)
            bench.work(2, watts)
            with session:
                assert session.result is None
                train(bench, session, steps, watts)
            results.append(session.result)
    assert [result.total_energy_j for result in results] == near([5000, 11_000, 15_000])
    result = session.result
    assert (result.total_duration_s, result.avg_power_w, result.peak_power_w, result.cost) == near((50, 300, 500, 1.5))
    assert (result.total_steps, session.steps_completed, session.last_step.step) == (50, 50, 50)
    assert (result.energy_per_step_j, result.total_tokens, result.energy_per_token_j) == (near(300), 5000, near(3))
    assert [(gpu.energy_j, gpu.avg_power_w) for gpu in result.per_gpu] == [near((15_000, 300))]
    assert not result.incomplete

    (run,) = summarize_runs([tmp_path / "run.jsonl"], pytest.fail)
    assert (run.run_id, run.finished, run.total_energy_j) == (result.run_id, True, pytest.approx(result.total_energy_j))
    assert (run.duration_s, run.energy_per_step_j) == near((50, 300))
    assert [start.get("attempt") for start in records_in(tmp_path / "run.jsonl", "session_start")] == [None, 1, 2]
    runs = [span.attributes for span in bench.spans("train.run")]
    assert {each["matcha.run_id"] for each in runs} == {result.run_id}
    if how == "alone":
        assert sum(each["matcha.energy_j"] for each in runs) == pytest.approx(result.total_energy_j)


def test_a_part_with_no_energy_makes_the_total_incomplete(bench):
    session = matcha.Session()
    with bench.alone():
        with session:
            bench.work(10, 500)
            matcha.record(tokens=100)
        bench.gpus[0].error = GPU_IS_LOST
        with session:
            bench.work(10)
            matcha.record(tokens=100)
    result = session.result
    assert (result.total_energy_j, result.avg_power_w, result.incomplete) == (near(5000), near(500), True)
    assert (result.total_tokens, result.energy_source) == (200, "counter")


@pytest.mark.parametrize("how", ["alone", "running"])
def test_ctrl_c_while_it_stops_leaves_its_result(bench, how):
    def interrupt():
        bench.clock.watchers.remove(interrupt)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with getattr(bench, how)():
            session = matcha.Session().start()
            train(bench, session, 10, 300)
            bench.clock.watchers.append(interrupt)
            with pytest.raises(KeyboardInterrupt):
                session.stop()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (session.result.total_energy_j, session.result.total_steps) == (near(3000), 10)
    assert shared_runtime.current() is None


def test_a_warning_is_not_repeated_for_each_session(bench, warnings):
    bench.host.state.init_error = DRIVER_NOT_LOADED
    with bench.alone():
        for _ in range(3):
            with matcha.session():
                matcha.record(loss="high")
    assert len(warnings()) == len(set(warnings())) == 2
