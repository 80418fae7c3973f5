"""The time and memory that it takes to read and summarise a run of a million steps. Needs 1.8 GB of disk.

The yardstick is a bare `json.loads` of each line of the same file. Reading should take at most 3 times as long.
"""

import argparse
import gzip
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import header, row
from opentelemetry_instrumentation_matcha._records.model import SessionEndRecord, SessionStartRecord, StepRecord
from support.runfiles import Recording, as_text


def as_pandas_text(records):
    """Every record has every field, as null where it is absent, and whole numbers are floats."""
    floats = ({name: float(value) if type(value) is int else value for name, value in one.items()} for one in records)
    return as_text(NULLS | record for record in floats)


NULLS = dict.fromkeys(
    name for kind in (SessionStartRecord, StepRecord, SessionEndRecord) for name in kind.__struct_fields__
)
STEP_S = 0.1
STEPS_PER_ENERGY_RECORD = 10
SPIKE_J = 987.0  # on each GPU, in one step
STATE = {"power_w": 600.0, "power_limit_w": 700.0, "utilization": 0.98, "temperature_c": 71, "throttled": ["power_cap"]}
CASES = {
    "1 GPU": {"gpus": 1},
    "1 GPU, gzipped": {"gpus": 1, "opener": lambda path, mode: gzip.open(path, mode, compresslevel=1)},  # noqa: SIM115
    "1 GPU, usematcha's format": {"gpus": 1, "usematcha": True},
    "1 GPU, written back by pandas": {"gpus": 1, "encode": as_pandas_text},
    "8 GPUs in each record": {"gpus": 8},
}
# Prints what it found, and what that cost.
SUMMARIZE = """
import gzip, json, resource, sys, time
from pathlib import Path
from opentelemetry_instrumentation_matcha._analysis.summary import summarize_runs

path, began = Path(sys.argv[1]), time.process_time()
with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
    for line in file:
        json.loads(line)
loaded = time.process_time()
(run,) = summarize_runs([path], sys.exit)
peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([run.steps.total_steps, loaded - began, time.process_time() - loaded, peak_bytes]))
"""


def write_run(path, steps, gpus, usematcha=False, opener=open, encode=as_text):
    noise = random.Random(0)
    run = Recording(gpus=range(gpus), usematcha=usematcha)
    with opener(path, "wt") as file:
        for step in range(1, steps + 1):
            metrics = {"loss": round(noise.uniform(2, 4), 4), "lr": 0.0006, "grad_norm": round(noise.random(), 4)}
            joules = {gpu: round(noise.gauss(60, 2), 3) for gpu in run.gpus}
            run.step(SPIKE_J if step == steps * 7 // 11 else joules, STEP_S, train_metrics=metrics)
            if step % STEPS_PER_ENERGY_RECORD == 0:
                file.write(encode((run if usematcha else run.energy(lambda _: STATE)).records))
                run.records.clear()
        file.write(encode(run.end().records))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    steps = parser.parse_args().steps
    header(f"{steps:,} steps with 3 metrics", "File", "CPU time", "json.loads alone", "Ratio", "Peak memory")
    for name, options in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "run.jsonl.gz" if "opener" in options else "run.jsonl")
            write_run(path, steps, **options)
            output = subprocess.check_output([sys.executable, "-c", SUMMARIZE, path])
            found, loads_s, cpu_s, peak_bytes = json.loads(output)
            assert found == steps
            size = f"{path.stat().st_size / 1e6:.0f} MB"
            row(
                name, size, f"{cpu_s:.1f} s", f"{loads_s:.1f} s", f"{cpu_s / loads_s:.1f}", f"{peak_bytes / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
