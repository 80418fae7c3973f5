"""`matcha kernels summary`, on real captures and on small traces whose figures can be checked by eye."""

import collections
import csv
import json

import pytest

from support.runfiles import EPOCH_S
from support.traces import REAL, column, gpu, host, text_of

real = pytest.mark.skipif(not REAL.exists(), reason="needs the real captures")
SECOND = 1_000_000


# Real captures


@real
def test_the_h100_trace_has_its_published_figures(summary):
    found = summary(REAL / "tracelens/h100_qwen.json.gz")
    counts, times, operators = collections.Counter(), collections.Counter(), collections.Counter()
    with (REAL / "tracelens/h100_qwen.kernel_summary.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if not row["Kernel name"].startswith(("Memcpy", "Memset")):
                counts[row["Kernel name"]] += int(row["Kernel duration (µs)_count"])
                times[row["Kernel name"]] += float(row["Kernel duration (µs)_sum"])
                operators[row["Parent cpu_op"]] += float(row["Kernel duration (µs)_sum"])
    assert (found["kernel_count"], len(found["kernels"])) == (1465, 26)
    assert column(found["kernels"], "count") == counts
    assert column(found["kernels"]) == pytest.approx(times)
    assert column(found["operators"]) | {"": found["unassigned"]["total_us"]} == pytest.approx(operators)
    launched = found["launched"]
    assert launched["count"] == 1198
    assert (launched["busy_us"], launched["span_us"]) == pytest.approx((31905.5, 34892.4), abs=0.06)
    assert found["kernel_count"] + sum(column(found["copies"], "count").values()) == 1707
    assert (found["busy_us"], found["span_us"]) == pytest.approx((45647.3, 49652.8), abs=0.06)
    assert found["unassigned"]["count"] == 436
    large = [one for kernel in found["kernels"] for one in kernel["launches"] if one["shared_memory_bytes"] > 48 * 1024]
    assert sum(launch["count"] for launch in large) == 241
    assert {launch["theoretical_occupancy"] for launch in large} == {12 / 64}
    sites = column(found["call_sites"], "count")
    assert sum(sites.values()) == 1465 - 436
    assert sites["transformers/models/qwen2/modeling_qwen2.py(68): apply_rotary_pos_emb"] == 24 * 6


@real
def test_the_a100_trace_has_its_published_figures(summary):
    found = summary(REAL / "hta/a100_ddp.json.gz")
    assert found["kernel_count"] == 2700
    assert [(step["step"], step["count"]) for step in found["steps"]] == [(4, 900), (5, 900), (6, 900)]
    assert found["kernel_total_us"] + sum(column(found["copies"]).values()) == pytest.approx(165186, abs=0.5)
    assert found["busy_us"] == pytest.approx(157500, abs=0.5)
    assert sum(kernel["count"] for kernel in found["kernels"] if kernel["kind"] == "communication") == 21
    longest = max(found["collectives"], key=lambda collective: collective["max_us"])
    assert (longest["name"], longest["elements"], longest["ranks"]) == ("allreduce", 2_049_000, "[0, 1]")
    scopes = column(found["scopes"], "count")
    assert scopes["## forward ##"] + scopes["## backward ##"] + scopes["## optimizer ##"] == 2700


@real
def test_the_amd_trace_has_times_and_no_geometry(summary, command):
    found = summary(REAL / "hta/mi250_toy.json.gz")
    assert found["kernel_count"] == sum(column(found["operators"], "count").values()) == 14
    assert not {"grid", "registers", "theoretical_occupancy", "launches"} & set().union(*found["kernels"])
    assert "occupancy" not in command(REAL / "hta/mi250_toy.json.gz").out


# Time


def test_overlaps_count_once(summary):
    found = summary(
        text_of(
            gpu("a", 0, 10),
            gpu("b", 5, 10),
            gpu("ncclDevKernel_AllReduce", 10, 20),
            gpu("Memcpy HtoD", 25, 10, category="gpu_memcpy", bytes=64),
            gpu("a", 90, 10),
        )
    )
    expected = {"span": 100, "busy": 45, "idle": 55, "compute": 25, "communication": 20, "copy": 10}
    expected |= {"exposed_communication": 15, "exposed_copy": 5, "kernel_total": 50}
    assert {name: found[f"{name}_us"] for name in expected} == expected
    assert found["copies"] == [{"name": "Memcpy HtoD", "count": 1, "total_us": 10, "bytes": 64}]


def test_gpus_do_not_hide_each_other(summary):
    found = summary(text_of(gpu("a", 0, 10), gpu("a", 0, 4, device=1)))
    assert (found["busy_us"], found["idle_us"]) == (14, 6)
    assert [(device["id"], device["idle_us"]) for device in found["devices"]] == [(0, 0), (1, 6)]


def test_percentiles(summary):
    (kernel,) = summary(text_of(*[gpu("a", 200 * n, n) for n in range(101, 0, -1)]))["kernels"]
    assert [kernel[f"{name}_us"] for name in ("min", "p50", "mean", "p95", "p99", "max")] == [1, 51, 51, 96, 100, 101]


def test_kernels_belong_where_they_were_launched(summary):
    found = summary(
        text_of(
            host("user_annotation", "ProfilerStep#1", 0, 100),
            host("user_annotation", "ProfilerStep#2", 100, 100),
            host("user_annotation", "train", 0, 100),
            host("user_annotation", "backward", 50, 50),
            host("python_function", "train.py(3): main", 0, 100),
            host("python_function", "model.py(9): forward", 5, 20),
            host("python_function", "torch/nn/modules/linear.py(124): forward", 6, 18),
            host("python_function", "<built-in function linear>", 7, 16),
            host("cpu_op", "aten::linear", 8, 10),
            host("cpu_op", "aten::addmm", 8, 9),
            gpu("forward", 110, 1, launched=10),
            host("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 55, 20, thread=2),
            host("cpu_op", "aten::mm", 58, 5, thread=2),
            gpu("gradient", 120, 2, launched=60, thread=2),
            gpu("prefetch", 130, 4, launched=160, thread=3),
            gpu("forward", 140, 8, launched=30),
            gpu("earlier", 0, 16),
        )
    )
    assert column(found["steps"]) == {"ProfilerStep#1": 11, "ProfilerStep#2": 4}
    assert column(found["operators"]) == {"aten::addmm": 1, "aten::mm": 2}
    assert column(found["scopes"]) == {"train": 11, "backward": 2}
    assert column(found["call_sites"]) == {"model.py(9): forward": 1, "train.py(3): main": 10}
    assert found["unassigned"] == {"count": 1, "total_us": 16}


def test_the_old_categories_and_clock(summary):
    now = EPOCH_S * SECOND + 1
    launch, kernel = gpu("a", now + 5, 3, launched=now)
    events = [host("Operator", "aten::mm", now, 2), launch | {"cat": "Runtime"}, kernel | {"cat": "Kernel"}]
    found = summary(json.dumps(events))
    assert (column(found["operators"]), found["busy_us"]) == ({"aten::mm": 3}, 3)


def test_an_empty_trace_is_reported_as_empty(command, summary):
    trace = text_of(host("cpu_op", "aten::mm", 0, 5))
    assert "the trace is empty" in command(trace).err
    assert summary(trace)["kernels"] == []


def test_names_cannot_steer_the_terminal(command):
    shown = command(text_of(gpu("\x1b[2Ja\ud800" + "x" * 5000, 0, 1), gpu("b", 2, 0)), "--top", 1).out
    assert "\\x1b[2Ja" in shown
    assert "and 1 more" in shown
    assert max(map(len, shown.splitlines())) < 160
