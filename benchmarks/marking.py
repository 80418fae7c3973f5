"""The training thread's time to mark a step, with matcha and without. overhead.py runs it.

The two take turns in one process, since a difference of microseconds is lost between runs.
"""

import json
import time
import types
from statistics import median

import torch
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks

from workload import spin


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


class IdleEvent(types.SimpleNamespace):
    record = query = elapsed_time = lambda *arguments: 1


optimizer = Idle([torch.zeros(1, requires_grad=True)], {})
our_hooks = dict(hooks)
bare = TracerProvider()
bare.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracers = {True: trace.get_tracer("benchmark"), False: bare.get_tracer("benchmark")}


def automatic(with_matcha):
    hooks.clear()
    hooks.update(our_hooks if with_matcha else {})
    began = time.perf_counter_ns()
    optimizer.step()
    return time.perf_counter_ns() - began


def with_events(with_matcha):
    """Our share of following the GPU's clock. CUDA's own calls are replaced by ones that do nothing."""
    if not torch.cuda.is_initialized():
        vars(torch.cuda).update(
            is_initialized=lambda: True,
            device_count=lambda: 1,
            current_device=lambda: 0,
            current_stream=lambda device: None,
            is_current_stream_capturing=lambda: False,
            Event=IdleEvent,
        )
        torch._C._cuda_hasPrimaryContext = lambda device: True
    return automatic(with_matcha)


def manual(with_matcha):
    tracer, began = tracers[with_matcha], time.perf_counter_ns()
    with tracer.start_as_current_span("step"):
        pass
    return time.perf_counter_ns() - began


def compare(mark, work_s, count):
    times = {True: [], False: []}
    for _ in range(count):
        for with_matcha, samples in times.items():
            spin(work_s)
            samples.append(mark(with_matcha) / 1e3)
    return mark.__name__, work_s, median(times[True]), median(times[False])


assert our_hooks, "run this under opentelemetry-instrument"
LOADS = (0, 1000), (0.001, 2000), (0.05, 150)
print(json.dumps([compare(mark, *load) for mark in (automatic, manual, with_events) for load in LOADS]))
