"""The CLOCK setting, with a GPU that runs behind the host."""

import contextlib
import operator
import statistics
import sys
import threading
import types
from importlib.util import find_spec

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._meter import cuda_events
from opentelemetry_instrumentation_matcha._outputs.work import UNKNOWN
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from opentelemetry_instrumentation_matcha._semconv import StepSource
from opentelemetry_instrumentation_matcha._steps.loop import Loop
from support.bench import ENERGY
from support.cuda import Stream
from support.jobs import eventually
from support.loads import ERROR

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

HOST_DURATION = "matcha.host_duration_s"


def in_phases(cuda, steps):
    span = cuda.bench.tracer.start_as_current_span
    for _ in range(steps):
        with span("step"):
            with span("forward"):
                cuda.launch("forward", 0.04, 400)
            with span("backward"):
                cuda.launch("backward", 0.08, 680)
            with span("log"):
                cuda.wait()


def train(cuda, steps, source="span", *, step_s=0.09, read_loss_every=1, session=None, device=0):
    """Steps of unequal length, which the host marks before it waits for the loss."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]) if source == "optimizer" else None
    for number in range(1, steps + 1):
        with {
            "optimizer": contextlib.nullcontext,
            "span": lambda: cuda.bench.tracer.start_as_current_span("step"),
            "session": lambda number=number: session.step(number),
        }[source]():
            cuda.launch("step", step_s, cuda.bench.random.gauss(600, 15), spread=0.6, host_s=0.01, device=device)
        if optimizer:
            optimizer.step()
        if number % read_loss_every == 0:
            cuda.wait()
    cuda.wait()


def steps_of(cuda):
    return [span for span in cuda.bench.spans() if span.attributes["matcha.role"] == "step"]


def scored(cuda, spans, name="step", device=0):
    """The mean error of all but the first, and the share of them whose stated error holds the truth."""
    pairs = list(zip((span.attributes for span in spans), cuda.true_j(name, device), strict=True))[1:]
    error = statistics.fmean(abs(got[ENERGY] / true_j - 1) for got, true_j in pairs)
    return error, statistics.fmean(abs(got[ENERGY] - true_j) <= got[ERROR] for got, true_j in pairs)


def start_times(bench):
    return [span.start_time / 1e9 - bench.host.state.unix_offset_s for span in bench.spans("step")]


def error_of(cuda, name):
    return scored(cuda, cuda.bench.spans(name), name)[0]


@pytest.mark.parametrize(
    ("source", "steps", "step_s", "read_loss_every"),
    [
        ("span", 60, 0.09, 1),
        *((source, 80, 0.06, 20) for source in ("optimizer", "span", "session")),
        ("session", 10, 3.5, 1),
        ("span", 8, 8, 4),
        ("optimizer", 4, 30, 1),
    ],
)
def test_by_default_each_step_gets_its_own_energy(bench, cuda, warnings, source, steps, step_s, read_loss_every):
    with bench.running(), matcha.session() as session:
        train(cuda, steps, source, step_s=step_s, read_loss_every=read_loss_every, session=session)
    error, covered = scored(cuda, steps_of(cuda))
    assert error < 0.015
    assert covered >= 0.9
    assert sum(step.attributes[ENERGY] for step in steps_of(cuda)) <= bench.run().attributes[ENERGY]
    assert ("synchronize" not in cuda.calls, warnings()) == (True, [])


@pytest.mark.parametrize(
    ("source", "steps", "step_s", "read_loss_every"),
    [("optimizer", 80, 0.09, 1), ("span", 80, 0.06, 20), ("session", 20, 3.5, 1)],
)
def test_the_hosts_clock_is_far_out_and_says_so(bench, cuda, source, steps, step_s, read_loss_every):
    with bench.running(clock="host", max_spans_per_second=1000), matcha.session() as session:
        train(cuda, steps, source, step_s=step_s, read_loss_every=read_loss_every, session=session)
    error, covered = scored(cuda, steps_of(cuda))
    assert error > 0.3
    assert covered >= 0.94
    assert cuda.calls == []


def test_the_hosts_clock_costs_equal_steps_little(bench, cuda):
    with bench.running(clock="host"):
        in_phases(cuda, 40)
    steps = [span.attributes for span in bench.spans("step")]
    assert statistics.median(step[ERROR] / step[ENERGY] for step in steps) < 0.3
    error, covered = scored(cuda, bench.spans("backward"), "backward")
    assert (error > 0.9, covered) == (True, 1)


@pytest.mark.parametrize(
    ("modules", "is_widened"),
    [
        ({"mlx.core": {}}, True),
        ({"jax": {}, "jax._src.xla_bridge": {"_backends": {"cuda": None}}}, True),
        ({"jax": {}, "jax._src.xla_bridge": {"_backends": {}}}, False),
    ],
)
def test_a_framework_that_cannot_be_followed_widens_the_error(bench, cuda, monkeypatch, modules, is_widened):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**contents))
    with bench.running():
        train(cuda, 30)
    assert (scored(cuda, steps_of(cuda))[1] > 0.94) == is_widened
    assert cuda.calls == []


@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
def test_the_real_jax_is_known_to_run_ahead_once_it_has_started(jobs):
    source = """
        import jax
        from opentelemetry_instrumentation_matcha._job.framework import may_queue_work
        before = may_queue_work()
        jax.numpy.zeros(1)
        print(before, may_queue_work())
    """
    assert jobs.run(sys.executable, jobs.script(source), JAX_PLATFORMS="cpu").stdout == "False True\n"


@pytest.mark.parametrize("clock", ["auto", "sync", "device"])
def test_each_phase_gets_its_own_work(bench, cuda, warnings, clock):
    with bench.running(clock=clock):
        in_phases(cuda, 40)
    assert error_of(cuda, "forward") < 0.02
    assert error_of(cuda, "backward") < 0.02
    lengths = [(span.end_time - span.start_time) / 1e9 for span in bench.spans("backward")]
    assert lengths == pytest.approx([end - start for name, start, end in cuda.kernels if name == "backward"], abs=1e-4)
    assert ("synchronize" in cuda.calls) == (clock == "sync")
    assert warnings() == []


@pytest.mark.parametrize("drift", [-1e-4, 1e-4])
def test_the_clocks_stay_together_when_the_gpu_never_catches_up(bench, make_cuda, drift):
    cuda = make_cuda(bench, drift=drift)
    with bench.running():
        for _ in range(750):  # 45 s, in which the clocks part by 4.5 ms
            with bench.tracer.start_as_current_span("step"):
                cuda.launch("step", 0.06, 600)
            cuda.wait(leaving_s=0.3)
        cuda.wait()
    assert start_times(bench) == pytest.approx([start for _, start, _ in cuda.kernels], abs=0.003)
    assert error_of(cuda, "step") < 0.02
    assert cuda.events_made < 100


@pytest.mark.parametrize("drift", [-1e-4, 1e-4])
def test_a_drifting_clock_is_set_right_whenever_the_gpu_is_idle(bench, make_cuda, drift):
    cuda = make_cuda(bench, drift=drift)
    with bench.running():
        for _ in range(40):  # 12 s, in which the clocks part by 1.2 ms
            with bench.tracer.start_as_current_span("step"):
                cuda.launch("step", 0.3, 600)
            cuda.wait()
            cuda.sleep(0.01)
    assert start_times(bench) == pytest.approx([start for _, start, _ in cuda.kernels], abs=1e-5)


@pytest.mark.parametrize("clock", ["auto", "sync"])
def test_steps_meet_and_add_up_across_a_pause(bench, cuda, clock):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    with bench.running(clock=clock):
        for step in range(40):
            cuda.launch("step", 0.1, 600)
            optimizer.step()
            cuda.wait(leaving_s=0.15)
            cuda.sleep(40 if step == 20 else 0)
        cuda.wait()
    steps = bench.spans("train.step")
    assert [a.end_time for a in steps[:-1]] == [b.start_time for b in steps[1:]]
    assert bench.mean_error(steps[1:]) < 0.02
    assert sum(step.attributes[ENERGY] for step in steps) <= bench.run().attributes[ENERGY] + 1e-6


def test_a_last_step_is_settled_with_no_boundary_after_it(bench, cuda):
    with bench.running():
        with bench.tracer.start_as_current_span("step"):
            cuda.launch("step", 7, 600)
        cuda.sleep(14)
        assert bench.spans("step")[0].attributes[ENERGY] == pytest.approx(cuda.true_j("step")[0], rel=0.03)


def test_a_span_is_not_held_for_ever_by_a_gpu_that_has_hung(bench, cuda):
    with bench.running():
        with bench.tracer.start_as_current_span("step"):
            cuda.launch("step", 10_000, 100)
        cuda.sleep(70)
        assert len(bench.spans("step")) == 1
        with bench.tracer.start_as_current_span("step"):
            pass
        ended_at = cuda.now
    assert len(bench.spans("step")) == 2
    assert cuda.now - ended_at < 2.5


def test_a_session_ends_when_the_gpu_has_done_its_work(bench, cuda):
    with bench.running(), matcha.session() as session:
        cuda.launch("step", 1, 600)
    assert session.result.total_energy_j == pytest.approx(cuda.true_j("step")[0], rel=0.1)


def test_an_estimate_is_the_steps_own_once_the_gpu_has_done_it_and_admits_it_before(bench, cuda):
    with bench.running(), matcha.session() as session:
        train(cuda, 30, "session", step_s=0.5, session=session)
        late = session.last_step
        session.step_begin()
        cuda.launch("step", 0.5, 600, host_s=0.01)
        early = session.step_end(31)
        settled = early.wait()
    *_, late_j, early_j = cuda.true_j("step")
    assert (late.settled, late.energy_j) == (False, pytest.approx(late_j, rel=0.1))
    assert early.energy_j < early_j / 10 < early_j - early.energy_j < early.energy_error_j
    assert (settled.settled, settled.energy_j) == (True, pytest.approx(early_j, rel=0.05))


@pytest.mark.parametrize(("clock", "moves_others"), [("auto", False), ("device", True)])
def test_by_default_only_step_spans_and_their_children_move_to_the_gpus_times(bench, cuda, clock, moves_others):
    with bench.running(clock=clock):
        in_phases(cuda, 3)
        with bench.tracer.start_as_current_span("request"):
            cuda.launch("request", 1, 600, host_s=0.01)
        cuda.wait()
    (request,), forward = bench.spans("request"), bench.spans("forward")[-1]
    assert request.attributes[ENERGY] == pytest.approx(cuda.true_j("request")[0], rel=0.05)
    assert (request.end_time - request.start_time > 0.5e9, HOST_DURATION in request.attributes) == (moves_others,) * 2
    assert (forward.end_time - forward.start_time > 0.03e9, forward.attributes[HOST_DURATION]) == (True, 0.001)


@pytest.mark.parametrize("clock", ["auto", "sync"])
@pytest.mark.parametrize("state", [{"is_capturing": True}, {"contexts": set()}])
def test_the_gpu_is_left_alone_during_capture_and_before_it_has_a_context(bench, cuda, clock, state):
    vars(cuda).update(state)
    with bench.running(clock=clock):
        in_phases(cuda, 10)
    assert cuda.calls == []
    assert all(ENERGY in span.attributes for span in bench.spans("step"))


def test_pytorchs_capture_on_another_thread_is_unharmed_even_where_the_capture_mode_is_ignored(bench, cuda, warnings):
    cuda.obeys_capture_mode = False
    with bench.running():
        train(cuda, 30)
        (graph := torch.cuda.CUDAGraph()).capture_begin()
        cuda.calls.clear()
        train(cuda, 30)
        assert cuda.calls == []
        graph.capture_end()
        train(cuda, 30)
    assert scored(cuda, steps_of(cuda))[1] >= 0.9
    errors = [
        step.attributes[ENERGY] / true_j - 1 for step, true_j in zip(steps_of(cuda), cuda.true_j("step"), strict=True)
    ]
    assert statistics.fmean(map(abs, errors[:30] + errors[60:])) < 0.02
    assert warnings() == []
    assert not hasattr(torch.cuda.CUDAGraph.capture_begin, "__wrapped__")


def test_another_librarys_capture_is_unharmed(bench, cuda, warnings):
    with bench.running(), matcha.session() as session:
        cuda.captures += 1
        train(cuda, 50, "session", session=session)
        assert session.last_step
    assert (scored(cuda, steps_of(cuda))[0] < 0.02, warnings()) == (True, [])
    assert cuda.thread.mode == 0


def test_a_span_on_a_side_stream_holds_up_no_step(bench, cuda):
    with bench.running():
        train(cuda, 20)
        cuda.stream = Stream()
        with bench.tracer.start_as_current_span("copy"):
            cuda.launch("copy", 3, None)
        cuda.stream = None
        train(cuda, 40)
    assert scored(cuda, steps_of(cuda))[0] < 0.02


def test_a_job_on_its_second_gpu_gets_no_context_on_the_first(make_bench, make_cuda):
    bench = make_bench("buffered", "buffered")
    (cuda := make_cuda(bench)).contexts = {1}
    with bench.running(), matcha.session() as session:
        train(cuda, 40, "session", session=session, device=1)
        assert session.last_step
    assert scored(cuda, steps_of(cuda), device=1)[0] < 0.02
    assert torch.cuda.current_device() == 0


def test_with_several_gpus_a_step_ends_when_the_last_has_done(make_bench, make_cuda):
    bench = make_bench("buffered", "buffered")
    (cuda := make_cuda(bench)).contexts = {0, 1}
    with bench.running():
        for _ in range(25):
            with bench.tracer.start_as_current_span("step"):
                for device in 0, 1:
                    cuda.launch("step", 0.2, 600, device=device, spread=0.6, host_s=0)
            cuda.wait()
    ends = [max(a[2], b[2]) for a, b in zip(cuda.kernels[::2], cuda.kernels[1::2], strict=True)]
    ours = [span.end_time / 1e9 - bench.host.state.unix_offset_s for span in bench.spans("step")]
    assert ours == pytest.approx(ends, abs=0.003)


def test_a_rank_leaves_a_stray_context_alone(make_bench, make_cuda, monkeypatch):
    bench = make_bench("buffered", "buffered")
    (cuda := make_cuda(bench)).contexts = {0, 1}
    group = types.SimpleNamespace(is_initialized=lambda: True, get_world_size=lambda: 2, get_rank=lambda: 1)
    monkeypatch.setitem(sys.modules, "torch.distributed", group)
    torch.cuda.set_device(1)
    with bench.running():
        train(cuda, 20, device=1)
    assert cuda.recorded_on == {1}


@pytest.mark.parametrize("clock", ["auto", "sync"])
def test_another_threads_spans_leave_the_gpu_alone_and_keep_their_times(bench, cuda, clock):
    with bench.running(clock=clock):
        with bench.tracer.start_as_current_span("step"):
            cuda.launch("step", 2, 600)
        cuda.calls.clear()
        thread = threading.Thread(target=bench.span, args=("upload", 0.5))
        thread.start()
        thread.join()
        assert {"record", "synchronize"}.isdisjoint(cuda.calls)
        cuda.wait()
    (upload,) = bench.spans("upload")
    assert (upload.end_time - upload.start_time, bench.error(upload)) == pytest.approx((0.5e9, 0), abs=0.1, rel=0.01)


def test_steps_on_another_thread_are_followed_there(bench, cuda):
    with bench.running():
        thread = threading.Thread(target=train, args=(cuda, 30))
        thread.start()
        thread.join()
    assert scored(cuda, steps_of(cuda))[0] < 0.02


@pytest.mark.parametrize("clock", ["auto", "sync"])
def test_a_span_with_times_of_its_own_keeps_them(bench, cuda, clock):
    with bench.running(clock=clock):
        cuda.sleep(2)
        start = bench.clock.time_ns() - 10**9
        bench.tracer.start_span("step", start_time=start).end(start + 10**8)
    (span,) = bench.spans("step")
    assert (span.start_time, span.end_time) == (start, start + 10**8)


@pytest.mark.parametrize(
    ("clock", "call"), [("sync", "synchronize"), ("auto", "record"), ("auto", "query"), ("auto", "elapsed_time")]
)
def test_a_cuda_error_costs_one_warning_and_a_wider_error(bench, cuda, monkeypatch, warnings, clock, call):
    def fail(*args, **kwargs):
        raise RuntimeError("CUDA error: unknown error\nCompile with TORCH_USE_CUDA_DSA")

    with bench.running(clock=clock):
        train(cuda, 30)
        monkeypatch.setattr(torch.cuda if clock == "sync" else torch.cuda.Event, call, fail)
        train(cuda, 30)
    assert scored(cuda, steps_of(cuda))[1] >= 0.9
    (warning,) = warnings()
    assert "(CUDA error: unknown error)" in warning


@pytest.mark.parametrize("missing", ["_cuda_hasPrimaryContext", "CUDAGraph", "cuThreadExchangeStreamCaptureMode"])
def test_an_unknown_build_of_torch_is_left_alone(bench, cuda, monkeypatch, warnings, missing):
    monkeypatch.delattr(next(owner for owner in (torch.cuda, torch._C, cuda.driver) if missing in vars(owner)), missing)
    with bench.running():
        train(cuda, 30)
    assert (cuda.calls, len(warnings())) == ([], 1)
    assert scored(cuda, steps_of(cuda))[1] >= 0.94


def test_a_flood_of_spans_makes_a_bounded_number_of_events(bench, cuda):
    with bench.running():
        cuda.launch("long", 5, 600)
        for _ in range(700):
            bench.span("tiny", 1e-4)
        cuda.wait()
        train(cuda, 30)
    assert (cuda.events_made < 1100, len(bench.spans("tiny"))) == (True, 700)
    assert statistics.median(step.attributes[ERROR] / step.attributes[ENERGY] for step in steps_of(cuda)) < 0.1


def test_a_span_inside_a_compiled_function_compiles_as_on_the_hosts_clock(bench, cuda):
    from torch._dynamo.testing import CompileCounter

    def counts(clock):
        def step(batch):
            with bench.tracer.start_as_current_span("step"):
                return batch.sin()

        torch.compiler.reset()
        compiled = torch.compile(step, backend=(counter := CompileCounter()))
        with bench.running(clock=clock):
            for _ in range(5):
                compiled(torch.ones(2))
        return counter.frame_count, counter.op_count

    assert counts("auto") == counts("host")
    assert cuda.calls.count("record") >= 10


def test_events_are_never_freed_even_in_a_forked_child(jobs):
    """PyTorch aborts a process in which freeing one fails."""
    source = """
        import gc, os, sys, types
        from opentelemetry_instrumentation_matcha._meter.cuda_events import DeviceClock

        class Event:
            def __init__(self, enable_timing): pass
            def record(self, stream): pass
            def __del__(self, exit=os._exit): exit(134)

        DeviceClock(types.SimpleNamespace(Event=Event), 0).record(None)
        gc.collect()
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    jobs.run(sys.executable, jobs.script(source), status=0)


def test_only_our_own_thread_reads_events_and_it_first_waits_for_the_driver_without_the_gil(bench, cuda, monkeypatch):
    threads, query = set(), torch.cuda.Event.query
    monkeypatch.setattr(torch.cuda.Event, "query", lambda event: (threads.add(id(cuda.thread)), query(event))[1])
    with bench.running(), matcha.session() as session:
        train(cuda, 10, "session", session=session)
        assert session.last_step
    assert (len(threads), id(cuda.thread) in threads) == (1, False)
    assert cuda.calls.index("driver") < cuda.calls.index("query")


@pytest.mark.parametrize("holder", ["cuda.CUDAGraph", "accelerator.Graph"])
def test_a_capture_lets_a_read_on_another_thread_finish_first(cuda, monkeypatch, holder):
    monkeypatch.setattr(cuda_events, "_READER_WAIT_S", 60)
    monkeypatch.setattr(torch.accelerator, "Graph", cuda._graph_class(), raising=False)
    (captures := cuda_events.GraphCaptures()).watch(torch.cuda)
    graph = operator.attrgetter(holder)(torch)()
    with captures.reading:
        (thread := threading.Thread(target=graph.capture_begin)).start()
        eventually(lambda: captures.under_way)
        assert cuda.captures == 0
    thread.join()
    assert cuda.captures == 1
    captures.stop_watching()


def test_a_graph_that_is_dropped_halfway_does_not_stop_the_clock(bench, cuda):
    with bench.running():
        train(cuda, 5)
        torch.cuda.CUDAGraph().capture_begin()
        train(cuda, 30)
    assert scored(cuda, steps_of(cuda))[0] < 0.02


def test_work_on_another_thread_is_not_followed_and_says_so(bench, cuda):
    def generate():
        for _ in range(20):
            with bench.tracer.start_as_current_span("generate"):
                cuda.launch("generate", 0.2, 600, host_s=0.01)
            cuda.wait()

    with bench.running():
        (thread := threading.Thread(target=generate)).start()
        thread.join()
    assert scored(cuda, bench.spans("generate"), "generate")[1] == 1


def test_optimizers_that_step_inside_backward_leave_the_training_thread_as_it_is(bench, cuda):
    weights = [torch.nn.Parameter(torch.zeros(1)) for _ in range(300)]
    with bench.running():
        for weight in weights:
            weight.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([weight]): own.step())  # noqa: B008
        for _ in range(8):
            with bench.tracer.start_as_current_span("backward"):
                cuda.launch("backward", 0.09, 600, spread=0.6, host_s=0.01)
                (autograd := threading.Thread(target=torch.cat(weights).sum().backward)).start()  # as on CUDA
                autograd.join()
            cuda.wait()
    assert error_of(cuda, "backward") < 0.05


def test_another_frameworks_steps_are_not_timed_by_pytorchs_idle_stream(bench, cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace())
    its_own = Stream()
    with bench.running():
        for _ in range(40):
            with bench.tracer.start_as_current_span("step"):
                cuda.stream = its_own
                cuda.launch("step", 0.09, 600, spread=0.6, host_s=0.01)
                cuda.stream = None
            cuda.sleep(its_own.free_at - cuda.now)
    assert scored(cuda, steps_of(cuda))[1] >= 0.94


@pytest.mark.parametrize("lag_s", [0.03, 0.08, 0.15])
def test_an_estimate_of_equal_steps_is_right_however_far_behind_the_gpu_is(bench, cuda, lag_s):
    with bench.running(), matcha.session() as session:
        for number in range(30):
            session.step_begin()
            cuda.launch("step", 0.1, 600, spread=0)
            cuda.wait(lag_s)
            estimate = session.step_end(number)
    assert estimate.energy_j == pytest.approx(60, rel=0.05)


def test_a_session_leaves_out_earlier_work_and_admits_what_it_could_not_wait_for(bench, cuda):
    with bench.running():
        cuda.launch("earlier", 1, 600)
        with matcha.session() as whole:
            cuda.launch("step", 0.5, 600)
        with matcha.session() as cut:
            cuda.launch("long", 8, 600)
    assert whole.result.total_energy_j == pytest.approx(cuda.true_j("step")[0], rel=0.1)
    assert (whole.result.incomplete, cut.result.incomplete) == (False, True)


def test_a_flush_in_the_loop_spoils_no_step(bench, cuda):
    with bench.running():
        for number in range(1, 7):
            with bench.tracer.start_as_current_span("step"):
                cuda.launch("step", 3.5, 600, spread=0.5)
            assert bench.provider.force_flush()
            assert len(bench.spans("step")) == number
    assert error_of(cuda, "step") < 0.02


def test_a_flush_from_another_thread_spoils_no_step(bench, cuda):
    def queue_a_step():
        with bench.tracer.start_as_current_span("step"):
            cuda.queue("step", 0.2, 600, spread=0.4)
        return max(cuda.default_streams[0].free_at - 0.4 - cuda.now, 1e-3) if len(cuda.kernels) < 60 else None

    with bench.running():
        bench.clock.repeat("training", queue_a_step)
        for _ in range(6):
            cuda.sleep(2.5)
            bench.provider.force_flush()
    assert error_of(cuda, "step") < 0.02


def test_values_stay_with_their_step_however_far_behind_the_gpu_is(bench, cuda):
    with bench.running():
        for number in range(1, 9):
            with bench.tracer.start_as_current_span("step"):
                cuda.launch("step", 8 if number % 4 else 1, 600, host_s=0.01)
                matcha.record(tokens=number)
            cuda.wait(leaving_s=0 if number % 4 == 0 else 100)
    assert [step.attributes["matcha.tokens"] for step in steps_of(cuda)] == [*range(1, 9)]


def test_a_long_evaluation_that_is_told_of_only_at_its_end_has_its_energy(bench, cuda):
    with bench.running():
        loop = Loop(shared_runtime.current().run.tracker, StepSource.HUGGING_FACE, 0)
        cuda.launch("step", 0.5, 600)
        loop.end_step(1, 1, {}, UNKNOWN)
        cuda.launch("eval", 25, 400)
        cuda.wait()
        loop.end_pause("train.eval")
        loop.end()
    assert bench.spans("train.eval")[0].attributes[ENERGY] == pytest.approx(cuda.true_j("eval")[0], rel=0.01)
