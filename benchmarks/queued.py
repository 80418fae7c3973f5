"""Error by step on a GPU that runs behind the host, by each clock. On a manual clock, so the same on every machine."""

import contextlib
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from harness import header, row
from support.bench import ENERGY, Bench
from support.cuda import Cuda
from support.loads import ERROR, Outcome, Score

KERNELS, QUEUED_STEPS = 8, 2
SEEDS = range(100, 105)  # not those of the tests


class Loop(NamedTuple):
    step_s: float  # on the GPU, give or take 60%
    host_s: float  # to queue a step's kernels
    read_loss_every: int = 1
    load_s: float = 0.0
    has_spans: bool = False


LOOPS = {
    "90 ms steps, `loss.item()` after each": Loop(0.09, 0.012),
    "The same in a step span": Loop(0.09, 0.012, has_spans=True),
    "The same with a 30 ms wait for data": Loop(0.09, 0.012, load_s=0.03),
    "60 ms steps, `loss.item()` after every 20th": Loop(0.06, 0.01, read_loss_every=20),
    "3.5 s steps, `loss.item()` after each": Loop(3.5, 0.1),
}


def train(bench, cuda, loop):
    """Returns when the GPU began and ended each step. An automatic step begins where the one before it ended."""
    optimizer, times, ended = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))]), [], cuda.now
    for number in range(1, max(12, round(16 / loop.step_s))):
        seconds, watts = loop.step_s * bench.random.uniform(0.4, 1.6), bench.random.gauss(620, 20)
        cuda.sleep(loop.load_s)
        began = max(cuda.now, ended) if loop.has_spans else ended
        with bench.tracer.start_as_current_span("step") if loop.has_spans else contextlib.nullcontext():
            for _ in range(KERNELS):
                cuda.sleep(loop.host_s / KERNELS)
                cuda.wait(leaving_s=QUEUED_STEPS * loop.step_s)
                cuda.launch("kernel", seconds / KERNELS, watts, spread=0, host_s=0)
        optimizer.step()
        times.append((began, ended := cuda.kernels[-1][2]))
        if number % loop.read_loss_every == 0:
            cuda.wait()
    cuda.wait()
    return times


def outcomes(loop, clock, seed):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        bench = Bench(Path(folder, "gpus"), ["buffered"], seed=seed)
        cuda = Cuda(bench, monkeypatch)
        with bench.running(clock=clock):
            bench.work(1)
            times = train(bench, cuda, loop)
        for span in bench.spans("step" if loop.has_spans else "train.step")[1:]:
            got, joules_at = span.attributes, bench.host.joules_at
            held = times[got["matcha.step"] - got["matcha.step_count"] : got["matcha.step"]]
            true_j = joules_at(held[-1][1]) - joules_at(held[0][0])
            yield Outcome(got[ENERGY] / true_j - 1, got[ERROR] / true_j, is_fitted=False)


if __name__ == "__main__":
    header("Loop", "Default: error", "Stated", "Covered", "`CLOCK=host`: error", "Stated", "Covered")
    for title, loop in LOOPS.items():
        scores = [Score.of([o for seed in SEEDS for o in outcomes(loop, clock, seed)]) for clock in ("auto", "host")]
        row(title, *(cell for s in scores for cell in (f"{s.error:.1%}", f"±{s.stated:.1%}", f"{s.covered:.0%}")))
