"""The public `testing` module, used as its readers would."""

import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from opentelemetry_instrumentation_matcha.testing import simulate


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


def test_spans_get_the_energy_that_was_drawn_marked_as_simulated(provider, exporter):
    threads = set(threading.enumerate())
    with simulate(2, tracer_provider=provider, run_id="r1") as simulation:
        with provider.get_tracer("test").start_as_current_span("step"):
            simulation.gpus[0].draw(300)
            simulation.advance(60)
        assert set(threading.enumerate()) <= threads
        true_j = [gpu.energy_j for gpu in simulation.gpus]
    step, run = exporter.get_finished_spans()
    assert true_j == pytest.approx([18_000, 3600])
    assert step.end_time - step.start_time == 60 * 10**9
    assert step.attributes["matcha.gpu.ids"] == tuple(gpu.uuid for gpu in simulation.gpus)
    for span in (step, run):
        assert span.attributes["matcha.gpu.energy_j"] == pytest.approx(true_j, rel=1e-3)
        assert span.attributes["matcha.energy_source"] == span.attributes["matcha.backend"] == "simulated"


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_missing_hardware_can_be_simulated(provider, exporter, gpu_count):
    with simulate(gpu_count, tracer_provider=provider) as simulation:
        for gpu in simulation.gpus:
            gpu.lose()
        with provider.get_tracer("test").start_as_current_span("step"):
            simulation.advance(1)
    assert "matcha.energy_j" not in exporter.get_finished_spans()[0].attributes


def test_misuse_raises(provider):
    with simulate(tracer_provider=provider) as simulation:
        with pytest.raises(ValueError, match="never back"):
            simulation.advance(-1)
        with pytest.raises(ValueError, match="more than 0 W"):
            simulation.gpus[0].draw(0)
        with pytest.raises(RuntimeError, match="already running"), simulate():
            pass
