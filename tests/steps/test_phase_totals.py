"""Energy by phase, in the counter and the run file."""

import json
from collections import Counter

import pytest

from opentelemetry_instrumentation_matcha._steps import phase_energy as phases
from support.bench import ENERGY
from support.loads import phase_energy


def total_j(bench, name):
    return sum(span.attributes[ENERGY] for span in bench.spans(name))


def test_the_counter_and_the_run_file_hold_the_outermost_phases(bench, tmp_path):
    with bench.running(output=tmp_path / "run.jsonl"):
        for _ in range(50):
            with bench.tracer.start_as_current_span("step"):
                with bench.tracer.start_as_current_span("forward"):
                    bench.span("attention", 0.03, 600)
                    bench.work(0.02, 500)
                bench.span("wait", 0.04, 100)
            bench.span("save", 0.01, 100)
    expected = {name: pytest.approx(total_j(bench, name), rel=1e-5) for name in ("forward", "wait")}
    assert phase_energy(bench) == expected
    records = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    first, *_, last = (record["phases"] for record in records if record["type"] == "phases")
    assert {phase["name"]: phase["energy_j"] for phase in last} == expected
    assert [(phase["count"], phase["duration_s"]) for phase in last] == [(50, 2.5), (50, 2.0)]
    assert first[0]["count"] < 50
    errors_j = [span.attributes["matcha.energy_error_j"] for span in bench.spans("wait")]
    assert last[1]["energy_error_j"] == pytest.approx(sum(errors_j), rel=1e-3)
    assert Counter(r["attribution"] for r in records if r.get("energy_error_j")).total() == len(bench.spans())


def test_the_counter_has_a_bounded_set_of_names_and_loses_nothing(bench):
    with bench.running():
        for number in range(100):
            with bench.tracer.start_as_current_span("step"):
                bench.span(f"batch {number}", 0.05, 500)
    energy = phase_energy(bench)
    assert set(energy) == {"other", *(f"batch {number}" for number in range(32))}
    assert sum(energy.values()) == pytest.approx(total_j(bench, "step"))


def test_phases_that_overlap_count_once(bench):
    with bench.running():
        for _ in range(30):
            with bench.tracer.start_as_current_span("step"):
                first = bench.tracer.start_span("first")
                bench.work(0.03, 500)
                second = bench.tracer.start_span("second")
                bench.work(0.03)
                first.end()
                bench.work(0.03)
                second.end()
    assert sum(phase_energy(bench).values()) == pytest.approx(total_j(bench, "step"), rel=0.01)


def test_a_phase_with_more_children_than_can_wait_still_counts(bench, monkeypatch):
    monkeypatch.setattr(phases, "_MOST_WAITING", 20)
    with bench.running(), bench.tracer.start_as_current_span("step"):
        with bench.tracer.start_as_current_span("rollout"):
            for _ in range(30):
                bench.span("token", 0.02, 400)
        bench.span("update", 0.5, 600)
    assert phase_energy(bench) == {name: pytest.approx(total_j(bench, name)) for name in ("rollout", "update")}
