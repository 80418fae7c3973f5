"""Bytes into lines: chunk boundaries, unfinished bars, floods and hostile input."""

import itertools
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentelemetry_instrumentation_matcha._wrapper.logs.parser import LogParser, LogStream

BAR = "\r 10%|█   | {}/50 [00:04<00:09,  2.50it/s]"
FRAGMENTS = [
    *(b"step ", b"iter:", b"Epoch ", b"loss=", b"val ", b"batch ", b"{'loss': ", b"[rank1]:", b"nan", b"1e999"),
    *(b"0", b"1", b"2", b"12", b"2.5", b"9" * 18, b"9" * 5000, b"/", b"[", b"]", b" ", b",", b"\n", b"\r", b"\r\n"),
    *(b"\x1b[1m", b"\x1b", b"\b", b"\xff", "\u0663\u0130".encode(), BAR.format(3).encode(), b"\nstep 7 loss 2.5\n"),
]
outputs = st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=4), max_size=80).map(b"".join)
patterns = st.sampled_from([None, r"step (\S+)"])


def feed(data, cuts=(), pattern=None):
    """Every report, with its offset in the whole of `data`."""
    stream, reports = LogStream(LogParser(pattern)), []
    for start, stop in itertools.pairwise([0, *sorted(cuts), len(data)]):
        reports += [(start + offset, report) for offset, report in stream.feed(data[start:stop])]
    return reports + ([(len(data), last)] if (last := stream.close()) else [])


def in_chunks(text, pattern=None):
    data = text.encode()
    return [report for _, report in feed(data, range(0, len(data), 65536), pattern)]


def test_offsets_are_those_of_the_terminators():
    stream = LogStream(LogParser())
    assert [offset for offset, _ in stream.feed("é\nstep 1\r\nstep 2\rstep 3".encode())] == [9, 17]
    assert [(offset, report.step) for offset, report in stream.feed(b"\r")] == [(0, 3)]
    assert stream.feed(b"\nstep 4") == []
    assert stream.close().step == 4
    assert stream.close() is None


@given(outputs, st.lists(st.integers(0, 400)), patterns)
def test_any_chunking_gives_the_same_reports(data, cuts, pattern):
    assert feed(data, [cut for cut in cuts if cut < len(data)], pattern) == feed(data, (), pattern)


@given(outputs, patterns)
def test_any_bytes_give_reports_that_can_be_stored(data, pattern):
    for _, report in feed(data, (), pattern):
        assert 0 <= (report.step or 0) < 2**63
        assert 0 <= (report.advance or 0) < 2**63
        assert all(
            re.fullmatch("[a-z0-9_]{1,64}", name) and value - value == 0 for name, value in report.metrics.items()
        )


def test_a_whole_bar_is_read_early_and_once():
    stream = LogStream(LogParser())
    stream.feed(BAR.format(5).encode()[:-3])
    assert stream.peek() is None
    stream.feed(b"/s]")
    assert stream.peek().step == 5
    assert stream.peek() is None
    assert stream.feed(BAR.format(6).encode()) == []
    assert stream.peek()[:2] == (6, 1)
    assert stream.close() is None


def test_half_a_line_is_not_read_early():
    stream = LogStream(LogParser())
    stream.feed(b"step 1")
    assert stream.peek() is None
    assert stream.feed(b"2\n")[0][1].step == 12


def test_a_line_of_over_a_megabyte_is_skipped():
    assert [report.step for report in in_chunks(f"step 1 loss 2.5 {'x' * 1_000_000}\nstep 2")] == [1, 2]
    long = f"step 1 loss 2.5 {'x' * 1_100_000}\nstep 2"
    assert [report.step for report in in_chunks(long)] == [2]
    assert [report.step for _, report in feed(f"\n{long}".encode())] == [2]


def test_an_endless_line_is_not_kept():
    stream, chunk = LogStream(LogParser()), b"x" * 65536
    tracemalloc.start()
    for _ in range(200):
        stream.feed(chunk)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000


def test_a_hundred_steps_among_lookalikes_are_all_read():
    lookalikes = "".join(f"[{n}/9] Building step {n} of the wheel\nEvaluating iter {n}/9\n" for n in range(5))
    text = "".join(f"{lookalikes}step {n} loss 2.5\n" for n in range(100))
    assert [report.step for report in in_chunks(text)] == list(range(100))


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("step {n} loss 2.5\n", None),
        ("step {n} loss 2.5\r\nsome other line\r\n", None),
        ("tick {n}\n", r"tick (\d+)"),
    ],
)
def test_a_flood_is_sampled_and_still_adds_up(line, pattern):
    first, *rest = in_chunks("".join(line.format(n=n) for n in range(30_000)), pattern)
    assert first.step == 0
    assert len(rest) < 3000
    assert sum(report.advance for report in rest) == 29_999


@pytest.mark.parametrize(
    ("line", "least_counted"),
    [
        ("step {n} truth={n}\n" * 2, 15_000),
        ("step {n} truth={n}\n" * 8, 15_000),
        ("epoch {epoch} step {batch}/700 truth={n}\n", 15_000),
        ("step {batch}/700 truth={n}\n", 10),
        ("step {batch} truth={n}\n", 10),
    ],
    ids=["2 ranks", "8 ranks", "epochs", "hidden restarts", "hidden restarts with no total"],
)
def test_a_flood_of_repeats_or_restarts_is_right_or_unknown(line, least_counted):
    reports = in_chunks("".join(line.format(n=n, epoch=n // 700, batch=n % 700) for n in range(20_000)))
    for old, new in itertools.pairwise(reports):
        assert new.advance in (None, new.metrics["truth"] - old.metrics["truth"])
    assert sum(report.advance or 0 for report in reports) > least_counted
