"""Run ids under each launcher, from the variables and command lines that its source gives."""

import base64
import json
import os
import subprocess
import sys

import pytest

from opentelemetry_instrumentation_matcha._job import launchers
from opentelemetry_instrumentation_matcha._job.process import JobProcess
from opentelemetry_instrumentation_matcha._log import captured_warnings

BATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = BATCH | {"SLURM_STEP_ID": "2", "SLURM_PROCID": "1"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}
HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "4", "MPI_LOCALRANKID": "1"}
PALS = {"PALS_APID": "6f1e", "PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}
WORKER = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "n0", "MASTER_PORT": "29500"}
ELASTIC = WORKER | {"TORCHELASTIC_RUN_ID": "none", "GROUP_WORLD_SIZE": "2"}
TORCHRUN = "/bin/torchrun --nnodes 2 --master-addr n0"
WORLD = base64.urlsafe_b64encode(json.dumps({"n0": [0], "n1": [0]}).encode()).decode()
DEEPSPEED = f"-u -m deepspeed.launcher.launch --world_info={WORLD} --master_addr=n0"


def find(environ, command="train.py"):
    return JobProcess.find(None, environ, ["python", *command.split()])


def run_id(environ, command="train.py"):
    return find(environ, command).run_id


@pytest.mark.parametrize("mpi", [OPEN_MPI, HYDRA])
def test_mpirun_inside_slurm_has_the_jobs_id_on_every_node(mpi):
    assert run_id(BATCH | mpi) == run_id(SRUN | mpi) == "slurm-77"


def test_srun_keeps_its_step_whatever_mpi_it_serves():
    cray = PALS | {"PALS_RANKID": "1", "PMI_SIZE": "4"}
    for mpi in cray, {"PMIX_NAMESPACE": "slurm.pmix.77.2"}, {"PMI_RANK": "1", "PMI_SIZE": "4"}:
        assert run_id(SRUN | mpi) == "slurm-77.2"


def test_open_mpi_jobs_whose_short_ids_collide():
    first, second = ({"PMIX_NAMESPACE": "1611", "OMPI_MCA_orte_precondition_transports": key} for key in "ab")
    assert run_id(OPEN_MPI | first) != run_id(OPEN_MPI | second)


def test_mpich_has_its_address_for_an_id(tmp_path):
    """The stand-in for its proxy has the name and the arguments of MPICH 4's."""
    show = "import os, opentelemetry_instrumentation_matcha._job.process as p; print(p.JobProcess.find(None, os.environ, []).run_id)"  # noqa: E501

    def under_proxy(port, proxy):
        command = [
            "hydra_pmi_proxy",
            "-c",
            '"$PYTHON" -c "$SHOW"; :',
            "--control-port",
            f"n0:{port}",
            "--proxy-id",
            proxy,
        ]
        environ = os.environ | HYDRA | {"PYTHON": sys.executable, "SHOW": show}
        return subprocess.check_output(command, executable="/bin/sh", env=environ)

    assert under_proxy(4001, "0") == under_proxy(4001, "1") != under_proxy(4002, "0")


def test_pals():
    assert launchers.placement(PALS)[:4] == (5, None, 1, 4)
    assert launchers.placement(BATCH | PALS).rank == 5
    assert launchers.placement(PALS | {"PALS_RANKID": "0", "PMI_SIZE": "1"}) is None
    assert launchers.spans_hosts(PALS, [])
    assert run_id(PALS) == run_id(PALS | {"PALS_RANKID": "0"}) != run_id(PALS | {"PALS_APID": "70aa"})


@pytest.mark.parametrize(("node", "tasks"), [(0, 8), (2, 8), (3, 4), (4, 1), (5, None)])
def test_slurms_tasks_on_each_node(node, tasks):
    environ = SRUN | {"SLURM_STEP_TASKS_PER_NODE": "8(x3),4,1", "SLURM_NODEID": str(node)}
    assert launchers.placement(environ).local_size == tasks


@pytest.mark.parametrize(
    ("environ", "launcher"),
    [({}, TORCHRUN), ({}, f"{TORCHRUN} --rdzv-id 1"), (ELASTIC, ""), ({}, DEEPSPEED), ({}, "/bin/deepspeed --no_ssh")],
)
def test_jobs_at_one_address_differ_in_what_they_run(environ, launcher, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(name)
    jobs = ["a.py", "b.py", "a.py --lr 1", "a.py --lr 2", "a.py --lora_rank 8", "a.py --lora_rank 4", "-m a", "-m b"]
    jobs += [f"{tmp_path}/a/train.py", f"{tmp_path}/b/train.py"]
    assert len({run_id(environ, f"{launcher} {job}") for job in jobs}) == len(jobs)


@pytest.mark.parametrize(
    "command",
    [
        f"{TORCHRUN} --node-rank {{0}} --nproc-per-node 1{{0}} --log-dir /n{{0}} /home{{0}}/a.py",
        f"{TORCHRUN} -m a --node_rank {{0}} --lr 1 --host=n{{0}} dist.rank={{0}}",
        f"{TORCHRUN} a.py --output runs/2026-03-01_10:15:0{{0}} --name 177000000{{0}}",
        f"{DEEPSPEED} --node_rank={{0}} a.py",
        "/bin/deepspeed --hostfile h --no_ssh --node_rank {0} --master_addr n0 a.py",
        "/bin/accelerate launch --num_machines 2 --machine_rank {0} --main_process_ip n0 a.py",
    ],
)
def test_the_nodes_of_a_job_agree_although_their_commands_differ(command):
    assert run_id({}, command.format(0)) == run_id({}, command.format(1))
    assert launchers.spans_hosts({}, ["python", *command.format(0).split()])


def test_ranks_that_no_known_launcher_started_may_have_any_arguments():
    assert run_id(WORKER, "a.py 0") == run_id(WORKER, "/work/a.py 1") != run_id(WORKER, "b.py 0")


@pytest.mark.parametrize(
    ("name", "text", "flag"),
    [
        ("c.yaml", "num_machines: 2  # not 1\nmain_process_ip: '{ip}'\nmachine_rank: {rank}\n", "--config_file={}"),
        ("c.json", '{{"num_machines": 2, "main_process_ip": "{ip}", "machine_rank": {rank}}}', "--config-file {}"),
        ("accelerate/default_config.yaml", "num_machines: 2\nmain_process_ip: {ip}\nmachine_rank: {rank}", ""),
    ],
)
def test_accelerate_with_a_config_file(tmp_path, name, text, flag):
    (config := tmp_path / name).parent.mkdir(exist_ok=True)

    def on_node(ip, rank, flags=""):
        config.write_text(text.format(ip=ip, rank=rank))
        return run_id({"HF_HOME": str(tmp_path)}, f"/bin/accelerate launch {flag.format(config)} {flags} a.py")

    assert on_node("10.0.0.1", 0) == on_node("10.0.0.1", 1) != on_node("10.0.0.2", 0)
    assert on_node("10.0.0.1", 0, "--num_machines 1") != on_node("10.0.0.1", 0, "--num_machines 1")


def test_a_config_file_that_is_a_pipe_is_left_unread(tmp_path):
    os.mkfifo(pipe := tmp_path / "config")
    assert not find({}, f"/bin/accelerate launch --config_file {pipe} a.py").run_id.startswith("torchrun")


def test_deepspeed_passes_on_any_id_and_no_further():
    environ = {}
    JobProcess.find("a b;$(c)", environ, ["python", "/bin/deepspeed", "a.py"]).add_to_environment(environ, None)
    passed = {name: value for name, value in environ.items() if name.startswith("PYTHON")}
    assert all(map(str.isalnum, passed.values()))
    node = find(passed, f"{DEEPSPEED} a.py")
    assert node.run_id == "a b;$(c)"
    node.add_to_environment(passed, None)
    assert list(passed) == ["_MATCHA_OWNER"]


@pytest.mark.parametrize(("launcher", "prefix"), [("srun", ""), ("/bin/mpirun -n 4", "OMPI_"), ("sbatch", "no")])
def test_a_wrapper_before_the_launcher_gives_other_hosts_its_id(launcher, prefix):
    environ = {}
    JobProcess.for_wrapper("whole", {}, f"{launcher} python a.py".split()).add_to_environment(environ, None)
    passed = {name: value for name, value in environ.items() if name.startswith(prefix)}
    assert run_id(SRUN | passed) == ("slurm-77.2" if launcher == "sbatch" else "whole")


def test_a_job_on_several_hosts_that_has_no_id_is_told_so():
    first = HYDRA | {"PMI_RANK": "0", "MPI_LOCALRANKID": "0"}
    with captured_warnings() as warnings:
        find(first | {"MPI_LOCALNRANKS": "4"})
        find(HYDRA | {"MPI_LOCALNRANKS": "2"})
        assert warnings == []
        find(first | {"MPI_LOCALNRANKS": "2"})
    assert ["each host is a run of its own" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("environ", "command", "awaits"),
    [
        ({}, TORCHRUN, True),
        ({}, "/bin/torchrun --nproc-per-node 8", False),
        ({}, f"{TORCHRUN} --rdzv-id 7", False),
        (SRUN, TORCHRUN, False),
        ({"PET_NNODES": "2", "PET_MASTER_ADDR": "job-master-0"}, "/bin/torchrun", False),
        ({}, "/bin/accelerate launch --num_machines 2 --use_deepspeed", False),
    ],
)
def test_only_a_job_without_a_name_of_its_own_gets_a_new_id_at_each_launch(environ, command, awaits):
    assert find(environ, f"{command} a.py").awaits_id is awaits
