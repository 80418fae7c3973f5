"""A job that Slurm pre-empts three times, and how long SIGTERM takes to kill. About three minutes."""

import contextlib
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness import INSTRUMENT, TESTS, Jobs, Receiver, header, row
from support.collectors import PROTOCOLS, Collector
from support.jobs import MATCHA
from support.nvml import IDLE_W

TRAINING = f"""
    import random, sys, time
    from opentelemetry import trace
    from support.nvml import Host

    host, until = Host.inherited(), time.monotonic() + float(sys.argv[1])
    while time.monotonic() < until:
        with trace.get_tracer("job").start_as_current_span("step"):
            seconds = random.uniform(0.05, 0.15)
            host.draw(random.uniform(450, 650))
            host.draw({IDLE_W}, since=host.now() + seconds)  # the GPU finishes its work even if the job dies
            time.sleep(seconds)
"""
WAITING = """
    import ctypes, sys, time
    from opentelemetry import trace

    until = time.monotonic() + 2
    while time.monotonic() < until:
        with trace.get_tracer("job").start_as_current_span("step"):
            time.sleep(0.02)
    print(flush=True)
    while sys.argv[1] == "computing":
        pass
    lock = ctypes.create_string_buffer(64)
    while True:
        ctypes.CDLL(None).pthread_mutex_lock(lock)
"""
ATTEMPTS = 4


@contextlib.contextmanager
def new_jobs():
    with tempfile.TemporaryDirectory() as folder, Receiver() as got:
        jobs = Jobs(Path(folder), got)
        yield jobs, jobs.with_gpus(IDLE_W)
        got.shutdown()


def errors_of_totals(seed):
    """The truth runs from each attempt's launch, before Python has started, until its process has gone."""
    rng, true_j = random.Random(seed), 0.0
    with new_jobs() as (jobs, host):
        jobs.env |= {"PYTHONPATH": str(TESTS), "SLURM_JOB_ID": "42", "OTEL_PYTHON_MATCHA_OUTPUT": "runs/"}
        for attempt in range(ATTEMPTS):
            seconds, is_last, began = rng.uniform(10, 30), attempt == ATTEMPTS - 1, time.time_ns()
            command = INSTRUMENT, sys.executable, jobs.script(TRAINING), seconds if is_last else 1000
            job = jobs.start(*command, **{"SLURM_RESTART_COUNT": str(attempt)} if attempt else {})
            if not is_last:
                time.sleep(seconds)
                job.terminate()
            jobs.finish(job, 0 if is_last else -signal.SIGTERM)
            true_j += host.true_j(began, time.time_ns())
        energies = {point.attributes.get("matcha.attempt"): point for point in jobs.got.last_points("hw.energy")}
        totals_j = [
            sum(span.attributes["matcha.energy_j"] for span in jobs.got.spans("train.run")),
            sum(point.value for point in energies.values()),
            json.loads(jobs.run(MATCHA, "report", "--json", "runs").stdout)["runs"][0]["total_energy_j"],
        ]
    return [f"{true_j:,.0f} J", *(f"{total_j / true_j - 1:+.2%}" for total_j in totals_j)]


def death_s(collector, meanwhile):
    with new_jobs() as (jobs, _), collector:
        job = jobs.start(INSTRUMENT, sys.executable, jobs.script(WAITING), meanwhile, **collector.env)
        job.stdout.readline()
        began = time.monotonic()
        job.terminate()
        jobs.finish(job, -signal.SIGTERM)
        return f"{time.monotonic() - began:.2f} s"


if __name__ == "__main__":
    header("Seed", "True energy", "`train.run` spans", "`hw.energy`", "Run files")
    for seed in range(2):
        row(str(seed), *errors_of_totals(seed))
    header("From SIGTERM to death", "Working", "Refused", "Never answers")
    for meanwhile in ("computing", "stuck"):
        for protocol in PROTOCOLS:
            collectors = Collector(protocol), *(Collector.dead(protocol, how) for how in ("refused", "deaf"))
            row(f"{meanwhile}, {protocol}", *(death_s(collector, meanwhile) for collector in collectors))
