"""What Slurm and Kubernetes say of a job, wherever its telemetry goes."""

import getpass
import os
import sys

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from opentelemetry_instrumentation_matcha._job import resource
from support.jobs import INSTRUMENT, MATCHA, records_in

SLURM = {
    "SLURM_JOB_ACCOUNT": "vision",
    "SLURM_JOB_USER": "ada",
    "SLURM_JOB_PARTITION": "h100",
    "SLURM_JOB_NAME": "fine tune, lr=3e-4",
}
OF_SLURM = {
    "slurm.job.account": "vision",
    "slurm.job.user": "ada",
    "slurm.job.partition": "h100",
    "slurm.job.name": "fine tune, lr=3e-4",
}
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOSTNAME": "train-x7k2p"}
HOSTS = "# Kubernetes-managed hosts file.\n"


def picked(attributes):
    return {name: value for name, value in attributes.items() if name.startswith(("slurm.", "k8s."))}


@pytest.fixture
def environment(monkeypatch, tmp_path):
    def set_up(variables, namespace=None, hosts=HOSTS):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for constant, text in {"_NAMESPACE_FILE": namespace, "_HOSTS_FILE": hosts}.items():
            monkeypatch.setattr(resource, constant, tmp_path / constant)
            if text is not None:
                (tmp_path / constant).write_text(text)

    return set_up


def start_record(bench, path, **settings):
    with bench.running(output=path, **settings):
        bench.train(1)
    return records_in(path, "session_start")[0]


@pytest.mark.parametrize(
    ("variables", "files", "namespace", "pod"),
    [
        (POD, {"namespace": "speech\n"}, "speech", "train-x7k2p"),
        (POD, {}, None, "train-x7k2p"),
        (POD | {"NAMESPACE": "speech"}, {}, "speech", "train-x7k2p"),
        (POD | {"POD_NAME": "whole-name", "POD_NAMESPACE": "own"}, {"namespace": "speech"}, "own", "whole-name"),
        (POD, {"namespace": "speech", "hosts": "# Kubernetes-managed hosts file (host network).\n"}, "speech", None),
        (POD | {"JOB_COMPLETION_INDEX": "0"}, {"namespace": "speech"}, "speech", None),
        (POD | {"OTEL_RESOURCE_ATTRIBUTES": "k8s.pod.name=mine"}, {}, None, "mine"),
        ({"HOSTNAME": "laptop", "NAMESPACE": "other", "SLURM_JOB_NAME": " "}, {"namespace": "speech"}, None, None),
    ],
)
def test_a_pod_is_named_only_by_what_is_known_to_be_its_name(
    bench, environment, tmp_path, variables, files, namespace, pod
):
    environment(variables, **files)
    expected = {name: text for name, text in {"k8s.namespace.name": namespace, "k8s.pod.name": pod}.items() if text}
    assert picked(start_record(bench, tmp_path / "run.jsonl")["resource"]) == expected
    assert picked(bench.points("hw.energy")[0].attributes) == expected


def test_the_jobs_own_resource_wins_and_its_labels_are_left_alone(bench, environment, tmp_path):
    environment(SLURM)
    own, labels = {"slurm.job.account": "billed-to"}, {f"key{n}": "value" for n in range(32)}
    bench.provider = TracerProvider(resource=Resource(own | {"process.owner": "me"}), shutdown_on_exit=False)
    bench.provider.add_span_processor(SimpleSpanProcessor(bench.exporter))
    bench.tracer, bench.reader = bench.provider.get_tracer("test"), InMemoryMetricReader()
    bench.meter_provider = MeterProvider([bench.reader], Resource(own), shutdown_on_exit=False)

    start = start_record(bench, tmp_path / "run.jsonl", labels=labels)
    assert (start["resource"], start["labels"]) == (OF_SLURM | own | {"process.owner": "me"}, labels)
    for span in bench.run(), bench.spans("step")[0]:
        assert picked({**span.resource.attributes, **span.attributes}) == OF_SLURM | own
    for metric in "hw.energy", "matcha.gpu.time", "matcha.train.step.energy":
        assert picked(bench.points(metric)[0].attributes) == OF_SLURM | own


def test_a_long_or_undecodable_job_name_can_still_be_sent(bench, environment, tmp_path):
    environment({"SLURM_JOB_NAME": os.fsdecode(b"caf\xe9" + b"x" * 1000)})
    start_record(bench, tmp_path / "run.jsonl")
    assert bench.run().attributes["slurm.job.name"] == "caf?" + "x" * 252


def test_a_user_without_a_name_is_a_number(bench, monkeypatch, tmp_path):
    for name in "LOGNAME", "USER", "LNAME", "USERNAME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1000680000)
    assert start_record(bench, tmp_path / "run.jsonl")["resource"]["process.owner"] == "1000680000"


SESSION = """
    import time
    import opentelemetry_instrumentation_matcha as matcha

    with matcha.session():
        time.sleep(0.5)
"""


@pytest.mark.parametrize("launcher", [[INSTRUMENT], [MATCHA, "run"], []], ids=["instrument", "run", "no SDK"])
def test_they_reach_the_back_end_live_and_by_upload(jobs, launcher):
    path, own = jobs.folder / "run.jsonl", {"slurm.job.user": "grace"}
    env = SLURM | {"OTEL_RESOURCE_ATTRIBUTES": "slurm.job.user=grace", "OTEL_PYTHON_MATCHA_OUTPUT": str(path)}
    jobs.with_gpus(300)
    jobs.run(*launcher, sys.executable, jobs.script(SESSION), **env)
    stored = records_in(path, "session_start")[0]["resource"]
    assert (picked(stored), stored["process.owner"]) == (OF_SLURM | own, getpass.getuser())

    live = jobs.got.last_points("hw.energy")
    assert len(live) == bool(launcher)
    jobs.got.all_points.clear()
    jobs.run(MATCHA, "upload", path)
    (uploaded,) = jobs.got.last_points("hw.energy")
    for point in [*live, uploaded]:
        assert picked(point.resource) == picked(point.attributes) == OF_SLURM | own
        assert point.attributes == uploaded.attributes
        assert point.resource["service.name"]
