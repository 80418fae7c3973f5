"""The whole product against known energy, on a manual clock."""

import pytest

from support.bench import ENERGY
from support.nvml import BOARDS


@pytest.mark.parametrize(
    ("board", "step_s", "most_step_error", "most_run_error", "source"),
    [
        ("buffered", 0.010, 0.020, 0.005, "counter"),
        ("buffered", 0.034, 0.010, 0.005, "counter"),
        ("buffered", 1.000, 0.005, 0.005, "counter"),
        ("lossy", 0.094, 0.025, 0.012, "counter"),
        ("unbuffered", 0.094, 0.020, 0.010, "counter"),
        ("averaging", 0.094, 0.040, 0.010, "counter"),
        ("averaging-lossy", 0.094, 0.040, 0.012, "counter"),
        ("no-counter", 0.094, 0.010, 0.010, "polled"),
        ("counter-only", 0.094, 0.090, 0.010, "counter"),
    ],
)
def test_steps_and_run_match_the_truth(make_bench, warnings, board, step_s, most_step_error, most_run_error, source):
    with make_bench(board).running() as bench:
        bench.work(1)
        bench.train(15, step_s)
    assert bench.mean_error(bench.spans("step")) < most_step_error
    assert abs(bench.error(bench.run())) < most_run_error
    assert bench.run().attributes["matcha.energy_source"] == source
    assert "matcha.incomplete" not in bench.run().attributes
    assert warnings() == []


@pytest.mark.parametrize("gain", [0.85, 1.11])
def test_the_counter_sets_the_scale_whatever_the_power_readings_gain(make_bench, gain):
    with make_bench(BOARDS["buffered"]._replace(gain=gain)).running() as bench:
        bench.train(30)
    assert bench.mean_error(bench.spans("step")) < 0.012
    assert abs(bench.error(bench.run())) < 0.004


@pytest.mark.parametrize(("period_s", "seed"), [(0.102, 0), (0.104, 1), (0.2, 2)])
def test_a_sensor_that_aliases_with_the_load_does_not_spoil_the_total(make_bench, warnings, period_s, seed):
    with make_bench("unbuffered", seed=seed).running() as bench:
        for _ in range(round(30 / period_s)):
            bench.work(0.6 * period_s, 400)
            bench.work(0.4 * period_s, 90)
    assert abs(bench.error(bench.run())) < 0.01
    assert warnings() == []


def test_spans_add_up_to_their_parents_and_to_the_run(bench):
    with bench.running(), bench.tracer.start_as_current_span("job"):
        for _ in range(130):
            with bench.tracer.start_as_current_span("step"):
                bench.span("forward", 0.03, 500)
                bench.span("backward", 0.06, 650)
            bench.span("wait", 0.04, 100)

    def total(*names):
        return sum(span.attributes[ENERGY] for name in names for span in bench.spans(name))

    assert bench.spans("wait")[-1].attributes["matcha.attribution"] == "fitted"
    assert total("forward", "backward") == pytest.approx(total("step"), rel=1e-6)
    assert total("step", "wait") == pytest.approx(total("job"), rel=1e-6)
    assert total("job") == pytest.approx(total("train.run"), rel=1e-6)
    assert sum(bench.values("hw.energy").values()) == pytest.approx(total("train.run"), rel=1e-6)


def test_a_span_may_outlast_the_timelines_memory(bench):
    with bench.running(), bench.tracer.start_as_current_span("epoch"):
        bench.work(5, 690)
        bench.work(100, 300)
    (epoch,) = bench.spans("epoch")
    assert abs(bench.error(epoch)) < 0.001
    assert epoch.attributes["matcha.peak_power_w"] == pytest.approx(690, rel=0.04)


@pytest.mark.parametrize("board", ["buffered", "lossy", "averaging-lossy"])
def test_we_barely_disturb_the_counter(make_bench, board):
    with make_bench(board).running() as bench:
        for _ in range(50):
            bench.span("step", 0.4, 400)
            bench.provider.force_flush()
    seconds = (bench.run().end_time - bench.run().start_time) / 1e9
    assert bench.gpus[0].counter_reads / seconds < 0.7
    assert bench.gpus[0].instant_reads == 0


def test_each_device_gets_its_own_method(make_bench):
    with make_bench("buffered", "no-counter").running() as bench:
        bench.host.draw(200, gpu=1)
        bench.train(10)
    run = bench.run()
    truth = [bench.host.true_j(run.start_time, run.end_time, gpu) for gpu in (0, 1)]
    assert run.attributes["matcha.gpu.energy_j"] == pytest.approx(truth, rel=0.01)
    assert run.attributes["matcha.energy_source"] == "polled"


@pytest.mark.parametrize("shift_s", [-3600, -1, 1, 3600])
def test_setting_the_wall_clock_changes_no_figure(bench, shift_s):
    with bench.running():
        bench.work(1, 400)
        for step in range(100):
            with bench.tracer.start_as_current_span("step"):
                bench.work(0.1)
                if step == 50:
                    bench.clock.unix_shift_ns += shift_s * 10**9
                    bench.host.state.unix_offset_s += shift_s
    assert [span.attributes[ENERGY] for span in bench.spans("step")] == pytest.approx([40] * 100, rel=0.03)
