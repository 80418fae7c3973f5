"""How the progress of a job's processes adds up, through real notices."""

import json
import os

import pytest

from opentelemetry_instrumentation_matcha._job.notices import send_notice
from opentelemetry_instrumentation_matcha._job.process import JobProcess, Role, random_id
from opentelemetry_instrumentation_matcha._outputs.step_progress import GpuStep, Progress, Step
from opentelemetry_instrumentation_matcha._wrapper.own_steps import OwnSteps


def process(steps, start, end, *, rank=None, attempt=None, gpu=0):
    latest = Step(steps, 1.0, {str(gpu): GpuStep(gpu, 10.0, 10.0, 10.0)}) if steps else None
    return Progress(random_id(), rank, attempt, steps, start, end, {str(gpu): 10.0 * steps}, latest)


def whole_job(notices):
    owner, heard = JobProcess(random_id(), Role.OWNER, os.getpid()), []
    own_steps = OwnSteps(owner, heard.append)
    for notice in notices:
        assert send_notice(owner, "steps", json.dumps(notice))
        assert own_steps.exist()
    return heard[-1]


@pytest.mark.parametrize(
    ("processes", "steps", "joules", "gpus_in_latest"),
    [
        pytest.param([process(9, 0, 9, rank=0), process(8, 0, 8, rank=1, gpu=1)], 9, 170, 2, id="ranks"),
        pytest.param([process(9, 0, 9, rank=0), process(9, 0, 9, rank=1)], 9, 90, 1, id="ranks on one GPU"),
        pytest.param([process(9, 0, 9, rank=0), process(0, 1, 1, rank=1, gpu=1)], 9, 90, None, id="one not settled"),
        pytest.param([process(90, 0, 90), process(2, 0, 2, gpu=1)], 90, 920, 1, id="one has stopped"),
        pytest.param([process(9, 0, 9, rank=0), process(5, 20, 25, rank=0)], 14, 140, 1, id="in turn"),
        pytest.param([process(9, 0, 9, attempt=0), process(5, 8, 13, attempt=1)], 14, 140, 1, id="attempts"),
        pytest.param([process(9, 0, 9), ["from", "another", "release"] * 9], 9, 90, 1, id="an unreadable notice"),
    ],
)
def test_each_step_and_each_gpu_counts_once(processes, steps, joules, gpus_in_latest):
    job = whole_job(processes)
    assert (job.steps, sum(job.energy_j.values())) == (steps, joules)
    assert (job.latest and len(job.latest.gpus)) == gpus_in_latest


def test_a_sweep_of_more_processes_than_are_remembered_adds_up(monkeypatch):
    monkeypatch.setattr("opentelemetry_instrumentation_matcha._wrapper.own_steps._MOST_PROCESSES", 4)
    assert whole_job(process(3, 10 * n, 10 * n + 3) for n in range(20)).steps == 60
