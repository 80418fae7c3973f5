"""TRACKERS with the real MLflow, W&B and TensorBoard, reading back what they stored."""

import csv
import os
import signal
import threading
from itertools import pairwise

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha._outputs.trackers import writer as tracker_writer
from opentelemetry_instrumentation_matcha._runtime.settings import read_settings
from support.jobs import INSTRUMENT
from support.trackers import in_mlflow, in_tensorboard, in_wandb, offline_in

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

STEP_J, TOTAL_J = "matcha/energy_step_j", "matcha/total_energy_j"


def near(value):
    return pytest.approx(value, rel=0.05)


def steps_of(series):
    return [step for step, _ in series]


def ours(stored):
    return [name for name in stored if "matcha/" in name]


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    for name, value in offline_in(tmp_path).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def mlflow():
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(os.environ["MLFLOW_TRACKING_URI"])
    mlflow.stored = lambda run: in_mlflow(mlflow.MlflowClient(), run.info.run_id)
    yield mlflow
    mlflow.end_run()


@pytest.fixture
def wandb():
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.teardown()


@pytest.fixture(params=["torch.utils.tensorboard", "tensorboardX"])
def writer_in(request, tmp_path):
    module = pytest.importorskip(request.param)
    return lambda name: module.SummaryWriter(str(tmp_path / name))


@pytest.fixture
def train(bench):
    """A plain loop, whose steps take 1 s and hold 100 tokens in 4 samples."""

    def train(steps, log=None, watts=500, seconds=1.0):
        bench.host.draw(watts, 0)
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        for step in steps:
            bench.work(seconds)
            matcha.record(tokens=100, samples=4)
            optimizer.step()
            if log:
                log(step)

    return train


@pytest.mark.parametrize(
    ("typed", "names"),
    [("MLflow, W&B tb", ("mlflow", "wandb", "tensorboard")), ('["wandb", "wandb"]', ("wandb",)), ("none", ())],
)
def test_the_setting_is_read_as_people_type_it(typed, names, warnings):
    assert read_settings({}, {"OTEL_PYTHON_MATCHA_TRACKERS": typed}).trackers == names
    assert warnings() == []


def test_it_is_off_by_default(bench, mlflow, train):
    with bench.running(), mlflow.start_run() as run:
        train(range(3))
    assert mlflow.stored(run) == {}


@pytest.mark.parametrize("first", [0, 1, 1000])
def test_mlflow_gets_each_step_at_the_jobs_number_and_the_totals(bench, mlflow, train, first):
    def log(step):
        mlflow.log_metric("loss", 1, step=step)
        mlflow.log_metric("per_epoch", 1, step=step // 5)

    with bench.running(trackers="mlflow", price_per_kwh=3.6), mlflow.start_run() as run:
        train(range(first, first + 12), log if first != 1 else None)
        assert STEP_J in mlflow.stored(run), "steps arrive while the job trains"

    stored = mlflow.stored(run)
    assert stored[STEP_J] == [(step, near(500)) for step in range(first, first + 12)]
    assert stored["matcha/energy_per_token_j"][-1] == (first + 11, near(5))
    assert stored["matcha/energy_per_sample_j"][-1] == (first + 11, near(125))
    totals = {"energy_j": 6000, "steps": 12, "tokens": 1200, "samples": 48, "duration_s": 12, "cost": 0.006}
    for name, total in totals.items():
        assert stored[f"matcha/total_{name}"] == [(first + 11, near(total))]


def test_each_trial_of_a_sweep_gets_its_own_and_their_parent_the_sum(bench, mlflow, train):
    trials = {}
    with bench.running(trackers="mlflow"), mlflow.start_run() as parent:
        for watts in (200, 600):
            with mlflow.start_run(nested=True) as trials[watts]:
                train(range(5), watts=watts)

    for watts, trial in trials.items():
        assert steps_of(mlflow.stored(trial)[STEP_J]) == [1, 2, 3, 4, 5]
        assert mlflow.stored(trial)[TOTAL_J] == [(5, near(5 * watts))]
    assert STEP_J not in mlflow.stored(parent)
    assert mlflow.stored(parent)[TOTAL_J] == [(0, near(4000))]
    assert mlflow.stored(parent)["matcha/total_steps"] == [(0, 10)]


def test_a_run_that_was_open_before_us_and_stays_open_is_served(bench, mlflow, train):
    before = dict(vars(mlflow.MlflowClient))
    with mlflow.start_run() as run:
        with bench.running(trackers="mlflow"):
            for step in range(3):
                with bench.tracer.start_as_current_span("step"):
                    bench.work(1, 500)
                    mlflow.log_metrics({"loss": 1}, step=step)
        assert mlflow.active_run() is run
    assert steps_of(mlflow.stored(run)[STEP_J]) == [0, 1, 2]
    assert mlflow.stored(run)[TOTAL_J] == [(2, near(1500))]
    assert dict(vars(mlflow.MlflowClient)) == before


def test_a_clients_run_goes_to_that_clients_store(bench, mlflow, train, tmp_path):
    client = mlflow.MlflowClient((tmp_path / "other").as_uri())
    with bench.running(trackers="mlflow"):
        run_id = client.create_run("0").info.run_id
        train(range(3))
        client.set_terminated(run_id)
        assert steps_of(in_mlflow(client, run_id)[STEP_J]) == [1, 2, 3]


def test_a_score_that_is_logged_afterwards_leaves_the_totals_alone(bench, mlflow, train):
    with bench.running(trackers="mlflow"):
        with mlflow.start_run() as run:
            train(range(3))
        mlflow.MlflowClient().log_metric(run.info.run_id, "accuracy", 1)
        bench.work(1)
    assert mlflow.stored(run)[TOTAL_J] == [(3, near(1500))]


def test_a_job_with_no_run_gets_one_warning_and_no_run(bench, mlflow, train, warnings):
    with bench.running(trackers="mlflow,wandb"):
        train(range(10))
    assert mlflow.MlflowClient().search_runs(["0"]) == []
    assert [warning[:51] for warning in warnings()] == ["matcha: TRACKERS logged no step to mlflow or wandb,"]


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_first_rank_logs_and_its_names_say_so(make_bench, mlflow, monkeypatch, warnings, rank):
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    bench = make_bench("buffered", "buffered")
    with bench.running(trackers="mlflow"), mlflow.start_run() as run:
        bench.train(4, step_s=1)
    stored = mlflow.stored(run)
    assert all(name.startswith("matcha/rank0/") for name in stored)
    assert ("matcha/rank0/total_energy_j" in stored) == (rank == 0)
    assert not [warning for warning in warnings() if "TRACKERS" in warning]


def test_a_failing_tracker_costs_the_job_and_the_others_nothing(bench, mlflow, train, tmp_path, warnings):
    with bench.running(trackers="mlflow,tensorboard"):
        writer = pytest.importorskip("tensorboardX").SummaryWriter(str(tmp_path / "board"))
        client = mlflow.MlflowClient()
        client.delete_run(client.create_run("0").info.run_id)
        train(range(10))
        writer.close()
    assert len(in_tensorboard(tmp_path / "board")[STEP_J]) == len(bench.steps()) == 10
    assert [warning[:30] for warning in warnings()] == ["matcha: mlflow refused figures"]
    assert bench.values("matcha.dropped", by="matcha.reason")["tracker"] == 11


def test_calls_are_batched_and_a_full_queue_still_lets_the_totals_in(bench, mlflow, train, monkeypatch, warnings):
    monkeypatch.setattr(tracker_writer, "_MOST_QUEUED", 5)
    with bench.running(trackers="mlflow"), mlflow.start_run() as run:
        train(range(100), seconds=0.1)
    logged = len(mlflow.stored(run)[STEP_J])
    assert logged <= 5 * (10 / 2 + 2)
    assert bench.values("matcha.dropped", by="matcha.reason")["tracker"] == 100 - logged
    assert mlflow.stored(run)["matcha/total_steps"] == [(100, 100)]
    assert len(warnings()) == 1


def test_of_two_writers_the_one_for_training_gets_the_figures(bench, train, writer_in, tmp_path):
    with bench.running(trackers="tensorboard"):
        with writer_in("a") as seldom, writer_in("b") as often:
            seldom.add_scalar("accuracy", 1, 0)
            train(range(8), lambda step: often.add_scalar("loss", 1, step))
            with writer_in("val") as validation:
                train(range(8, 10), lambda step: validation.add_scalar("loss", 1, step))
        assert ours(in_tensorboard(tmp_path / "a")) == ours(in_tensorboard(tmp_path / "val")) == []
        assert steps_of(in_tensorboard(tmp_path / "b")[STEP_J]) == list(range(10))
    assert in_tensorboard(tmp_path / "b")[TOTAL_J] == [(9, near(5000))]


def test_writers_that_a_sweep_never_closes_each_get_their_own(bench, train, writer_in, tmp_path):
    writers = {}
    with bench.running(trackers="tensorboard"):
        for watts in (200, 600):
            writer = writers[watts] = writer_in(str(watts))
            train(range(8), lambda step, writer=writer: writer.add_scalar("loss", 1, step), watts)
    for watts, writer in writers.items():
        writer.close()
        assert steps_of(in_tensorboard(tmp_path / str(watts))[STEP_J]) == list(range(8))
        assert in_tensorboard(tmp_path / str(watts))[TOTAL_J] == [(7, near(8 * watts))]


def test_at_the_exit_one_wait_serves_every_tracker(bench, mlflow, train, tmp_path, monkeypatch):
    with bench.running(trackers="mlflow,tensorboard"), mlflow.start_run() as run:
        writer = pytest.importorskip("tensorboardX").SummaryWriter(str(tmp_path / "board"))
        train(range(3))
        with monkeypatch.context() as exiting:
            exiting.setattr(threading.main_thread(), "is_alive", bool)
            writer.close()
        assert mlflow.stored(run)[TOTAL_J] == [(3, near(1500))]


def charted(rows, name=STEP_J):
    return [(row["matcha/step"], row[name]) for row in rows if name in row]


def losses(rows):
    return [(row["_step"], row["loss"]) for row in rows if "loss" in row]


def test_wandbs_chart_is_live_and_has_each_step(bench, wandb, train, tmp_path):
    with bench.running(trackers="wandb"), wandb.init():
        train(range(20), lambda step: wandb.log({"loss": step}))

    stored = in_wandb(tmp_path)
    assert losses(stored.rows) == [(n, n) for n in range(20)]
    assert charted(stored.rows) == [(n, near(500)) for n in range(20)]
    assert len(charted(stored.rows[:20])) > 3
    assert stored.axes[STEP_J] == "matcha/step"
    assert stored.summary[TOTAL_J] == near(10_000)


def test_fast_steps_share_wandb_rows_that_cover_all_of_them(bench, wandb, train, tmp_path):
    with bench.running(trackers="wandb"), wandb.init():
        train(range(600), lambda step: step % 50 or wandb.log({"loss": 1}), seconds=0.1)
    points = charted(in_wandb(tmp_path).rows)
    assert len(points) < 500
    assert sum(joules * (step - last) for (last, _), (step, joules) in pairwise([(0, 0), *points])) == near(600 * 50)
    assert points[-1][0] == 600


@pytest.mark.parametrize("commit", [None, True])
def test_a_job_that_gives_wandb_its_steps_can_be_resumed_at_the_next(bench, wandb, train, tmp_path, warnings, commit):
    with bench.running(trackers="wandb"), wandb.init():
        train(range(12), lambda step: wandb.log({"loss": step, "_timestamp": step}, step=step, commit=commit))

    stored = in_wandb(tmp_path)
    assert [(row["_step"], row["loss"], row["_timestamp"]) for row in stored.rows] == [(n, n, n) for n in range(12)]
    assert charted(stored.rows)[-1:] == ([] if commit else [(11, near(500))])
    assert stored.files == ["matcha_steps_to_11.csv"]
    (path,) = tmp_path.glob("wandb/offline-run-*/files/matcha_steps_to_11.csv")
    listed = [(int(row["matcha/step"]), float(row[STEP_J])) for row in csv.DictReader(path.read_text().splitlines())]
    assert listed == [(n, near(500)) for n in range(listed[0][0], 12)]
    assert listed[0][0] <= len(charted(stored.rows))
    assert stored.summary[TOTAL_J] == near(6000)
    assert warnings() == []


@pytest.mark.parametrize("has_callback", [False, True])
def test_the_hugging_face_trainer(bench, mlflow, wandb, tmp_path, monkeypatch, has_callback):
    transformers = pytest.importorskip("transformers")
    from opentelemetry_instrumentation_matcha.callbacks import StepEnergyCallback

    class Model(torch.nn.Linear):
        def forward(self, input_ids, labels):
            bench.work(1, 500)
            return {"loss": super().forward(input_ids.float()).square().mean()}

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    options = {"max_steps": 6, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=["mlflow", "wandb", "tensorboard"], **options)
    data, callbacks = [{"input_ids": torch.arange(4), "labels": 0}] * 48, [StepEnergyCallback()] * has_callback
    with bench.running(trackers="mlflow,wandb,tensorboard"):
        bench.work(1, 500)
        transformers.Trainer(Model(4, 1), arguments, train_dataset=data, callbacks=callbacks).train()
        wandb.finish()

    in_flow, in_board = mlflow.stored(mlflow.last_active_run()), in_tensorboard(tmp_path / "board")
    rows, expected = in_wandb(tmp_path).rows, [(step, near(500 / 8)) for step in range(1, 7)]
    assert in_flow["matcha/energy_per_sample_j"] == expected == in_board["matcha/energy_per_sample_j"]
    assert charted(rows, "matcha/energy_per_sample_j") == expected
    assert in_flow[TOTAL_J] == [(6, near(3000))] == in_board[TOTAL_J]
    assert steps_of(in_flow[STEP_J])[:6] == [1, 2, 3, 4, 5, 6]  # once each, whoever logged them
    assert (STEP_J in in_board, f"train/{STEP_J}" in in_board) == (not has_callback, has_callback)


JOB = """
    import os, sys, threading, time
    from opentelemetry import trace
    assert not {{"mlflow", "wandb", "tensorboard", "tensorboardX"}} & sys.modules.keys()
    {opening}
    for step in range(5):
        with trace.get_tracer("job").start_as_current_span("step"):
            time.sleep(0.2)
    {ending}
"""


@pytest.fixture
def run_job(jobs, preloaded_sdk):
    jobs.with_gpus(500)

    def run(opening, ending="", status=0):
        script = jobs.script(JOB.format(opening=opening, ending=ending))
        trackers = {"OTEL_PYTHON_MATCHA_TRACKERS": "mlflow,wandb,tensorboard"}
        return jobs.run(INSTRUMENT, jobs.python, script, status=status, **trackers, **offline_in(jobs.folder))

    return run


def test_runs_that_are_left_to_their_exit_handlers_are_complete(run_job, wandb, tmp_path):
    run_job("import wandb, tensorboardX; wandb.init(); tensorboardX.SummaryWriter('board')")
    in_board, stored = in_tensorboard(tmp_path / "board"), in_wandb(tmp_path)
    assert steps_of(in_board[STEP_J]) == [row["matcha/step"] for row in stored.rows] == [1, 2, 3, 4, 5]
    assert in_board["matcha/total_steps"] == [(5, stored.summary["matcha/total_steps"])] == [(5, 5)]


def test_sigterm_loses_nothing(run_job, mlflow, tmp_path):
    opening = "import mlflow, tensorboardX; mlflow.start_run(); tensorboardX.SummaryWriter('board')"
    run_job(opening, "os.kill(os.getpid(), 15); time.sleep(60)", status=-signal.SIGTERM)
    (run,) = mlflow.MlflowClient().search_runs(["0"])
    for stored in (mlflow.stored(run), in_tensorboard(tmp_path / "board")):
        assert steps_of(stored[STEP_J]) == [1, 2, 3, 4, 5]
        assert stored["matcha/total_steps"] == [(5, 5)]


def test_a_hung_tracker_holds_up_neither_the_job_nor_its_spans(run_job, jobs):
    pytest.importorskip("tensorboardX")
    hang = "lambda *_: (print(threading.current_thread().name, flush=True), time.sleep(3600))"
    opening = f"import tensorboardX; w = tensorboardX.SummaryWriter('board'); w.file_writer.add_summary = {hang}"
    job = run_job(opening, "w.close()")
    assert job.stdout.split() == ["matcha-tensorboard"]
    assert "tensorboard did not take the last figures in time" in job.stderr
    assert len(jobs.got.spans("step")) == 5
