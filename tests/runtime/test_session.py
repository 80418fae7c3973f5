"""The Python API, on the manual clock."""

import dataclasses
import json
import pickle
import re
import sys

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._analysis.summary import summarize_runs
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from opentelemetry_instrumentation_matcha._runtime.session_run import SessionRun
from support.bench import ENERGY
from support.jobs import INSTRUMENT, MATCHA, records_in
from support.nvml import DRIVER_NOT_LOADED, GPU_IS_LOST, NOT_READY, uuid

SCRIPT = """
    import time
    import opentelemetry_instrumentation_matcha as matcha

    with matcha.session(output="session.jsonl") as s:
        print(s.gpu_name, s.energy_source)
        for i in range(5):
            with s.step(i):
                time.sleep(0.1)
    print(round(s.result.avg_power_w, -2), round(s.last_step.avg_power_w, -2), s.steps_completed)
"""


def near(value, rel=0.02):
    return pytest.approx(value, rel=rel)


def train(bench, session, steps, seconds=0.1, watts=500):
    for number in range(steps):
        with session.step(number):
            bench.work(seconds, watts)


def test_a_step_gives_an_estimate_at_once_and_the_spans_figure_on_request(bench):
    with bench.running(), matcha.session() as session:
        bench.work(5, 500)
        session.step_begin()
        bench.work(0.034)
        began = bench.clock.now()
        estimate = session.step_end(7)
        assert bench.clock.now() == began
        assert (estimate.step, estimate.settled, estimate.energy_j) == (7, False, near(17, rel=0.05))
        settled = estimate.wait()
        assert bench.clock.now() - began < 0.5
        assert (settled.settled, settled.energy_j) == (True, bench.spans("train.step")[0].attributes[ENERGY])
        assert settled.wait() is session.last_step is settled
    assert bench.spans("train.step")[0].attributes["matcha.step_source"] == "session"


def test_the_result_covers_the_session_alone_and_the_run_counts_it_once(bench):
    with bench.running():
        bench.work(20, 100)
        with matcha.session() as session:
            bench.work(2, 200)
            train(bench, session, 100)
        bench.work(20, 100)
    result = session.result
    assert (result.total_energy_j, result.total_duration_s, result.energy_wh) == near((5400, 12, 1.5))
    assert (result.total_steps, result.energy_per_step_j, result.total_samples) == (100, near(50), near(600, rel=0.05))
    assert (result.gpu_name, result.energy_source, result.backend) == ("Stand-in GPU", "counter", "nvml")
    assert bench.run().attributes[ENERGY] == near(9400)
    assert session.stop() is result


def test_a_session_may_name_a_gpu_that_the_job_does_not_use(make_bench, monkeypatch):
    bench = make_bench("buffered", "buffered")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with bench.running(), matcha.session(gpus=1) as session:
        bench.host.draw(300, gpu=1)
        train(bench, session, 50)
        assert (session.gpu_indices, session.gpu_uuids) == ([1], [uuid(1)])
    assert [(gpu.idx, gpu.energy_j) for gpu in session.result.per_gpu] == [(1, near(1500))]
    assert session.last_step.energy_j == near(30, rel=0.04)
    assert bench.run().attributes["matcha.gpu.ids"] == (uuid(0),)


@pytest.mark.parametrize("gpus", ["0,1", [0, 1], (1, 0, 1), range(2), "all", None, -1])
def test_gpus_are_read_as_people_give_them(make_bench, gpus):
    with make_bench("buffered", "buffered").running(), matcha.session(gpus) as session:
        assert (sorted(session.gpu_indices), session.gpu_name) == ([0, 1], "2x Stand-in GPU")


def test_a_rank_measures_its_own_gpu(make_bench, monkeypatch):
    for name in ("RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    with make_bench("buffered", "buffered").running(), matcha.session() as session:
        assert session.gpu_indices == [1]


def test_properties_are_safe_before_the_start():
    session = matcha.Session()
    assert (session.is_running, session.result, session.last_step, session.steps_completed) == (False, None, None, 0)
    assert (session.energy_source, session.gpu_name, session.driver_version) == ("unknown", "", "")
    assert session.gpu_names == session.gpu_indices == session.gpu_uuids == []


def test_misuse_raises_usematchas_errors(bench):
    def refused(message, call, *arguments):
        with pytest.raises(RuntimeError, match=re.escape(f"matcha: {message}")):
            call(*arguments)

    session = matcha.Session()
    with bench.running():
        refused("stop() called before start()", session.stop)
        refused("session is not running", session.step_begin)
        refused("update_metrics() called before start()", session.update_metrics, {})
        session.start()
        refused("session already started", session.start)
        refused("step_end() called without a matching step_begin()", session.step_end, 1)
        session.step_begin()
        refused("step_begin() called twice without a step_end() in between", session.step_begin)
        session.stop()
        refused("session is not running", session.step_begin)


@pytest.mark.parametrize("arguments", [{"backend": "cuda"}, {"gpus": "one"}, {"interval_ms": -1}, {"pue": 0.5}])
def test_a_bad_argument_raises(arguments):
    with pytest.raises(ValueError, match=f"matcha: {next(iter(arguments))}"):
        matcha.Session(**arguments)


def test_a_step_that_raises_is_recorded(bench):
    with bench.running(), pytest.raises(KeyError), matcha.session() as session, session.step(1) as given:  # noqa: PT012
        bench.work(1, 300)
        raise KeyError(given)
    assert (given, session.steps_completed, session.last_step.energy_j) == (None, 1, near(300, rel=0.04))


def test_missing_hardware_gives_none(bench, warnings):
    bench.host.state.init_error = DRIVER_NOT_LOADED
    with bench.running(), matcha.session() as session:
        train(bench, session, 3)
    assert (session.result.total_energy_j, session.result.energy_wh, session.last_step.energy_j) == (None,) * 3
    assert (session.last_step.duration_s, len(bench.spans("train.step")), len(warnings())) == (near(0.1), 3, 1)


def test_driver_errors_stay_inside(bench):
    with bench.running(), matcha.session() as session:
        train(bench, session, 20)
        bench.gpus[0].error = NOT_READY
        train(bench, session, 3)
        bench.gpus[0].error = 0
        train(bench, session, 27)
        bench.gpus[0].error = GPU_IS_LOST
        train(bench, session, 100)
    assert (session.result.total_energy_j, session.result.incomplete) == (near(2500, rel=0.1), True)
    assert session.last_step.energy_j is None


@pytest.mark.torch
def test_a_sessions_steps_silence_the_others_until_it_stops(bench):
    torch = pytest.importorskip("torch")
    with bench.running():
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        with matcha.session() as session:
            for number in range(3):
                with session.step(number):
                    bench.span("step", 0.1)
                    optimizer.step()
        for _ in range(2):
            bench.work(0.1)
            optimizer.step()
    steps = [span.attributes for span in bench.spans("train.step")]
    assert [(step["matcha.step_source"], "matcha.warmup" in step) for step in steps] == [
        *[("session", False)] * 3,
        ("optimizer", True),
        ("optimizer", False),
    ]
    assert {span.attributes["matcha.role"] for span in bench.spans("step")} == {"phase"}


@pytest.mark.torch
def test_automatic_steps_count_in_a_session_for_its_own_time_and_gpus(make_bench):
    torch, bench = pytest.importorskip("torch"), make_bench("buffered", "buffered")
    with bench.running():
        bench.host.draw(200, gpu=1)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        optimizer.step()
        bench.work(20, 600)
        with matcha.session(gpus=pytest.importorskip("numpy").int64(1)) as session:
            for _ in range(5):
                bench.work(1)
                optimizer.step()
    assert (session.result.total_energy_j, session.result.energy_per_step_j) == near((1000, 200))


def test_a_session_with_no_steps_still_gives_joules_per_token(bench):
    with bench.running(), matcha.session() as session:
        bench.work(10, 500)
        matcha.record(tokens=1000)
    assert (session.result.total_tokens, session.result.energy_per_token_j) == (1000, near(5))


def test_ctrl_c_while_it_starts_leaves_nothing_running(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(SessionRun, "_has_first_reading", interrupt)
    with pytest.raises(KeyboardInterrupt):
        matcha.Session(backend="simulated").start()
    assert shared_runtime.current() is None


def test_a_sessions_step_inside_a_step_span_is_not_counted_again(bench):
    with bench.running(), matcha.session() as session, bench.tracer.start_as_current_span("step"):
        train(bench, session, 1, seconds=1)
    assert [span.name for span in bench.spans()] == ["step", "train.run"]
    assert session.last_step.energy_j == near(500, rel=0.04)


def test_each_session_of_a_run_can_have_a_file_that_diff_reads(bench, tmp_path):
    with bench.running(output=tmp_path / "run.jsonl"):
        for watts in (500, 250):
            bench.work(30, 100)
            with matcha.session(output=tmp_path / "sessions.jsonl", labels={"config": str(watts)}) as session:
                train(bench, session, 50, watts=watts)
    ends = records_in(tmp_path / "sessions.jsonl", "session_end")
    assert [(end["total_energy_j"], end["total_steps"]) for end in ends] == [(near(2500), 50), (near(1250), 50)]
    assert ends[1]["total_energy_j"] == round(session.result.total_energy_j, 3)
    assert len(summarize_runs([tmp_path / "sessions.jsonl"], pytest.fail)) == 2
    assert records_in(tmp_path / "run.jsonl", "session_end")[0]["total_steps"] == 100


def test_results_copy_and_show_as_plain_data(bench):
    bench.gpus[0].name = b"<script>"
    with bench.running(), matcha.session(price_per_kwh=0.3) as session:
        session.step_begin()
        bench.work(1, 360)
        estimate = session.step_end(1)
        assert json.loads(json.dumps(dataclasses.asdict(estimate)))["per_gpu"][0]["idx"] == 0
        assert pickle.loads(pickle.dumps(estimate)) == estimate
    assert "Step 1 (estimate)" in estimate._repr_html_()
    assert "&lt;script&gt;" in session._repr_html_()
    assert re.search(r"Cost</th><td>0\.0000\d{3}<", session.result._repr_html_())
    assert [field.name for field in dataclasses.fields(estimate)][:6] == [
        *("step", "energy_j", "duration_s", "avg_power_w", "peak_power_w", "per_gpu")
    ]


@pytest.mark.parametrize("outer", [[], [INSTRUMENT], [MATCHA, "run"]], ids=["alone", "instrumented", "wrapped"])
def test_a_usematcha_script_runs_with_its_import_changed(jobs, outer):
    jobs.with_gpus(300)
    done = jobs.run(*outer, sys.executable, jobs.script(SCRIPT))
    assert (done.stdout.splitlines()[:2], done.stderr) == (["Stand-in GPU counter", "300.0 300.0 5"], "")
    kinds = [record["type"] for record in jobs.records(name="session.jsonl")]
    assert [kinds.count(kind) for kind in ("session_start", "step", "session_end")] == [1, 5, 1]
    assert len(jobs.got.spans("train.run")) == bool(outer)
    assert len(jobs.got.spans("train.step")) == 5 * (outer == [INSTRUMENT])


def test_a_session_alone_exports_through_the_installed_providers_and_leaves_nothing_behind(jobs):
    jobs.with_gpus(300)
    source = """
        import multiprocessing, threading, time
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider, export
        import opentelemetry_instrumentation_matcha as matcha

        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
        for _ in range(2):
            with matcha.session() as s, s.step(1):
                time.sleep(0.2)
            print(s.result.total_energy_j)
        while any(thread.name.startswith("matcha") for thread in threading.enumerate()):
            time.sleep(0.01)
        matcha.Session().start()  # and never stopped
        matcha.MatchaInstrumentor().instrument()
    """
    totals = [float(line) for line in jobs.run(sys.executable, jobs.script(source)).stdout.split()]
    runs = jobs.got.spans("train.run")
    assert [run.attributes[ENERGY] for run in runs[:2]] == totals
    assert (len({run.attributes["matcha.run_id"] for run in runs}), len(runs)) == (3, 3)


def test_a_forked_child_leaves_the_parents_session_alone_and_may_have_its_own(jobs):
    jobs.with_gpus(300)
    source = """
        import os, sys, time
        import opentelemetry_instrumentation_matcha as matcha

        with matcha.session(output="run.jsonl") as s, s.step(1):
            if os.fork() == 0:
                with matcha.session() as own:
                    time.sleep(0.3)
                print(round(own.result.avg_power_w, -2))
                sys.exit()
            os.wait()
    """
    assert jobs.run(sys.executable, jobs.script(source)).stdout == "300.0\n"
    assert (len(jobs.records("step")), len(jobs.records("session_end"))) == (1, 1)


def test_importing_the_package_imports_nothing_else(jobs):
    source = "import sys; before = set(sys.modules); import opentelemetry_instrumentation_matcha.callbacks; print(*set(sys.modules) - before)"  # noqa: E501
    imported = {name.partition(".")[0] for name in jobs.run(sys.executable, "-c", source).stdout.split()}
    assert imported - sys.stdlib_module_names == {"opentelemetry_instrumentation_matcha"}


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("StepEnergyCallback", "transformers"),
        ("LightningEnergyCallback", "lightning"),
        ("KerasEnergyCallback", "keras"),
    ],
)
def test_a_missing_framework_names_its_extra(jobs, name, extra):
    source = f"""
        import sys
        sys.modules.update(dict.fromkeys(["transformers", "lightning", "pytorch_lightning", "keras"]))
        from opentelemetry_instrumentation_matcha.callbacks import {name}
    """
    last_line = jobs.run(sys.executable, jobs.script(source), status=1).stderr.splitlines()[-1]
    assert re.fullmatch(rf"ImportError: .*; run `.* install .*{extra}.*`", last_line)
