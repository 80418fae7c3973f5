"""The KERNELS setting: when a window begins, and what bounds it."""

import pytest

from opentelemetry_instrumentation_matcha._runtime.kernel_capture import report, windows
from support.capture import APPORTIONED, is_profiling

pytestmark = pytest.mark.torch


def test_a_jump_starts_a_window_and_then_cools_down(job, cupti):
    with job.running("jump"):
        job.train(60, seconds=1, watts=200)
        assert not job.profiled
        job.train(60, seconds=1, watts=300)
        first = job.profiled.copy()
        job.train(60, seconds=1, watts=600)
        assert job.profiled == first
        job.train(40, seconds=5, watts=100)
        job.train(10, seconds=5, watts=600)
    assert len(first) == 3
    assert 61 < first[0] < 70
    assert len(job.profiled) == 6
    assert [(record["step"], record["trigger"]) for record in job.records()] == [(n, "jump") for n in job.profiled]


def test_steps_that_always_vary_are_no_jump(job, bench):
    with job.running("jump"):
        for _ in range(100):
            job.train(1, seconds=bench.random.uniform(0.1, 0.4))
    assert not job.profiled


def test_a_window_is_bounded(job, warnings):
    with job.running("2-1000"):
        job.train(60, seconds=0.03)
    assert job.profiled == list(range(2, 2 + windows.MAX_STEPS))
    assert "at most 50 steps" in warnings()[0]


def test_windows_are_bounded(job):
    with job.running(list(range(3, 40, 3))):
        job.train(40, seconds=0.03)
    assert job.profiled == list(range(3, 40, 3))[: windows.MAX_WINDOWS]


def test_names_are_bounded_and_still_add_up(job, cupti):
    with job.running(2):
        job.train(3, seconds=1, names=[f"k{n}" for n in range(150)])
    (record,) = job.records()
    assert len(record["kernels"]) == report.MAX_NAMES
    assert (record["kernels"][-1]["name"], record["kernels"][-1]["count"]) == ("(other kernels)", 51)
    assert sum(k[APPORTIONED] for k in record["kernels"]) + record["idle_energy_j"] == pytest.approx(record["energy_j"])


def test_disk_is_bounded(job, cupti, monkeypatch, warnings):
    monkeypatch.setattr(report, "MAX_SAVED_BYTES", 10)
    with job.running(3):
        job.train(4)
    assert job.gemms() == {3: 3}
    assert "trace" not in job.records()[0]
    assert "has saved its" in warnings()[0]


def test_a_trace_that_is_too_large_is_not_read(job, cupti, monkeypatch, warnings):
    monkeypatch.setattr(report, "MAX_TRACE_BYTES", 10)
    with job.running(3):
        job.train(4)
    assert [(record["kernels"], record["cut_by"]) for record in job.records()] == [([], "error")]
    assert "profile fewer steps" in warnings()[0]


def test_a_folder_that_cannot_be_made_loses_only_the_trace(job, cupti, warnings):
    job.path.with_name("matcha-traces").touch()
    with job.running(3):
        job.train(4)
    assert job.gemms() == {3: 3}
    assert "cannot be saved" in warnings()[0]


def test_a_window_ends_when_steps_stop_coming(job, bench, cupti, warnings):
    with job.running("3-9"):
        job.train(4)
        assert is_profiling()
        bench.work(15)  # an evaluation
        assert not is_profiling()
        job.train(3)
    assert job.gemms() == {3: 3, 4: 4, 5: 0, 6: 6, 7: 7}
    assert job.records()[2]["cut_by"] == "pause"
    assert "steps stopped coming" in warnings()[0]


def test_only_ranks_that_emit_spans_profile(job, warnings):
    with job.running(3, span_ranks="none"):
        job.train(5)
    assert (job.profiled, warnings()) == ([], [])


def test_steps_that_never_come_get_a_warning(job, warnings):
    with job.running(500):
        job.train(5)
    assert "none of the steps" in warnings()[0]
