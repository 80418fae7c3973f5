"""Marks its own steps with the OpenTelemetry API, as a job in any framework can. It needs no framework itself.

opentelemetry-instrument python examples/manual_spans.py
"""

import random
import time

from opentelemetry import trace

tracer = trace.get_tracer("line-fit")


def load_batch(size=2_000):
    time.sleep(0.06)  # as if it came from a slow disk
    inputs = [random.uniform(-1, 1) for _ in range(size)]
    return [(x, 3 * x + 1 + random.gauss(0, 0.1)) for x in inputs]


def main():
    slope = intercept = 0.0
    for _ in range(20):
        with tracer.start_as_current_span("step") as span:  # a span of this name counts as a step
            with tracer.start_as_current_span("load"):
                batch = load_batch()
            with tracer.start_as_current_span("update"):
                errors = [(slope * x + intercept - y, x) for x, y in batch]
                slope -= sum(error * x for error, x in errors) / len(batch)
                intercept -= sum(error for error, _ in errors) / len(batch)
                time.sleep(0.03)  # as if a GPU did the work. Outside PyTorch, wait for its results here.
            span.set_attribute("loss", sum(error**2 for error, _ in errors) / len(batch))
    print(f"y = {slope:.1f}x + {intercept:.1f}")


if __name__ == "__main__":
    main()
