"""What counting adds to the training thread for each step of one batch: its loading, backward pass and update.

The hooks are put in and taken out in turns in one process, since a difference of microseconds is lost between runs.
"""

import time
from statistics import median

import torch
from accelerate.data_loader import prepare_data_loader

import opentelemetry_instrumentation_matcha as matcha
from harness import header, row
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime

TURNS, STEPS = 30, 100


def text(rows, length):
    ids = torch.ones(rows, length, dtype=torch.long)
    return {"input_ids": ids, "attention_mask": (torch.arange(length) < length // 2) * ids}


def packed(length):
    ids = torch.ones(1, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids, "position_ids": torch.arange(length)[None] % 512}


def step_us(loader):
    weight = torch.ones((), requires_grad=True)
    optimizer, times = torch.optim.SGD([weight]), []
    began = time.perf_counter_ns()
    for _ in loader:
        weight.backward()
        optimizer.step()
        times.append(-began + (began := time.perf_counter_ns()))
    return median(times) / 1e3


def added_us(batch, prepare):
    runtime, differences = shared_runtime.current(), []
    loader = prepare(torch.utils.data.DataLoader(range(STEPS), collate_fn=lambda rows: batch))
    for _ in range(TURNS):
        counted = step_us(loader)
        runtime._loader_hooks.remove()
        runtime.run.tracker.feed.is_in_use = False
        differences.append(counted - step_us(loader))
        runtime.count_batches()
    return median(differences)


if __name__ == "__main__":
    torch.set_num_threads(1)
    batches = {
        "Images and labels": (torch.ones(32, 3, 32, 32), torch.ones(32)),
        "8 rows of 512 tokens, with a mask": text(8, 512),
        "32 rows of 4,096 tokens, with a mask": text(32, 4096),
        "A packed row of 16,384 tokens": packed(16_384),
    }
    header("Batch", "DataLoader", "Accelerate")
    with matcha.session(backend="simulated"):
        for name, batch in batches.items():
            row(name, *(f"{added_us(batch, prepare):.0f} µs" for prepare in (lambda same: same, prepare_data_loader)))
