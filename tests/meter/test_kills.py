"""Whenever a job is killed, its run file lacks at most the last 2 s of energy and the last 5 s of steps.

Nothing is buffered, so what the file holds at a moment is what a kill at that moment would leave.
"""

import json
import signal
from bisect import bisect_right

import pytest

from opentelemetry_instrumentation_matcha._outputs.work import UNKNOWN
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from opentelemetry_instrumentation_matcha._semconv import StepSource
from opentelemetry_instrumentation_matcha._steps.loop import Loop
from support.floods import Flood
from support.jobs import INSTRUMENT, eventually
from support.nvml import BOARDS

WATTS = 400


class Killer:
    """Reads the run file every 50 ms, and keeps the most that it has lacked."""

    def __init__(self, bench, path, gpus, step_ends):
        self.energy_s = 0.0
        self.steps = self.written_steps = 0
        self._bench, self._path, self._gpus, self._step_ends = bench, path, gpus, step_ends
        self._began, self._read, self._joules = bench.clock.now(), 0, 0.0
        for gpu in bench.gpus:
            gpu.edges[0].watts = WATTS
        self._task = bench.clock.repeat("killer", self._look)

    def _look(self):
        text = self._path.read_bytes()[self._read :] if self._path.exists() else b""
        self._read += len(text)
        for record in map(json.loads, text.splitlines()):
            self._joules = record.get("running_energy_j", self._joules)
            self.written_steps += record["step_gap"] if record["type"] == "step" else 0
        clock = self._bench.clock
        self.energy_s = max(self.energy_s, clock.now() - self._began - self._joules / WATTS / self._gpus)
        self.steps = max(self.steps, bisect_right(self._step_ends(), clock.time_ns() - 5e9) - self.written_steps)
        return 0.05

    def check(self):
        self._task.stop()
        assert (self.steps, self.written_steps) == (0, len(self._step_ends()))
        assert 0.5 < self.energy_s < 1.8


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.mark.parametrize("board", [name for name in BOARDS if name != "no-sensor"])
def test_on_every_sensor_from_the_start_to_an_idle_tail(make_bench, path, board):
    bench, ends = make_bench(board), []
    killer = Killer(bench, path, 1, lambda: ends)
    with bench.running(output=path):
        ends += (bench.span("step", 0.23).end_time for _ in range(25))
        bench.work(6)
        killer.check()


@pytest.mark.parametrize(
    ("environment", "reported"),
    [({}, 4), ({"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, 1)],
)
def test_while_the_gpus_are_still_being_chosen(make_bench, path, monkeypatch, environment, reported):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if environment:
        monkeypatch.setenv("SLURM_LOCALID", "1")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    bench = make_bench(*["unbuffered"] * 4)
    killer = Killer(bench, path, reported, list)
    with bench.running(output=path):
        bench.work(5)
        killer.check()
    start = json.loads(path.read_text().splitlines()[0])
    assert start.get("world_size") == (2 if environment else None)


@pytest.mark.parametrize("source", ["optimizer", "framework"])
def test_with_steps_that_wait_to_share_a_span(bench, path, source):
    ends = []
    killer = Killer(bench, path, 1, lambda: ends)
    with bench.running(output=path):
        (runtime,) = shared_runtime._users
        loop = Loop(runtime.run.tracker, StepSource.LIGHTNING, 0) if source == "framework" else None
        for number in range(1, 200):
            bench.work(0.007)
            loop.end_step(number, 1, {}, UNKNOWN) if loop else runtime.run.optimizer_steps.updated(bench)
            ends.append(bench.clock.time_ns())
        bench.work(6)
        killer.check()


def test_in_a_flood(bench, path, monkeypatch):
    flood = Flood(bench, monkeypatch, measuring_s=1e-3)
    killer = Killer(bench, path, 1, lambda: [end for _, end in flood.ended])
    with bench.running(output=path):
        flood.open_spans("step", 5000)
        bench.work(7)
        flood.stop()
        bench.work(5)
        killer.check()


@pytest.mark.usefixtures("preloaded_sdk")
def test_what_has_been_written_outlives_sigkill(jobs):
    jobs.with_gpus(WATTS, WATTS)
    source = """
    import os, signal
    from opentelemetry import trace

    trace.get_tracer("job").start_span("step").end()
    input()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    job = jobs.start(INSTRUMENT, jobs.python, jobs.script(source), OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl")
    eventually(lambda: jobs.records("step") and jobs.records("energy"))
    job.communicate("\n", timeout=120)
    assert job.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL)
    last = jobs.records("energy")[-1]
    assert last["running_energy_j"] > 0
    assert (len(jobs.records("step")), jobs.records("session_end")) == (1, [])
