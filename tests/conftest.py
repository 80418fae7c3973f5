import logging
import os
import shutil
import sys

import pytest
from hypothesis import settings

from support.bench import Bench
from support.cuda import Cuda
from support.jobs import Jobs
from support.otlp import Receiver

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_JOB_VARIABLES = ("OTEL_", "MATCHA_", "_MATCHA_", "SLURM_", "OMPI_", "PMI", "TORCHELASTIC_", "TRACEPARENT")


@pytest.fixture(autouse=True)
def _outside_any_job(request, monkeypatch):
    for name in list(os.environ):
        if name.startswith(_JOB_VARIABLES) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture(autouse=True)
def warnings(caplog):
    """Our warnings so far. We contain our own exceptions, so a test fails here if one was reported."""
    caplog.set_level(logging.DEBUG, "opentelemetry_instrumentation_matcha")

    def ours():
        records = [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]
        return [record.getMessage() for record in records if record.getMessage().startswith("matcha: ")]

    ours.expect_failures = False
    yield ours
    assert ours.expect_failures or not [message for message in ours() if message.startswith("matcha: failed")]


@pytest.fixture
def _stand_in():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in NVML needs Linux and a C compiler")


@pytest.fixture
def make_bench(tmp_path, _stand_in):
    def make(*boards, flags=(), **options):
        return Bench(tmp_path / "gpus", boards or ["buffered"], *flags, **options)

    return make


@pytest.fixture
def bench(make_bench):
    return make_bench()


@pytest.fixture
def make_cuda(monkeypatch):
    """Any test of a stand-in CUDA fails if we made a context or spoilt a capture."""
    made = []

    def make(bench, **options):
        made.append(Cuda(bench, monkeypatch, **options))
        return made[-1]

    yield make
    assert [cuda.harm for cuda in made if cuda.harm] == []


@pytest.fixture
def cuda(bench, make_cuda):
    return make_cuda(bench)


@pytest.fixture
def jobs(tmp_path, _outside_any_job, _stand_in):
    with Receiver() as receiver:
        jobs = Jobs(tmp_path, receiver)
        yield jobs
        jobs.stop_all()
        receiver.shutdown()
