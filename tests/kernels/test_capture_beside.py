"""The KERNELS setting beside CLOCK, PHASES and `benchmark`, with a GPU that runs behind the host."""

import contextlib
import gzip
import json
from pathlib import Path

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._runtime.kernel_capture import report
from support.bench import ENERGY
from support.calls import assert_covers, kernel
from support.capture import APPORTIONED, is_profiling
from support.cuda import Stream

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("cupti")]


@pytest.fixture
def cuda(cuda, monkeypatch):
    def query(stream):
        cuda.calls.append("query")
        cuda.sleep(0.01)
        return stream.free_at <= cuda.now

    profile = torch.profiler.profile
    monkeypatch.setattr(Stream, "query", query, raising=False)
    monkeypatch.setattr(torch.profiler, "profile", lambda activities=None: profile())
    return cuda


def queue_step(job, cuda, seconds=0.25, behind_s=0.6):
    """The host ends it while the GPU is still some steps behind."""
    job.work(seconds=0, watts=None)
    cuda.launch("step", seconds, 500)
    cuda.wait(leaving_s=behind_s)


@pytest.mark.parametrize("source", ["optimizer", "span", "session"])
@pytest.mark.parametrize("clock", ["host", "sync", "device"])
def test_kernels_join_their_step_by_any_clock(job, bench, cuda, warnings, clock, source):
    with job.running("6-9", clock=clock), matcha.session() as session:
        optimizer = job.optimizer()
        for number in range(1, 14):
            with {
                "optimizer": contextlib.nullcontext,
                "span": lambda: bench.tracer.start_as_current_span("step"),
                "session": lambda number=number: session.step(number),
            }[source]():
                queue_step(job, cuda)
                optimizer.step()
            job.launch("between")
            cuda.launch("between", 0.02, 500)
        cuda.wait()
    assert (job.gemms(), warnings()) == ({6: 6, 7: 7, 8: 8, 9: 9}, [])
    steps = {span.attributes.get("matcha.step"): span for span in bench.spans()}
    for record in job.records():
        step = steps[record["step"]]
        assert record["duration_s"] == pytest.approx((step.end_time - step.start_time) / 1e9, abs=1e-5)
        assert ("between" in json.dumps(record)) == (source == "optimizer")  # a span's step does not begin at once
        parts = [record["idle_energy_j"], *(kernel[APPORTIONED] for kernel in record["kernels"])]
        assert sum(parts) == pytest.approx(step.attributes[ENERGY])


def test_steps_that_share_a_span_by_the_device_clock(job, cuda):
    with job.running("32-49", clock="device"):
        optimizer = job.optimizer()
        for _ in range(80):
            queue_step(job, cuda, 0.003, behind_s=0.03)
            optimizer.step()
        cuda.wait()
    records = job.records()
    assert sum(record["step_gap"] for record in records) == 18 > len(records)
    assert job.gemms() == {r["step"]: sum(range(r["step"] - r["step_gap"] + 1, r["step"] + 1)) for r in records}
    assert sum(record["duration_s"] for record in records) == pytest.approx(
        cuda.kernels[48][2] - cuda.kernels[30][2], abs=0.002
    )


def test_the_power_track_lasts_until_the_gpu_has_finished(job, cuda):
    with job.running("6-7"):
        optimizer = job.optimizer()
        for _ in range(30):
            queue_step(job, cuda)
            optimizer.step()
    events = json.loads(gzip.decompress(Path(job.records()[0]["trace"]).read_bytes()))["traceEvents"]
    times = [event["ts"] / 1e6 for event in events if event["ph"] == "C"]
    assert times[-1] - times[0] == pytest.approx(
        sum(end - start for _, start, end in cuda.kernels[5:7]) + 0.6, abs=0.04
    )


def test_a_graph_that_is_being_captured_is_not_spoilt(job, cuda):
    with job.running("3-9"):
        optimizer = job.optimizer()
        for _ in range(4):
            queue_step(job, cuda)
            optimizer.step()
        cuda.is_capturing, cuda.calls = True, []
        with torch.profiler.profile():
            assert cuda.calls == []
        cuda.is_capturing = False
    assert [(record["step"], record["incomplete"]) for record in job.records()] == [(3, True), (4, True)]


@pytest.mark.parametrize("clock", ["sync", "device"])
def test_phases_and_kernels_are_both_children_of_the_step(job, bench, cuda, warnings, clock):
    with job.running("6-9", clock=clock, phases=True):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(12):
            cuda.launch("copy", 0.01, 100)
            loss = model(torch.ones(2)).sum()
            loss.register_hook(lambda _: cuda.launch("backward", 0.1, 600))
            queue_step(job, cuda)
            loss.backward()
            cuda.launch("update", 0.01, 300)
            optimizer.step()
        cuda.wait()
    assert (job.gemms(), warnings()) == ({6: 6, 7: 7, 8: 8, 9: 9}, [])
    for step in [step for step in bench.spans("train.step") if step.attributes["matcha.step"] in range(6, 10)]:
        children = {span.name for span in bench.spans() if span.parent and span.parent.span_id == step.context.span_id}
        assert children == {"gpu.kernel", "train.data", "train.forward", "train.backward", "train.optimizer"}
    assert step.attributes["matcha.step"] == 9


@pytest.mark.parametrize("steps", [2, 5], ids=["prepared", "started"])
def test_a_benchmark_is_neither_profiled_nor_disturbed_by_reading(job, bench, monkeypatch, steps):
    def call():
        seen.add((is_profiling(), len(read)))
        kernel(bench, 0.1)()

    seen, read, read_trace = set(), [], report.read_trace
    monkeypatch.setattr(report, "read_trace", lambda path: read.append(path) or read_trace(path))
    with job.running("4-9"):
        job.train(steps)
        result = matcha.benchmark(call, warmup_s=15)
        job.train(10 - steps)
    assert seen == {(False, 0)}
    assert_covers(result, 60)
    assert job.gemms() == {n: n for n in range(4, 10) if n != steps + 1}  # that one has no natural start


def test_steps_that_a_benchmark_repeats_begin_no_window(job, bench):
    def call():
        with session.step(job.steps):
            job.work(0.1)

    with job.running(True), matcha.session() as session:
        matcha.benchmark(call, max_time_s=1)
    assert job.profiled == []


def test_a_benchmark_inside_a_step_is_no_jump(job, bench):
    with job.running("jump"):
        for number in range(50):
            with bench.tracer.start_as_current_span("step"):
                job.work()
                if number == 20:
                    matcha.benchmark(kernel(bench, 0.1), max_time_s=1)
    assert job.profiled == []


@pytest.mark.parametrize("clock", ["sync", "device"])
def test_a_benchmark_of_a_training_step_is_right_by_any_clock(job, cuda, clock):
    def step():
        cuda.launch("step", 0.02, 600)
        optimizer.step()

    with job.running(True, clock=clock, phases=True):
        optimizer = job.optimizer()
        result = matcha.benchmark(step, tolerance=0.02)
    assert_covers(result, 12)
    assert (result.stable, job.records()) == (True, [])
