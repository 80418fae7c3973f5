"""What the reader accepts, and what it says of the rest."""

import gzip
import json
import os
import threading
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._analysis.summary import summarize_runs
from opentelemetry_instrumentation_matcha._files import MAX_LINE_LENGTH
from opentelemetry_instrumentation_matcha._records.model import Record, RecordError
from opentelemetry_instrumentation_matcha._records.reader import (
    RunFileError,
    find_files,
    find_record,
    read_run_file,
)
from opentelemetry_instrumentation_matcha._records.writer import Writer
from support.runfiles import Recording, as_text, write

FIRST_RELEASE = Path(__file__).parents[1] / "golden/files/v1-090a8da.jsonl"
RUN = Recording(labels={"config": "a"}).steps(3, 10).end()
TEXT = RUN.text()


def read(file, content=None):
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    said = []
    return [json.loads(text) for _, _, text in read_run_file(file, said.append)], said


def summarize(*paths):
    return summarize_runs(paths, pytest.fail)


class TestRecords:
    @pytest.mark.parametrize(
        "content",
        [
            pytest.param(TEXT.rstrip(), id="no final newline"),
            pytest.param(TEXT.replace("\n", "\r\n"), id="CRLF"),
            pytest.param(TEXT.replace("\n", " \n\n\t\n"), id="blank lines"),
            pytest.param("\ufeff" + TEXT.replace("\n", "\n\ufeff"), id="BOMs"),
            pytest.param(TEXT.replace("\n", ""), id="joined by cat"),
            pytest.param(TEXT.replace("\n", "\r\n").encode("utf-16"), id="UTF-16"),
            pytest.param(TEXT + "\0" * 100, id="zeros after a crash"),
            pytest.param(gzip.compress(TEXT.encode()), id="gzip"),
            pytest.param(gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()) + b"\0", id="members"),
        ],
    )
    def test_however_it_was_saved(self, file, content):
        assert read(file, content) == (RUN.records, [])

    def test_line_numbers_count_blank_lines(self, file):
        file.write_text(TEXT.replace("\n", "\n\n"))
        assert [number for number, _, _ in read_run_file(file, pytest.fail)] == [1, 3, 5, 7, 9]

    @pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
    def test_a_gzipped_pipe(self, file):
        os.mkfifo(file)
        threading.Thread(target=file.write_bytes, args=[gzip.compress(TEXT.encode())], daemon=True).start()
        assert [run.total_energy_j for run in summarize(file)] == [30]

    @pytest.mark.parametrize("sequel", ["", "\n", "\n" + TEXT, TEXT], ids=["end", "newline", "fresh line", "glued"])
    def test_a_line_cut_off_at_any_point(self, file, sequel):
        last = as_text([{"type": "step", "ts": "x", "a": [True, None, -1.5e-7], "b": {"type": 'é"\\'}}]).rstrip()
        for length in range(1, len(last)):
            records, said = read(file, TEXT + last[:length] + sequel)
            assert records == RUN.records * (2 if sequel.strip() else 1)
            assert said == [f"{file}, line 6: skipped a record that is cut off"]

    def test_gzip_cut_off_at_any_point(self, file):
        packed = gzip.compress(TEXT.encode())
        for length in range(2, len(packed)):
            records, said = read(file, packed[:length])
            assert records == RUN.records[: len(records)]
            assert len(said) == 1
        assert records == RUN.records

    def test_damaged_gzip(self, file):
        with pytest.raises(RunFileError, match=r"run\.jsonl: the gzip data is damaged"):
            read(file, gzip.compress(TEXT.encode())[:-8] + b"12345678")

    @pytest.mark.parametrize(
        ("line", "problem"),
        [
            ("epoch 1: loss 2.5", "not JSON"),
            ("{'loss': 2.5}", "not JSON"),
            ('50%|## {"type":"step","ts":"x"}', "not JSON"),
            ("[1]", "not a JSON object"),
            ('{"loss": 2.5}', 'no "type"'),
            ('{"type": 3}', 'no "type"'),
            ('{"type":"step","ts":"20', "breaks off"),
            pytest.param("[" * 200_000, "nested too deeply", id="deep"),
            pytest.param("x" * (MAX_LINE_LENGTH + 1), "over 8,000,000 characters", id="long"),
        ],
    )
    def test_anything_else_names_its_line(self, file, line, problem):
        with pytest.raises(RunFileError, match=rf"run\.jsonl, line 2: .*{problem}"):
            read(file, TEXT.replace("\n", f"\n{line}\n", 1))

    @pytest.mark.parametrize(
        "wrong",
        [
            {"energy_j": "12"},
            {"energy_j": -1},
            {"energy_j": True},
            {"energy_j": float("nan")},
            {"energy_j": 10**400},
            {"duration_s": float("inf")},
            {"duration_s": -1},
            {"span_id": 7},
            {"end_ns": 10**400},
            {"step_gap": 1.5},
            {"gpus": [3]},
            {"train_metrics": [1]},
            {"ts": "2027-02-30T08:00:00.000Z"},
        ],
        ids=lambda wrong: str(wrong)[:30],
    )
    def test_a_wrong_value_names_its_field_and_line(self, file, wrong):
        run = Recording(usematcha=True).steps(5, 10)
        run.records[2] |= wrong
        file.write_text(run.text())
        with pytest.raises(RunFileError, match=rf'run\.jsonl, line 3: "{next(iter(wrong))}" must be'):
            summarize(file)

    @pytest.mark.parametrize(
        ("content", "problem"),
        [("\n", "is empty"), ('{"type":"x"}', "holds no run"), (as_text(RUN.records[1:]), "line 1: .*session_start")],
    )
    def test_a_file_without_a_run(self, file, content, problem):
        file.write_text(content)
        with pytest.raises(RunFileError, match=rf"run\.jsonl.*{problem}"):
            summarize(file)

    @pytest.mark.parametrize(
        ("kind", "wrong", "problem"),
        [
            ("energy", {"running_energy_j": -1}, '"running_energy_j" must be a finite number .*, not -1'),
            ("energy", {"duration_s": "1"}, '"duration_s" must be a finite number .*, not "1"'),
            ("energy", {"gpus": [{"idx": 0, "energy_j": -1}]}, '"energy_j" must be a finite number .*, not -1'),
            ("energy", {"gpus": [{"energy_j": 1}]}, '"idx" must be a whole number .*, not missing'),
            ("energy", {"gpus": [{"idx": 0, "throttled": [1]}]}, '"throttled" must be a list of strings'),
            ("step", {"train_metrics": {"loss": "low"}}, '"loss" must be a number, not "low"'),
            ("step", {"ts": None}, '"ts" must be a time .*, not missing'),
        ],
    )
    def test_the_message_says_what_was_expected(self, file, kind, wrong, problem):
        file.write_text(Recording().add(kind, wrong).text())
        with pytest.raises(RunFileError, match=f"line 2: {problem}"):
            summarize(file)

    def test_the_records_before_a_wrong_one_are_handed_over(self, file):
        file.write_text(Recording(usematcha=True).step(10).text() + "Traceback\n")
        entries = read_run_file(file, pytest.fail)
        assert [next(entries)[1].type for _ in range(2)] == ["session_start", "step"]
        with pytest.raises(RunFileError, match="line 3"):
            next(entries)

    def test_a_later_format_still_opens(self, file):
        file.write_text(Recording(format_version=7).add("new", {"energy_j": "?"}).step(10, new=[{}]).end().text())
        assert [run.energy_per_step_j for run in summarize(file)] == [10]

    def test_a_file_of_the_first_release_opens_whole_and_is_written_the_same(self):
        entries = list(read_run_file(FIRST_RELEASE, pytest.fail))
        assert [text for _, _, text in entries] == FIRST_RELEASE.read_text().splitlines(keepends=True)
        for _, record, text in entries:
            writer = Writer(os.devnull, record.run_id, record.process)
            line = writer.encode(record, round(Record(ts=record.ts).time_s * 1000) * 10**6)
            assert json.loads(line, object_pairs_hook=list) == json.loads(text, object_pairs_hook=list)

    def test_a_file_that_pandas_wrote_back(self, file):
        """It gives every record every field, as null where it is absent, and so makes floats of all that it can."""
        records = [json.loads(line, parse_int=float) for line in FIRST_RELEASE.read_text().splitlines()]
        records[0]["driver_version"], records[-1]["shared"] = 550.78, 0.0
        nulls = dict.fromkeys(name for record in records for name in record)
        file.write_text(as_text(nulls | record for record in records))
        original, rewritten = summarize(FIRST_RELEASE)[0], summarize(file)[0]
        assert (rewritten.total_energy_j, rewritten.steps.counts) == (original.total_energy_j, original.steps.counts)

    def test_a_line_of_a_growing_file(self):
        step = TEXT.splitlines()[1]
        assert [find_record(line).step for line in (step, f"50%|## {step} x", step[:40] + step)] == [1, 1, 1]
        assert [find_record(line) for line in (step[:40], "[1]", '{"loss": 1}')] == [None] * 3
        with pytest.raises(RecordError, match='"step" must be a whole number'):
            find_record(step.replace('"step":1', '"step":"1"'))


class TestFinding:
    def test_a_folder(self, tmp_path):
        wanted = ["a.2.jsonl.gz", "a.10.jsonl.gz", "sub/b.jsonl"]
        for name in [*wanted, "a.10.jsonl", "sub/b.jsonl.gz", ".hidden.jsonl", ".cache/c.jsonl", "notes.txt"]:
            write(tmp_path / name, RUN)
        (tmp_path / "just-begun.jsonl").touch()
        assert find_files(tmp_path) == [tmp_path / name for name in wanted]

    def test_a_file_for_each_host(self, file):
        wanted = [write(file.with_name(f"run.{host}.jsonl"), RUN) for host in ("a.example.org", "b")]
        write(file.with_name("run2.jsonl"), RUN)
        assert find_files(file) == wanted

    def test_a_part_that_was_gzipped_after_it_was_listed(self, file):
        file.with_name("run.jsonl.gz").write_bytes(gzip.compress(TEXT.encode()))
        assert read(file) == (RUN.records, [])

    def test_nothing_to_read(self, file):
        with pytest.raises(RunFileError, match=r"run\.jsonl: no such file"):
            find_files(file)
        with pytest.raises(RunFileError, match="no run file"):
            find_files(file.parent)

    def test_no_permission(self, file):
        write(file, RUN).chmod(0)
        if os.access(file, os.R_OK):
            pytest.skip("this user may read anything")
        with pytest.raises(RunFileError, match=r"run\.jsonl: Permission denied"):
            read(file)
