"""`benchmark` inside a run, beside frameworks, and in a process of its own."""

import importlib.util
import itertools
import json
import sys
import types

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._outputs.work import UNKNOWN
from opentelemetry_instrumentation_matcha._runtime.benchmark.measuring import wait_for_devices
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from opentelemetry_instrumentation_matcha._semconv import StepSource
from opentelemetry_instrumentation_matcha._steps.loop import Loop
from support.bench import ENERGY
from support.calls import assert_covers, kernel
from support.jobs import ROOT
from support.nvml import IDLE_W, has_gpu


def test_a_session_gets_its_energy_but_no_step_or_value(bench):
    def call():
        with bench.tracer.start_as_current_span("step"):
            matcha.record(tokens=1000)
            kernel(bench, 0.1)()

    with bench.running(), matcha.session() as session:
        result = matcha.benchmark(call)
        with session.step(1):
            matcha.record(tokens=7)
            bench.work(1, 300)
    assert_covers(result, 60)
    assert bench.steps() == [(1, "session")]
    assert session.result.total_tokens == 7
    assert session.result.total_energy_j > result.calls * 60


@pytest.mark.parametrize("source", ["optimizer", "framework"])
def test_the_steps_of_a_run_around_it_are_untouched(bench, source):
    def step():
        kernel(bench, 0.1)()
        if loop:
            loop.end_step(next(numbers), 1, {}, UNKNOWN)
        else:
            run.optimizer_steps.updated(bench)

    with bench.running():
        run, numbers = shared_runtime.current().run, itertools.count(1)
        loop = Loop(run.tracker, StepSource.KERAS, 0) if source == "framework" else None
        for _ in range(10):
            step()
        matcha.benchmark(step)
        for _ in range(10):
            step()
    steps = [span.attributes for span in bench.spans("train.step")]
    assert sum(step["matcha.step_count"] for step in steps) == 20
    assert max(step[ENERGY] for step in steps) < 66


@pytest.mark.parametrize("error", [KeyboardInterrupt(), MemoryError("out of memory")])
@pytest.mark.parametrize("fails_at", [0, 300])
def test_an_exception_is_passed_on_and_leaves_nothing_behind(bench, error, fails_at):
    def call():
        if next(calls) == fails_at:
            raise error
        kernel(bench)()

    with bench.running():
        calls = itertools.count()
        with pytest.raises(type(error)) as raised:
            matcha.benchmark(call)
        assert raised.value is error
        assert shared_runtime.current().run.meter.devices.scopes == []
        bench.span("step", 0.1)
        assert matcha.benchmark(call, tolerance=0.05).stable
    assert bench.steps() == [(1, "span")]


@pytest.mark.parametrize("in_use", [True, False])
def test_only_devices_that_torch_has_started_are_waited_for(monkeypatch, in_use):
    def device(kind, **functions):
        return types.SimpleNamespace(
            is_initialized=lambda: in_use,
            device_count=lambda: 2,
            synchronize=lambda *ordinal: waited.append((kind, *ordinal)),
            **functions,
        )

    waited = []
    torch = types.SimpleNamespace(
        cuda=device("cuda", current_device=lambda: 1, is_current_stream_capturing=lambda: False),
        xpu=device("xpu"),
        mps=device("mps", current_allocated_memory=lambda: 512 * in_use),
        backends=types.SimpleNamespace(mps=types.SimpleNamespace(is_available=lambda: True)),
        _C=types.SimpleNamespace(_cuda_hasPrimaryContext=lambda ordinal: ordinal == 1),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.cuda", torch.cuda)
    wait_for_devices(None)
    assert waited == [("cuda", 1), ("xpu", 0), ("xpu", 1), ("mps",)] * in_use


@pytest.mark.torch
def test_waiting_does_not_start_the_real_torch():
    torch = pytest.importorskip("torch")
    was_started = torch.cuda.is_initialized()
    wait_for_devices({"loss": torch.ones(1)})
    assert torch.cuda.is_initialized() == was_started


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="it needs JAX")
def test_real_jax_is_waited_for_but_not_started(jobs):
    source = """
        import jax
        from opentelemetry_instrumentation_matcha._runtime.benchmark.measuring import wait_for_devices

        wait_for_devices({"loss": 1.0})
        print(jax._src.xla_bridge.backends_are_initialized())
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, y: jax.numpy.tanh(y @ x), x))
        result = {"outputs": [slow(jax.numpy.ones((300, 300)))]}
        wait_for_devices(result)
        print(result["outputs"][0].is_ready())
    """
    assert jobs.run(sys.executable, jobs.script(source), JAX_PLATFORMS="cpu").stdout == "False\nTrue\n"


def test_on_its_own_it_starts_no_run_and_leaves_no_thread(jobs):
    host = jobs.with_gpus(IDLE_W)
    source = """
        import dataclasses, json, os, sys, threading, time
        import opentelemetry_instrumentation_matcha as matcha
        from support.jobs import eventually
        from support.nvml import IDLE_W, Host

        host, environment = Host.inherited(), dict(os.environ)

        def call():
            host.draw(600)
            time.sleep(0.05)
            host.draw(IDLE_W)

        result = matcha.benchmark(call, warmup_s=0.2, max_time_s=3)
        eventually(lambda: threading.active_count() == 1)
        assert os.environ == environment and not {"torch", "jax", "numpy"} & set(sys.modules)
        print(json.dumps(dataclasses.asdict(result)))
    """
    settings = {"OTEL_PYTHON_MATCHA_OUTPUT": "run.jsonl", "OTEL_PYTHON_MATCHA_SUMMARY": "true"}
    job = jobs.run(sys.executable, jobs.script(source), PYTHONPATH=str(ROOT / "tests"), **settings)
    result = json.loads(job.stdout)
    assert result["avg_power_w"] == pytest.approx(600, rel=0.1)
    assert result["idle_power_w"] == pytest.approx(IDLE_W, rel=0.1)
    assert (job.stderr, jobs.records(), host.gpus[0].main_thread_calls) == ("", [], 0)


@pytest.mark.gpu
@pytest.mark.torch
@pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")
def test_a_real_matmul_agrees_with_the_cards_own_counter(jobs):
    source = """
        import dataclasses, json, time, pynvml, torch
        import opentelemetry_instrumentation_matcha as matcha

        a = torch.randn(4096, 4096, device="cuda", dtype=torch.float16)
        result = matcha.benchmark(lambda: a @ a, warmup_s=10, max_time_s=60)
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
        calls = round(15 / result.duration_per_call_s)
        for _ in range(2):  # the first warms the card up again
            before = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
            for _ in range(calls):
                a @ a
            torch.cuda.synchronize()
            counter_j = (pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) - before) / 1e3 / calls
        print(json.dumps({"counter_j": counter_j, **dataclasses.asdict(result)}))
    """
    result = json.loads(jobs.run(sys.executable, jobs.script(source)).stdout)
    assert (result["stable"], result["busy"]) == (True, False)
    assert result["energy_per_call_j"] == pytest.approx(result["counter_j"], rel=0.03)
    assert 0 < result["above_idle_per_call_j"] < result["energy_per_call_j"]
