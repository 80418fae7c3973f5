"""Energy per phase and its stated error, against known energy on a manual clock."""

import math
import threading

import pytest

from opentelemetry_instrumentation_matcha._energy.schedule import Activity, Schedule
from support.bench import ENERGY
from support.loads import (
    ERROR,
    FOUR,
    QUICK,
    RARE,
    SLOW,
    STALLS,
    Score,
    outcomes,
    overall,
    run_late_starts,
    run_phases,
    run_session,
    run_shaped,
    scores,
    vary,
)
from support.nvml import BOARDS, GPU_IS_LOST

MILD = [("a", 0.06, 600), ("b", 0.03, 520)]


@pytest.mark.parametrize(
    ("board", "phases", "most_errors"),
    [
        ("buffered", STALLS, {"step": 0.007, "compute": 0.007, "wait": 0.025}),
        ("buffered", FOUR, {"step": 0.008, "load": 0.04, "forward": 0.015, "backward": 0.01, "update": 0.03}),
        ("buffered", [("compute", 0.15, 650), ("wait", 0.015, 130)], {"step": 0.007, "wait": 0.035}),
        ("buffered", MILD, {"a": 0.01, "b": 0.015}),
        ("buffered", SLOW, {"data": 0.02, "forward": 0.01, "update": 0.1}),
        (BOARDS["buffered"]._replace(sample_window_s=0.1), STALLS, {"compute": 0.015, "wait": 0.06}),
        ("lossy", STALLS, {"step": 0.025, "compute": 0.025, "wait": 0.12}),
        ("unbuffered", STALLS, {"step": 0.02, "compute": 0.02, "wait": 0.06}),
        (BOARDS["no-counter"]._replace(update_s=0.0198), STALLS, {"step": 0.02, "wait": 0.05}),
    ],
)
def test_phases_get_their_own_energy_and_an_honest_error(make_bench, warnings, board, phases, most_errors):
    with make_bench(board).running() as bench:
        bench.work(1)
        run_phases(bench, phases, 24)
    found, every = scores(bench), overall(bench)
    assert {name: found[name].error for name, most in most_errors.items() if found[name].error > most} == {}
    assert every.fitted > 0.8
    assert every.covered > 0.87
    assert found["step"].stated < 5 * found["step"].error
    assert found["train.run"].error < 0.008
    assert found["train.run"].covered
    assert warnings() == []


@pytest.mark.parametrize("seed", range(2))
def test_equal_phases_are_not_swapped_by_polls_that_come_early(make_bench, seed):
    with make_bench("no-counter", seed=seed).running() as bench:
        bench.work(1)
        run_phases(bench, [("a", 0.05, 600), ("b", 0.05, 200)], 12)
    assert scores(bench)["b"].error < 0.04
    assert scores(bench)["train.run"].covered


@pytest.mark.parametrize(
    ("board", "step_s"),
    [
        ("buffered", 0.034),
        ("buffered", 0.5),
        ("lossy", 0.094),
        ("lossy", 0.5),
        ("unbuffered", 0.094),
        ("no-counter", 0.094),
        ("averaging", 0.094),
        ("counter-only", 0.5),
    ],
)
def test_a_plain_step_is_integrated_and_its_error_is_neither_narrow_nor_padded(make_bench, board, step_s):
    with make_bench(board).running() as bench:
        bench.work(1)
        run_phases(bench, [("step", step_s, 600)], 24, marked=False)
    step = scores(bench)["step"]
    assert step.fitted == 0
    assert step.covered > 0.87
    assert step.stated < 7 * step.error


@pytest.mark.parametrize("board", ["lossy", "unbuffered"])
def test_a_step_with_no_spans_inside_is_not_aliased(make_bench, board):
    with make_bench(board).running() as bench:
        bench.work(1)
        run_phases(bench, STALLS, 24, marked=False)
    step = scores(bench)["step"]
    assert step.error < 0.035  # plain integration gives over 10%
    assert step.covered > 0.9


def test_the_power_of_one_name_may_change(bench):
    with bench.running():
        for wait_w in (130, 400):
            for _ in range(150):
                bench.span("compute", 0.12 * bench.random.uniform(0.9, 1.1), 650)
                bench.span("wait", 0.04, wait_w)
    waits = outcomes(bench)["wait"]
    assert Score.of(waits[-100:]).error < 0.02
    assert Score.of(waits).covered > 0.9


def test_a_phase_that_the_sensor_seldom_sees_has_an_honest_error(bench):
    with bench.running():
        run_phases(bench, RARE, 60)
    assert scores(bench)["c"].covered > 0.87


@pytest.mark.parametrize(("board", "most_error"), [("buffered", 0.05), ("lossy", 0.15)])
def test_a_wait_is_not_blamed_for_the_shape_of_its_neighbour(make_bench, board, most_error):
    with make_bench(board).running() as bench:
        run_shaped(bench, 150)
    assert scores(bench)["wait"].error < most_error
    assert scores(bench)["wait"].covered > 0.9


def test_a_wait_that_now_and_then_stalls_the_gpu_has_two_powers(make_bench):
    with make_bench("unbuffered").running() as bench:
        for _ in range(200):
            seconds, watts = (0.06, 130) if bench.random.random() < 0.15 else (0.005, 620)
            bench.span("wait", vary(bench, seconds), watts)
            bench.span("compute", vary(bench, 0.1), 650)
    assert scores(bench)["wait"].error < 0.1


def test_a_name_has_another_power_outside_steps(bench):
    with bench.running():
        for number in range(250):
            name, watts = ("step", 650) if number % 50 < 30 else ("evaluate", 350)
            with bench.tracer.start_as_current_span(name):
                bench.span("wait", vary(bench, 0.02), 130)
                bench.span("forward", vary(bench, 0.06), watts)
    assert scores(bench)["wait"].error < 0.03


def test_spans_beside_a_gap_state_a_wide_error(make_bench):
    with make_bench("unbuffered").running() as bench:
        for error, steps in (0, 80), (GPU_IS_LOST, 37), (0, 40):
            bench.gpus[0].error = error
            for _ in range(steps):
                bench.span("wait", vary(bench, 0.04), 130)
                bench.span("compute", vary(bench, 0.12), 650)
    known = [span for span in bench.spans("compute") if ENERGY in span.attributes]
    assert max(abs(bench.error(span)) * span.attributes[ENERGY] / span.attributes[ERROR] for span in known) < 5


def test_a_spike_inside_a_fitted_span_is_still_its_peak(bench):
    with bench.running():
        for step in range(40):
            with bench.tracer.start_as_current_span("compute"):
                bench.work(0.1, 400)
                bench.work(0.04, 690 if step == 30 else 400)
                bench.work(0.1, 400)
            bench.span("wait", 0.04, 100)
    assert bench.spans("compute")[30].attributes["matcha.peak_power_w"] == pytest.approx(690, rel=0.03)


def assert_falls_back(bench, name):
    score = scores(bench)[name]
    assert score.fitted == 0
    assert score.covered > 0.85
    assert score.stated > 0.4


@pytest.mark.parametrize(
    ("board", "phases", "seconds", "jitter"),
    [
        ("lossy", [("compute", 0.06, 400), ("wait", 0.04, 250)], 12, 0.001),  # the sensor averages just one step
        ("buffered", QUICK, 3, 0.1),
        ("averaging", STALLS, 12, 0.1),
        ("counter-only", STALLS, 12, 0.1),
    ],
)
def test_phases_that_the_sensor_cannot_tell_apart_are_integrated(make_bench, board, phases, seconds, jitter):
    with make_bench(board).running() as bench:
        run_phases(bench, phases, seconds, jitter=jitter)
    assert_falls_back(bench, "wait")


def test_spans_that_vary_only_on_the_host_do_not_prove_phases_alike(make_bench):
    """The sensor averages one whole step, and the boundary within it is seen up to 8 ms early."""
    with make_bench("lossy").running() as bench:
        for _ in range(120):
            early_s = bench.random.uniform(0, 0.008)
            bench.span("a", 0.05 - early_s, 330)
            with bench.tracer.start_as_current_span("b"):
                bench.work(early_s)
                bench.work(0.05, 275)
    assert scores(bench)["a"].covered > 0.9


def test_names_that_do_not_repeat_are_integrated(bench):
    with bench.running():
        for number in range(80):
            bench.span(f"compute {number}", 0.12 * bench.random.uniform(0.9, 1.1), 650)
            bench.span(f"wait {number}", 0.04, 130)
    waits = Score.of([found[0] for name, found in outcomes(bench).items() if name.startswith("wait")])
    assert waits.fitted == 0
    assert waits.covered > 0.9
    assert 0.4 < waits.stated < 3 * waits.error


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_spans_that_overlap_across_threads_are_integrated(bench):
    others = []
    with bench.running():
        for _ in range(80):
            with bench.tracer.start_as_current_span("compute"):
                bench.work(0.01, 650)
                on_a_thread(lambda: others.append(bench.tracer.start_span("prefetch")))
                bench.work(0.11 * bench.random.uniform(0.9, 1.1))
            with bench.tracer.start_as_current_span("wait"):
                bench.work(0.035, 130)
                others.pop().end()
                bench.work(0.005)
    assert_falls_back(bench, "wait")


def test_a_long_span_on_another_thread_is_no_overlap(bench):
    others = []
    with bench.running():
        on_a_thread(lambda: others.append(bench.tracer.start_span("serve")))
        run_phases(bench, STALLS, 12)
        others.pop().end()
    assert scores(bench)["wait"].error < 0.03


def test_spans_that_are_reported_afterwards_are_fitted_too(bench):
    with bench.running():
        for _ in range(80):
            times = [bench.clock.time_ns()]
            for _, seconds, watts in STALLS:
                bench.work(seconds * bench.random.uniform(0.9, 1.1), watts)
                times.append(bench.clock.time_ns())
            for (name, _, _), start, end in zip(STALLS, times, times[1:], strict=False):
                bench.tracer.start_span(name, start_time=start).end(end)
    assert scores(bench)["wait"].error < 0.05


@pytest.mark.parametrize("board", ["buffered", "lossy"])
def test_results_state_their_error_both_at_once_and_settled(make_bench, board):
    with make_bench(board).running() as bench:
        session, results = run_session(bench, 150)
    for step_of in (lambda estimate: estimate, lambda estimate: estimate.wait()):
        steps = [(step_of(result), true_j) for result, true_j in results]
        assert sum(abs(step.energy_j - true_j) <= step.energy_error_j for step, true_j in steps) > 0.88 * len(steps)
        assert sorted(step.energy_error_j / true_j for step, true_j in steps)[75] < 0.15
    assert results[-1][0].wait().attribution == "integrated"
    assert session.result.energy_error_j == pytest.approx(bench.run().attributes[ERROR], rel=0.2)


def test_an_error_that_a_whole_run_shares_is_stated(make_bench):
    with make_bench("lossy", seed=16).running() as bench:
        bench.work(1)
        run_phases(bench, [("compute", 0.12, 429), ("wait", 0.04, 85.8)], 24)
    assert scores(bench)["wait"].covered > 0.9


def test_the_schedule_is_bounded_whatever_the_job_does():
    schedule = Schedule()
    for number in range(16_000):
        now = number / 700
        schedule.note(Activity(f"span {number}", 1, is_step=False), now, math.inf if number % 50 == 0 else now + 0.001)
        if number % 250 == 0:
            schedule.advance(now)
    assert len(schedule.segments(-math.inf, math.inf)) <= 10_000
    assert len(schedule._open) + len(schedule._ended) <= 5256


@pytest.mark.parametrize(("between_s", "starting_s"), [(0.002, 0.0015), (0.004, 0.005)])
def test_the_error_covers_work_that_starts_a_little_after_its_span(bench, between_s, starting_s):
    with bench.running():
        run_late_starts(bench, 200, between_s, starting_s)
    assert scores(bench)["step"].fitted > 0.5
    assert scores(bench)["step"].covered > 0.92


def test_each_gpu_has_its_own_powers_whether_or_not_it_is_like_the_others(make_bench):
    bench = make_bench(*["buffered"] * 4)
    powers = {"compute": (650, 620, 150, 600), "wait": (130, 140, 600, 250)}
    with bench.running():
        for _ in range(80):
            with bench.tracer.start_as_current_span("step"):
                for name, seconds, _ in STALLS:
                    for gpu, watts in enumerate(powers[name]):
                        bench.host.draw(watts * bench.random.gauss(1, 0.02), gpu)
                    bench.span(name, seconds * bench.random.uniform(0.9, 1.1))
    for gpu in range(4):
        errors = [
            span.attributes["matcha.gpu.energy_j"][gpu] / bench.host.true_j(span.start_time, span.end_time, gpu) - 1
            for span in bench.spans("wait")
        ]
        assert sum(map(abs, errors)) / len(errors) < 0.03, gpu
