"""The exit, with a collector that is dead or slow. benchmarks/exit.py has the times.

That the wait is cut shows in the line: an exporter left to its retries would print them instead, or be answered.
"""

import re
import sys
import threading
import time
from signal import SIG_DFL, SIGCONT, SIGINT, SIGSTOP, SIGTERM
from signal import signal as set_handler

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from opentelemetry_instrumentation_matcha._runtime.exit import LastExports
from opentelemetry_instrumentation_matcha._runtime.exporter_watch import ExporterWatch
from opentelemetry_instrumentation_matcha._sdk_internals import OtlpParts
from support.collectors import Collector
from support.jobs import INSTRUMENT, MATCHA, side_by_side

HTTP = "http/protobuf"

WORK = """
    import atexit, os, sys, threading, time
    from opentelemetry import metrics, trace
    try:
        from opentelemetry import logs
    except ImportError:
        from opentelemetry import _logs as logs

    def work(spans, records=0):
        for _ in range(spans):
            trace.get_tracer("job").start_span("work").end()
        for _ in range(records):
            logs.get_logger("job").emit(body="hello")
"""
OWN_PROVIDERS = """
    import opentelemetry_instrumentation_matcha as matcha
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

    def install_providers(**options):
        metrics.set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(**options))]))
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(**options)))
        return provider
"""


@pytest.fixture(autouse=True)
def _gpu(jobs, preloaded_sdk):
    jobs.with_gpus(300)
    jobs.env |= {"OTEL_LOGS_EXPORTER": "otlp", "OTEL_BSP_SCHEDULE_DELAY": "60000", "OTEL_BLRP_SCHEDULE_DELAY": "60000"}


def with_own_providers(jobs, source, collector, **env):
    return jobs.run(jobs.python, jobs.script(WORK + OWN_PROVIDERS + source), **collector.env, **env)


@pytest.fixture
def watch_spans():
    """Gives a tracer in this process and the watch behind it, whose collector works."""
    provider = TracerProvider(shutdown_on_exit=False)
    with Collector(HTTP) as collector:

        def watch(**options):
            processor = BatchSpanProcessor(OTLPSpanExporter(f"http://{collector.address}/v1/traces", **options))
            provider.add_span_processor(processor)
            collector.callback((watch := ExporterWatch(OtlpParts.of(processor, "traces"))).remove)
            return provider.get_tracer("job"), watch

        yield watch
        provider.shutdown()


def missing(job):
    """What each line of the job's stderr says was not delivered. Any other line is given whole."""
    return [re.sub(r"^matcha: (.*) (was|were) not delivered to .*", r"\1", line) for line in job.stderr.splitlines()]


@side_by_side(
    ("grpc", "refused", "Connection refused"),
    ("grpc", "deaf", "no answer in time"),
    ("grpc", "503", "UNAVAILABLE"),
    (HTTP, "refused", "Connection refused"),
    (HTTP, "deaf", "no answer in time"),
    (HTTP, "503", "Service Unavailable"),
)
def test_one_line_says_what_a_dead_collector_did_not_get(jobs, protocol, how, cause):
    with Collector.dead(protocol, how) as collector:
        job = jobs.instrumented(f"{WORK}\n    work(5, 1); sys.exit(3)", status=3, **collector.env)
    what = "6 spans, 1 log record and the last metrics"
    (line,) = job.stderr.splitlines()
    assert line.startswith(f"matcha: {what} were not delivered to {collector.address} (")
    assert cause in line


def test_the_count_includes_what_a_full_queue_dropped_and_the_run_file_is_named(jobs):
    settings = {"OTEL_BSP_MAX_QUEUE_SIZE": "100", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "100"}
    settings["OTEL_PYTHON_MATCHA_OUTPUT"] = "run.jsonl"
    with Collector(HTTP, "deaf") as collector:
        secret = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:hunter2@{collector.address}/hunter3"}
        job = jobs.instrumented(f"{WORK}\n    work(1000)", **secret, **settings)
    assert job.stderr.splitlines()[-1] == (
        f"matcha: 1,001 spans and the last metrics were not delivered to {collector.address} (no answer in time); "
        f"the run's energy is in {jobs.folder / 'run.jsonl'}, which `matcha upload` can send later"
    )
    assert jobs.records("session_end")


def test_a_run_file_that_could_not_be_written_is_not_named(jobs):
    with Collector(HTTP, "refused") as collector:
        job = jobs.instrumented(
            f"{WORK}\n    work(0)", OTEL_PYTHON_MATCHA_OUTPUT="/proc/nowhere/run.jsonl", **collector.env
        )
    assert "not delivered" in job.stderr
    assert "upload" not in job.stderr


@side_by_side(["grpc"], [HTTP])
def test_a_backlog_is_waited_for_while_it_moves(jobs, protocol):
    with Collector(protocol, answer=lambda signal, number: 0.6) as collector:
        job = jobs.instrumented(f"{WORK}\n    work(59, 2)", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="10", **collector.env)
    assert (job.stderr, collector.accepted) == ("", {"traces": 60, "metrics": 1, "logs": 2})


def test_a_suspension_during_the_exit_is_not_blamed_on_the_collector(jobs):
    def suspend(signal, number):
        if signal == "traces":
            time.sleep(0.7)  # by when the job is waiting for this answer
            job.send_signal(SIGSTOP)
            time.sleep(3)
            job.send_signal(SIGCONT)
        return 0.3

    with Collector(HTTP, answer=suspend) as collector:
        job = jobs.start(INSTRUMENT, sys.executable, jobs.script(f"{WORK}\n    work(5)"), **collector.env)
        assert jobs.finish(job).stderr == ""


def test_what_we_hold_at_the_exit_does_not_overflow_the_queue(jobs):
    small = {"OTEL_BSP_MAX_QUEUE_SIZE": "20", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "20"}
    with Collector(HTTP, answer=lambda signal, number: 1.7 * (signal == "traces" and number == 1)) as collector:
        job = jobs.instrumented(f"{WORK}\n    work(199)", **small, **collector.env)
    assert (job.stderr, collector.accepted["traces"]) == ("", 200)


def test_a_collector_that_is_known_to_be_slow_is_given_its_time(jobs):
    source = f"{WORK}\n    work(1); trace.get_tracer_provider().force_flush(); work(2)"
    with Collector(HTTP, answer=lambda signal, number: 3.5 if signal == "traces" else 0) as collector:
        job = jobs.instrumented(source, **collector.env)
    assert (job.stderr, collector.accepted["traces"]) == ("", 4)


def test_a_collector_that_dies_during_the_backlog_is_missing_only_the_rest(jobs):
    with Collector(HTTP, answer=lambda signal, number: 0 if number < 2 else None) as collector:
        job = jobs.instrumented(f"{WORK}\n    work(49)", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="10", **collector.env)
    assert missing(job)[-1] == f"{50 - collector.accepted['traces']} spans"
    assert collector.accepted["traces"]


@side_by_side(("metrics", "the last metrics"), ("traces", "3 spans"))
def test_a_signal_that_is_refused_does_not_cost_the_others(jobs, refuses, what):
    with Collector(HTTP, answer=lambda signal, number: None if signal == refuses else 0) as collector:
        job = jobs.instrumented(f"{WORK}\n    work(2, 1)", **collector.env)
    assert missing(job) == [what]
    assert collector.accepted == {key: n for key, n in {"traces": 3, "metrics": 1, "logs": 1}.items() if key != refuses}


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({}, {}, False),
        ({}, {"OTEL_EXPORTER_OTLP_TIMEOUT": "1"}, False),
        ({}, {"OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "10"}, True),
        ({}, {"OTEL_BSP_EXPORT_TIMEOUT": "2000"}, False),
        ({}, {"OTEL_BSP_EXPORT_TIMEOUT": "20000"}, True),
        ({}, {"OTEL_BSP_EXPORT_TIMEOUT": "20000", "OTEL_EXPORTER_OTLP_TIMEOUT": "1"}, True),
        ({"timeout": 20}, {}, True),
    ],
)
def test_any_long_timeout_asks_for_a_wait(watch_spans, monkeypatch, options, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert watch_spans(**options)[1].was_asked_to_wait(longer_than_s=2.2) == expected


def test_a_span_that_ends_while_a_delivery_is_counted_is_still_undelivered(watch_spans):
    tracer, watch = watch_spans()

    class Batch(list):
        def __len__(self):  # a call, at which another thread may take over
            tracer.start_span("work").end()
            return 0

    watch.parts.exporter.export(Batch())
    assert watch.undelivered == len(watch.parts.queue()) > 0


def test_metrics_are_missing_when_the_wait_ends_at_the_readers_own_timeout(capsys):
    has_arrived, is_over = threading.Event(), threading.Event()

    class Reader(PeriodicExportingMetricReader):
        def shutdown(self, **kwargs):
            super().shutdown(timeout_millis=1)  # in place of 30 s

    with Collector(HTTP, answer=lambda signal, number: has_arrived.set() or is_over.wait() * 0) as collector:
        collector.callback(is_over.set)
        reader = Reader(OTLPMetricExporter(f"http://{collector.address}/v1/metrics", timeout=300), 10)
        (exports := LastExports()).watch(provider := MeterProvider([reader], shutdown_on_exit=False), "metrics")
        collector.callback(exports.remove)
        provider.get_meter("job").create_counter("work").add(1)
        assert has_arrived.wait(60)
        exports.send("shutdown")
    assert "the last metrics were not delivered" in capsys.readouterr().err


@side_by_side(("OTEL_EXPORTER_OTLP_METRICS_TIMEOUT", ["2 spans"]), ("OTEL_EXPORTER_OTLP_TIMEOUT", []))
def test_a_timeout_that_the_user_has_set_is_waited_out(jobs, variable, expected):
    source = "    install_providers(); matcha.MatchaInstrumentor().instrument(); work(1)"
    with Collector(HTTP, answer=lambda signal, number: (4 + 4 * len(expected)) * (signal == "traces")) as collector:
        assert missing(with_own_providers(jobs, source, collector, **{variable: "10"})) == expected


@side_by_side(
    ["matcha.MatchaInstrumentor().instrument(); install_providers(); work(2)"],
    ["install_providers(); session = matcha.Session(); session.start(); work(2); session.stop()"],
)
def test_a_job_with_providers_of_its_own(jobs, source):
    with Collector(HTTP, "refused") as collector:
        (what,) = missing(with_own_providers(jobs, f"    {source}", collector))
    assert what.startswith("3 spans")


def test_the_jobs_exit_handlers_and_other_processors_lose_nothing(jobs):
    source = """
    class Slow(ConsoleSpanExporter):
        def export(self, spans):
            time.sleep(3)
            return super().export(spans)

    install_providers().add_span_processor(BatchSpanProcessor(Slow(formatter=lambda span: span.name + " ")))
    atexit.register(work, 1)  # runs after ours, and before the providers'
    matcha.MatchaInstrumentor().instrument()
    atexit.register(work, 1)
    work(0)
    """
    with Collector(HTTP, "refused") as collector:
        job = with_own_providers(jobs, source, collector)
    assert job.stdout.split() == ["work", "train.run", "work"]
    assert missing(job) == ["3 spans and the last metrics"]


def test_a_slow_exit_handler_uses_none_of_the_collectors_time(jobs):
    source = """
    install_providers()
    atexit.register(lambda: (time.sleep(3), work(1)))
    matcha.MatchaInstrumentor().instrument()
    work(0)
    """
    with Collector(HTTP, answer=lambda signal, number: 0.7) as collector:
        job = with_own_providers(jobs, source, collector)
    assert (job.stderr, collector.accepted) == ("", {"traces": 2, "metrics": 1})


@side_by_side(["shutdown"], ["force_flush"])
def test_the_jobs_own_call_waits_and_complains_as_ever(jobs, call):
    source = f"""
    provider = install_providers()
    atexit.register(lambda: provider.{call}())
    matcha.MatchaInstrumentor().instrument()
    work(0)
    """
    with Collector(HTTP, answer=lambda signal, number: 0 if signal == "metrics" else 3 if number else None) as slow:
        job = with_own_providers(jobs, source, slow)
    (line,) = job.stderr.splitlines()
    assert line.startswith("Transient error")
    assert slow.accepted["traces"] == 1


def test_uninstrument_leaves_the_exit_to_the_sdk(jobs):
    source = "    install_providers(); (it := matcha.MatchaInstrumentor()).instrument(); it.uninstrument()"
    with Collector(HTTP, answer=lambda signal, number: 3 * (signal == "traces")) as collector:
        job = with_own_providers(jobs, source, collector)
    assert (job.stderr, collector.accepted["traces"]) == ("", 1)


@side_by_side(("grpc", "fork"), (HTTP, "spawn"))
def test_a_child_and_its_parent_each_speak_of_their_own(jobs, protocol, method):
    source = f"""
    import multiprocessing
    if __name__ == "__main__":
        work(4)
        child = multiprocessing.get_context("{method}").Process(target=work, args=[2])
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """
    with Collector(protocol, "refused") as collector:
        quiet = {"GRPC_VERBOSITY": "NONE", "PYTHONWARNINGS": "ignore"}
        job = jobs.run(INSTRUMENT, sys.executable, jobs.script(WORK + source), **quiet, **collector.env)
    assert [what.split(" and ")[0] for what in missing(job)] == ["2 spans", "5 spans"]


def test_a_forked_child_does_not_wait_out_the_users_timeout(jobs):
    source = """
    import multiprocessing
    child = multiprocessing.get_context("fork").Process(target=work, args=[2])
    child.start()
    child.join()
    """
    jobs.env |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "30", "PYTHONWARNINGS": "ignore"}
    with Collector(HTTP, answer=lambda signal, number: 8 * (signal == "traces" and number == 0)) as collector:
        assert missing(jobs.instrumented(WORK + source, **collector.env)) == ["2 spans"]


def test_a_signal_that_its_job_found_dead_does_not_cost_the_owner_the_others(jobs):
    script = jobs.script(f"{WORK}\n    work(2)")
    # The job's spans are taken at once, and the owner's only after more time than a dead collector would get.
    with Collector(HTTP, answer=lambda signal, number: 0.8 * number if signal == "traces" else None) as collector:
        job = jobs.run(MATCHA, "run", INSTRUMENT, jobs.python, script, **collector.env)
    assert (missing(job), collector.accepted["traces"]) == (["the last metrics"] * 2, 3)


def test_the_line_gives_the_cause_of_each_signal(jobs):
    with Collector(HTTP, answer=lambda signal, number: 8 if signal == "traces" else None) as collector:
        job = jobs.run(MATCHA, "run", "true", **collector.env)
    assert job.stderr.endswith("(Service Unavailable; no answer in time)\n")


def test_the_owner_does_not_wait_again_for_a_collector_that_its_job_found_dead(jobs):
    """Alone, the wrapper would be answered in time."""
    jobs.env["OTEL_METRIC_EXPORT_INTERVAL"] = "600000"  # or it would learn that this collector is only slow
    with Collector(HTTP, answer=lambda signal, number: 1.5 if number or signal != "traces" else 8) as collector:
        script = jobs.script(f"{WORK}\n    work(2)")
        job = jobs.run(MATCHA, "run", INSTRUMENT, jobs.python, script, **collector.env)
    assert [what.split(" and ")[0] for what in missing(job)] == ["2 spans", "1 span"]


def test_a_job_that_exits_before_its_gpu_is_found_is_measured_with_no_more_threads(jobs):
    """Python 3.12 starts none once the exit has begun."""
    source = """
    def start(thread, start=threading.Thread.start):
        if threading.current_thread().name.startswith("matcha-"):
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)

    threading.Thread.start = start
    install_providers(); matcha.MatchaInstrumentor().instrument(); work(1)
    """
    assert jobs.run(sys.executable, jobs.script(WORK + OWN_PROVIDERS + source)).stderr == ""
    assert "matcha.energy_j" in jobs.got.spans("work")[0].attributes


@pytest.mark.parametrize(("verb", "number"), [("run", SIGTERM), ("wrap", SIGINT)])
def test_the_summary_comes_before_a_long_wait_and_a_signal_ends_it(jobs, verb, number):
    """Left alone, the wrapper would be answered."""
    jobs.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "30"
    # A shell has its background jobs, which these tests may be, ignore SIGINT.
    alone = {"start_new_session": True, "preexec_fn": lambda: set_handler(number, SIG_DFL)}
    with Collector(HTTP, answer=lambda signal, number: 10) as collector:
        job = jobs.start(MATCHA, verb, "sh", "-c", "exit 3", popen=alone, **collector.env)
        assert job.stdout.readline().startswith("matcha_energy")
        job.send_signal(number)
        assert missing(jobs.finish(job, status=3)) == ["1 span and the last metrics"]


@side_by_side(("run", "grpc"), ("wrap", HTTP))
def test_the_wrapper_says_the_same(jobs, verb, protocol):
    with Collector(protocol, "refused") as collector:
        job = jobs.run(MATCHA, verb, f"--output={verb}.jsonl", "sh", "-c", "exit 3", status=3, **collector.env)
    assert missing(job) == ["1 span and the last metrics"]
    assert f"{verb}.jsonl" in job.stderr
