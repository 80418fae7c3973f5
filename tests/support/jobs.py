"""Runs real jobs, as a user would, exporting to a receiver on loopback."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .nvml import Host

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
INSTRUMENT = BIN / "opentelemetry-instrument"
MATCHA = BIN / "matcha"
BRIEF = 0.12
"""The tolerance for a job of a second or so, in which the counter ticks only a few times. The bench tests accuracy."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def records_in(path, kind=None):
    """The whole lines of a run file, read without the product's help."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, lines) if kind in (None, record["type"])]


def eventually(find):
    deadline = time.monotonic() + 120
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def side_by_side(*cases):
    """Run a test's cases at once, where they mostly wait. The test takes `jobs`, and then a case's values."""

    def decorate(check):
        def test(jobs):
            with ThreadPoolExecutor(len(cases)) as pool:
                for outcome in [pool.submit(check, jobs, *case) for case in cases]:
                    outcome.result()

        return test

    return decorate


class Jobs:
    def __init__(self, folder, receiver):
        self.folder = folder
        self.got = receiver
        self.python = sys.executable
        self.run_id = f"run-{os.getpid()}"  # tests that ran at once under one id would share their GPUs out
        self.env = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._started = []
        self._script_numbers = itertools.count()

    def with_gpus(self, *watts):
        """Give the jobs a stand-in GPU for each of these steady loads."""
        host = Host.create(self.folder / "gpus", ["buffered"] * len(watts))
        for index, load in enumerate(watts):
            host.gpus[index].edges[0].watts = load
        self.env |= host.environment()
        return host

    def script(self, source):
        path = self.folder / f"job{next(self._script_numbers)}.py"
        path.write_text(textwrap.dedent(source))
        return path

    def start(self, *command, popen=None, **env):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        job = subprocess.Popen(list(map(str, command)), env=self.env | env, cwd=self.folder, **options | (popen or {}))
        self._started.append(job)
        return job

    def finish(self, job, status=0):
        stdout, stderr = job.communicate(timeout=240)
        assert job.returncode == status, stderr
        assert "matcha: failed" not in str(stderr), stderr
        return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)

    def run(self, *command, status=0, **env):
        return self.finish(self.start(*command, **env), status)

    def instrumented(self, source, *arguments, status=0, **env):
        return self.run(INSTRUMENT, self.python, self.script(source), *arguments, status=status, **env)

    def torchrun(self, *flags):
        """The start of a command. Its ranks get the same `python`, unless `PYTHON_EXEC` names another."""
        self.env.setdefault("PYTHON_EXEC", str(self.python))
        return [self.python, BIN / "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *flags]

    def records(self, kind=None, name="run.jsonl"):
        return records_in(self.folder / name, kind)

    def stop_all(self):
        for job in self._started:
            if job.poll() is None:
                job.send_signal(signal.SIGTERM)  # which a launcher passes on
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.communicate(timeout=10)
                job.kill()
