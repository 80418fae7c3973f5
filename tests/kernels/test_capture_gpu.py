"""KERNELS on a real NVIDIA card, with a CUDA build of torch: pytest -m gpu."""

import json

import pytest

from support.jobs import MATCHA
from support.nvml import has_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.torch, pytest.mark.skipif(not has_gpu(), reason="there is no NVIDIA GPU")]

TRAIN = """
    import sys, torch

    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    batch = torch.randn(16384, 4096, device=device)
    for _ in range(int(sys.argv[1])):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        torch.cuda.synchronize(device)
        optimizer.step()
    print(sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))))
"""


def train(jobs, steps, kernels):
    return jobs.instrumented(TRAIN, steps, OTEL_PYTHON_MATCHA_KERNELS=kernels, OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl")


def test_every_step_has_the_same_kernels_and_they_add_up(jobs):
    train(jobs, 40, "10-29")
    records = jobs.records("kernels")
    assert [record["step"] for record in records] == list(range(10, 30))
    counts = [{kernel["name"]: kernel["count"] for kernel in record["kernels"]} for record in records]
    assert sum(counts[0].values()) > 24
    assert counts == counts[:1] * 20
    for record in records:
        parts = [
            record["idle_energy_j"],
            record["copy_energy_j"],
            *(k["apportioned_energy_j"] for k in record["kernels"]),
        ]
        assert sum(parts) == pytest.approx(record["energy_j"])
    assert len(jobs.got.spans("gpu.kernel")) == sum(map(len, counts))
    summary = json.loads(
        jobs.run(MATCHA, "kernels", "summary", records[0]["trace"], "--run", "run.jsonl", "--json").stdout
    )
    assert [step["count"] for step in summary["steps"]] == [sum(counts[0].values())] * 20
    assert summary["energy"]["measured_j"] == pytest.approx(sum(record["energy_j"] for record in records), rel=0.05)
    assert 0 < summary["kernels"][0]["theoretical_occupancy"] <= 1


def test_it_creates_no_context_and_survives_an_exit_during_its_window(jobs):
    assert train(jobs, 12, "4-5,10-29").stdout == train(jobs, 12, "false").stdout
    assert [record["step"] for record in jobs.records("kernels")] == [4, 5, 10, 11, 12]
