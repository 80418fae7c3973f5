"""The KERNELS setting: what it reports, from each source of steps."""

import gzip
import json
from pathlib import Path

import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._cli import main
from opentelemetry_instrumentation_matcha._runtime.settings import KernelSteps, parse_setting
from support.bench import ENERGY
from support.capture import APPORTIONED

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("raw", "plan"),
    [
        ("false", None),
        (" True ", KernelSteps(early=True)),
        (12, KernelSteps((range(12, 13),))),
        (range(5, 8), KernelSteps((range(5, 8),))),
        ("10 - 12, 500", KernelSteps((range(10, 13), range(500, 501)))),
        ("Jump", KernelSteps(jump=0.3)),
        ("5, jump: 50 %", KernelSteps((range(5, 6),), jump=0.5)),
    ],
)
def test_the_setting(raw, plan):
    assert parse_setting("kernels", raw) == plan


@pytest.mark.parametrize("raw", ["often", "9-3", "jump:0", "jump:x"])
def test_a_bad_setting_costs_one_warning(job, warnings, raw):
    with job.running(raw):
        job.train(8)
    assert (job.profiled, len(warnings())) == ([], 1)


# What is reported


def test_kernels_join_the_step_that_launched_them(job, bench, cupti, warnings):
    with job.running("4-6"):
        job.train(40)
        assert job.gemms() == {4: 4, 5: 5, 6: 6}  # while the job goes on
    assert (job.profiled, warnings()) == ([4, 5, 6], [])
    steps = {span.attributes["matcha.step"]: span for span in bench.spans("train.step")}
    for record in job.records():
        step = steps[record["step"]]
        assert (record["span_id"], record["trigger"]) == (f"{step.context.span_id:016x}", "step")
        assert record["busy_us"] == pytest.approx(1000 * (record["step"] + 1))
        assert record["energy_j"] == pytest.approx(step.attributes[ENERGY])
        shares = {kernel["name"]: kernel[APPORTIONED] for kernel in record["kernels"]}
        assert shares == pytest.approx({"gemm": 0.4 * record["step"], "relu": 0.4}, rel=0.05)
        assert sum(shares.values()) + record["idle_energy_j"] == pytest.approx(record["energy_j"])
        children = [span for span in bench.spans("gpu.kernel") if span.parent.span_id == step.context.span_id]
        assert {
            s.attributes["matcha.kernel.name"]: s.attributes[f"matcha.kernel.{APPORTIONED}"] for s in children
        } == shares
        assert all(span.context.trace_id == step.context.trace_id for span in children)
    assert {(s.attributes["matcha.role"], s.attributes.get(ENERGY)) for s in bench.spans("gpu.kernel")} == {
        ("kernel", None)
    }


def test_the_saved_trace_has_the_steps_and_a_power_track(job, cupti, capsys):
    with job.running("4-6"):
        job.train(4, watts=200)
        job.train(4, watts=600)
    (path,) = {record["trace"] for record in job.records()}
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    watts = [event["args"]["W"] for event in events if (event["ph"], event["name"]) == ("C", "GPU 0 power")]
    assert (len(watts), watts[5], watts[-5]) == (38, pytest.approx(200, rel=0.1), pytest.approx(600, rel=0.1))
    assert main(["kernels", "summary", path, "--json"]) == 0
    assert {step["step"]: step["count"] for step in json.loads(capsys.readouterr().out)["steps"]} == {4: 5, 5: 6, 6: 7}


def test_an_empty_capture_is_reported_as_empty(job, bench, warnings):
    with job.running(True):
        job.train(12)
    assert [(record["step"], record["kernels"]) for record in job.records()] == [(5, []), (6, []), (7, []), (8, [])]
    assert not {"busy_us", "idle_energy_j"} & set().union(*job.records())
    assert (bench.spans("gpu.kernel"), ["is empty" in warning for warning in warnings()]) == ([], [True])


def test_a_short_window_has_no_apportioned_energy(job, cupti):
    with job.running(3):
        job.train(5)
    assert job.gemms() == {3: 3}
    assert APPORTIONED not in json.dumps(job.records())


def test_steps_that_share_a_span(job, cupti):
    with job.running("12-29"):
        job.train(60, seconds=0.003)
    records = job.records()
    assert sum(record["step_gap"] for record in records) == 18 > len(records)
    assert job.gemms() == {r["step"]: sum(range(r["step"] - r["step_gap"] + 1, r["step"] + 1)) for r in records}


def test_an_unsampled_step_has_no_orphans(job, bench, cupti):
    bench.provider.sampler = ParentBased(ALWAYS_OFF)
    with job.running(3):
        job.train(5)
    assert (job.gemms(), bench.spans()) == ({3: 3}, [])


def test_upload_replays_the_spans(job, bench, cupti, jobs, monkeypatch):
    with job.running("3-5"):
        job.train(6)
    for name, value in (jobs.env | {"XDG_STATE_HOME": str(jobs.folder)}).items():
        monkeypatch.setenv(name, value)
    assert main(["upload", str(job.path)]) == 0
    live = [dict(span.attributes) for span in bench.spans("gpu.kernel")]
    assert len(live) == 6
    assert [span.attributes for span in jobs.got.spans("gpu.kernel")] == live


# Sources of steps


def test_several_optimizers(job, cupti):
    with job.running("2-4"):
        job.train(7, job.optimizer(), job.optimizer(), job.optimizer())
    assert (job.profiled, job.gemms()) == ([2, 3, 4], {2: 2, 3: 3, 4: 4})


def test_an_optimizer_that_sits_some_steps_out(job, cupti):
    with job.running("3-8"):
        critic, generator = job.optimizer(), job.optimizer()
        for _ in range(4):
            job.train(2, critic)
            job.train(1, critic, generator)
    assert job.gemms() == {n: n for n in range(3, 9)}


def test_step_spans(job, bench, cupti):
    with job.running("3-4"):
        optimizer = job.optimizer()
        for _ in range(6):
            with bench.tracer.start_as_current_span("step"):
                job.work()
                optimizer.step()
    assert (job.profiled, job.gemms()) == ([3, 4], {3: 3, 4: 4})
    assert {span.parent.span_id for span in bench.spans("gpu.kernel")} == {
        s.context.span_id for s in bench.spans("step")[2:4]
    }


def test_a_sessions_steps_go_by_their_own_numbers(job, cupti):
    with job.running("102-103"), matcha.session() as session:
        for number in range(100, 106):
            with session.step(number):
                job.work()
    assert job.gemms() == {102: 3, 103: 4}


@pytest.mark.filterwarnings("ignore")
def test_keras_which_would_report_from_other_threads(job, cupti, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")

    class Model(keras.Sequential):
        def train_step(self, data):
            job.work()
            return super().train_step(data)

    with job.running("3-4"):
        model = Model([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(torch.ones(6, 2), torch.ones(6, 1), batch_size=1, verbose=0)
    assert job.gemms() == {3: 3, 4: 4}
