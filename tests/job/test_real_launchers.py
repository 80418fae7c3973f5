"""Real launchers whose nodes are all this machine. Each node has one GPU, and the job must have one id."""

import importlib.util
import os
import re
import shutil
import signal
import sys
import time

import pytest

from support.jobs import BIN, INSTRUMENT, MATCHA, free_port, records_in
from support.nvml import uuid

TRAIN = """
    import time
    from opentelemetry import trace
    for _ in range(4):
        with trace.get_tracer("job").start_as_current_span("train.step"):
            time.sleep(0.1)
"""


def program(path, source):
    path.write_text(f"#!/bin/sh\n{source}\n")
    path.chmod(0o700)
    return path


def take_run_id(jobs):
    """Check that the job's two ranks and GPUs all arrived once, under one id, and forget them."""
    got = jobs.got
    assert sorted(span.attributes["matcha.rank"] for span in got.spans("train.step")) == [0] * 4 + [1] * 4
    reported = [gpu for run in got.spans("train.run") for gpu in run.attributes.get("matcha.gpu.ids", ())]
    assert sorted(reported) == sorted(point.attributes["hw.id"] for point in got.last_points("hw.energy"))
    assert sorted(reported) == [uuid(0), uuid(1)]
    (run_id,) = {item.attributes["matcha.run_id"] for item in got.all_spans + got.all_points}
    got.all_spans.clear()
    got.all_points.clear()
    return run_id


def run_on_two_nodes(jobs, command_of_node, **env):
    nodes = [jobs.start(INSTRUMENT, *command_of_node(n), CUDA_VISIBLE_DEVICES=str(n), **env) for n in (0, 1)]
    for node in nodes:
        jobs.finish(node)
    return take_run_id(jobs)


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_torchrun_gets_a_new_id_each_time_that_the_same_command_is_launched(jobs):
    jobs.with_gpus(150, 600)
    torchrun, script = jobs.torchrun("--nnodes=2"), jobs.script(TRAIN)
    run_ids = [
        run_on_two_nodes(
            jobs,
            lambda node: [*torchrun, f"--node-rank={node}", script, f"--shard={node}"],
            OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl",
            OTEL_METRIC_EXPORT_INTERVAL="100",
        )
        for _ in range(2)
    ]
    assert run_ids[0] != run_ids[1]
    (file,) = jobs.folder.glob("run.*.jsonl")
    assert [end["run_id"] for end in records_in(file, "session_end")] == [run_ids[0]] * 2 + [run_ids[1]] * 2


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_a_launcher_that_never_meets_the_others_still_reports_its_gpu(jobs):
    jobs.with_gpus(300)
    jobs.run(INSTRUMENT, *jobs.torchrun("--nnodes=2", "--bad-flag"), "a.py", status=2, OTEL_PYTHON_MATCHA_OUTPUT="r/")
    (run,) = jobs.got.spans("train.run")
    (file,) = (jobs.folder / "r").iterdir()
    assert file.name.startswith(run.attributes["matcha.run_id"])


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_accelerate_with_a_config_file(jobs):
    jobs.with_gpus(150, 600)
    port, script = free_port(), jobs.script(TRAIN)
    for node in 0, 1:
        (jobs.folder / f"{node}.yaml").write_text(
            f"compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nmachine_rank: {node}\nnum_machines: 2\n"
            f"num_processes: 2\nmain_process_ip: 127.0.0.1\nmain_process_port: {port}\nsame_network: true\n"
            "rdzv_backend: static\nmixed_precision: 'no'\n"
        )
    launch = [jobs.python, BIN / "accelerate", "launch", "--config_file"]
    run_id = run_on_two_nodes(jobs, lambda node: [*launch, f"{node}.yaml", script], PYTHON_EXEC=str(jobs.python))
    assert run_id.startswith("torchrun-")


@pytest.mark.torch
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.usefixtures("preloaded_frameworks")
def test_deepspeed_with_a_hostfile(jobs):
    """Like ssh, the stand-in for pdsh passes on no variable."""
    gpus = jobs.with_gpus(150, 600)
    prefixes = ("OTEL_", "DS_", "HF_", "OMP_", "MLFLOW_")
    shared = {name: value for name, value in jobs.env.items() if name.startswith(prefixes)}
    lines = [f"{name}={value}\n" for name, value in (shared | gpus.environment()).items()]
    (jobs.folder / ".deepspeed_env").write_text("".join(lines))
    (jobs.folder / "hostfile").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    pdsh = f"""shift 5
        launch=$(echo "$*" | sed 's|{sys.executable} -u -m|{jobs.python} -u -m|')
        for n in 0 1; do env -i PATH="$PATH" CUDA_VISIBLE_DEVICES=$n sh -c "$(echo "$launch" | sed s/%n/$n/)" & done
        wait"""
    program(jobs.folder / "pdsh", pdsh)
    flags = ["--hostfile=hostfile", "--no_ssh_check", "--master_addr=127.0.0.1"]
    command = [INSTRUMENT, jobs.python, BIN / "deepspeed", *flags, jobs.script(TRAIN)]
    jobs.run(*command, PATH=f"{jobs.folder}:{os.environ['PATH']}", HOME=str(jobs.folder))
    take_run_id(jobs)


@pytest.fixture
def mpirun(jobs):
    if not (path := shutil.which("mpirun")) or "Open MPI" not in jobs.run(path, "--version").stdout:
        pytest.skip("needs Open MPI")
    jobs.with_gpus(150, 600)
    jobs.env |= {"OMPI_MCA_oob_tcp_if_include": "lo", "PRTE_MCA_prte_if_include": "lo"}
    return [path, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]


def summaries(text):
    """The energy of each summary line, by what follows usematcha's fields."""
    lines = re.findall(r"^matcha_energy gpus:.* total:(\d+)J .* samples:\d+ (.*)$", text, re.MULTILINE)
    assert len(lines) == text.count("matcha_energy")
    return {whose: int(joules) for joules, whose in lines}


def test_open_mpi_inside_slurm(jobs, mpirun):
    """The other node's helper gets the variables of a step, as when mpirun starts it with srun."""
    step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 CUDA_VISIBLE_DEVICES=1"
    agent = program(jobs.folder / "agent", f'shift; mkdir other; TMPDIR=$PWD/other {step} sh -c "$*"')
    choices = {"plm": "^slurm", "ras": "^slurm", "plm_rsh_agent": str(agent), "plm_ssh_agent": str(agent)}
    job = jobs.run(
        *[*mpirun, "-H", "localhost:1,127.0.0.2:1", INSTRUMENT, sys.executable, jobs.script(TRAIN)],
        **{f"{project}_MCA_{name}": value for name, value in choices.items() for project in ("OMPI", "PRTE")},
        SLURM_JOB_ID=str(os.getpid()),
        CUDA_VISIBLE_DEVICES="0",
        OTEL_PYTHON_MATCHA_SUMMARY="true",
        OTEL_PYTHON_MATCHA_OUTPUT="runs/",
    )
    assert take_run_id(jobs) == f"slurm-{os.getpid()}"
    lines = summaries(job.stderr)
    assert lines.keys() == {"rank:0", "rank:1", "scope:job ranks:2"}
    assert lines["scope:job ranks:2"] == pytest.approx(lines["rank:0"] + lines["rank:1"], abs=1)
    assert not list((jobs.folder / "runs").glob(".*"))


@pytest.mark.usefixtures("preloaded_sdk")
def test_an_mpi_rank_leaves_the_others_time_to_save_after_sigterm(jobs):
    jobs.with_gpus(300)
    script = jobs.script(TRAIN + "    print(flush=True); input()")
    rank = jobs.start(INSTRUMENT, jobs.python, script, PMIX_NAMESPACE=jobs.run_id)
    rank.stdout.readline()
    signalled_at = time.monotonic()
    rank.terminate()
    assert rank.wait(120) == -signal.SIGTERM
    assert time.monotonic() - signalled_at > 0.8
    assert len(jobs.got.spans("train.run")) == 1


def test_matcha_run_after_mpirun(jobs, mpirun):
    lines = summaries(jobs.run(*mpirun, MATCHA, "run", "sleep", "0.5").stdout)
    assert lines.keys() == {"rank:0", "rank:1", "scope:job ranks:2"}
    assert lines["scope:job ranks:2"] == pytest.approx(lines["rank:0"] + lines["rank:1"], abs=1)
