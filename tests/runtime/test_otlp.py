"""OTLP over both transports, through an independent receiver: rotel decodes it and forwards it to ours."""

import sys

import pytest

from support.jobs import INSTRUMENT, ROOT
from support.nvml import uuid


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_spans_and_metrics_survive_the_wire(jobs, rotel, protocol):
    jobs.with_gpus(300)
    label = 'naïve "quoted" <b>\\n'
    jobs.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = rotel[protocol]
    if protocol == "grpc":  # the default
        del jobs.env["OTEL_EXPORTER_OTLP_PROTOCOL"]
    example = ROOT / "examples/manual_spans.py"
    job = jobs.run(INSTRUMENT, sys.executable, example, OTEL_PYTHON_MATCHA_LABELS=f"note={label}")
    got = jobs.got
    got.wait_for(lambda: len(got.all_spans) == 61 and got.series("matcha.train.step.energy"))
    (run,), (energy,), (histogram,) = (
        got.spans("train.run"),
        got.last_points("hw.energy"),
        got.last_points("matcha.train.step.energy"),
    )
    assert (job.stdout, job.stderr) == ("y = 3.0x + 1.0\n", "")
    assert (energy.unit, energy.value) == ("J", pytest.approx(run.attributes["matcha.energy_j"]))
    assert histogram.value == pytest.approx(sum(step.attributes["matcha.energy_j"] for step in got.spans("step")))
    assert {span.attributes["matcha.gpu.ids"] for span in got.all_spans} == {(uuid(0),)}
    assert {span.attributes["matcha.role"] for span in got.spans("load") + got.spans("update")} == {"phase"}
    assert {item.attributes["matcha.label.note"] for item in got.all_spans + got.all_points} == {label}
