"""The summary lines of ranks that mpirun or srun started, and the total that the last of them gives."""

import os
import tempfile
import threading
import time

import pytest

from opentelemetry_instrumentation_matcha._devices.base import Identity
from opentelemetry_instrumentation_matcha._energy.tariff import Tariff
from opentelemetry_instrumentation_matcha._job.process import JobProcess, Role
from opentelemetry_instrumentation_matcha._meter.accounts import RunTotals
from opentelemetry_instrumentation_matcha._meter.clock import SystemClock
from opentelemetry_instrumentation_matcha._meter.window import GpuUse, Measurement
from opentelemetry_instrumentation_matcha._outputs import summary
from opentelemetry_instrumentation_matcha._outputs.work import NO_WORK, Work


def used(gpu, joules):
    use = GpuUse(
        Identity(index=gpu, uuid=f"GPU-{gpu}", model="H100", vendor="NVIDIA", backend="nvml"),
        joules,
        joules / 10,
        joules / 5,
    )
    return RunTotals(Measurement(0, 10, joules, joules / 10, joules / 5, (use,)), 100, True, Tariff())


@pytest.fixture
def end(monkeypatch, tmp_path):
    """End one of srun's tasks, of which each node has two. Returns its total lines, without the fields in between."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(summary, "_ADDING_WAIT_S", 60)

    def end(rank, totals, tasks=4, step=0, output=None, script="train.py", samples=None):
        slurm = {"JOB_ID": 7, "STEP_ID": step, "NTASKS": tasks, "PROCID": rank, "LOCALID": rank % 2}
        for name, value in (slurm | {"NODEID": rank // 2, "STEP_TASKS_PER_NODE": "2(x2)"}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        monkeypatch.setattr("socket.gethostname", lambda: f"n{rank // 2}")
        process = JobProcess("run", Role.SIBLING, os.getppid(), output=output)
        work = NO_WORK.plus(Work(samples=samples), 1, totals.measurement, is_warmup=False) if samples else NO_WORK
        lines = summary.Summary(process, ["python", script], SystemClock(), Tariff()).total_lines(totals, work)
        return [line[len("matcha_energy ") : line.index(" (")] + line.partition("samples:100")[2] for line in lines]

    return end


def test_the_last_rank_of_a_host_and_of_the_job_give_their_totals(end, tmp_path):
    lines = [end(rank, used(rank % 2, 100 + rank), output=f"{tmp_path}/runs/") for rank in (2, 0, 3, 1)]
    assert lines == [
        [],
        [],
        ["gpus:2x H100 total:205J scope:host host:n1 ranks:2"],
        ["gpus:2x H100 total:201J scope:host host:n0 ranks:2", "gpus:4x H100 total:406J scope:job ranks:4"],
    ]
    assert [path.name for path in tmp_path.rglob("*")] == ["runs"]


@pytest.mark.parametrize(
    ("gpu", "samples", "fields"),
    [
        (1, 30, " energy_per_sample:5.00J samples_per_s:4.00"),
        (0, 30, " energy_per_sample:2.50J samples_per_s:4.00"),
        (1, None, ""),
    ],
    ids=["a GPU each", "one GPU", "one has no count"],
)
def test_the_ranks_work_adds_up_and_ends_the_line(end, gpu, samples, fields):
    end(0, used(0, 100), samples=10)
    assert end(1, used(gpu, 100), samples=samples)[0].endswith(f"ranks:2{fields}")


@pytest.mark.parametrize("output", [None, "{}/run.jsonl", "{}/disk-of-n{}/", "/proc/unwritable/"])
def test_without_a_shared_folder_there_are_only_the_hosts_totals(end, tmp_path, output):
    lines = [end(rank, used(rank, 100), output=output and output.format(tmp_path, rank // 2)) for rank in range(4)]
    assert [line.partition(" scope:")[2] for each in lines for line in each] == [
        "host host:n0 ranks:2",
        "host host:n1 ranks:2",
    ]


def test_a_killed_rank_is_not_made_up_for_by_another_launch_or_script(end, monkeypatch):
    assert end(0, used(0, 100), tasks=2) == []
    assert end(1, used(1, 100), tasks=2, step=1) == []
    assert end(1, used(1, 100), tasks=2, script="evaluate.py") == []
    an_hour_on = time.time() + 3600
    monkeypatch.setattr("time.time", lambda: an_hour_on)
    assert end(1, used(1, 5), tasks=2) == []
    assert end(0, used(0, 6), tasks=2) == ["gpus:2x H100 total:11J scope:job ranks:2"]


@pytest.mark.parametrize(
    ("other", "mark"),
    [(None, " incomplete:true"), (RunTotals(Measurement(0, 10), 0, False, Tariff()), ""), (used(0, 99), "")],
    ids=["its driver hung", "it left a shared GPU to us", "it has our GPU too"],
)
def test_a_rank_that_adds_no_energy(end, other, mark):
    end(1, other, tasks=2)
    assert end(0, used(0, 100), tasks=2) == [f"gpus:H100 total:100J{mark} scope:job ranks:2"]


def test_a_hung_file_system_does_not_hold_the_exit(end, monkeypatch):
    monkeypatch.setattr(summary, "_ADDING_WAIT_S", 0.05)
    answers = threading.Event()
    monkeypatch.setattr("pathlib.Path.mkdir", lambda *args, **kwargs: answers.wait())
    assert end(0, used(0, 100)) == []
    answers.set()


def test_a_single_process_has_usematchas_line():
    alone = summary.Summary(JobProcess("run", Role.OWNER, os.getpid()), [], SystemClock(), Tariff())
    assert alone.own_line(used(0, 3600)) == (
        "matcha_energy gpus:H100 total:3600J (1.00Wh) duration:10.0s avg_power:360W peak_power:720W samples:100"
    )
    assert alone.total_lines(used(0, 3600)) == []
