"""Error by phase, and how honest the stated error is. On a manual clock, so the same on every machine but for CPU.

Each argument is a recording of a real card beside an external meter, as `support.loads.replay` takes them.
"""

import contextlib
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

from harness import header, row
from opentelemetry_instrumentation_matcha._energy.attribution import Attribution
from opentelemetry_instrumentation_matcha._meter.meter import Meter
from support.bench import Bench
from support.loads import FOUR, REPLAY, STALLS, Score, outcomes, replay, run_phases

BOARDS = ("buffered", "lossy", "unbuffered", "no-counter", "averaging", "counter-only")
LOADS = {"stalls": (STALLS, "wait"), "four": (FOUR, "load"), "plain": ([("step", 0.094, 600)], None)}
SEEDS = range(100, 105)  # not those of the tests


def scores(board, load, *, may_fit=True):
    """By span name, and of all spans under None."""
    found = defaultdict(list)
    for seed in SEEDS:
        with (
            contextlib.nullcontext() if may_fit else mock.patch.object(Attribution, "_fit", return_value=None),
            tempfile.TemporaryDirectory() as folder,
            Bench(Path(folder, "gpus"), [board], seed=seed).running() as bench,
        ):
            bench.work(1 + seed % 5 / 23, 58)
            load(bench)
        for name, own in outcomes(bench).items():
            found[name] += own
            found[None] += own
    return {name: Score.of(own) for name, own in found.items()}


def show(title, board, load, phase):
    found = scores(board, load)
    cells = [f"{found['step'].error:.1%}", f"±{found['step'].stated:.1%}"]
    if phase:
        integrated = scores(board, load, may_fit=False)
        cells += [f"{found[phase].error:.1%}", f"±{found[phase].stated:.0%}"]
        cells.append(f"{integrated['step'].error:.1%}, {integrated[phase].error:.0%}")
    row(*title, *cells, *[""] * (5 - len(cells)), f"{found[None].fitted:.0%}", f"{found[None].covered:.0%}")


def settling_cpu(gpus):
    """The share of a core that settling takes, in the first 20 s and in the minute after."""
    spent_s, settle, shares = [], Meter._settle, []

    def timed(*arguments):
        began = time.process_time()
        try:
            return settle(*arguments)
        finally:
            spent_s.append(time.process_time() - began)

    with (
        mock.patch.object(Meter, "_settle", timed),
        tempfile.TemporaryDirectory() as folder,
        Bench(Path(folder, "gpus"), ["buffered"] * gpus).running() as bench,
    ):
        draw = bench.host.draw
        bench.host.draw = lambda watts, _=0: [draw(watts, gpu) for gpu in range(gpus)]
        for seconds in 20, 60:
            spent_s.clear()
            run_phases(bench, FOUR, seconds)
            shares.append(sum(spent_s) / seconds)
    return shares


if __name__ == "__main__":
    header("Sensor", "Load", "Step", "Stated", "Low phase", "Stated", "Integrated alone", "Fitted", "Covered")
    for board in BOARDS:
        for name, (phases, low) in LOADS.items():
            show((board, name), board, lambda bench, p=phases: run_phases(bench, p, 24, marked=len(p) > 1), low)
    for path in sys.argv[1:]:
        recording = json.loads(Path(path).read_text())
        show((recording["card"], "recorded"), REPLAY, lambda bench, r=recording: replay(bench, r), "b")
    header("GPUs in the process", "CPU, first 20 s", "CPU, later")
    for gpus in 1, 8:
        row(str(gpus), *(f"{share:.1%}" for share in settling_cpu(gpus)))
