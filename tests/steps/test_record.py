"""`record`, tokens, cost and carbon, on the manual clock."""

import math
import re

import pytest
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._steps import values
from support.bench import ENERGY
from support.jobs import records_in

LOSS = "matcha.train.metric.loss"


def recorded(bench, name):
    return [
        (s.attributes["matcha.step"], s.attributes.get("matcha.tokens"), s.attributes.get(LOSS))
        for s in bench.spans(name)
    ]


@pytest.mark.torch
@pytest.mark.parametrize("tokens_first", [True, False])
@pytest.mark.parametrize("loss_first", [True, False])
def test_values_land_on_their_step_before_or_after_the_update(bench, tokens_first, loss_first):
    torch = pytest.importorskip("torch")
    with bench.running():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for step in range(1, 6):
            matcha.record(tokens=100 * step if tokens_first else None)
            bench.work(0.2, 500)
            matcha.record(loss=step if loss_first else None)
            optimizer.step()
            bench.work(0.3)
            matcha.record(tokens=None if tokens_first else 100 * step, loss=None if loss_first else torch.tensor(step))
    assert recorded(bench, "train.step") == [(step, 100 * step, step) for step in range(1, 6)]


@pytest.mark.parametrize("where", ["before", "inside", "after"])
def test_values_land_on_their_step_span(bench, where):
    def record_if(place, step):
        if place == where:
            matcha.record(tokens=10, loss=0)
            matcha.record(tokens=10 * step, loss=step)

    with bench.running():
        for step in range(1, 4):
            record_if("before", step)
            with bench.tracer.start_as_current_span("step"):
                record_if("inside", step)
                bench.work(40, 500)
            bench.work(0.01)
            record_if("after", step)
    assert recorded(bench, "step") == [(step, 10 + 10 * step, step) for step in range(1, 4)]


def test_tokens_give_joules_per_token_everywhere(bench, tmp_path):
    with bench.running(output=tmp_path / "run.jsonl"), matcha.session() as session:
        bench.work(3, 500)
        for step in range(20):
            session.step_begin()
            bench.work(0.2)
            matcha.record(tokens=1000)
            session.update_metrics({"Train/Loss": 2.5})
            estimate = session.step_end(step)
    figures = [
        estimate.energy_per_token_j,
        session.result.energy_per_token_j,
        bench.spans("train.step")[-1].attributes["matcha.energy_per_token_j"],
        records_in(tmp_path / "run.jsonl", "step")[-1]["energy_per_token_j"],
        records_in(tmp_path / "run.jsonl", "session_end")[0]["energy_per_token_j"],
    ]
    assert figures == pytest.approx([0.1] * 5, rel=0.03)
    assert bench.points("matcha.train.tokens")[0].value == session.result.total_tokens == 20_000
    assert bench.points("matcha.train.metric.train_loss")[0].value == 2.5


def test_an_unsampled_steps_tokens_are_counted_but_put_on_no_other_step(bench):
    bench.provider.sampler = TraceIdRatioBased(0.3)
    tracer = bench.provider.get_tracer("sampled")
    with bench.running():
        for _ in range(100):
            with tracer.start_as_current_span("step"):
                bench.work(0.1)
                matcha.record(tokens=7)
    assert {span.attributes["matcha.tokens"] for span in bench.spans("step")} == {7}
    assert bench.points("matcha.train.tokens")[0].value == 700


@pytest.mark.torch
def test_a_tensor_on_a_device_is_never_read(bench, warnings):
    torch = pytest.importorskip("torch")

    class OnDevice(torch.Tensor):
        device, is_cuda = torch.device("cuda"), True

        def item(self):
            pytest.fail("this would wait for the device")

        __float__ = cpu = to = tolist = item

    with bench.running():
        for _ in range(3):
            with bench.tracer.start_as_current_span("step"):
                matcha.record(loss=torch.ones(()).as_subclass(OnDevice), lr=torch.tensor([0.5], requires_grad=True))
                bench.work(0.1)
    attributes = bench.spans("step")[0].attributes
    assert (LOSS in attributes, attributes["matcha.train.metric.lr"]) == (False, 0.5)
    assert len(warnings()) == 1
    assert "leaves out loss" in warnings()[0]


@pytest.mark.torch
def test_a_value_that_comes_now_and_then_joins_the_step_that_has_begun(bench):
    torch = pytest.importorskip("torch")
    with bench.running():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for step in range(1, 7):
            bench.work(0.1)
            matcha.record(tokens=1)
            matcha.record(loss=None if step % 3 else step)
            optimizer.step()
    assert [loss for _, _, loss in recorded(bench, "train.step")] == [None, None, 3, None, None, 6]


@pytest.mark.torch
def test_it_breaks_no_compiled_graph(bench):
    torch, record = pytest.importorskip("torch"), matcha.record

    @torch.compile(backend="eager", fullgraph=True)
    def double(x):
        record(tokens=x.numel(), loss=x)
        return 2 * x

    with bench.running():
        assert double(torch.ones(1)).item() == 2


def test_what_is_not_a_usable_number_is_left_out(bench):
    with bench.running(), bench.tracer.start_as_current_span("step"):
        matcha.record(tokens=-1, loss=math.nan, name="x", many=[1, 2])
        matcha.record(**{f"k{n}": n for n in range(100)})
        bench.work(1)
    names = [name for name in bench.spans("step")[0].attributes if "token" in name or ".metric." in name]
    assert names == [f"matcha.train.metric.k{n}" for n in range(64)]


def test_values_with_no_step_are_bounded_and_counted(bench, monkeypatch):
    monkeypatch.setattr(values, "_MOST_WAITING", 100)
    with bench.running():
        for _ in range(1000):
            matcha.record(tokens=1)
            bench.work(0.2)
        for _ in range(200):
            matcha.record(tokens=1)
    dropped = bench.values("matcha.dropped", by="matcha.reason")["value"]
    assert 100 < dropped < 200
    assert bench.points("matcha.train.tokens")[0].value == 1200 - dropped


def test_record_does_nothing_outside_a_run(warnings):
    matcha.record(tokens=1, loss=object())
    assert warnings() == []


def test_cost_and_carbon_reach_every_output(bench, tmp_path, monkeypatch, capsys):
    for name, value in {"PRICE_PER_KWH": "€ 0,25", "CO2_G_PER_KWH": "400", "PUE": "1.2"}.items():
        monkeypatch.setenv(f"OTEL_PYTHON_MATCHA_{name}", value)
    with bench.running(output=tmp_path / "run.jsonl", summary=True), matcha.session() as session:
        bench.work(600, 600)
    run, (end,) = bench.run().attributes, records_in(tmp_path / "run.jsonl", "session_end")
    printed = re.search(r" cost:([\d.]+) co2:([\d.]+)g$", capsys.readouterr().err).groups()
    pairs = [(run["matcha.cost"], run["matcha.co2_g"]), (end["cost"], end["co2_g"]), tuple(map(float, printed))]
    for pair in [*pairs, (session.result.cost, session.result.co2_g)]:
        assert pair == pytest.approx((0.03, 48), rel=0.005)
    assert run[ENERGY] == pytest.approx(360_000, rel=0.005)
    assert (end["price_per_kwh"], end["pue"]) == (0.25, 1.2)


@pytest.mark.parametrize(
    ("settings", "present"), [({}, []), ({"pue": 1.5}, []), ({"co2_g_per_kwh": 0}, ["matcha.co2_g"])]
)
def test_no_factor_is_invented(bench, settings, present):
    with bench.running(**settings):
        bench.train(1)
    assert [name for name in ("matcha.cost", "matcha.co2_g") if name in bench.run().attributes] == present
