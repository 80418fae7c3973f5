"""Automatic steps, with real torch on a manual clock. Unless a test says otherwise there are ten true steps."""

import pickle
from itertools import pairwise

import pytest

from opentelemetry_instrumentation_matcha._steps import optimizer as optimizer_steps
from opentelemetry_instrumentation_matcha._steps import tracker
from support.bench import ENERGY

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

TEN = list(range(1, 11))


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def sgd(module, kind=torch.optim.SGD, **options):
    return kind(module.parameters(), lr=0.01, **options)


def loss(model):
    return model(torch.ones(2, 4)).square().mean()


def train(bench, model, *optimizers, steps=10, seconds=0.1):
    for _ in range(steps):
        model.zero_grad()
        loss(model).backward()
        bench.work(seconds, 500)
        for optimizer in optimizers:
            bench.work(seconds / 10)
            optimizer.step()


def numbers(bench):
    return [span.attributes["matcha.step"] for span in bench.spans("train.step")]


def durations(bench):
    return [(span.end_time - span.start_time) / 1e9 for span in bench.spans("train.step")[1:]]


def test_steps_run_from_boundary_to_boundary_with_their_energy(bench, model):
    with bench.running():
        bench.work(3)
        optimizer = sgd(model)
        bench.work(50)  # compiling
        train(bench, model, optimizer)
    first, *rest = steps = bench.spans("train.step")
    assert numbers(bench) == TEN
    assert all(a.end_time == b.start_time for a, b in pairwise(steps))
    assert (first.start_time - bench.run().start_time) / 1e9 == pytest.approx(3)
    assert [span.attributes.get("matcha.warmup") for span in steps] == [True] + [None] * 9
    assert bench.mean_error(steps) < 0.015
    assert {(s.attributes["matcha.role"], s.attributes["matcha.step_source"]) for s in steps} == {("step", "optimizer")}
    (histogram,) = bench.points("matcha.train.step.energy")
    assert (histogram.count, histogram.sum) == (9, pytest.approx(sum(span.attributes[ENERGY] for span in rest)))


def test_each_step_is_a_trace_linked_to_the_run_and_the_current_span(bench, model):
    with bench.running(), bench.tracer.start_as_current_span("epoch") as epoch:
        train(bench, model, sgd(model))
    steps = bench.spans("train.step")
    assert len({span.context.trace_id for span in steps} - {epoch.context.trace_id}) == 10
    for span in steps:
        assert [link.context for link in span.links] == [bench.run().context, epoch.context]


def test_a_scheduler(bench, model):
    with bench.running():
        optimizer = sgd(model)
        train(bench, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3))
    assert numbers(bench) == TEN


def test_an_optimizer_built_before_us(bench, model):
    optimizer = sgd(model)
    with bench.running():
        train(bench, model, optimizer)
    assert numbers(bench) == TEN


def test_an_unpickled_optimizer(bench, model):
    with bench.running():
        train(bench, *pickle.loads(pickle.dumps((model, sgd(model, torch.optim.Adam)))))
    assert numbers(bench) == TEN


def test_gradient_accumulation(bench, model):
    with bench.running():
        optimizer = sgd(model)
        for batch in range(1, 41):
            loss(model).backward()
            bench.work(0.05)
            if batch % 4 == 0:
                optimizer.step()
    assert durations(bench) == pytest.approx([0.2] * 9)


def test_lbfgs_with_its_many_closure_calls(bench, model):
    def closure():
        model.zero_grad()
        bench.work(0.05)
        (value := loss(model)).backward()
        return value

    with bench.running():
        optimizer = sgd(model, torch.optim.LBFGS)
        for _ in range(10):
            optimizer.step(closure)
    assert numbers(bench) == TEN


@pytest.mark.usefixtures("process_group")
def test_fsdp2(bench, model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with bench.running():
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        train(bench, model, sgd(model))
    assert numbers(bench) == TEN


@pytest.mark.parametrize("options", [{}, {"fused": True}])
@pytest.mark.parametrize("optimizer_count", [1, 2])
def test_steps_that_a_grad_scaler_skips_still_count(bench, model, options, optimizer_count):
    with bench.running():
        optimizers = [sgd(part, **options) for part in ([model] if optimizer_count == 1 else model)]
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for step in range(10):
            model.zero_grad()
            scaler.scale(loss(model)).backward()
            if step in (0, 4, 9):
                model[0].weight.grad[0, 0] = float("inf")
            bench.work(0.1)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 1  # it halved at each of the three overflows
    assert durations(bench) == pytest.approx([0.1] * 9)


def test_muon_and_adamw_make_one_step_that_ends_with_the_last(bench, model):
    with bench.running():
        weights, biases = ([getattr(layer, name) for layer in model] for name in ("weight", "bias"))
        train(bench, model, torch.optim.Muon(weights), torch.optim.AdamW(biases))
        ended = bench.clock.time_ns()
    assert durations(bench) == pytest.approx([0.12] * 9)
    assert bench.spans("train.step")[-1].end_time == pytest.approx(ended, abs=1000)


def test_a_gan_follows_the_round_rule(bench, model):
    with bench.running():
        critic, generator = map(sgd, model)
        for _ in range(10):
            train(bench, model, critic, steps=5)
            train(bench, model, generator, steps=1)
    assert numbers(bench) == list(range(1, 51))


@pytest.mark.parametrize("parent_was_built", [False, True])
def test_a_subclass_that_calls_its_parents_step(bench, model, parent_was_built):
    class Parent(torch.optim.Optimizer):
        def __init__(self, parameters, lr):
            super().__init__(parameters, {"lr": lr})

        @torch.no_grad()
        def step(self):
            pass

    class Child(Parent):
        @torch.no_grad()
        def step(self):
            super().step()

    with bench.running():
        if parent_was_built:
            sgd(model, Parent)
        train(bench, model, sgd(model, Child), steps=50)
    assert numbers(bench) == list(range(1, 51))


def test_a_container_that_steps_its_optimizers_twice(bench, model):
    class Container(torch.optim.Optimizer):
        def __init__(self, parts):
            self.inner = [sgd(part) for part in parts]
            super().__init__(parts.parameters(), {})

        def step(self):
            for optimizer in self.inner * 2:
                optimizer.step()

    with bench.running():
        train(bench, model, Container(model))
    assert numbers(bench) == TEN


@pytest.mark.usefixtures("process_group")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_zero_redundancy_optimizer(bench, model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with bench.running():
        train(bench, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))
    assert numbers(bench) == TEN


def test_an_optimizer_for_each_parameter_stepped_in_backward(bench, model):
    with bench.running():
        optimizers = {parameter: torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
        train(bench, model)
    assert sum(span.attributes["matcha.step_count"] for span in bench.spans("train.step")) == 10


def test_a_new_optimizer_for_each_trial(bench, model):
    with bench.running():
        trials = []
        for _ in range(5):
            trials.append(sgd(model))
            train(bench, model, trials[-1], steps=2)
    assert numbers(bench) == TEN


def test_a_class_that_is_not_an_optimizer_needs_a_span(bench, model):
    class Homemade:
        def step(self):
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad

    with bench.running():
        train(bench, model, Homemade())
        with bench.tracer.start_as_current_span("step"):
            train(bench, model, Homemade(), steps=1)
    assert [span.name for span in bench.spans()] == ["step", "train.run"]


def test_a_checkpoints_phantom_step_is_ignored(bench, model):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    with bench.running():
        optimizer = sgd(model, torch.optim.Adam)
        get_state_dict(model, optimizer)
        assert optimizer.state
        train(bench, model, optimizer)
    assert numbers(bench) == TEN


def test_so_is_one_long_after_the_start(bench, model):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    with bench.running():
        train(bench, model, optimizer := sgd(model), steps=50)
        optimizer.zero_grad()
        get_state_dict(model, optimizer)  # SGD keeps no state, so this steps it every time
    assert numbers(bench)[-1] == 50


def test_a_step_that_raises_hides_no_later_one(bench, model):
    with bench.running():
        optimizer = sgd(model)
        train(bench, model, optimizer, steps=4)
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(bench, model, optimizer, steps=6)
    assert numbers(bench) == TEN


def test_a_bug_in_our_hook_does_not_reach_the_job(bench, model, warnings, monkeypatch):
    warnings.expect_failures = True
    monkeypatch.setattr(optimizer_steps.OptimizerSteps, "updated", lambda *args: 1 / 0)
    with bench.running():
        train(bench, model, sgd(model))
    assert len(warnings()) == 1


def test_uninstrumenting_restores_torch(bench, model):
    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

    before = torch.optim.Optimizer.__init__, torch.amp.GradScaler.step, dict(hooks)
    with bench.running():
        train(bench, model, optimizer := sgd(model))
    train(bench, model, optimizer)
    assert (torch.optim.Optimizer.__init__, torch.amp.GradScaler.step, dict(hooks)) == before
    assert numbers(bench) == TEN


def test_step_spans_silence_the_optimizer(bench, model):
    with bench.running():
        optimizer = sgd(model)
        for _ in range(10):
            with bench.tracer.start_as_current_span("step"):
                train(bench, model, steps=1)
            optimizer.step()
    assert (len(bench.spans("step")), numbers(bench)) == (10, [])
    assert bench.points("matcha.train.step.duration")[0].count == 10


def test_spans_between_boundaries_are_phases(bench, model):
    with bench.running():
        optimizer = sgd(model)
        train(bench, model, optimizer, steps=1)
        for _ in range(3):
            with bench.tracer.start_as_current_span("iteration"):
                bench.span("forward", 1)
                bench.work(9)
                optimizer.step()
                bench.work(0.001)
        bench.span("final evaluation", 30)
    roles = {name: [span.attributes["matcha.role"] for span in bench.spans(name)] for name in ("iteration", "forward")}
    assert roles["iteration"] == ["other"] * 3
    assert roles["forward"][1:] == ["phase"] * 2
    assert bench.spans("final evaluation")[0].attributes["matcha.role"] == "other"


def test_a_slow_step_is_delivered_without_waiting_for_the_next(bench, model):
    with bench.running():
        train(bench, model, sgd(model), steps=2, seconds=100)
        bench.work(5)
        assert numbers(bench) == [1, 2]
    assert bench.mean_error(bench.spans("train.step")) < 0.002


@pytest.mark.parametrize(("settings", "most_per_second"), [({}, 50), ({"max_spans_per_second": 5}, 5)])
def test_fast_steps_share_spans_and_all_are_counted(bench, model, settings, most_per_second):
    with bench.running(**settings):
        train(bench, model, sgd(model), steps=1000, seconds=0.003 / 1.1)
    steps = bench.spans("train.step")
    assert 2 * most_per_second < len(steps) <= 3 * most_per_second + 2
    assert sum(span.attributes["matcha.step_count"] for span in steps) == numbers(bench)[-1] == 1000
    assert steps[5].attributes["matcha.energy_per_step_j"] == pytest.approx(1.5, rel=0.04)
    assert bench.points("matcha.train.step.energy")[0].count == 999


@pytest.mark.parametrize(("module", "limit"), [(optimizer_steps, "_MOST_UPDATES"), (tracker, "_TIMED_BURST")])
def test_steps_past_a_limit_are_counted_but_not_timed(bench, model, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 20)
    with bench.running():
        train(bench, model, optimizer := sgd(model), steps=2, seconds=1)
        bench.work(1.01)
        train(bench, model, optimizer, steps=48, seconds=1e-6)
    assert sum(span.attributes["matcha.step_count"] for span in bench.spans("train.step")) == 50
    dropped = bench.values("matcha.dropped", by="matcha.reason")["step_timing"]
    assert dropped >= 28
    assert bench.points("matcha.train.step.duration")[0].count + dropped == 49


@pytest.mark.parametrize(("settings", "histogram_count"), [({"auto_steps": False}, 0), ({"span_ranks": "1-7"}, 9)])
def test_automatic_spans_can_be_turned_off(bench, model, settings, histogram_count):
    with bench.running(**settings):
        train(bench, model, sgd(model))
    assert numbers(bench) == []
    assert sum(point.count for point in bench.points("matcha.train.step.energy")) == histogram_count


COMPILED = """
    import json, torch
    from torch._dynamo.testing import CompileCounter

    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    counts = {}
    for part in ("model", "step", "subclass", "loop", "scaled loop"):
        torch._dynamo.reset()
        counter, model = CompileCounter(), torch.nn.Linear(4, 1)
        optimizer = (Child if part == "subclass" else torch.optim.SGD)(model.parameters(), lr=0.01)
        scaler = torch.amp.GradScaler("cpu")
        compiled = lambda function, *parts: torch.compile(function, backend=counter) if part in parts else function
        forward, step = compiled(model, "model"), compiled(optimizer.step, "step", "subclass")

        def iteration():
            loss = forward(torch.ones(2, 4)).sum()
            if part == "scaled loop":
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss.backward()
                step()
            optimizer.zero_grad()

        iteration = compiled(iteration, "loop", "scaled loop")
        for _ in range(3):
            iteration()
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(17):
                iteration()
        counts[part] = counter.frame_count, counter.op_count
    print(json.dumps(counts))
"""


def test_torch_compile_builds_the_same_graphs_and_never_recompiles(jobs):
    jobs.with_gpus(300)
    without = jobs.instrumented(COMPILED, OTEL_PYTHON_DISABLED_INSTRUMENTATIONS="matcha")
    with_us = jobs.instrumented(COMPILED)
    assert with_us.stdout == without.stdout
    assert len(with_us.stderr.splitlines()) == len(without.stderr.splitlines()), with_us.stderr
    assert sum(span.attributes["matcha.step_count"] for span in jobs.got.spans("train.step")) == 100
