"""A file that holds next to nothing is refused at once, however much of it there is, and a real one never is."""

import contextlib
import gzip
import os
import threading

import pytest

from opentelemetry_instrumentation_matcha import _files
from opentelemetry_instrumentation_matcha._cli import main
from opentelemetry_instrumentation_matcha._records.reader import RunFileError, read_run_file
from support.runfiles import Recording

START, STEP = Recording().step(10).text().splitlines(keepends=True)
EXPANDS = "expands too far; the limit is 250 times"


def gigabyte_of(unit, head=START, encoding="utf-8"):
    member = gzip.compress((unit * (10**6 // len(unit))).encode(encoding))
    return gzip.compress(head.encode(encoding)) + member * 1000


def records_in(file):
    return sum(1 for _ in read_run_file(file, pytest.fail))


@pytest.fixture
def _low_limits(monkeypatch):
    for name in ("_MOST_BLANK_LINES", "_MOST_REPEATED_LINES"):
        monkeypatch.setattr(_files, name, 5000)


def test_a_billion_newlines(file, capsys):
    file.write_bytes(gigabyte_of("\n", head=""))
    assert main(["report", str(file)]) == 1
    assert "line 500001: too many blank lines; the limit is 500,000 lines" in capsys.readouterr().err


@pytest.mark.usefixtures("_low_limits")
class TestRefused:
    @pytest.mark.parametrize(
        ("unit", "encoding", "problem"),
        [
            ("\r\n", "utf-16-le", "too many blank lines"),
            (" \0\t\n", "utf-8", "too many blank lines"),
            (" " * 99_999 + "\n", "utf-8", f"too many blank lines|{EXPANDS}"),
            (" ", "utf-8", "over 8,000,000 characters"),
            ("\0", "utf-8", "over 8,000,000 characters"),
            ("{}\n", "utf-8", 'no "type"'),
            ("{\n", "utf-8", "too many repeated lines"),
            ('{"type":"x"}\n{"type":"y"}\n\n', "utf-8", "too many (blank|repeated) lines"),
            ('{"type":"metric"}\n', "utf-8", "too many repeated lines"),
            (STEP, "utf-8", "too many repeated lines"),
            (START, "utf-8", "over 1,000 processes begin again"),
            ('{"type":"session_start","start_ns":1}\n', "utf-8", "over 1,000 processes begin again"),
            ('{"type":"x","ts":1}' * 52_000 + "\n", "utf-8", "over 50,000 records lack a line of their own"),
        ],
        ids=lambda value: ascii(value[:20]),
    )
    def test_filler_of_any_kind(self, file, unit, encoding, problem):
        file.write_bytes(gigabyte_of(unit, encoding=encoding))
        with pytest.raises(RunFileError, match=problem):
            records_in(file)

    def test_long_records_that_differ(self, file):
        padding = gzip.compress(b"a" * 10**6 + b'"}\n')
        file.write_bytes(b"".join(gzip.compress(b'{"type":"x%d","a":"' % n) + padding for n in range(1000)))
        with pytest.raises(RunFileError, match=EXPANDS):
            records_in(file)

    @pytest.mark.parametrize("nothing", [gzip.compress(b""), b"\0" * 20], ids=["members", "zeros"])
    def test_gzip_data_that_holds_nothing(self, file, nothing, monkeypatch):
        monkeypatch.setattr(_files, "_MOST_EMPTY_GZIP_BYTES", 200_000)
        file.write_bytes(gzip.compress(START.encode()) + nothing * 100_000)
        with pytest.raises(RunFileError, match="of the gzip data holds nothing"):
            records_in(file)

    @pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
    def test_a_pipe_that_never_ends(self, file):
        def pour():
            with contextlib.suppress(BrokenPipeError), file.open("wb", buffering=0) as pipe:
                while True:
                    pipe.write(b"\n" * 4096)

        os.mkfifo(file)
        threading.Thread(target=pour, daemon=True).start()
        with pytest.raises(RunFileError, match="too many blank lines"):
            records_in(file)

    @pytest.mark.parametrize("command", ["diff", "upload", "monitor", "kernels"])
    def test_by_every_command(self, file, command, receiver, capsys, monkeypatch):
        monkeypatch.setenv("MATCHA_BACKEND", "simulated")
        file.write_bytes(gigabyte_of("\n", head=""))
        words = {
            "upload": ["upload", "--otlp", receiver.endpoint],
            "monitor": ["monitor", "--once"],
            "kernels": ["kernels", "summary"],
        }
        assert main([*words.get(command, [command]), str(file)]) == 1
        assert "the limit" in capsys.readouterr().err


@pytest.mark.usefixtures("_low_limits")
class TestRead:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
    def test_the_dullest_real_file(self, file, encoding, monkeypatch):
        """Of a host whose 16 GPUs give no energy, so that only the time differs from line to line."""
        monkeypatch.setattr(_files, "_ANY_EXPANSION_BYTES", 0)
        run = Recording(gpus=range(16))
        for _ in range(1500):
            run.spend(0).energy(lambda _: {"utilization": 0.0, "temperature_c": 30, "throttled": ["idle"]})
        file.write_bytes(gzip.compress(run.text().encode(encoding)))
        assert len(run.text()) > 50 * file.stat().st_size
        assert records_in(file) == 1501

    def test_filler_throughout_a_long_file(self, file):
        file.write_text("".join(f'{{"type":"later","ts":{number}}}\n\n' for number in range(12_000)))
        assert records_in(file) == 12_000

    def test_a_gzip_member_for_each_record(self, file, monkeypatch):
        monkeypatch.setattr(_files, "_MOST_EMPTY_GZIP_BYTES", 200_000)
        lines = Recording().steps(2000, 10).text().encode().splitlines(keepends=True)
        file.write_bytes(b"".join(map(gzip.compress, lines)))
        assert records_in(file) == 2001
