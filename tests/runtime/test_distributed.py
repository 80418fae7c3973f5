"""Real launchers on loopback. Each GPU is reported once, each rank has its own, and the job has one id."""

import os
import re
import signal
import sys

import pytest

from support.collectors import Collector
from support.jobs import BIN, INSTRUMENT, ROOT, free_port
from support.nvml import uuid

ENERGY = "matcha.energy_j"
WATTS = (150, 600)
DDP = [ROOT / "examples/ddp.py", "--steps=6"]

TASK = """
    import sys, time
    from opentelemetry import trace
    print(flush=True)
    input()
    for _ in range(6):
        with trace.get_tracer("job").start_as_current_span("train.step"):
            time.sleep(0.05)
"""


def check_job(got, gpu_of_rank, steps=6):
    spans, runs, energies = got.spans("train.step"), got.spans("train.run"), got.last_points("hw.energy")
    for rank, gpu in gpu_of_rank.items():
        own = [span.attributes for span in spans if span.attributes["matcha.rank"] == rank]
        assert sum(step["matcha.step_count"] for step in own) == steps
        for step in (step for step in own if "matcha.warmup" not in step):
            assert step["matcha.gpu.ids"] == (uuid(gpu),)
            assert step["matcha.avg_power_w"] == pytest.approx(WATTS[gpu], rel=0.25)
    gpus = sorted({uuid(gpu) for gpu in gpu_of_rank.values()})
    assert sorted(point.attributes["hw.id"] for point in energies) == gpus
    assert sorted(gpu for run in runs for gpu in run.attributes.get("matcha.gpu.ids", ())) == gpus
    assert sum(run.attributes.get(ENERGY, 0) for run in runs) == pytest.approx(sum(point.value for point in energies))
    assert len({item.attributes["matcha.run_id"] for item in got.all_spans + got.all_points}) == 1


@pytest.mark.torch
def test_torchrun_on_one_node(jobs):
    """With nothing preloaded, so each process imports PyTorch after we have started."""
    jobs.with_gpus(*WATTS)
    on_loopback = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    job = jobs.run(INSTRUMENT, BIN / "torchrun", *on_loopback, "--nproc-per-node=2", *DDP)
    check_job(jobs.got, {0: 0, 1: 1})
    (run,) = jobs.got.spans("train.run")
    assert "matcha.rank" not in run.attributes
    assert {tuple(span.links) for span in jobs.got.spans("train.step")} == {(run.span_id,)}
    assert "step 6: loss" in job.stdout
    assert "matcha" not in job.stderr


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_torchrun_on_two_nodes(jobs):
    jobs.with_gpus(*WATTS)
    command = [INSTRUMENT, *jobs.torchrun("--nnodes=2", "--nproc-per-node=1")]
    nodes = [jobs.start(*command, f"--node-rank={n}", *DDP, CUDA_VISIBLE_DEVICES=str(n)) for n in (0, 1)]
    for node in nodes:
        jobs.finish(node)
    check_job(jobs.got, {0: 0, 1: 1})


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_ranks_instrumented_under_a_launcher_that_is_not(jobs):
    jobs.with_gpus(*WATTS)
    jobs.run(*jobs.torchrun("--nproc-per-node=2", "--no-python"), INSTRUMENT, jobs.python, *DDP)
    check_job(jobs.got, {0: 0, 1: 1})


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_an_elastic_restart_keeps_the_run_id(jobs):
    jobs.with_gpus(300)
    script = jobs.script("""
        import os, sys
        from opentelemetry import trace
        trace.get_tracer("job").start_span("step").end()
        sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """)
    jobs.run(INSTRUMENT, *jobs.torchrun("--max-restarts=1"), script)
    assert [span.attributes["matcha.attempt"] for span in jobs.got.spans("step")] == [0, 1]
    assert len({span.attributes["matcha.run_id"] for span in jobs.got.all_spans}) == 1


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_ranks_that_the_script_spawns_itself(jobs):
    jobs.with_gpus(*WATTS)
    jobs.instrumented("""
        import os, time, torch

        def rank_main(rank):
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
            for _ in range(6):
                time.sleep(0.05)
                optimizer.step()
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    """)
    check_job(jobs.got, {0: 0, 1: 1})


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_data_loader_workers_report_nothing(jobs):
    jobs.with_gpus(300)
    jobs.instrumented("""
        import threading, time, torch
        from opentelemetry import metrics, trace

        class Threads(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                time.sleep(0.05)
                metrics.get_meter_provider().force_flush()  # not on a timer, whose export may be under way at a fork
                return sum(thread.name.startswith("matcha") for thread in threading.enumerate())

        if __name__ == "__main__":
            optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
            for method in "fork", "fork", "spawn":  # before there are any steps to inherit, and after
                for threads in torch.utils.data.DataLoader(Threads(), num_workers=1, multiprocessing_context=method):
                    assert threads == 0
                    optimizer.step()
                trace.get_tracer_provider().force_flush()
    """)
    assert len({item.process for item in jobs.got.all_spans + jobs.got.all_points}) == 1
    assert [point.count for point in jobs.got.last_points("matcha.train.step.energy")] == [11]


@pytest.mark.parametrize(
    ("visible", "gpu_of_rank"),
    [(["0,1", "0,1"], {0: 0, 1: 1}), (["1", "0"], {0: 1, 1: 0}), (["1", "1", "1"], {0: 1, 1: 1, 2: 1})],
    ids=["all see all", "each sees its own", "all share one"],
)
def test_slurm_siblings(jobs, visible, gpu_of_rank):
    jobs.with_gpus(*WATTS)
    script = jobs.script(TASK)
    slurm = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": str(len(visible))}
    places = [
        {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n), "CUDA_VISIBLE_DEVICES": v} for n, v in enumerate(visible)
    ]
    tasks = [jobs.start(INSTRUMENT, sys.executable, script, **slurm, **place) for place in places]
    for task in tasks:
        task.stdout.readline()
    for task in tasks:  # as at a collective, all go on together
        task.stdin.write("\n")
        task.stdin.flush()
    for task in tasks:
        jobs.finish(task)
    check_job(jobs.got, gpu_of_rank)
    assert jobs.got.all_spans[0].attributes["matcha.run_id"] == f"slurm-{os.getpid()}.0"


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_sigterm_ends_torchrun_as_it_would_without_us(jobs):
    jobs.with_gpus(*WATTS)
    script = jobs.script("""
        import time
        from opentelemetry import trace
        print(flush=True)
        for _ in range(5000):
            with trace.get_tracer("job").start_as_current_span("step"):
                time.sleep(0.03)
    """)
    jobs.env["PYTHON_EXEC"] = sys.executable  # so that the ranks get their signals from torchrun itself
    statuses = []
    for launcher in ([], [INSTRUMENT]):
        job = jobs.start(*launcher, *jobs.torchrun("--nproc-per-node=2"), script, OTEL_BSP_SCHEDULE_DELAY="200")
        job.stdout.readline()
        if launcher:
            jobs.got.wait_for(lambda: len({span.process for span in jobs.got.spans("step")}) == 2)
        job.send_signal(signal.SIGTERM)
        job.communicate(timeout=120)
        statuses.append(job.returncode)
    assert statuses[0] == statuses[1] != 0
    steps_j = sum(span.attributes[ENERGY] for span in jobs.got.spans("step"))
    (run,) = jobs.got.spans("train.run")
    assert 0 < steps_j < run.attributes[ENERGY]
    assert run.attributes[ENERGY] == pytest.approx(sum(point.value for point in jobs.got.last_points("hw.energy")))


@pytest.mark.torch
@pytest.mark.usefixtures("preloaded_frameworks")
def test_each_rank_says_what_a_dead_collector_did_not_get(jobs):
    jobs.with_gpus(300)
    script = jobs.script("""
        import os
        from opentelemetry import trace
        for _ in range(2 + int(os.environ["RANK"])):
            trace.get_tracer("job").start_span("work").end()
    """)
    rendezvous = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun = jobs.torchrun("--nproc-per-node=2", *rendezvous)
    with Collector("grpc", "deaf") as collector:
        job = jobs.run(INSTRUMENT, *torchrun, script, OTEL_BSP_SCHEDULE_DELAY="60000", **collector.env)
    assert sorted(re.findall(r"matcha: (\d) span", job.stderr)) == ["1", "2", "3"]
