"""How records become lines, and reach their destination."""

import json
import os
import select
import threading

import pytest

from opentelemetry_instrumentation_matcha._records.destination import Stream
from opentelemetry_instrumentation_matcha._records.model import (
    GpuEnergy,
    SessionEndRecord,
    SessionStartRecord,
    StepRecord,
)
from opentelemetry_instrumentation_matcha._records.reader import read_run_file
from opentelemetry_instrumentation_matcha._records.writer import Writer
from support.jobs import eventually

NOW_NS = 1_700_000_000_123_456_789


@pytest.fixture
def writer(file):
    return Writer(str(file), "run", "p")


def test_unknown_fields_and_unset_flags_are_left_out(writer):
    record = StepRecord(step=0, gpus=[GpuEnergy(0, 1e-5)], name="é\udcff", warmup=False, shared=False)
    assert writer.encode(record, NOW_NS).decode() == (
        '{"type":"step","ts":"2023-11-14T22:13:20.123Z","run_id":"run","step":0,'
        '"gpus":[{"idx":0,"energy_j":1e-05}],"name":"é?","shared":false,"process":"p"}\n'
    )


def test_a_run_without_steps_has_a_null_mean_as_in_usematcha(writer):
    assert json.loads(writer.encode(SessionEndRecord(), NOW_NS))["energy_per_step_j"] is None


def test_a_long_file_names_its_columns_once(writer, file):
    for _ in range(3):
        writer.append([writer.encode(StepRecord(), NOW_NS)] * 600, SessionStartRecord(format_version=1), NOW_NS)
    start, columns = (json.loads(text) for _, record, text in read_run_file(file, pytest.fail) if record.type != "step")
    assert (start["type"], columns["type"], columns["total_energy_j"]) == ("session_start", "columns", 0.0)
    assert {"uuid", "avg_power_w", "throttled"} <= columns["gpus"][0].keys()


def test_a_full_stream_that_the_job_made_non_blocking_loses_nothing():
    source, inlet = os.pipe()
    os.set_blocking(inlet, False)
    lines = b"record\n" * 100_000

    def write():
        with os.fdopen(inlet, "wb"):
            Stream(inlet).append(lines, lambda part: b"header\n")

    (writer := threading.Thread(target=write)).start()
    eventually(lambda: not writer.is_alive() or not select.select([], [inlet], [], 0)[1])
    with os.fdopen(source, "rb") as reader:
        assert reader.read() == b"header\n" + lines
    writer.join()
