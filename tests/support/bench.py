"""The whole product in this process, on the real SDK and nvidia-ml-py, with stand-in GPUs and a manual clock."""

import contextlib
import math
import os
import random
from unittest import mock

import pynvml
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from opentelemetry_instrumentation_matcha._devices.nvml import NvmlBackend
from opentelemetry_instrumentation_matcha._log import forget_warnings
from opentelemetry_instrumentation_matcha._meter.manual_clock import ManualClock
from opentelemetry_instrumentation_matcha._runtime.runtime import shared_runtime
from opentelemetry_instrumentation_matcha.testing import _instrumented

from .nvml import Host

ENERGY = "matcha.energy_j"


class _SharedClock(ManualClock):
    """Keeps its time where the stand-in reads it."""

    def __init__(self, state):
        self._state = state
        self.watchers = []
        super().__init__()
        state.unix_offset_s = self.time_ns() / 1e9 - self.now()

    @property
    def _now(self):
        return self._state.manual_now_s

    @_now.setter
    def _now(self, seconds):
        has_moved, self._state.manual_now_s = seconds != self._state.manual_now_s, seconds
        for notify in self.watchers if has_moved else ():
            notify()


class Bench:
    def __init__(self, path, boards, *flags, seed=0, exporter=None):
        self.random = random.Random(seed)
        self.host = Host.create(path, boards, *flags, manual_now_s=ManualClock().now(), phase_s=self.random.random())
        self.gpus = self.host.gpus
        self.clock = _SharedClock(self.host.state)
        self.exporter = exporter or InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("test")
        self.reader = InMemoryMetricReader()
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)

    @contextlib.contextmanager
    def running(self, backends=None, **settings):
        providers = {"tracer_provider": self.provider, "meter_provider": self.meter_provider}
        with (
            mock.patch.multiple(pynvml, nvmlLib=self.host.library, _nvmlGetFunctionPointer_cache={}),
            _instrumented(self.clock, backends or self.backends(settings), providers | settings),
        ):
            yield self

    @contextlib.contextmanager
    def alone(self):
        """With no instrumentor, so that each session begins a run of its own, on this bench."""
        acquire = shared_runtime.acquire
        ours = {"tracer_provider": self.provider, "meter_provider": self.meter_provider}

        def acquire_on_bench(keywords, **options):
            return acquire({**ours, **keywords, "_simulation": (self.clock, self.backends(keywords))}, **options)

        forget_warnings()
        with (
            mock.patch.multiple(pynvml, nvmlLib=self.host.library, _nvmlGetFunctionPointer_cache={}),
            mock.patch("opentelemetry.sdk.trace.time_ns", self.clock.time_ns),
            mock.patch.object(shared_runtime, "acquire", acquire_on_bench),
        ):
            yield self

    def backends(self, settings):
        """Never the real devices of the machine that runs the tests."""
        return None if "backend" in settings or "OTEL_PYTHON_MATCHA_BACKEND" in os.environ else [NvmlBackend()]

    def work(self, seconds, watts=None, gpu=0):
        if watts is not None:
            self.host.draw(watts, gpu)
        self.clock.sleep(seconds)

    def span(self, name, seconds, watts=None, **options):
        with self.tracer.start_as_current_span(name, **options) as span:
            self.work(seconds, watts)
        return span

    def train(self, seconds, step_s=0.1, watts=600):
        """Step spans whose length and power wander, so that no constant can pass for a measurement."""
        until = self.clock.now() + seconds
        while (now := self.clock.now()) < until:
            level = (0.9 + 0.1 * math.sin(now)) * self.random.gauss(1, 0.02)
            self.span("step", step_s * self.random.uniform(0.9, 1.1), watts * level)

    def spans(self, name=None):
        return [span for span in self.exporter.get_finished_spans() if name in (None, span.name)]

    def steps(self):
        """The number and source of each span that is a step."""
        spans = [span.attributes for span in self.spans() if span.attributes["matcha.role"] == "step"]
        return [(step["matcha.step"], step["matcha.step_source"]) for step in spans]

    def of_steps(self, name):
        """An attribute of each span that is a step, or None where it is absent."""
        return [span.attributes.get(name) for span in self.spans() if span.attributes["matcha.role"] == "step"]

    def run(self):
        (span,) = self.spans("train.run")
        return span

    def error(self, span, gpus=(0,)):
        return span.attributes[ENERGY] / sum(self.host.true_j(span.start_time, span.end_time, g) for g in gpus) - 1

    def mean_error(self, spans):
        return math.fsum(abs(self.error(span)) for span in spans) / len(spans)

    def metrics(self):
        data = self.reader.get_metrics_data()
        resources = data.resource_metrics if data else []
        return {m.name: m for resource in resources for scope in resource.scope_metrics for m in scope.metrics}

    def points(self, name):
        metric = self.metrics().get(name)
        return list(metric.data.data_points) if metric else []

    def values(self, name, by="hw.id"):
        return {point.attributes[by]: point.value for point in self.points(name)}
