"""The time and memory that `matcha usage` takes for a folder of many run files. Needs 3 GB of disk.

10,000 short runs should take under 10 s, and ten times as many no more memory. The yardstick is the CPU time of a bare
`json.loads` of every line, which shows how fast the machine is at that moment.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import header, row
from support.runfiles import Recording

STEP_J, STEP_S, STEPS_PER_ENERGY_RECORD = 300.0, 0.5, 2
STATE = {"power_w": 600.0, "power_limit_w": 700.0, "utilization": 0.98, "temperature_c": 71}
TEAMS, DAYS = 12, 30
COMMAND = [sys.executable, "-m", "opentelemetry_instrumentation_matcha", "usage", "--by", "team,day", "--json"]


def template(steps, day, usematcha):
    run = Recording("RUN_ID", at=day * 86400.0, labels={"team": "TEAM"}, usematcha=usematcha)
    for step in range(1, steps + 1):
        run.step(STEP_J, STEP_S, train_metrics={"loss": 2.5, "lr": 0.0006})
        if step % STEPS_PER_ENERGY_RECORD == 0 and not usematcha:
            run.energy(lambda _: STATE)
    return run.end().text()


def write_files(folder, files, steps, usematcha=False, gzipped=False):
    """Returns the size of their text."""
    size = 0
    for day in range(DAYS):
        text = template(steps, day, usematcha)
        for number in range(day, files, DAYS):
            data = text.replace("RUN_ID", f"run-{number}").replace("TEAM", f"team-{number // DAYS % TEAMS}").encode()
            path = Path(folder, f"{number}.jsonl{'.gz' * gzipped}")
            path.write_bytes(gzip.compress(data, compresslevel=1) if gzipped else data)
            size += len(data)
    return size


def yardstick_s(files, steps, usematcha):
    lines = template(steps, 0, usematcha).splitlines()
    sample, began = max(1, files // 50), time.process_time()
    for line in lines * sample:
        json.loads(line)
    return (time.process_time() - began) * files / sample


def measure(name, files, steps, **options):
    with tempfile.TemporaryDirectory() as folder:
        size, began = write_files(folder, files, steps, **options), time.monotonic()
        with subprocess.Popen([*COMMAND, folder], stdout=subprocess.PIPE) as command:
            total = json.load(command.stdout)["total"]
            *_, used = os.wait4(command.pid, 0)  # with its workers' time, and the peak of the largest
        wall_s = time.monotonic() - began
    assert total["runs"] == files
    assert abs(total["energy_kwh"] * 3.6e6 / (files * steps * STEP_J) - 1) < 1e-9
    peak_mb = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    cpu_s = used.ru_utime + used.ru_stime
    row(
        name,
        f"{files:,}",
        f"{steps:,}",
        f"{size / 1e6:,.0f} MB",
        f"{cpu_s:.1f} s",
        f"{yardstick_s(files, steps, options.get('usematcha')):.1f} s",
        f"{wall_s:.1f} s",
        f"{peak_mb:.0f} MB",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--skip-largest", action="store_true", help="leave out the case with ten times the files")
    arguments = parser.parse_args()
    files = arguments.files
    header(
        f"{os.cpu_count()} cores",
        "Files",
        "Steps in each",
        "Text",
        "CPU time",
        "json.loads alone",
        "Wall time",
        "Peak memory",
    )
    measure("Short runs", files, 20)
    measure("Short runs, gzipped", files, 20, gzipped=True)
    measure("Short runs, usematcha's format", files, 20, usematcha=True)
    if not arguments.skip_largest:
        measure("Short runs", files * 10, 20)
    # Last, since building it raises this process's peak of memory, from which a child's is counted on Linux.
    measure("Long runs, gzipped", files // 50, 5000, gzipped=True)


if __name__ == "__main__":
    main()
