"""A failure in one part of the pipeline costs the others nothing, and never costs the job a span."""

import contextvars
import gc
import threading
import weakref

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from opentelemetry_instrumentation_matcha import Session, session
from opentelemetry_instrumentation_matcha._energy.attribution import Attribution
from opentelemetry_instrumentation_matcha._energy.schedule import Schedule
from opentelemetry_instrumentation_matcha._meter.meter import Meter
from opentelemetry_instrumentation_matcha._meter.window import Window
from opentelemetry_instrumentation_matcha._outputs import span_queue
from opentelemetry_instrumentation_matcha._outputs.metrics import MetricOutput
from opentelemetry_instrumentation_matcha._outputs.run_file import RunFileOutput
from opentelemetry_instrumentation_matcha._outputs.spans import SpanOutput
from opentelemetry_instrumentation_matcha._steps.tracker import StepTracker
from support.bench import ENERGY
from support.jobs import eventually, records_in


def fail(*arguments, **keywords):
    raise RuntimeError("a bug of ours")


class BlockedExporter(InMemorySpanExporter):
    """Its first export lasts until it is let go."""

    def __init__(self):
        super().__init__()
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def export(self, spans):
        if not self.has_begun.is_set():
            self.has_begun.set()
            self.may_end.wait(60)
        return super().export(spans)


def provider_with(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


@pytest.mark.parametrize("broken", [SpanOutput, MetricOutput, RunFileOutput])
def test_a_broken_output_costs_the_others_nothing(bench, warnings, monkeypatch, tmp_path, broken):
    warnings.expect_failures = True
    monkeypatch.setattr(broken, "add_span", fail)
    with bench.running(output=tmp_path / "run.jsonl"):
        for _ in range(3):
            bench.span("step", 0.5, 500)
    steps = {
        SpanOutput: sum(ENERGY in span.attributes for span in bench.spans("step")),
        MetricOutput: sum(point.count for point in bench.points("matcha.train.step.energy")),
        RunFileOutput: len(records_in(tmp_path / "run.jsonl", "step")),
    }
    assert steps == {output: 0 if output is broken else 3 for output in steps}
    assert (len(bench.spans("step")), len(warnings())) == (3, 1)


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Schedule, "note"),
        (Schedule, "advance"),
        (Attribution, "profile"),
        (Window, "measure"),
        (StepTracker, "publish"),
        (Meter, "close"),
        (Meter, "_place_windows"),
    ],
)
def test_no_span_is_lost_wherever_settling_fails(bench, warnings, monkeypatch, owner, method):
    warnings.expect_failures = True
    monkeypatch.setattr(owner, method, fail)
    with bench.running():
        for number in range(10):
            bench.span(f"span {number}", 0.1, 500)
    assert [span.name for span in bench.spans() if span.name != "train.run"] == [f"span {n}" for n in range(10)]


@pytest.mark.parametrize("flushes", [False, True])
def test_a_span_whose_measurement_never_comes_goes_on_while_the_job_runs(bench, monkeypatch, flushes):
    monkeypatch.setattr(Meter, "_deliver", lambda *arguments: None)
    with bench.running():
        bench.span("step", 0.1, 500)
        if flushes:
            bench.work(12)
            bench.provider.force_flush()
        else:
            bench.work(85)
        (span,) = bench.spans("step")
    assert ENERGY not in span.attributes
    assert len(bench.spans("step")) == 1


def test_a_slow_exporter_holds_up_no_other_output_and_loses_none_of_the_jobs_spans(tmp_path, monkeypatch):
    monkeypatch.setattr(span_queue, "STALL_S", 0.05)
    provider, path = provider_with(exporter := BlockedExporter()), tmp_path / "run.jsonl"
    running = Session(backend="simulated", tracer_provider=provider, output=path).start()
    for name in "abc":
        provider.get_tracer("test").start_span(name).end()
    stopping = threading.Thread(target=running.stop)
    stopping.start()
    eventually(lambda: records_in(path, "session_end"))
    assert len(records_in(path, "span")) == 3
    stopping.join(0.3)  # by when it would have given up
    exporter.may_end.set()
    stopping.join()
    assert [span.name for span in exporter.get_finished_spans()] == ["a", "b", "c", "train.run"]


def test_our_own_spans_give_way_to_the_exit_and_a_warning_counts_them(warnings, monkeypatch):
    monkeypatch.setattr(span_queue, "STALL_S", 0.05)
    provider = provider_with(exporter := BlockedExporter())
    running = Session(backend="simulated", tracer_provider=provider).start()
    for number in range(4):
        with running.step(number):
            pass
    stopping = threading.Thread(target=running.stop)
    stopping.start()
    eventually(warnings)
    exporter.may_end.set()
    stopping.join()
    assert [span.name for span in exporter.get_finished_spans()] == ["train.step", "train.run"]
    assert warnings() == ["matcha: the job's span processors are too slow for the last 3 of our spans"]


def test_processors_are_called_with_the_jobs_context_and_baggage(bench):
    seen, variable = {}, contextvars.ContextVar("variable", default=None)

    class Watcher(SpanProcessor):
        def on_start(self, span, parent_context=None):
            seen[span.name, "start"] = baggage.get_baggage("team", parent_context)

        def on_end(self, span):
            seen[span.name, "end"] = baggage.get_baggage("team"), trace.get_current_span(), variable.get()

    def job():
        context.attach(baggage.set_baggage("team", "vision"))
        variable.set("request 7")
        with bench.tracer.start_as_current_span("epoch") as epoch, session() as running:
            bench.span("load", 0.1, 500)
            with running.step(1):
                bench.work(0.1)
            bench.work(6)
        return epoch

    bench.provider.add_span_processor(Watcher())
    with bench.running():
        with bench.tracer.start_as_current_span("outside"):
            pass
        epoch = contextvars.copy_context().run(job)
    assert seen["outside", "end"] == (None, trace.INVALID_SPAN, None)
    assert seen["load", "end"] == ("vision", epoch, "request 7")
    assert (seen["train.step", "start"], seen["train.step", "end"][0]) == ("vision", "vision")
    assert bench.spans("train.step")[0].parent is None


def test_a_span_that_the_job_keeps_does_not_keep_its_context(bench):
    """Or a variable that holds the previous span would keep every span of the run."""
    previous, spans = contextvars.ContextVar("previous"), []
    with bench.running():
        for _ in range(5):
            previous.set(bench.span("step", 0.1))
            spans.append(weakref.ref(previous.get()))
        bench.provider.force_flush()
        gc.collect()
        assert [span() is not None for span in spans] == [False] * 4 + [True]


def test_a_step_that_was_waited_for_has_reached_the_processors():
    provider = provider_with(exporter := BlockedExporter())
    with session(backend="simulated", tracer_provider=provider) as running:
        running.step_begin()
        estimate = running.step_end(1)
        threading.Timer(0.5, exporter.may_end.set).start()
        assert estimate.wait(60).settled
        assert [span.name for span in exporter.get_finished_spans()] == ["train.step"]


def test_each_span_is_told_once_while_threads_end_and_flush_them_and_the_run_stops():
    provider, late = provider_with(exporter := InMemorySpanExporter()), []
    running, tracer = Session(backend="simulated", tracer_provider=provider).start(), provider.get_tracer("test")

    def end_spans(thread):
        for number in range(300):
            tracer.start_span(name := f"{thread} {number}").end()
            if number == 100 and provider.force_flush() and name not in {s.name for s in exporter.get_finished_spans()}:
                late.append(name)

    threads = [threading.Thread(target=end_spans, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    eventually(exporter.get_finished_spans)
    running.stop()
    for thread in threads:
        thread.join()
    names = [span.name for span in exporter.get_finished_spans() if span.name != "train.run"]
    assert (len(names), len(set(names)), late) == (1200, 1200, [])


def test_a_stuck_processor_is_given_up_with_a_warning(warnings, monkeypatch):
    monkeypatch.setattr(span_queue, "STALL_S", 0.05)
    monkeypatch.setattr(span_queue, "_EXPORT_WAIT_S", 0.05)
    provider = provider_with(exporter := BlockedExporter())
    with session(backend="simulated", tracer_provider=provider):
        provider.get_tracer("test").start_span("a").end()
    exporter.may_end.set()
    assert warnings() == ["matcha: one of the job's span processors is stuck, so the last spans are lost"]


def test_a_step_gets_its_estimate_while_a_fit_is_under_way(monkeypatch):
    is_fitting, may_end, profile = threading.Event(), threading.Event(), Attribution.profile

    def slow_profile(*arguments):
        is_fitting.set()
        may_end.wait(60)
        return profile(*arguments)

    monkeypatch.setattr(Attribution, "profile", slow_profile)
    with session(backend="simulated") as running:
        running.step_begin()
        assert is_fitting.wait(60)
        estimate = running.step_end(1)
        may_end.set()
    assert estimate.energy_j > 0
