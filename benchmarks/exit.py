"""How long a job takes to exit after its last statement, by the state of its collector. About two minutes."""

import sys
import tempfile
import time
from pathlib import Path

from harness import INSTRUMENT, Jobs, Receiver, header, row
from support.collectors import PROTOCOLS, Collector
from support.jobs import MATCHA

JOB = """
    import sys, time
    from opentelemetry import trace

    for _ in range(int(sys.argv[1])):
        trace.get_tracer("job").start_span("work").end()
    time.sleep(0.5)
    print(time.monotonic())
"""
LAUNCHES = {
    "5 spans": ([INSTRUMENT], 5),
    "3,000 spans": ([INSTRUMENT], 3000),
    "`matcha run`": ([MATCHA, "run"], 0),
    "`matcha run`, instrumented job": ([MATCHA, "run", INSTRUMENT], 5),
}


def exit_s(collector, launcher, spans):
    with tempfile.TemporaryDirectory() as folder, Receiver() as unused, collector:
        jobs = Jobs(Path(folder), unused)
        jobs.with_gpus(300)
        job = jobs.run(*launcher, sys.executable, jobs.script(JOB), spans, **collector.env)
        ended = time.monotonic()
        unused.shutdown()
    return f"{ended - float(job.stdout.split()[0]):.2f} s"


if __name__ == "__main__":
    header("Exit", "Working", "Refused", "Never answers", "503")
    for name, launch in LAUNCHES.items():
        for protocol in PROTOCOLS:
            dead = (exit_s(Collector.dead(protocol, how), *launch) for how in ("refused", "deaf", "503"))
            row(f"{name}, {protocol}", exit_s(Collector(protocol), *launch), *dead)
