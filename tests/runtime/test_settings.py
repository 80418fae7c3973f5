import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentelemetry_instrumentation_matcha import environment_variables
from opentelemetry_instrumentation_matcha._log import forget_warnings
from opentelemetry_instrumentation_matcha._runtime.settings import Settings, read_settings

NAMES = [field.name for field in dataclasses.fields(Settings) if field.name != "read_interval_s"]


def variable(name):
    return f"OTEL_PYTHON_MATCHA_{name.upper()}"


def test_each_setting_has_its_variable():
    declared = {name: value for name, value in vars(environment_variables).items() if name.startswith("OTEL_")}
    assert declared == {variable(name): variable(name) for name in NAMES}


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("gpus", " 0, 1 ", (0, 1)),
        ("gpus", "0-3", (0, 1, 2, 3)),
        ("gpus", "0 - 1 3", (0, 1, 3)),
        ("gpus", "[2, 0, 2]", (2, 0)),
        ("gpus", '"0,1"', (0, 1)),
        ("gpus", "GPU-5a1a,1", ("GPU-5a1a", 1)),
        ("gpus", "ALL", None),
        ("gpus", "-1", None),
        ("gpus", "", None),
        ("backend", " Simulated\r", "simulated"),
        ("run_id", "'sweep 7'", "sweep 7"),
        ("run_id", "caf\udce9", "caf?"),
        ("labels", " team = vision ,url=a=b,", {"team": "vision", "url": "a=b"}),
        ("labels", '"a=1,b=2"', {"a": "1", "b": "2"}),
        ("summary", "True", True),
        ("auto_steps", "OFF", False),
        ("auto_steps", "0", False),
        ("step_spans", "iter*, my step", ("iter*", "my step")),
        ("max_spans_per_second", "2.5", 2.5),
        ("span_ranks", "0,8-15", (range(1), range(8, 16))),
        ("span_ranks", "none", ()),
    ],
)
def test_values_are_read_as_people_type_them(warnings, name, typed, value):
    forget_warnings()
    assert getattr(read_settings({}, {variable(name): typed}), name) == value
    assert warnings() == []


@pytest.mark.parametrize(
    ("name", "given_value", "value"),
    [
        ("gpus", 0, (0,)),
        ("gpus", range(2), (0, 1)),
        ("gpus", [1, "GPU-a"], (1, "GPU-a")),
        ("labels", {"lr": 0.1, "note": "a,b"}, {"lr": "0.1", "note": "a,b"}),
        ("auto_steps", False, False),
        ("spans", ["a,b"], ("a,b",)),
        ("span_ranks", 0, (range(1),)),
    ],
)
def test_keywords_take_python_values_and_win(name, given_value, value):
    assert getattr(read_settings({name: given_value}, {variable(name): "7"}), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("gpus", "first"),
        ("gpus", "3-1"),
        ("gpus", "0-999999999"),
        ("backend", "cuda"),
        ("run_id", "x" * 257),
        ("labels", "team"),
        ("labels", "=x"),
        ("labels", ",".join(f"k{n}=v" for n in range(33))),
        ("summary", "maybe"),
        ("max_spans_per_second", "0"),
        ("max_spans_per_second", "nan"),
        ("span_ranks", "-2"),
    ],
)
def test_a_bad_value_is_named_once_with_the_default(warnings, name, typed):
    forget_warnings()
    for _ in range(2):
        assert read_settings({}, {variable(name): typed}) == Settings()
    (warning,) = warnings()
    assert variable(name) in warning
    assert typed[:20] in warning
    assert "; using " in warning


def test_an_unknown_keyword_is_named(warnings):
    forget_warnings()
    assert read_settings({"gpu": 0}, {}) == Settings()
    assert "'gpu'" in warnings()[0]


def test_usematchas_variables_still_work():
    old = {"MATCHA_BACKEND": "NVML", "MATCHA_RUN_ID": "old"}
    assert read_settings({}, old) == Settings(backend="nvml", run_id="old")
    assert read_settings({}, old | {variable("run_id"): "new"}).run_id == "new"


@given(st.sampled_from(NAMES), st.one_of(st.text(), st.floats(), st.lists(st.integers()), st.binary()))
def test_a_setting_can_affect_only_itself(name, value):
    settings = read_settings({name: value}, {}, quiet=True)
    assert dataclasses.replace(settings, **{name: getattr(Settings(), name)}) == Settings()
