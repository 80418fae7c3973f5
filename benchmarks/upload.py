"""The CPU time and memory that `matcha upload` takes for a long run, to a receiver on loopback. Needs 400 MB of disk.

The yardstick is `matcha report --json` of the same file, which only reads it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import header, row
from reader import write_run
from support.jobs import MATCHA
from support.otlp import Receiver


class Sink(Receiver):
    """Keeps nothing, since a long run's spans would fill the memory."""

    take_traces = take_metrics = staticmethod(len)


def measure(*arguments, expected):
    """Runs the command, and returns its CPU time and peak memory as cells."""
    with subprocess.Popen([MATCHA, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as job:
        output = job.stdout.read()
        _, status, usage = os.wait4(job.pid, 0)
    assert status == 0
    assert expected in output, output
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {peak_bytes / 1e6:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200_000)
    steps = parser.parse_args().steps
    header(f"{steps:,} steps with 3 metrics", "All is new", "Nothing is new", "The last line is new", "Reading alone")
    for gpus in (1, 8):
        with tempfile.TemporaryDirectory() as folder, Sink() as sink:
            path, state = Path(folder, "run.jsonl"), Path(folder, "state")
            os.environ["XDG_STATE_HOME"] = str(state)
            write_run(path, steps, gpus)
            with path.open("rb+") as file:
                file.seek(-10_000, os.SEEK_END)
                last_line = file.readlines()[-1]
                file.truncate(file.tell() - len(last_line))
            upload = "upload", path, "--otlp", sink.endpoint
            cells = [measure(*upload, expected=f"Sent {steps:,} spans"), measure(*upload, expected="Nothing new")]
            with path.open("ab") as file:
                file.write(last_line)
            cells += [measure(*upload, expected="Sent 1 span"), measure("report", "--json", path, expected=str(steps))]
            row(f"{gpus} GPU{'s' * (gpus > 1)}", *cells)
            sink.shutdown()


if __name__ == "__main__":
    main()
