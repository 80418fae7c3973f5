"""Which GPUs a process reports, and which go on its spans."""

import os
import sys
from types import SimpleNamespace

import pytest

from support.nvml import uuid


@pytest.fixture
def bench(make_bench):
    return make_bench(*["buffered"] * 4)


@pytest.fixture
def cuda(monkeypatch):
    """The few calls that we make to a CUDA build of torch, which cannot run without the hardware."""
    state = SimpleNamespace(current=0, contexts=set(), order=[0, 1, 2, 3])
    module = SimpleNamespace(
        is_initialized=lambda: True,
        current_device=lambda: state.current,
        device_count=lambda: len(state.order),
        get_device_properties=lambda ordinal: SimpleNamespace(uuid=uuid(state.order[ordinal]).removeprefix("GPU-")),
    )
    bindings = SimpleNamespace(_cuda_hasPrimaryContext=lambda ordinal: ordinal in state.contexts)
    monkeypatch.setitem(sys.modules, "torch.cuda", module)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=bindings))
    return state


def choice(bench, seconds=5, **settings):
    """The GPUs on the last step, and those of the run."""
    with bench.running(auto_steps=False, **settings):
        bench.train(seconds)
    index = {uuid(gpu): gpu for gpu in range(4)}
    on_step = [index[gpu] for gpu in bench.spans("step")[-1].attributes.get("matcha.gpu.ids", ())]
    reported = bench.run().attributes.get("matcha.gpu.ids", ())
    assert set(bench.values("hw.energy")) == set(reported)
    return on_step, sorted(index[gpu] for gpu in reported)


def setenv(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def test_by_default_all_visible_gpus_count(bench, monkeypatch):
    setenv(monkeypatch, CUDA_VISIBLE_DEVICES="3,1")
    assert choice(bench) == ([3, 1], [1, 3])
    assert bench.gpus[0].counter_reads == 0


def test_configured_gpus_are_physical_and_win(bench, monkeypatch, warnings):
    setenv(monkeypatch, CUDA_VISIBLE_DEVICES="3")
    assert choice(bench, gpus="0, gpu-C0FFEE2, 0, 7") == ([0, 2], [0, 2])
    (warning,) = warnings()
    assert "names 7" in warning


def test_no_visible_gpu_is_explained(bench, monkeypatch, warnings):
    setenv(monkeypatch, CUDA_VISIBLE_DEVICES="")
    assert choice(bench) == ([], [])
    (warning,) = warnings()
    assert "CUDA_VISIBLE_DEVICES=''" in warning


def test_a_script_may_choose_its_gpu_after_start_up(bench, monkeypatch):
    bench.host.draw(300, gpu=2)
    with bench.running():
        bench.work(6)
        assert bench.points("hw.energy") == []
        setenv(monkeypatch, CUDA_VISIBLE_DEVICES="2")
        bench.train(3)
        setenv(monkeypatch, CUDA_VISIBLE_DEVICES="0")  # CUDA has read it by now, so this is for a child
        bench.train(3)
    assert {span.attributes["matcha.gpu.ids"] for span in bench.spans()} == {(uuid(2),)}
    assert list(bench.values("hw.energy")) == [uuid(2)]
    assert abs(bench.error(bench.run(), gpus=[2])) < 0.01


def test_a_job_with_no_steps_still_reports_its_gpus(bench):
    with bench.running():
        bench.work(11, 500)
        assert len(bench.points("hw.energy")) == 4
    assert abs(bench.error(bench.run(), gpus=range(4))) < 0.01


def test_a_program_that_never_used_a_gpu_has_no_run(bench):
    with bench.running():
        bench.span("download", 5)
    assert [span.name for span in bench.spans()] == ["download"]


def test_a_mig_slice_gets_its_whole_card_marked_shared(bench, monkeypatch):
    bench.gpus[1].mig_slices = 2
    setenv(monkeypatch, CUDA_VISIBLE_DEVICES=f"{uuid(1, 2)},{uuid(1, 1)}")
    assert choice(bench) == ([1], [1])
    assert {span.attributes["matcha.gpu.shared"] for span in bench.spans()} == {True}
    assert bench.points("hw.gpu.utilization") == []


@pytest.mark.parametrize(
    ("pids", "on_step", "shared"),
    [([os.getpid], [2], False), ([os.getpid, os.getppid], [2], True), ([os.getppid], [0, 1, 2, 3], None)],
    ids=["alone", "with a stranger", "in a container"],
)
def test_a_lone_process_has_the_gpus_that_it_is_seen_on(bench, pids, on_step, shared):
    bench.gpus[2].pids[: len(pids)] = [pid() for pid in pids]
    assert choice(bench) == (on_step, [0, 1, 2, 3])
    assert bench.spans("step")[-1].attributes.get("matcha.gpu.shared") is shared


def test_its_cuda_contexts_show_that_too(bench, cuda):
    cuda.contexts = {1, 3}
    assert choice(bench) == ([1, 3], [0, 1, 2, 3])


def test_cudas_own_order_wins_over_ours(bench, cuda):
    cuda.order, cuda.contexts = [2, 0], {0}
    assert choice(bench) == ([2], [0, 2])


@pytest.mark.parametrize(("visible", "gpu"), [("0,1,2,3", 1), ("3,2", 2), ("3", 3)])
def test_a_rank_has_its_local_ranks_gpu_or_its_only_one(bench, monkeypatch, visible, gpu):
    setenv(monkeypatch, RANK=5, LOCAL_RANK=1, WORLD_SIZE=8, CUDA_VISIBLE_DEVICES=visible)
    bench.gpus[0].pids[0] = os.getpid()  # a stray context
    assert choice(bench, seconds=1) == ([gpu], [gpu])
    assert {span.attributes["matcha.rank"] for span in bench.spans()} == {5}


def test_a_ranks_current_device_wins_over_its_local_rank(bench, monkeypatch, cuda):
    setenv(monkeypatch, RANK=1, LOCAL_RANK=1, WORLD_SIZE=2)
    cuda.current, cuda.contexts = 3, {0, 3}
    assert choice(bench)[0] == [3]


def test_a_sibling_reports_the_gpus_that_no_other_has_taken(bench, monkeypatch):
    setenv(monkeypatch, SLURM_JOB_ID=os.getpid(), SLURM_STEP_ID=0, SLURM_NTASKS=2, SLURM_PROCID=1, SLURM_LOCALID=1)
    assert choice(bench) == ([1], [0, 1, 2, 3])
    assert "matcha.incomplete" not in bench.run().attributes
