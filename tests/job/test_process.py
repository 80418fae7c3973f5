"""Run ids, ranks and ownership, from what launchers put in the environment and on the command line."""

import json
import os
import subprocess
import sys

import pytest

from opentelemetry_instrumentation_matcha._job import launchers
from opentelemetry_instrumentation_matcha._job.process import JobProcess, Role

SCRIPT = ["python", "train.py"]
SRUN = {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2", "SLURM_NTASKS": "16", "SLURM_PROCID": "9", "SLURM_LOCALID": "1"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
WORKER = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}


def torchrun(arguments):
    return ["python", "/venv/bin/torchrun", *arguments.split(), "train.py", "--nnodes=9"]


def run_id(environ, argv=SCRIPT):
    return JobProcess.find(None, environ, argv).run_id


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        ({}, None),
        ({"RANK": "0", "WORLD_SIZE": "1"}, None),
        ({"RANK": "junk", "LOCAL_RANK": "-1"}, None),
        (WORKER, (3, 1)),
        (SRUN, (9, 1)),
        (MPIRUN, (5, 1)),
        ({"PMI_RANK": "2", "PMI_SIZE": "4", "MPI_LOCALRANKID": "0"}, (2, 0)),
        (SRUN | WORKER, (3, 1)),
        (SRUN | MPIRUN, (5, 1)),
        (SRUN | {"RANK": "9", "WORLD_SIZE": "16"}, (9, 1)),
        ({"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, None),  # sbatch
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, None),
    ],
)
def test_ranks(environ, place):
    found = launchers.placement(environ)
    assert (found and (found.rank, found.local_rank)) == place


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((SRUN, SCRIPT), (SRUN | {"SLURM_PROCID": "0"}, SCRIPT)),
        ((MPIRUN | {"PMIX_NAMESPACE": "prterun-n0-1@1"}, SCRIPT), ({"PMIX_NAMESPACE": "prterun-n0-1@1"}, SCRIPT)),
        ((MPIRUN, SCRIPT), (MPIRUN | {"OMPI_COMM_WORLD_RANK": "4"}, SCRIPT)),
        ((WORKER, SCRIPT), (WORKER | {"RANK": "0"}, SCRIPT)),
        (
            ({}, torchrun("--nnodes 2 --node-rank 0 --master-addr n0 --master-port 1")),
            ({}, torchrun("--nnodes=2 --node_rank=1 --master_addr=n0 --master_port=1")),
        ),
        (
            ({}, torchrun("--nnodes=1:4 --rdzv-id=7 --rdzv-endpoint=localhost:5")),
            (
                {"PET_NNODES": "1:4", "PET_RDZV_ID": "7", "PET_RDZV_ENDPOINT": "n0:5"},
                ["python", "-m", "torch.distributed.run", "train.py", "--nnodes=9"],
            ),
        ),
        ((SRUN, torchrun("--nnodes=2")), (SRUN | {"SLURM_STEP_ID": "3"}, torchrun("--nnodes=2"))),
        (
            (WORKER | {"GROUP_WORLD_SIZE": "1", "TORCHELASTIC_ERROR_FILE": "/t/x/attempt_0/0/error.json"}, SCRIPT),
            (WORKER | {"GROUP_WORLD_SIZE": "1", "TORCHELASTIC_ERROR_FILE": "/t/x/attempt_1/1/error.json"}, SCRIPT),
        ),
    ],
)
def test_the_processes_of_a_job_agree_on_its_id(first, second):
    assert run_id(*first) == run_id(*second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (({}, SCRIPT), ({}, SCRIPT)),
        (({}, torchrun("--nproc-per-node=2")), ({}, torchrun("--nproc-per-node=2"))),
        ((SRUN, SCRIPT), (SRUN | {"SLURM_JOB_ID": "78"}, SCRIPT)),
        ((SRUN, SCRIPT), (SRUN | {"SLURM_STEP_ID": "3"}, SCRIPT)),
        (({}, torchrun("--nnodes=2 --rdzv-id=a")), ({}, torchrun("--nnodes=2 --rdzv-id=b"))),
        (({}, torchrun("--nnodes=2 --master-addr=a")), ({}, torchrun("--nnodes=2 --master-addr=b"))),
    ],
)
def test_different_jobs_get_different_ids(first, second):
    assert run_id(*first) != run_id(*second)


@pytest.mark.parametrize(
    ("command", "environ", "role"),
    [
        ("train.py", {}, Role.OWNER),
        ("notebook.py", {}, Role.OWNER),
        ("/home/ray/train.py", {}, Role.OWNER),
        ("-c ray", {}, Role.OWNER),
        ("-m ipykernel_launcher -f k.json", {}, Role.OWNER),
        ("/venv/bin/torchrun train.py", SRUN, Role.OWNER),
        ("train.py", SRUN, Role.SIBLING),
        ("/venv/bin/jupyter-lab", {}, Role.SERVER),
        ("-X utf8 -u -m jupyter notebook", {}, Role.SERVER),
        ("/venv/bin/wandb agent sweep", {}, Role.SERVER),
        ("/venv/bin/ray start --head", {}, Role.SERVER),
        ("/venv/lib/site-packages/ray/_private/workers/default_worker.py", {}, Role.SERVER),
    ],
)
def test_roles_of_first_processes(command, environ, role):
    assert JobProcess.find(None, environ, ["python", *command.split()]).role is role


def test_a_server_leaves_its_children_nothing():
    environ = {}
    JobProcess.find(None, environ, ["python", "/venv/bin/jupyter-lab"]).add_to_environment(environ, None)
    assert environ == {}


@pytest.fixture
def owner():
    """A living owner, and the environment that it passes on."""
    source = """
import json, sys
from opentelemetry_instrumentation_matcha._job.process import JobProcess
environ = {}
JobProcess.find("the-run", environ, []).add_to_environment(environ, None)
print(json.dumps(environ), flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process, json.loads(process.stdout.readline())


def test_ownership_holds_only_while_the_owner_lives_here(owner, monkeypatch):
    process, environ = owner
    assert JobProcess.find(None, environ, SCRIPT) == JobProcess(
        "the-run", Role.DESCENDANT, process.pid, owner_pid=process.pid
    )
    assert JobProcess.find("another-run", environ, SCRIPT).role is Role.OWNER
    assert JobProcess.find(None, environ | {"SLURM_JOB_ID": "5"}, SCRIPT).run_id == "slurm-5"
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        assert JobProcess.find(None, environ, SCRIPT).role is Role.OWNER
    process.communicate()
    assert JobProcess.find(None, environ, SCRIPT).role is Role.OWNER


def test_an_owner_that_execs_is_still_the_owner():
    environ = {}
    JobProcess("run", Role.OWNER, os.getpid()).add_to_environment(environ, None)
    assert JobProcess.find(None, environ, SCRIPT).role is Role.OWNER


@pytest.mark.parametrize("junk", ["", "{", "[]", "7", '[[null], "run", 1, null]', '[[-1], "run", 1, null]'])
def test_a_damaged_inheritance_is_ignored(junk):
    assert JobProcess.find(None, {"_MATCHA_OWNER": junk}, SCRIPT).role is Role.OWNER
