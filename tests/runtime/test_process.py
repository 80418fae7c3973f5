"""Real processes on the real clock: start-up, providers, forks, hangs and exits. Nothing here asserts a duration."""

import signal
import sys

import pytest

from support.jobs import INSTRUMENT
from support.nvml import uuid

pytestmark = pytest.mark.usefixtures("preloaded_sdk")  # those that name sys.executable start from nothing

ENERGY = "matcha.energy_j"

STEPS = """
    import os, sys, time
    from opentelemetry import metrics, trace

    def steps(count, name="step"):
        for _ in range(count):
            with trace.get_tracer("job").start_as_current_span(name):
                time.sleep(0.03)
"""
PROVIDERS = """
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.metrics import set_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import set_tracer_provider
    from opentelemetry_instrumentation_matcha import MatchaInstrumentor

    def install_providers():
        set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        set_meter_provider(MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())]))
"""


def watts(spans):
    return [span.attributes["matcha.avg_power_w"] for span in spans]


def about(*values):
    return pytest.approx(list(values), rel=0.25)


def test_importing_the_package_loads_nothing_else(jobs):
    source = "import sys, opentelemetry_instrumentation_matcha; print(*sys.modules)"
    loaded = jobs.run(sys.executable, "-c", source).stdout.split()
    assert not {"opentelemetry", "pynvml", "wrapt", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("sys.exit(3)", 3),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("trace.get_tracer_provider().shutdown()", 0),
        ("metrics.get_meter_provider().shutdown()", 0),
    ],
)
def test_everything_arrives_however_the_job_ends(jobs, ending, status):
    host = jobs.with_gpus(300)
    script = jobs.script(f"{STEPS}\n    steps(5); assert 'torch' not in sys.modules; {ending}")
    jobs.run(INSTRUMENT, sys.executable, script, status=status)
    assert watts(jobs.got.spans("step") + jobs.got.spans("train.run")) == about(*[300] * 6)
    assert [point.count for point in jobs.got.last_points("matcha.train.step.energy")] == [5]
    assert [point.attributes["hw.id"] for point in jobs.got.last_points("hw.energy")] == [uuid(0)]
    assert host.gpus[0].main_thread_calls == 0


def test_force_flush_delivers_before_a_hard_exit(jobs):
    jobs.with_gpus(300)
    jobs.instrumented(f"{STEPS}\n    steps(5); assert trace.get_tracer_provider().force_flush(); os._exit(0)")
    assert watts(jobs.got.spans("step")) == about(*[300] * 5)


def test_held_spans_do_not_overflow_the_batch_queue(jobs):
    jobs.with_gpus(300)
    source = """
    for _ in range(40):
        for _ in range(20):
            trace.get_tracer("job").start_span("tiny").end()
        time.sleep(0.02)
    """
    jobs.instrumented(STEPS + source, OTEL_BSP_MAX_QUEUE_SIZE="64", OTEL_BSP_MAX_EXPORT_BATCH_SIZE="32")
    assert len(jobs.got.spans("tiny")) == 800


@pytest.mark.parametrize("order", ["install_providers(); instrument()", "instrument(); install_providers()"])
def test_providers_may_come_before_or_after_us(jobs, order):
    jobs.with_gpus(300)
    source = f"""
    instrument = lambda: MatchaInstrumentor().instrument(labels="a=b")
    {order}
    with TracerProvider().get_tracer("library").start_as_current_span("private") as private:
        assert type(private._span_processor).__module__.startswith("opentelemetry.")
    steps(5)
    """
    jobs.run(jobs.python, jobs.script(STEPS + PROVIDERS + source))
    (run,), (energy,) = jobs.got.spans("train.run"), jobs.got.last_points("hw.energy")
    assert watts(jobs.got.spans("step")) == about(*[300] * 5)
    assert (energy.value, energy.attributes["matcha.label.a"]) == (pytest.approx(run.attributes[ENERGY]), "b")
    assert [point.count for point in jobs.got.last_points("matcha.train.step.energy")] == [5]


def test_uninstrument_leaves_nothing_behind_and_can_be_undone(jobs):
    jobs.with_gpus(300)
    source = """
    import signal, threading

    def state():
        provider = trace.get_tracer_provider()
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
        return set(vars(provider)), provider._active_span_processor._span_processors, dict(os.environ), handlers

    install_providers()
    before = state()
    for _ in range(2):
        MatchaInstrumentor().instrument()
        assert state()[-1] == before[-1]
        steps(2)
        with trace.get_tracer("job").start_as_current_span("across"):
            MatchaInstrumentor().uninstrument()
        steps(1, "after")
        assert state() == before
        for thread in threading.enumerate():
            if thread.name.startswith("matcha"):
                thread.join()
    """
    jobs.run(jobs.python, jobs.script(STEPS + PROVIDERS + source))
    assert watts(jobs.got.spans("step")) == about(*[300] * 4)
    assert len({run.attributes["matcha.run_id"] for run in jobs.got.spans("train.run")}) == 2
    assert len(jobs.got.spans("across")) == 2
    assert [span.attributes for span in jobs.got.spans("after")] == [{}, {}]


def test_with_no_gpu_the_job_and_its_children_run_as_ever_with_one_warning(jobs):
    source = """
    import subprocess
    steps(2)
    if not sys.argv[1:]:
        subprocess.run([sys.executable, __file__, "child"], check=True)
        print("done")
    """
    job = jobs.instrumented(STEPS + source, CUDA_VISIBLE_DEVICES="")
    (warning,) = job.stderr.splitlines()
    assert job.stdout == "done\n"
    assert "spans carry no energy" in warning
    assert [ENERGY in span.attributes for span in jobs.got.spans("step")] == [False] * 4
    assert jobs.got.series("hw.energy") == []


def test_settings_are_flags_and_the_simulation_says_what_it_is(jobs):
    flags = ["--matcha_backend", "simulated", "--matcha_gpus", "0-1", "--matcha_summary", "true"]
    job = jobs.run(INSTRUMENT, *flags, jobs.python, jobs.script(f"{STEPS}\n    steps(3)"))
    (run,) = jobs.got.spans("train.run")
    assert job.stderr.startswith(f"matcha_energy gpus:2x Simulated GPU total:{run.attributes[ENERGY]:.0f}J (")
    assert {span.attributes["matcha.energy_source"] for span in jobs.got.all_spans} == {"simulated"}
    assert {point.attributes["hw.vendor"] for point in jobs.got.last_points("hw.energy")} == {"simulated"}
    assert jobs.got.last_points("matcha.train.step.energy")[0].attributes["matcha.backend"] == "simulated"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_childs_spans_arrive_once_under_the_same_run(jobs, method):
    jobs.with_gpus(300)
    source = f"""
    import multiprocessing, threading
    from opentelemetry import metrics

    def idle():
        metrics.get_meter_provider().force_flush()  # and not on a timer: the SDK's export may hold a lock at the fork
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("matcha")]

    if __name__ == "__main__":
        steps(2)
        trace.get_tracer_provider().force_flush()
        steps(1)  # still held at the fork
        for target, arguments in ((idle, ()), (steps, (4,))):
            child = multiprocessing.get_context("{method}").Process(target=target, args=arguments)
            child.start()
            child.join()
            assert child.exitcode == 0
    """
    jobs.instrumented(STEPS + source)
    assert watts(jobs.got.spans("step")) == about(*[300] * 7)
    assert len({span.attributes["matcha.run_id"] for span in jobs.got.all_spans}) == 1
    assert len(jobs.got.spans("train.run")) == len(jobs.got.series("hw.energy")) == 1
    assert sorted(point.count for point in jobs.got.last_points("matcha.train.step.energy")) == [3, 4]


def test_a_bare_fork_inside_a_span(jobs):
    jobs.with_gpus(300)
    source = """
    with trace.get_tracer("job").start_as_current_span("both"):
        child = os.fork()
        steps(2)
    if child:
        assert os.wait()[1] == 0
    """
    jobs.instrumented(STEPS + source)
    assert watts(jobs.got.spans("step")) == about(*[300] * 4)
    assert (len(jobs.got.spans("both")), len(jobs.got.spans("train.run"))) == (2, 1)


def test_a_child_reports_a_gpu_that_its_parent_does_not(jobs):
    jobs.with_gpus(100, 300)
    source = """
    import subprocess
    if sys.argv[1:]:
        steps(150)
    else:
        subprocess.run([sys.executable, __file__, "child"], env=os.environ | {"CUDA_VISIBLE_DEVICES": "1"}, check=True)
    """
    jobs.instrumented(STEPS + source, CUDA_VISIBLE_DEVICES="0")
    assert sorted(point.attributes["hw.id"] for point in jobs.got.last_points("hw.energy")) == [uuid(0), uuid(1)]


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_a_hung_gpu_stops_neither_the_other_nor_the_exit(jobs, when):
    host = jobs.with_gpus(300, 500)
    host.gpus[1].hung = when == "from the start"
    source = """
    steps(20)
    print(flush=True)
    input()
    steps(60)
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    """
    job = jobs.start(INSTRUMENT, jobs.python, jobs.script(STEPS + source))
    job.stdout.readline()
    host.gpus[1].hung = True
    job.stdin.write("\n")
    jobs.finish(job)
    last, (run,) = max(jobs.got.spans("step"), key=lambda span: span.end_time), jobs.got.spans("train.run")
    assert len(jobs.got.spans("step")) == 80
    assert last.attributes["matcha.gpu.ids"] == (uuid(0),)
    assert run.attributes["matcha.incomplete"] is True


def test_a_driver_that_hangs_on_opening_loses_no_span(jobs):
    jobs.with_gpus(300).state.init_hung = True
    job = jobs.instrumented(f"{STEPS}\n    steps(5)")
    assert [ENERGY in span.attributes for span in jobs.got.spans("step")] == [False] * 5
    assert "does not answer" in job.stderr


def test_an_exporter_that_never_returns_does_not_keep_the_job_alive(jobs):
    jobs.with_gpus(300)
    source = """
    import threading
    from opentelemetry.sdk.trace import SpanProcessor

    class Stuck(SpanProcessor):
        def on_end(self, span):
            threading.Event().wait()

    trace.get_tracer_provider().add_span_processor(Stuck())
    steps(5)
    print(trace.get_tracer_provider().force_flush(500))
    """
    assert jobs.instrumented(STEPS + source).stdout == "False\n"
