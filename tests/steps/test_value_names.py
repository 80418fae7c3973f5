"""Every value that a job records is kept, under one name on its span, in its run file and as a gauge."""

import itertools
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.metrics import MeterProvider

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._records import value_names
from opentelemetry_instrumentation_matcha._records.value_names import ValueNames, gauge_name
from support.jobs import records_in

PREFIX = "matcha.train.metric."
LONG = "gradients/" + "block." * 12


def own(values):
    return {name.removeprefix(PREFIX): value for name, value in values.items() if name.startswith(PREFIX)}


def record_step(bench, *calls):
    with bench.tracer.start_as_current_span("step"):
        bench.work(1)
        for values in calls:
            matcha.record(**values)


def dropped(bench):
    return bench.values("matcha.dropped", by="matcha.reason")["value"]


def test_each_value_has_its_name_and_its_gauge(bench, tmp_path, warnings):
    kept = {"损失": 1, "α": 2, "λ_1": 3, "σ_1": 4, "reward+": 5, "reward-": 6, "🔥": 7, "précision": 8}  # noqa: RUF001
    with bench.running(output=tmp_path / "run.jsonl"):
        record_step(bench, kept)
    (step,) = records_in(tmp_path / "run.jsonl", "step")
    assert own(bench.spans("step")[0].attributes) == step["train_metrics"] == kept
    gauges = {name: metric.data.data_points[0].value for name, metric in own(bench.metrics()).items()}
    names = ["u635f_u5931", "alpha", "lambda_1", "sigma_1", "reward_plus", "reward_minus", "u1f525", "precision"]
    assert gauges == dict(zip(names, kept.values(), strict=True))
    assert warnings() == []


@pytest.mark.parametrize(
    ("key", "name"),
    [
        *[("Train/Loss", "train_loss"), ("acc@1", "acc_1"), ("reward+", "reward"), ("_lr", "lr"), ("a__b", "a__b")],
        *[("loss ↓", "loss"), ("Tokens", "tokens"), ("7", "7"), (LONG, "gradients_" + "block_" * 9)],
    ],
)
def test_a_name_that_clashes_with_none_is_in_its_plain_form(key, name):
    assert ValueNames().of([key, "other"]) == [name, "other"]
    assert gauge_name(name) == name


@pytest.mark.parametrize(
    "names",
    [
        {"loss": "loss", "LOSS": "LOSS_2", "Loss": "Loss_3"},
        {"reward": "reward", "reward+": "reward+", "-reward": "-reward", "reward%": "reward%"},
        {"val_loss": "val_loss", "val/loss": "val/loss_2", "val__loss": "val__loss_3"},
        {LONG + "weight": LONG + "weight", LONG + "bias": LONG + "bias"},
        {"": "unnamed", "\ud800": "_", "+": "+", "alpha": "alpha", "α": "α_2"},  # noqa: RUF001
    ],
)
def test_names_that_clash_stay_apart_in_any_order(names):
    for keys in itertools.permutations(names):
        assert ValueNames().of(keys) == [names[key] for key in keys]


def test_a_name_that_clashes_with_an_earlier_one_leaves_it_alone_and_says_so(bench, warnings):
    with bench.running():
        for _ in range(2):
            record_step(bench, {"Loss": 1}, {"loss": 2}, {"reward+": 3}, {"reward-": 4})
    expected = {"loss": 1, "loss_2": 2, "reward": 3, "reward-": 4}
    assert [own(span.attributes) for span in bench.spans("step")] == [expected] * 2
    assert warnings() == ["matcha: the value 'loss' is kept as 'loss_2', so that it stays apart"]


def test_no_other_name_takes_the_place_of_tokens(bench):
    with bench.running():
        record_step(bench, {"tokens%": 1})
        record_step(bench, {"tokens": 500}, {"tokens%": 0.5})
    last = bench.spans("step")[-1].attributes
    assert (last["matcha.tokens"], own(last)) == (500, {"tokens%": 0.5})


_PIECES = st.sampled_from(["a", "A", "_", "-", "+", "/", " ", "2", "α", "alpha", "tokens", "损" * 90, "x" * 150])  # noqa: RUF001
_KEYS = st.text(max_size=4) | st.lists(_PIECES, max_size=3).map("".join)


@given(st.lists(st.sets(_KEYS, max_size=8), max_size=4))
def test_any_keys_get_gauges_that_the_sdk_takes_and_prometheus_keeps_apart(calls):
    names, keys = ValueNames("tokens"), set().union(*calls)
    for call in calls:
        names.of(call)
    meter = MeterProvider(shutdown_on_exit=False).get_meter("test")
    gauges = [meter.create_observable_gauge(PREFIX + gauge_name(name)).name for name in names.of(keys)]
    assert len({tuple(re.findall("[a-z0-9]+", gauge)) for gauge in gauges}) == len(keys)


def test_a_key_for_each_step_keeps_its_value_but_is_not_remembered(monkeypatch):
    monkeypatch.setattr(value_names, "_MOST_KEYS", 3)
    names = ValueNames()
    assert [names.of([f"Loss/{n}"]) for n in range(9)] == [[f"loss_{n}"] for n in range(9)]
    assert names.of(["LOSS/1", "LOSS/8"]) == ["LOSS/1_2", "loss_8"]


def test_too_many_values_are_counted_and_cost_no_tokens(bench, warnings):
    with bench.running():
        record_step(bench, {f"k{n}": n for n in range(1000)} | {"tokens": 5})
    step = bench.spans("step")[0].attributes
    assert (len(own(step)), dropped(bench), step["matcha.tokens"]) == (64, 1000 - 64, 5)
    assert ["more than 64 names" in warning for warning in warnings()] == [True]


def test_what_is_no_usable_number_is_counted_and_warned_of(bench, warnings):
    with bench.running():
        record_step(bench, {"loss": math.nan, "norm": math.inf, "tokens": -1, "text": "x", "absent": None, "ok": 1})
    assert (own(bench.spans("step")[0].attributes), dropped(bench)) == ({"ok": 1}, 4)
    assert [warning.split(",")[0] for warning in sorted(warnings())] == [
        f"matcha: record() leaves out {name}" for name in ("loss", "text")
    ]
