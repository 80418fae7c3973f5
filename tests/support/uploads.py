"""Run files for `matcha upload` to send, and checks of what arrives."""

import gzip
import itertools
import json
from datetime import datetime, timezone

import pytest

START_NS = 1_700_000_000_123_456_789
SECOND = 10**9
WATTS = 300.0
DELTA = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
RUN_SPAN_ID = "cd" * 8


def record(kind, seconds, **fields):
    time = datetime.fromtimestamp(START_NS / 1e9 + seconds, timezone.utc).isoformat(timespec="milliseconds")
    return {"type": kind, "ts": time.replace("+00:00", "Z"), "run_id": "r", "process": "p", **fields}


def a_run(steps, **start):
    """A step and a running total each second, on one GPU at a steady load."""
    ids = {"trace_id": "ab" * 16, "span_id": RUN_SPAN_ID}
    header = {"format_version": 1, "hostname": "node", "start_ns": START_NS, "backend": "nvml", **ids}
    gpus = [{"idx": 3, "uuid": "GPU-3", "name": "H100", "vendor": "NVIDIA"}]
    records = [record("session_start", 0, gpus=gpus, resource={"service.name": "job"}, **header | start)]
    for n in range(1, steps + 1):
        times = {"start_ns": START_NS + (n - 1) * SECOND, "end_ns": START_NS + n * SECOND}
        span = {"trace_id": f"{n:032x}", "span_id": f"{n:016x}", "step_source": "optimizer", **times}
        used = {"energy_j": WATTS, "gpus": [{"idx": 3, "energy_j": WATTS}], "train_metrics": {"loss": 1 / n}}
        total = {"idx": 3, "energy_j": WATTS * n, "power_w": WATTS, "throttled": ["power_cap"] if n == 1 else []}
        records += [record("step", n, step=n, step_gap=1, **span, **used), record("energy", n, gpus=[total])]
    joules = WATTS * (steps + 0.5)
    end = {"end_ns": START_NS + steps * SECOND + SECOND // 2, "gpus": [{"idx": 3, "energy_j": joules}], **ids}
    return [*records, record("session_end", steps + 0.5, total_energy_j=joules, **end)]


def write(path, records, newline="\n"):
    data = "".join(json.dumps(record) + newline for record in records).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def write_parts(folder, records, size):
    header, *rest = records
    return [
        write(folder / f"r.node.p.{part}.jsonl.gz", [header | {"part": part}, *rest[first : first + size]])
        for part, first in enumerate(range(0, len(rest), size), 1)
    ]


def values(got, name):
    (points,) = got.series(name)
    return [point.value for point in points]


def step_numbers(got):
    return sorted(span.attributes["matcha.step"] for span in got.spans("train.step"))


def assert_arrived_once(got, steps, *, delta=False):
    assert step_numbers(got) == list(range(1, steps + 1))
    assert len(got.spans("train.run")) == 1
    for name, total in {"hw.energy": WATTS * (steps + 0.5), "matcha.train.step.energy": WATTS * steps}.items():
        (points,) = got.series(name)
        totals = [point.value for point in points]
        totals = list(itertools.accumulate(totals)) if delta else totals
        assert totals == sorted(set(totals))
        assert totals[-1] == pytest.approx(total)
        assert len({point.time for point in points}) == len(points)
