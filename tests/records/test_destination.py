import os
import select
import threading

from opentelemetry_instrumentation_matcha._records.destination import Stream
from support.jobs import eventually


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
