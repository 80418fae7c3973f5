"""Starting and stopping, again and again."""

import gc
import os
import tracemalloc

from opentelemetry_instrumentation_matcha._runtime.runtime import Runtime


def test_each_round_leaves_no_fork_hook_and_no_memory_behind(bench, monkeypatch):
    def start_and_stop(rounds):
        for _ in range(rounds):
            with bench.running(phases=True, kernels="100"):
                bench.span("step", 0.1, 500)
            bench.exporter.clear()
        gc.collect()

    def runtimes():
        return sum(type(each) is Runtime for each in gc.get_objects())

    monkeypatch.setenv("OTEL_PYTHON_MATCHA_RUN_ID", "same")  # or the SDK would keep a series for each run
    start_and_stop(2)
    hooks, before = [], runtimes()
    monkeypatch.setattr(os, "register_at_fork", lambda **when: hooks.append(when))
    tracemalloc.start()
    try:
        start_and_stop(1)
        first_bytes = tracemalloc.get_traced_memory()[0]
        start_and_stop(10)
        grown_bytes = tracemalloc.get_traced_memory()[0] - first_bytes
    finally:
        tracemalloc.stop()
    assert (hooks, runtimes()) == ([], before)
    assert grown_bytes < 10 * 5000
