"""On a real NVIDIA card, with a CUDA build of torch: pytest -m gpu. They change none of its settings."""

import json
import statistics

import pytest

from support.nvml import has_gpu

ENERGY = "matcha.energy_j"


pytestmark = [pytest.mark.gpu, pytest.mark.torch, pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")]

CLOCKS = [{}, *({"OTEL_PYTHON_MATCHA_CLOCK": name, "OTEL_PYTHON_MATCHA_PHASES": "true"} for name in ("sync", "auto"))]

TRAIN = """
    import json, time, pynvml, torch
    from opentelemetry import trace

    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch = torch.randn(4096, 4096, device="cuda")
    pynvml.nvmlInit()
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def train(seconds):
        steps, until = 0, time.monotonic() + seconds
        while time.monotonic() < until:
            model(batch).square().mean().backward()
            torch.cuda.synchronize()
            optimizer.step()
            steps += 1
        return steps

    steps = train(5)
    with trace.get_tracer("job").start_as_current_span("steady"):
        before = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        steps += train(20)
        counter_j = (pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) - before) / 1e3
    print(json.dumps({"uuid": uuid, "steps": steps, "counter_j": counter_j}))
"""


def test_a_real_job_agrees_with_the_cards_own_counter(jobs):
    job = jobs.instrumented(TRAIN)
    truth, (steady,), steps = json.loads(job.stdout), jobs.got.spans("steady"), jobs.got.spans("train.step")
    assert "matcha" not in job.stderr
    assert steady.attributes["matcha.gpu.ids"] == (truth["uuid"],)
    assert steady.attributes["matcha.energy_source"] == "counter"
    assert steady.attributes[ENERGY] == pytest.approx(truth["counter_j"], rel=0.02)
    assert sum(step.attributes["matcha.step_count"] for step in steps) == truth["steps"]
    watts = [step.attributes["matcha.avg_power_w"] for step in steps if step.start_time > steady.start_time]
    assert statistics.pstdev(watts) < 0.15 * statistics.fmean(watts)
    for name in ("hw.energy", "hw.power", "hw.temperature", "hw.gpu.memory.usage", "matcha.gpu.power_limit"):
        assert min(point.value for point in jobs.got.last_points(name)) > 0


@pytest.mark.parametrize("settings", CLOCKS)
def test_we_create_no_cuda_context(jobs, settings):
    source = """
        import time, torch
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        for _ in range(20):
            optimizer.step()
            time.sleep(0.1)
        print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
    """
    assert jobs.instrumented(source, **settings).stdout == "False False\n"


@pytest.mark.parametrize("settings", CLOCKS)
def test_a_cuda_graph_can_be_captured_and_its_replays_marked(jobs, settings):
    source = """
        import torch
        from opentelemetry import trace

        model, batch = torch.nn.Linear(2048, 2048).cuda(), torch.randn(2048, 2048, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
        with torch.cuda.stream(torch.cuda.Stream()):
            model(batch).sum().backward()
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(batch).sum().backward()
            optimizer.step()
        for _ in range(50):
            with trace.get_tracer("job").start_as_current_span("step"):
                graph.replay()
                torch.cuda.synchronize()
    """
    jobs.instrumented(source, **settings)
    assert [span.attributes[ENERGY] > 0 for span in jobs.got.spans("step")] == [True] * 50


AHEAD = """
    import time, torch
    from opentelemetry import trace

    span, matrix = trace.get_tracer("job").start_as_current_span, torch.randn(8192, 8192, device="cuda").half()
    begun, done = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(150):
        with span("step"):
            with span("launch"):
                begun.record()
                for _ in range(40):
                    product = matrix @ matrix
                done.record()
            with span("wait"):
                done.synchronize()
                time.sleep(0.04)
    print(begun.elapsed_time(done) / 1e3)
"""


@pytest.mark.parametrize("clock", ["sync", "auto"])
def test_work_is_billed_to_the_span_that_launched_it(jobs, clock):
    job = jobs.instrumented(AHEAD, OTEL_PYTHON_MATCHA_CLOCK=clock)
    launches, waits = jobs.got.spans("launch")[-50:], jobs.got.spans("wait")[-50:]
    assert "matcha" not in job.stderr
    seconds = statistics.median(span.end_time - span.start_time for span in launches) / 1e9
    assert seconds == pytest.approx(float(job.stdout), rel=0.1)
    busy_w, idle_w = (statistics.median(s.attributes["matcha.avg_power_w"] for s in own) for own in (launches, waits))
    assert busy_w > 1.3 * idle_w


@pytest.mark.parametrize("clock", ["sync", "auto"])
def test_each_real_step_is_divided_into_its_phases(jobs, clock):
    job = jobs.instrumented(TRAIN, OTEL_PYTHON_MATCHA_CLOCK=clock, OTEL_PYTHON_MATCHA_PHASES="true")
    energy = {p.attributes["matcha.phase"]: p.value for p in jobs.got.last_points("matcha.train.phase.energy")}
    assert "matcha" not in job.stderr
    assert 1.3 < energy["train.backward"] / energy["train.forward"] < 2.5  # 7 matrix products against 4
    steps_j = sum(step.attributes[ENERGY] for step in jobs.got.spans("train.step")[1:])
    assert sum(energy.values()) == pytest.approx(steps_j, rel=0.02)


UNEQUAL = """
    import json, random, torch

    matrix = torch.randn(8192, 8192, device="cuda").half()
    optimizer, ends = torch.optim.SGD([torch.nn.Parameter(matrix[0].float())]), []
    for step in range(80):
        for _ in range(random.randint(20, 80)):
            product = matrix @ matrix
        optimizer.step()
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()
        if step < 40 or step % 20 == 19:
            product[0, 0].item()
    print(json.dumps([a.elapsed_time(b) / 1e3 for a, b in zip(ends, ends[1:])]))
"""


@pytest.mark.parametrize("settings", [{}, {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}])
def test_by_default_each_step_lasts_as_long_as_its_work_on_the_gpu(jobs, settings):
    job = jobs.instrumented(UNEQUAL, **settings)
    lengths_s = [(step.end_time - step.start_time) / 1e9 for step in jobs.got.spans("train.step")[1:]]
    assert "matcha" not in job.stderr
    assert lengths_s == pytest.approx(json.loads(job.stdout), abs=0.003)


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_capture_is_unharmed_while_our_events_are_pending(jobs, is_seen):
    """Another library would not go through PyTorch's Python methods."""
    source = f"""
        import threading, time, torch

        count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        optimizer = torch.optim.SGD([torch.nn.Parameter(count.add(1))])
        methods = torch.cuda.CUDAGraph if {is_seen} else torch._C._CUDAGraph

        def capture():
            with torch.cuda.stream(torch.cuda.Stream()):
                methods.capture_begin(graph, pool=None, capture_error_mode="global")
                count.add_(1)
                time.sleep(2)
                methods.capture_end(graph)

        count.add_(0)
        optimizer.step()
        (thread := threading.Thread(target=capture)).start()
        while thread.is_alive():
            optimizer.step()
            time.sleep(0.05)
        graph.replay()
        print(count.item())
    """
    job = jobs.instrumented(source)
    assert (job.stdout, "matcha" in job.stderr) == ("1.0\n", False)


def test_a_child_forked_while_our_events_are_pending_exits_as_it_would(jobs):
    source = """
        import os, sys, torch

        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1, device="cuda"))])
        for _ in range(5):
            torch.cuda._sleep(10**8)
            optimizer.step()
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if (child := os.fork()) else 7)
    """
    assert "matcha" not in jobs.instrumented(source, status=7).stderr
