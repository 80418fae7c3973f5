"""Energy on the job's own spans."""

import gc
import weakref

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from opentelemetry_instrumentation_matcha._meter import meter
from opentelemetry_instrumentation_matcha._outputs import spans as span_output
from support.bench import ENERGY
from support.nvml import uuid


def roles(bench):
    return {span.name: span.attributes.get("matcha.role") for span in bench.spans() if span.name != "train.run"}


def test_a_step_span_has_exactly_these_attributes(bench):
    with bench.running(run_id="r1", labels={"team": "vision"}):
        bench.work(5, 500)
        bench.span("step", 2, attributes={"loss": 0.5})
    assert dict(bench.spans("step")[0].attributes) == {
        "loss": 0.5,
        "matcha.energy_j": pytest.approx(1000, rel=0.01),
        "matcha.energy_per_step_j": pytest.approx(1000, rel=0.01),
        "matcha.avg_power_w": pytest.approx(500, rel=0.01),
        "matcha.peak_power_w": pytest.approx(500, rel=0.03),
        "matcha.gpu.ids": (uuid(0),),
        "matcha.gpu.energy_j": pytest.approx((1000,), rel=0.01),
        "matcha.attribution": "integrated",
        "matcha.energy_error_j": pytest.approx(10, abs=5),
        "matcha.energy_source": "counter",
        "matcha.backend": "nvml",
        "matcha.role": "step",
        "matcha.step": 1,
        "matcha.step_count": 1,
        "matcha.step_source": "span",
        "matcha.run_id": "r1",
        "matcha.label.team": "vision",
    }


def test_a_held_span_has_ended_as_far_as_the_job_can_tell(bench):
    with bench.running():
        span = bench.span("step", 0.1, 500)
        assert bench.spans() == []
        assert not span.is_recording()
        assert span.end_time - span.start_time == pytest.approx(1e8)
        span.set_attribute("late", 1)
        span.end()
    (exported,) = bench.spans("step")
    assert (exported.start_time, exported.end_time, exported.context) == (span.start_time, span.end_time, span.context)
    assert "late" not in exported.attributes
    assert ENERGY in exported.to_json()


def test_an_exception_passes_through_and_is_recorded(bench):
    with bench.running(), pytest.raises(KeyError), bench.tracer.start_as_current_span("step"):  # noqa: PT012
        bench.work(0.1, 500)
        raise KeyError
    (span,) = bench.spans("step")
    assert (span.status.status_code, span.events[0].name) == (trace.StatusCode.ERROR, "exception")
    assert span.attributes[ENERGY] > 0


def test_the_jobs_attributes_are_neither_evicted_nor_overwritten(bench):
    bench.provider = TracerProvider(span_limits=SpanLimits(max_attributes=2), shutdown_on_exit=False)
    bench.provider.add_span_processor(SimpleSpanProcessor(bench.exporter))
    bench.tracer = bench.provider.get_tracer("test")
    with bench.running():
        span = bench.span("step", 0.1, attributes={"a": 1, "matcha.step": 500, "b": 2})
    (exported,) = bench.spans("step")
    assert exported.attributes.items() >= {*span.attributes.items(), ("matcha.step", 500)}
    assert ENERGY in exported.attributes
    assert exported.dropped_attributes == 1


def test_roles(bench):
    with bench.running(), bench.tracer.start_as_current_span("epoch"):
        with bench.tracer.start_as_current_span("training_step"), bench.tracer.start_as_current_span("forward"):
            bench.span("step", 0.1)
        bench.span("evaluate", 0.1)
    assert roles(bench) == {
        "epoch": "other",
        "training_step": "step",
        "forward": "phase",
        "step": "phase",
        "evaluate": "other",
    }
    assert bench.points("matcha.train.step.energy")[0].count == 1


def test_patterns_choose_the_steps_and_the_other_kinds(bench):
    with bench.running(step_spans="iter *", spans="GET /generate*"):
        for name in ("iter 1", "step"):
            bench.span(name, 0.1)
        for name in ("GET /generate/7", "GET /health"):
            bench.span(name, 0.1, kind=trace.SpanKind.SERVER)
        assert [span.name for span in bench.spans()] == ["GET /health"]
    assert roles(bench) == {"iter 1": "step", "step": "other", "GET /generate/7": "other", "GET /health": None}


def test_concurrent_spans_each_show_all_of_the_energy(bench):
    with bench.running():
        first, second = bench.tracer.start_span("a"), bench.tracer.start_span("a")
        bench.work(1, 500)
        second.end()
        first.end()
    assert [span.attributes[ENERGY] for span in bench.spans("a")] == pytest.approx([500, 500], rel=0.03)


@pytest.mark.parametrize(
    ("start_s", "end_s", "joules"), [(-8, -6, 1000), (-3600, -3599, None), (-1, 3600, None), (-1, -2, None)]
)
def test_explicit_times_get_energy_only_where_it_is_known(bench, start_s, end_s, joules):
    with bench.running():
        bench.work(10, 500)
        now = bench.clock.time_ns()
        bench.tracer.start_span("step", start_time=now + start_s * 10**9).end(now + end_s * 10**9)
        bench.work(5)
        (span,) = bench.spans("step")
    assert span.attributes.get(ENERGY) == (joules and pytest.approx(joules, rel=0.01))


@pytest.mark.parametrize("board", ["buffered", "lossy", "unbuffered", "averaging", "no-counter"])
@pytest.mark.parametrize("method", ["force_flush", "shutdown"])
def test_no_span_is_lost_or_left_without_energy(make_bench, board, method):
    bench = make_bench(board)
    bench.gpus[0].edges[0].watts = 500
    with bench.running():
        for _ in range(3):
            bench.span("step", 0.02)
        assert getattr(bench.provider, method)() is not False
        assert [span.attributes[ENERGY] for span in bench.spans("step")] == pytest.approx([10] * 3, rel=0.06)
        assert len(bench.spans("train.run")) == (method == "shutdown")


def test_a_processor_may_flush_or_fail_without_stopping_the_rest(bench, warnings):
    class Unruly(SpanProcessor):
        def on_end(self, span):
            if span.name == "step":
                bench.provider.force_flush()
                raise OSError("disk full")

    warnings.expect_failures = True
    bench.provider.add_span_processor(Unruly())
    with bench.running():
        for _ in range(5):
            bench.span("step", 1, 500)
    assert len(bench.spans("step")) == 5


def test_a_bug_of_ours_costs_one_warning_and_no_span(bench, warnings, monkeypatch):
    warnings.expect_failures = True
    monkeypatch.setattr(span_output, "_energy_attributes", lambda measurement: 1 / 0)
    with bench.running():
        for _ in range(5):
            bench.span("step", 0.1)
    assert len(bench.spans("step")) == 5
    (warning,) = warnings()
    assert "ZeroDivisionError" in warning


def test_past_the_backlogs_limit_spans_go_on_without_energy_and_are_counted(bench, warnings, monkeypatch):
    monkeypatch.setattr(meter, "MOST_PENDING", 100)
    with bench.running():
        bench.work(0.01, 500)
        for _ in range(150):
            bench.span("tiny", 1e-4)
    assert [ENERGY in span.attributes for span in bench.spans("tiny")] == [False] * 50 + [True] * 100
    assert bench.values("matcha.dropped", by="matcha.reason")["span_energy"] == 50
    assert len(warnings()) == 1


def test_spans_are_not_kept_once_delivered_or_abandoned(bench):
    with bench.running():
        spans = [weakref.ref(bench.tracer.start_span("never ended")), weakref.ref(bench.span("step", 0.1))]
        bench.work(6)
        gc.collect()
        assert [span() for span in spans] == [None, None]


def test_the_run_joins_the_trace_of_its_scheduler(bench, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'ab' * 16}-{'cd' * 8}-01")
    with bench.running():
        bench.span("step", 1, 500)
    run = bench.run()
    assert (run.context.trace_id, run.parent.span_id) == (int("ab" * 16, 16), int("cd" * 8, 16))
    assert run.attributes["matcha.energy_wh"] == pytest.approx(run.attributes[ENERGY] / 3600)
    assert run.attributes["matcha.role"] == "run"
