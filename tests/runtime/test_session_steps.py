"""A session finds the steps that it does not mark, as the instrumentor does."""

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from support.bench import ENERGY
from support.jobs import records_in

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def near(value):
    return pytest.approx(value, rel=0.03)


def new_optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


def train(bench, optimizers, steps, seconds=1.0):
    for _ in range(steps):
        for optimizer in optimizers:
            bench.work(seconds / len(optimizers), 400)
            optimizer.step()
        matcha.record(tokens=100)


def hooks():
    from torch.optim.optimizer import _global_optimizer_post_hooks

    return len(_global_optimizer_post_hooks), torch.optim.Optimizer.__init__


@pytest.mark.parametrize("count", [1, 2])
def test_a_plain_loop_has_results_spans_and_records(bench, tmp_path, count):
    optimizers = [new_optimizer() for _ in range(count)]
    with bench.alone(), matcha.session(output=tmp_path / "run.jsonl") as session:
        assert (session.steps_completed, session.last_step) == (0, None)
        for number in range(1, 11):
            train(bench, optimizers, 1)
            assert (session.steps_completed, session.last_step.step, session.last_step.settled) == (number, number, 0)
        assert session.last_step.energy_j == near(400)
    result, last = session.result, session.last_step
    assert (result.total_steps, result.total_tokens, result.energy_per_step_j) == (10, 1000, near(400))
    assert (last.settled, last.tokens, last.energy_j) == (True, 100, bench.spans("train.step")[-1].attributes[ENERGY])
    assert bench.steps() == [(number, "optimizer") for number in range(1, 11)]
    assert [step["step"] for step in records_in(tmp_path / "run.jsonl", "step")] == list(range(1, 11))


def test_an_estimate_waits_for_its_own_step(bench):
    with bench.alone(), matcha.session() as session:
        optimizers = [new_optimizer()]
        train(bench, optimizers, 2)
        second = session.last_step
        train(bench, optimizers, 1, seconds=2)
        third = session.last_step
        settled = [(step.step, step.settled, step.energy_j) for step in (third.wait(), second.wait())]
    assert settled == [(3, True, near(800)), (2, True, near(400))]


def test_under_the_instrumentor_it_counts_its_own_share_of_fast_steps_by_the_runs_numbers(bench):
    with bench.running():
        optimizers = [new_optimizer()]
        train(bench, optimizers, 503, seconds=0.002)
        with matcha.session() as session:
            train(bench, optimizers, 500, seconds=0.002)
        train(bench, optimizers, 100, seconds=0.002)
    last = session.last_step
    assert (session.result.total_steps, session.steps_completed, last.step, last.settled) == (500, 500, 1003, True)
    assert (last.energy_j, last.tokens) == (near(0.8), 100)


def test_step_spans_replace_the_optimizers_steps(bench):
    with bench.alone(), matcha.session() as session:
        optimizers = [new_optimizer()]
        for _ in range(3):
            with bench.tracer.start_as_current_span("step"):
                train(bench, optimizers, 2)
        assert (session.steps_completed, session.last_step.energy_j) == (3, near(800))
    assert (session.result.total_steps, session.last_step.settled) == (3, True)


@pytest.mark.parametrize("as_keyword", [True, False])
def test_auto_steps_turns_it_off(bench, monkeypatch, as_keyword):
    monkeypatch.setenv("OTEL_PYTHON_MATCHA_AUTO_STEPS", "" if as_keyword else "false")
    before = hooks()
    with bench.alone(), matcha.session(auto_steps=False if as_keyword else None) as session:
        train(bench, [new_optimizer()], 3)
        assert hooks() == before
    assert (session.result.total_steps, session.last_step, bench.steps()) == (0, None, [])


def test_a_session_that_marks_steps_counts_only_those(bench, tmp_path):
    with bench.alone():
        optimizers, session = [new_optimizer()], matcha.Session(output=tmp_path / "run.jsonl")
        for number in (1, 2):
            with session:
                train(bench, optimizers, 3, seconds=0.05)
                with session.step(number):
                    train(bench, optimizers, 5)
                train(bench, optimizers, 3)
    assert (session.result.total_steps, session.last_step.step, session.result.energy_per_step_j) == (2, 2, near(2000))
    assert bench.steps() == [(1, "session"), (2, "session")]
    assert len(records_in(tmp_path / "run.jsonl", "step")) == 2


def test_a_session_that_is_dropped_in_a_step_keeps_no_later_one_from_its_steps(bench):
    with bench.alone():
        session = matcha.Session().start()
        session.step_begin()
        with matcha.session() as session:
            train(bench, [new_optimizer()], 3)
        matcha.Session().start().stop()
        assert shared_runtime.current() is None
    assert (session.result.total_steps, bench.steps()) == (3, [(number, "optimizer") for number in (1, 2, 3)])


def test_a_long_lead_in_stays_out_of_the_result(bench):
    with bench.alone(), matcha.session() as session:
        train(bench, [new_optimizer()], 20)
        with session.step(1):
            bench.work(5)
    assert (session.result.total_steps, session.result.energy_per_step_j) == (1, near(2000))


def test_the_numbers_go_on_in_a_later_part(bench):
    optimizers, session = [new_optimizer()], matcha.Session()
    with bench.alone():
        for _ in range(2):
            with session:
                train(bench, optimizers, 3)
            train(bench, optimizers, 10)
    assert bench.steps() == [(number, "optimizer") for number in range(1, 7)]
    assert (session.result.total_steps, session.last_step.step, session.result.energy_per_step_j) == (6, 6, near(400))


@pytest.mark.parametrize("last", ["session", "instrumentor"])
def test_the_hooks_stay_until_their_last_user_goes(bench, last):
    optimizers, before, instrumentor = [new_optimizer()], hooks(), matcha.MatchaInstrumentor()
    with bench.alone():
        stops = {"session": matcha.Session().start().stop, "instrumentor": instrumentor.uninstrument}
        instrumentor.instrument()
        train(bench, optimizers, 2)
        for name in sorted(stops, key=lambda name: name == last):
            stops[name]()
            train(bench, optimizers, 2)
    assert (len(bench.steps()), hooks()) == (4, before)
