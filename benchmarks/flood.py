"""A CPU-bound loop that opens spans very fast: how late they are, what is shed, and how long the exit takes.

It exports over OTLP and writes a run file. "work" is no step, and "train_step" also records values.
Each row takes about 20 s. Arguments choose rows, as in `5000 step 8`.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from harness import INSTRUMENT, Jobs, Receiver, header, row

SECONDS, WATTS = 15, 400
JOB = """
    import json, sys, time
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor
    from opentelemetry_instrumentation_matcha import record

    rate, name, seconds = float(sys.argv[1]), sys.argv[2], float(sys.argv[3])
    found, told = {"opened": 0}, []

    class Watcher(SpanProcessor):
        def on_end(self, span):
            if span.name == name:
                told.append((time.time_ns() - span.end_time) / 1e9)

        def shutdown(self):
            print(json.dumps(found | {"told": len(told), "delay_s": max(told)}))

    trace.get_tracer_provider().add_span_processor(Watcher())
    tracer, began, cpu_s = trace.get_tracer("job"), time.monotonic(), time.process_time()
    while time.monotonic() < began + seconds:
        found["opened"] += 1
        with tracer.start_as_current_span(name):
            if name == "train_step":
                record(tokens=512, loss=0.5)
            while time.monotonic() < began + found["opened"] / rate:
                pass
    found["ended"], found["cpu_s"] = time.monotonic(), time.process_time() - cpu_s
"""


class LazyReceiver(Receiver):
    """Reads spans only once the job is over, so as not to compete with it."""

    def __init__(self):
        super().__init__()
        self.bodies = []

    def take_traces(self, body):
        self.bodies.append(body)

    def shutdown(self):
        super().shutdown()
        for body in self.bodies:
            super().take_traces(body)


def flood(rate, name, gpus):
    with tempfile.TemporaryDirectory() as folder, LazyReceiver() as got:
        jobs = Jobs(Path(folder), got)
        jobs.with_gpus(*[WATTS] * int(gpus))
        job = jobs.run(
            INSTRUMENT, sys.executable, jobs.script(JOB), rate, name, SECONDS, OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl"
        )
        exited, found = time.monotonic(), json.loads(job.stdout.splitlines()[-1])
        got.shutdown()
        print(job.stderr, file=sys.stderr, end="")
        (end,) = jobs.records("session_end")
        steps_in_file = sum(step["step_gap"] for step in jobs.records("step"))
    dropped = {point.attributes["matcha.reason"]: point.value for point in got.last_points("matcha.dropped")}
    opened, measured = found["opened"], sum("matcha.energy_j" in span.attributes for span in got.spans(name))
    return (
        f"{name}, {gpus} GPU",
        f"{float(rate):,.0f} / {opened / SECONDS:,.0f}",
        f"{found['delay_s']:.1f} s",
        f"{exited - found['ended']:.1f} s",
        f"{opened - found['told']:,} / {opened - len(got.spans(name)):,}",
        f"{measured / opened:.1%}",
        f"{len(got.spans(name)) - measured - dropped['span_energy']:,}",
        f"{opened - end['total_steps']:,} / {opened - steps_in_file:,}" if name != "work" else "",
        f"{end['total_energy_j'] / (WATTS * int(gpus) * end['duration_s']) - 1:+.2%}",
        f"{found['cpu_s'] / SECONDS:.2f}, load {os.getloadavg()[0]:.1f}",
    )


if __name__ == "__main__":
    header(
        "Spans",
        "A second, asked / reached",
        "Longest delay",
        "Exit",
        "Never told / never exported",
        "With energy",
        "Shed but not counted",
        "Steps missing from the total / the records",
        "Error of the total",
        "Cores had",
    )
    kinds = ("work", "1"), ("step", "1"), ("train_step", "8")
    cases = [(rate, *kind) for rate in ("2000", "5000", "20000", "inf") for kind in kinds]
    for case in [sys.argv[1:]] if sys.argv[1:] else cases:
        row(*flood(*case))
