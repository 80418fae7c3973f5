import os
import socket

import pytest
from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter
from opentelemetry.sdk.metrics.export import AggregationTemporality, Gauge, InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from opentelemetry_instrumentation_matcha import record
from support.bench import ENERGY
from support.nvml import uuid


def kind(data):
    return "gauge" if isinstance(data, Gauge) else "counter" if data.is_monotonic else "updown"


def test_device_metrics_follow_the_semantic_conventions(bench):
    with bench.running(run_id="r1", labels="team=vision"):
        bench.work(10, 500)
        metrics = bench.metrics()
    found = {name: (kind(m.data), m.unit, m.data.data_points[0].value) for name, m in metrics.items()}
    assert found == {
        "hw.energy": ("counter", "J", pytest.approx(4550, rel=0.03)),
        "hw.power": ("gauge", "W", pytest.approx(500, rel=0.01)),
        "hw.temperature": ("gauge", "Cel", 61),
        "matcha.gpu.time": ("counter", "s", pytest.approx(9.1, abs=0.5)),
        "hw.status": ("updown", "1", 1),
        "hw.errors": ("counter", "{error}", 0),
        "hw.gpu.utilization": ("gauge", "1", 0.9),
        "hw.gpu.memory.usage": ("updown", "By", 20 * 2**30),
        "hw.gpu.memory.limit": ("updown", "By", 80 * 2**30),
        "hw.gpu.memory.utilization": ("gauge", "1", 0.25),
        "matcha.gpu.power_limit": ("gauge", "W", 650),
        "matcha.gpu.clock": ("gauge", "Hz", 1.98e9),
        "matcha.gpu.throttled": ("gauge", "", 0),
        "matcha.gpu.pcie.generation": ("gauge", "", 5),
        "matcha.sampler.errors": ("counter", "{error}", 0),
        "matcha.dropped": ("counter", "{item}", 0),
    }
    assert dict(metrics["hw.energy"].data.data_points[0].attributes) == {
        "host.name": socket.gethostname(),
        "hw.id": uuid(0),
        "hw.type": "gpu",
        "hw.name": "gpu0",
        "hw.vendor": "NVIDIA",
        "hw.model": "Stand-in GPU",
        "matcha.run_id": "r1",
        "matcha.label.team": "vision",
        "matcha.start_time": bench.run().start_time // 10**6,
    }


def test_every_point_takes_the_host_that_the_resource_names(bench):
    bench.reader = InMemoryMetricReader()
    bench.meter_provider = MeterProvider([bench.reader], Resource({"host.name": "node-7"}), shutdown_on_exit=False)
    with bench.running():
        record(tokens=5, loss=2.0)
        bench.train(8)
        metrics = bench.metrics()
    assert {"hw.energy", "matcha.train.step.energy", "matcha.train.tokens", "matcha.train.metric.loss"} < set(metrics)
    assert {point.attributes["host.name"] for m in metrics.values() for point in m.data.data_points} == {"node-7"}


def test_collecting_calls_no_driver(bench):
    with bench.running():
        bench.train(1)
        calls = bench.gpus[0].calls
        assert bench.points("hw.power")
        assert bench.gpus[0].calls == calls


def test_energy_rises_at_a_steady_rate_and_its_deltas_add_up(bench):
    bench.reader = InMemoryMetricReader({ObservableCounter: AggregationTemporality.DELTA})
    bench.meter_provider = MeterProvider([bench.reader], shutdown_on_exit=False)
    deltas = []
    with bench.running():
        for _ in range(8):
            bench.work(10, 500)
            deltas.append(bench.values("hw.energy")[uuid(0)])
    assert deltas[1:] == pytest.approx([5000] * 7, rel=0.02)
    assert sum(deltas) + bench.values("hw.energy")[uuid(0)] == pytest.approx(bench.run().attributes[ENERGY])


@pytest.mark.parametrize(
    ("bits", "reasons", "state"),
    [
        (0x1, set(), "ok"),
        (0x4, {"power_cap"}, "ok"),
        (0x48, {"hardware_slowdown", "hardware_thermal"}, "degraded"),
        (0x400, {"other"}, "ok"),
    ],
)
def test_throttling(bench, bits, reasons, state):
    bench.gpus[0].reasons = bits
    with bench.running():
        bench.work(1)
    assert {key for key, on in bench.values("matcha.gpu.throttled", by="matcha.reason").items() if on} == reasons
    assert [key for key, on in bench.values("hw.status", by="hw.state").items() if on] == [state]


def test_memory_errors_count_from_the_start_of_the_run_and_never_fall(bench):
    bench.gpus[0].ecc[0] = 40
    with bench.running():
        for corrected in (40, 43, 0, 2):
            bench.gpus[0].ecc[0] = corrected
            bench.work(5)
    assert bench.values("hw.errors", by="error.type") == {"corrected": 5, "uncorrected": 0}


def test_a_straggler_stands_out(make_bench):
    with make_bench(*["buffered"] * 3).running() as bench:
        for gpu, watts in enumerate([600, 600, 420]):
            bench.host.draw(watts, gpu)
        bench.work(15)
    expected = {uuid(0): 0, uuid(1): 0, uuid(2): -0.3}
    assert bench.values("matcha.gpu.power_deviation") == pytest.approx(expected, abs=0.01)


def test_step_histograms_agree_with_the_spans(bench):
    with bench.running(run_id="r1"):
        bench.train(5)
        bench.meter_provider.force_flush()
        (energy,), (duration,) = bench.points("matcha.train.step.energy"), bench.points("matcha.train.step.duration")
    steps = bench.spans("step")
    assert energy.count == duration.count == len(steps)
    assert energy.sum == pytest.approx(sum(step.attributes[ENERGY] for step in steps))
    assert duration.sum == pytest.approx(sum(step.end_time - step.start_time for step in steps) / 1e9)
    assert dict(energy.attributes) == {"matcha.run_id": "r1", "host.name": socket.gethostname()}
    assert duration.bucket_counts[0] == duration.bucket_counts[-1] == 0


def test_a_second_run_takes_the_instruments_over(bench):
    for run_id in ("first", "second"):
        with bench.running(run_id=run_id):
            bench.train(1)
        assert list(bench.values("hw.energy", by="matcha.run_id")) == [run_id]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_after_the_run_does_not_report_its_parents_energy(bench):
    with bench.running():
        bench.span("step", 2, 500)
    if not (child := os.fork()):
        os._exit(len(bench.points("hw.energy")))
    assert (os.waitpid(child, 0)[1], len(bench.points("hw.energy"))) == (0, 1)
