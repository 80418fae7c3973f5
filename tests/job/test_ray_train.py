"""Real Ray Train on loopback. It kills its workers outright, and every step and total must arrive all the same."""

import importlib.util
import sys
import tempfile
import textwrap
from collections import Counter

import pytest

from support.jobs import INSTRUMENT, free_port, records_in
from support.nvml import uuid

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it on 127.0.0.1
    "TPU_NAME": "none",  # without these two, it may ask Google's metadata server
    "TPU_WORKER_ID": "0",
}
ON_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "RAY_agent_register_timeout_ms": "120000",
    "RAY_worker_register_timeout_seconds": "200",
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "200",
}
DRIVER = """
import os, pathlib, time
import ray, ray.train
from opentelemetry import trace
from ray import _raylet
from ray._private.node import Node

def steps(count):
    for _ in range(count):
        with trace.get_tracer("job").start_as_current_span("train.step"):
            time.sleep(0.02)

def fit(train):
    if os.environ.get("RAY_TRAIN_V2_ENABLED") == "0":
        from ray.train.data_parallel_trainer import DataParallelTrainer
    else:
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    scaling, run = ray.train.ScalingConfig(num_workers=2, use_gpu=True), ray.train.RunConfig(storage_path=HERE)
    DataParallelTrainer(train, scaling_config=scaling, run_config=run).fit()

def start_ray():
    # That server asks three clouds' metadata addresses who they are, even with the dashboard and the statistics off.
    Node.start_api_server = lambda *args, **kwargs: None
    Node.start_monitor = Node.start_log_monitor = lambda self: None  # costly to start, and no worker needs them
    Node.start_raylet = start_raylet
    ray.init("local", num_cpus=1, num_gpus=2, include_dashboard=False, object_store_memory=80 * 2**20)

def start_raylet(node, *args, start=Node.start_raylet, **kwargs):
    # It gives up unless its agents tell it their ports within 15 s, which is too short for a busy machine.
    node._ray_params.runtime_env_agent_port = agent_port = int(os.environ["AGENT_PORT"])
    unserved = dict.fromkeys(["METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"], -1)
    for name, port in (unserved | {"RUNTIME_ENV_AGENT": agent_port}).items():
        _raylet.persist_port(node.get_session_dir_path(), node.node_id, getattr(_raylet, f"{name}_PORT_NAME"), port)
    start(node, *args, **kwargs)

HERE = os.getcwd()
"""


@pytest.fixture
def drive(jobs):
    jobs.with_gpus(150, 600)
    with tempfile.TemporaryDirectory() as folder:  # not under pytest's, which can be too long for a socket
        jobs.env |= OFFLINE | ON_A_BUSY_MACHINE | {"RAY_TMPDIR": folder, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2"}
        jobs.env["RAY_API_SERVER_ADDRESS"] = jobs.got.endpoint  # which refuses at once, where Ray would wait 40 s
        jobs.env["AGENT_PORT"] = str(free_port())

        def drive(source, launcher=(INSTRUMENT,), **env):
            script = jobs.script(DRIVER + textwrap.dedent(source))
            return jobs.run(*launcher, sys.executable, script, OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl", **env)

        yield drive


def check_steps(steps):
    assert Counter(step["matcha.rank"] for step in steps) == {0: 40, 1: 40}
    gpus = {(step["matcha.rank"], step["matcha.gpu.ids"]) for step in steps if "matcha.gpu.ids" in step}
    assert gpus == {(0, (uuid(0),)), (1, (uuid(1),))}


def check_each_gpu_once(got):
    reported = [gpu for run in got.spans("train.run") for gpu in run.attributes.get("matcha.gpu.ids", ())]
    assert sorted(reported) == sorted(point.attributes["hw.id"] for point in got.last_points("hw.energy"))
    assert sorted(reported) == [uuid(0), uuid(1)]
    assert len({item.attributes["matcha.run_id"] for item in got.all_spans + got.all_points}) == 1


def test_a_script_that_starts_ray_itself(jobs, drive):
    """The second worker is still training when the first one fails."""
    drive("""
        def train():
            steps(40)
            pathlib.Path(HERE, str(ray.train.get_context().get_world_rank())).touch()
            while ray.train.get_context().get_world_rank() == 1 or not os.path.exists(f"{HERE}/1"):
                time.sleep(0.05)
            raise ValueError("diverged")

        start_ray()
        try:
            fit(train)
        except ray.train.TrainingFailedError as error:
            assert "diverged" in str(error)
    """)
    check_steps([span.attributes for span in jobs.got.spans("train.step")])
    check_each_gpu_once(jobs.got)
    assert sum(record["step_gap"] for record in jobs.records("step")) == 80


def test_v1_on_a_cluster_that_was_started_apart_from_the_script(jobs, drive):
    """As after `opentelemetry-instrument ray start`, with the script on a host that has no GPU."""
    source = """
        del os.environ["_MATCHA_OWNER"], os.environ["OTEL_PYTHON_MATCHA_GPUS"]
        start_ray()
        fit(lambda: steps(40))
    """
    drive(source, RAY_TRAIN_V2_ENABLED="0", OTEL_PYTHON_MATCHA_GPUS="7")
    check_steps([span.attributes for span in jobs.got.spans("train.step")])
    check_each_gpu_once(jobs.got)
    assert sorted(run.attributes["matcha.rank"] for run in jobs.got.spans("train.run")) == [0, 1]
    assert sorted(end["total_steps"] for end in jobs.records("session_end")) == [0, 40, 40]
    assert {record["run_id"] for record in jobs.records()} == {jobs.got.all_spans[0].attributes["matcha.run_id"]}


def test_sessions_in_workers_that_set_up_their_own_export(jobs, drive):
    source = """
        def train():
            import opentelemetry_instrumentation_matcha as matcha
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.trace import TracerProvider, export

            trace.set_tracer_provider(provider := TracerProvider())
            provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=600_000))
            with matcha.session(output=f"{HERE}/session.jsonl") as session:
                for step in range(40):
                    with session.step(step):
                        time.sleep(0.02)

        start_ray()
        fit(train)
    """
    drive(source, launcher=())
    check_steps([span.attributes for span in jobs.got.spans("train.step")])
    runs = [run.attributes for run in jobs.got.spans("train.run")]
    assert sorted((run["matcha.rank"], *run["matcha.gpu.ids"]) for run in runs) == [(0, uuid(0)), (1, uuid(1))]
    ends = records_in(jobs.folder / "session.jsonl", "session_end")
    assert [end["total_steps"] for end in ends] == [40, 40]
    (run_id,) = {end["run_id"] for end in ends} | {run["matcha.run_id"] for run in runs}
    assert run_id.startswith("ray-")
