"""Sensors and drivers that misbehave. Hung calls need real threads, and are in test_process.py."""

from itertools import pairwise

import pynvml
import pytest

from support.bench import ENERGY
from support.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST, NO_PERMISSION, NOT_READY, uuid


def measured(spans):
    return [span for span in spans if ENERGY in span.attributes]


@pytest.mark.parametrize("after_s", [5.0, 5.7, 6.3])
@pytest.mark.parametrize("fault", ["reset_counter", "freeze_counter"])
def test_a_broken_counter_costs_no_accuracy(bench, fault, after_s):
    totals = []
    with bench.running():
        bench.train(after_s)
        getattr(bench.host, fault)()
        for _ in range(20):
            bench.train(0.5)
            totals.append(bench.values("hw.energy")[uuid(0)])
    assert bench.mean_error(bench.spans("step")) < 0.02
    assert abs(bench.error(bench.run())) < 0.015
    assert all(a < b for a, b in pairwise(totals))


def test_a_frozen_counter_is_named_and_trusted_again_when_it_thaws(bench, warnings):
    with bench.running():
        bench.train(8)
        bench.host.freeze_counter()
        bench.train(8)
        last_frozen = len(bench.spans("step")) - 1
        bench.gpus[0].frozen_j = 0
        bench.train(25)
    sources = [span.attributes["matcha.energy_source"] for span in bench.spans("step")]
    assert (sources[0], sources[last_frozen], sources[-1]) == ("counter", "polled", "counter")
    assert abs(bench.error(bench.run())) < 0.01
    assert any("stopped counting" in warning for warning in warnings())


@pytest.mark.parametrize("hertz", [10, 50])
def test_a_counter_that_another_program_drains_is_not_believed(make_bench, warnings, hertz):
    def other_program():
        pynvml.nvmlDeviceGetTotalEnergyConsumption(pynvml.nvmlDeviceGetHandleByIndex(0))
        return 1 / hertz

    with make_bench("lossy").running() as bench:
        bench.work(0.1, 400)
        bench.clock.repeat("other program", other_program)
        bench.train(60, watts=430)
    assert abs(bench.error(bench.run())) < 0.035  # the power readings' own gain
    assert bench.run().attributes["matcha.energy_source"] == "polled"
    (warning,) = warnings()
    assert "falling short" in warning


@pytest.mark.parametrize("board", ["buffered", "lossy", "unbuffered", "no-counter"])
def test_a_short_outage_loses_no_step(make_bench, board):
    with make_bench(board).running() as bench:
        bench.train(5)
        bench.gpus[0].error = NOT_READY
        bench.train(1)
        bench.gpus[0].error = 0
        bench.train(5)
    assert bench.mean_error(bench.spans("step")) < 0.03
    assert "matcha.incomplete" not in bench.run().attributes
    assert bench.values("matcha.sampler.errors")[uuid(0)] > 0


@pytest.mark.parametrize(("board", "counted"), [("buffered", True), ("unbuffered", True), ("no-counter", False)])
def test_steps_in_a_long_outage_have_no_energy_and_only_a_counter_completes_the_total(make_bench, board, counted):
    with make_bench(board).running() as bench:
        bench.train(6)
        bench.gpus[0].error = NOT_READY
        bench.train(40, watts=300)
        bench.gpus[0].error = 0
        bench.train(8)
    steps = bench.spans("step")
    assert 0.2 < len(measured(steps)) / len(steps) < 0.35
    assert bench.mean_error(measured(steps)) < 0.025
    assert ("matcha.incomplete" not in bench.run().attributes) == counted
    assert abs(bench.error(bench.run())) < 0.01 if counted else bench.error(bench.run()) < -0.5


def test_nothing_is_made_up_after_a_gpu_is_lost(bench, warnings):
    with bench.running():
        bench.train(7)
        lost_at, bench.gpus[0].error = bench.clock.time_ns(), GPU_IS_LOST
        bench.train(10)
        assert bench.values("hw.status", by="hw.state") == {"ok": 0, "degraded": 0, "failed": 1}
        assert bench.points("hw.power") == bench.points("hw.temperature") == []
    assert max(span.end_time for span in measured(bench.spans("step"))) <= lost_at
    run = bench.run()
    assert 0.9 < run.attributes[ENERGY] / bench.host.true_j(run.start_time, lost_at) < 1.01
    assert run.attributes["matcha.incomplete"] is True
    (warning,) = warnings()
    assert "GPU is lost" in warning


def test_a_sum_that_lacks_a_gpu_is_withheld(make_bench):
    with make_bench("buffered", "buffered").running() as bench:
        bench.train(5)
        bench.gpus[1].error = GPU_IS_LOST
        bench.train(10)
    last = bench.spans("step")[-1].attributes
    assert ENERGY not in last
    assert (last["matcha.gpu.ids"], last["matcha.incomplete"]) == ((uuid(0),), True)


def test_every_span_is_delivered_within_five_seconds(bench):
    with bench.running():
        for step in range(300):
            bench.gpus[0].error = NOT_READY if 100 < step < 200 else 0
            bench.span("step", 0.1, 500)
            assert len(bench.spans("step")) >= step + 1 - 50


def test_a_buffer_that_stalls_gives_way_to_polling(bench):
    with bench.running():
        bench.train(5)
        bench.gpus[0].buffer_stalled = True
        bench.train(10)
        bench.gpus[0].buffer_stalled = False
        bench.train(5)
    assert bench.mean_error(bench.spans("step")) < 0.025


def test_a_driver_that_is_not_ready_at_first_is_tried_again(bench):
    bench.host.state.init_error = bench.gpus[0].error = NOT_READY
    with bench.running():
        bench.train(0.5)
        bench.host.state.init_error = 0
        bench.train(0.5)
        bench.gpus[0].error = 0
        bench.train(8)
    assert bench.mean_error(bench.spans("step")) < 0.02


def test_the_job_may_shut_nvml_down_under_us(bench):
    with bench.running():
        bench.train(3)
        pynvml.nvmlShutdown()
        bench.train(6)
    assert bench.mean_error(bench.spans("step")) < 0.02


@pytest.mark.parametrize("board", ["buffered", "unbuffered"])
def test_an_old_driver_with_missing_functions_gives_what_it_has(make_bench, warnings, board):
    with make_bench(board, flags=["-DOLD_DRIVER"]).running() as bench:
        bench.train(8)
    assert bench.mean_error(bench.spans("step")) < 0.025
    assert bench.values("hw.temperature") == {uuid(0): 61}
    assert bench.values("matcha.gpu.power_limit") == {uuid(0): 700}
    assert bench.values("hw.gpu.memory.usage") == {uuid(0): 21 * 2**30}
    assert warnings() == []


def test_an_undecodable_name_is_replaced(bench):
    bench.gpus[0].name = b"\xf8\x95\xa0\x81"
    with bench.running():
        bench.train(1)
    assert list(bench.values("hw.energy", by="hw.model")) == ["NVIDIA GPU"]


def test_a_gpu_with_no_sensor_is_left_out(make_bench, warnings):
    with make_bench("buffered", "no-sensor").running() as bench:
        bench.train(6)
    assert {span.attributes["matcha.gpu.ids"] for span in bench.spans()} == {(uuid(0),)}
    assert list(bench.values("hw.energy")) == [uuid(0)]
    assert bench.mean_error(bench.spans("step")) < 0.02
    (warning,) = warnings()
    assert "neither power nor energy" in warning


def test_a_gpu_that_we_may_not_open_has_no_cuda_ordinal(make_bench, monkeypatch):
    bench = make_bench("buffered", "buffered")
    bench.gpus[0].error = NO_PERMISSION
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with bench.running():
        bench.train(1)
    assert bench.run().attributes["matcha.gpu.ids"] == (uuid(1),)


def test_without_a_driver_spans_flow_and_one_warning_says_why(bench, warnings):
    bench.host.state.init_error = DRIVER_NOT_LOADED
    with bench.running():
        bench.train(10, step_s=1)
    assert len(bench.spans("step")) >= 10
    assert not [key for span in bench.spans() for key in span.attributes if "energy" in key or "power" in key]
    assert set(bench.metrics()) == {"matcha.train.step.duration", "matcha.dropped"}
    (warning,) = warnings()
    assert "Driver Not Loaded" in warning
