"""A job chooses its own step numbers and span times. No choice makes its run file unreadable."""

import json
from fractions import Fraction

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.runfiles import EPOCH_S, Recording, write

SECOND = 10**9


def steps_found(file, capsys):
    assert main(["report", str(file)]) == 0
    capsys.readouterr()
    assert main(["diff", "--json", str(file), str(file)]) == 0
    return json.loads(capsys.readouterr().out)["runs"][0]["total_steps"]


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("step", {"step": 2**70}),
        ("step", {"step": 10**400}),
        ("step", {"step": -1}),
        ("step", {"tokens": 2**64}),
        ("step", {"duration_s": -2.0, "step_source": "span"}),
        ("step", {"start_ns": -5 * SECOND}),
        ("step", {"ts": "2027-01-15T08:00:02.0.0Z", "end_ns": (EPOCH_S + 2) * 1e9}),
        ("span", {"ts": "1970-01-01T00:00:01.800.0Z", "start_ns": EPOCH_S + 0.25, "end_ns": EPOCH_S + 0.5}),
        ("span", {"ts": "59009-08-23T08:00:00.000Z", "start_ns": EPOCH_S * 10**12, "end_ns": EPOCH_S * 10**12}),
        ("span", {"start_ns": -5 * SECOND, "end_ns": -SECOND}),
        ("span", {"duration_s": -1.0}),
        ("phases", {"phases": [{"name": "forward", "duration_s": -1.0}]}),
        ("metric", {"name": "val_loss", "value": 1.0, "step": 2**70}),
        ("energy", {"gpus": [{"idx": 0, "memory_used_bytes": 2**64 - 1}]}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_earlier_versions_wrote_opens(file, capsys, kind, fields):
    run = Recording().step(10)
    run = run.step(10, **fields) if kind == "step" else run.step(10).add(kind, fields)
    file.write_text(run.step(10).end().text())
    assert steps_found(file, capsys) == 3


def test_a_step_number_beyond_otlp_is_left_out_of_an_upload(file, receiver):
    write(file, Recording(usematcha=True).step(10, number=2**70).end())
    assert main(["upload", str(file), "--otlp", receiver.endpoint]) == 0
    assert ["matcha.step" in span.attributes for span in receiver.spans("train.step")] == [False]


@pytest.mark.parametrize(
    "times",
    [
        pytest.param(lambda now: (now + SECOND, now - SECOND), id="reversed"),
        pytest.param(lambda now: (-5 * SECOND, -SECOND), id="before 1970"),
        pytest.param(lambda now: (0, now), id="zero"),
        pytest.param(lambda now: (now / 1e9 - 1, now / 1e9), id="seconds"),
        pytest.param(lambda now: (now * 1000 - SECOND, now * 1000), id="picoseconds"),
        pytest.param(lambda now: (float(now - SECOND), float(now)), id="floats"),
        pytest.param(lambda now: (Fraction(now - SECOND), Fraction(now)), id="unknown to json, as numpy's are"),
    ],
)
def test_what_is_written_now_opens_and_uploads(bench, file, receiver, capsys, times):
    with bench.running(output=file):
        for name in ("other", "step", "forward"):
            with bench.tracer.start_as_current_span("step" if name == "forward" else "epoch"):
                bench.work(1, 300)
                start, end = times(bench.clock.time_ns())
                bench.tracer.start_span(name, start_time=start).end(end)
    assert steps_found(file, capsys) == 2
    assert main(["upload", str(file), "--otlp", receiver.endpoint]) == 0
    assert (len(receiver.spans("step")), len(receiver.spans("train.run"))) == (2, 1)
