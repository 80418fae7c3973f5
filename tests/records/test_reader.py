import gzip
import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentelemetry_instrumentation_matcha._analysis.summary import Split, summarize_runs
from opentelemetry_instrumentation_matcha._records import lines
from opentelemetry_instrumentation_matcha._records.reader import RunFileError, find_files, read_records
from support.runfiles import Recording, as_text, write

RUN = Recording(labels={"config": "a"}).steps(3, 10).end()
TEXT = RUN.text()


def read(file, content=None):
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    said = []
    return [record for _, record in read_records(file, said.append)], said


def summarize(*paths):
    return summarize_runs(paths, pytest.fail)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.jsonl"


@pytest.fixture
def runs_of(file):
    return lambda *recordings: summarize(write(file, *recordings))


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
        assert [number for number, _ in read_records(file, pytest.fail)] == [1, 3, 5, 7, 9]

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
            pytest.param("x" * (lines.MAX_LINE_LENGTH + 1), "over 8,000,000 characters", id="long"),
        ],
    )
    def test_anything_else_names_its_line(self, file, line, problem):
        with pytest.raises(RunFileError, match=rf"run\.jsonl, line 2: .*{problem}"):
            read(file, TEXT.replace("\n", f"\n{line}\n", 1))

    @pytest.mark.parametrize("position", [1, 150], ids=["early", "among lines that take the shortcut"])
    @pytest.mark.parametrize(
        "wrong",
        [
            {"energy_j": "12"},
            {"energy_j": -1},
            {"energy_j": True},
            {"energy_j": float("nan")},
            {"energy_j": 10**400},
            {"duration_s": float("inf")},
            {"step_gap": 1.5},
            {"gpus": [3]},
            {"train_metrics": [1]},
            {"ts": "2027-02-30T08:00:00.000Z"},
        ],
        ids=lambda wrong: str(wrong)[:30],
    )
    def test_a_wrong_value_names_its_field_and_line(self, file, position, wrong):
        run = Recording(usematcha=True).steps(200, 10)
        run.records[position] |= wrong
        file.write_text(run.text())
        with pytest.raises(RunFileError, match=rf'run\.jsonl, line {position + 1}: "{next(iter(wrong))}" must be'):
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
        "wrong", [{"running_energy_j": -1}, {"duration_s": "1"}, {"gpus": [{"idx": 0, "energy_j": -1}]}]
    )
    def test_a_wrong_running_total_among_many(self, file, wrong):
        run = Recording()
        for _ in range(200):
            run.spend(10).energy()
        run.records[150] |= wrong
        with pytest.raises(RunFileError, match=r"line 151: .* must be"):
            summarize(write(file, run))

    def test_a_later_format_still_opens(self, runs_of):
        (run,) = runs_of(Recording(format_version=7).add("new", {"energy_j": "?"}).step(10, new=[{}]).end())
        assert run.energy_per_step_j == 10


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


@pytest.mark.parametrize("usematcha", [False, True], ids=["ours", "usematcha"])
class TestBothFormats:
    def test_logging_every_ten_steps(self, runs_of, usematcha):
        (run,) = runs_of(Recording(usematcha=usematcha).spend(500).steps(6, 120, gap=10).end(total_steps=6))
        assert (run.steps.total_steps, run.energy_per_step_j, run.total_energy_j) == (60, 12, 1220)

    @pytest.mark.parametrize("finished", [True, False])
    def test_a_reused_id_is_another_run(self, runs_of, usematcha, finished):
        first = Recording(usematcha=usematcha).steps(3, 10, train_metrics={"loss": 1})
        second = Recording(at=3.5, usematcha=usematcha).steps(2, 20, train_metrics={"loss": 5}).end()
        runs = runs_of(first.end() if finished else first, second)
        assert [(run.total_energy_j, run.metric_medians["loss"]) for run in runs] == [(30, 1), (40, 5)]

    def test_interleaved_runs(self, runs_of, usematcha):
        late = Recording("late", at=0.5, usematcha=usematcha).steps(200, 20).end()
        early = Recording("early", usematcha=usematcha).steps(300, 10).end()
        found = [(run.run_id, run.steps.total_steps, run.energy_per_step_j) for run in runs_of(late, early)]
        assert found == [("early", 300, 10), ("late", 200, 20)]

    @pytest.mark.parametrize(("gpus", "counted"), [([(0, 1), (0, 1)], 2), ([(0,), (1,)], 2), ([(0, 1), (1, 2)], 3)])
    def test_each_gpu_counts_once(self, runs_of, usematcha, gpus, counted):
        (run,) = runs_of(*(Recording(gpus=own, usematcha=usematcha).steps(100, 10).end() for own in gpus))
        assert (run.steps.total_steps, len(run.gpu_names), run.peak_power_w) == (100, counted, 700 * counted)
        assert (run.total_energy_j, run.energy_per_step_j) == pytest.approx((1000 * counted, 10 * counted))

    def test_hosts_given_one_by_one_are_one_run_and_a_copy_is_another(self, tmp_path, usematcha):
        hosts = [Recording(host=host, usematcha=usematcha).steps(4, 10).end() for host in "ab"]
        files = [write(tmp_path / folder / f"{i}.jsonl", host) for folder in "xy" for i, host in enumerate(hosts)]
        for paths, count in [(files[:2], 1), (files, 2), (files[:2] * 2, 2), ([*files[:2], tmp_path / "y"], 2)]:
            found = [(run.hostnames, run.total_energy_j, run.energy_per_step_j) for run in summarize(*paths)]
            assert found == [(("a", "b"), 80, 20)] * count


class TestUsematchaFiles:
    @pytest.mark.parametrize("ranks", [2, 4])
    def test_lines_repeated_by_ranks_are_no_steps(self, runs_of, ranks):
        recording = Recording(usematcha=True)
        for number in range(7):
            if number:  # the very first line only opens a window
                recording.step(100, number=number)
            for _ in range(ranks - 1):
                recording.step(0.5, 0.001, number=number)
        (run,) = runs_of(recording.end())
        assert run.steps.total_steps == 6
        assert run.energy_per_step_j == pytest.approx((600 + 7 * (ranks - 1) * 0.5) / 6)

    def test_a_trailing_rank_and_a_new_epoch(self, runs_of):
        recording = Recording(usematcha=True).steps(3, 10).step(0, 0.001, number=2).step(10, gap=2, number=4)
        (run,) = runs_of(recording.step(10, number=1).step(10, number=2).end())
        assert (run.steps.total_steps, run.energy_per_step_j) == (6, 10)

    def test_steps_between_the_counter_s_ticks_are_steps(self, runs_of):
        recording = Recording(gpus=(0, 1), usematcha=True)
        for step in range(100):
            recording.step({0: 30 * (step % 5 == 0), 1: 30 * (step % 5 == 1)}, 0.02)
        (run,) = runs_of(recording.end())
        assert (run.steps.total_steps, run.energy_per_step_j, run.steps.max_gpu_deviation) == (100, 12, None)

    def test_a_counter_reset_leaves_the_total_unknown(self, runs_of):
        (run,) = runs_of(Recording(usematcha=True).steps(3, 10).end(total_energy_j=0.0))
        assert (run.total_energy_j, run.avg_power_w, run.split, run.energy_per_step_j) == (None, None, None, 10)

    def test_no_sensor_is_unknown(self, runs_of):
        (run,) = runs_of(Recording(usematcha=True).steps(3, 0).end())
        assert (run.total_energy_j, run.energy_per_step_j, run.steps.total_steps) == (None, None, 3)

    def test_one_dead_sensor_leaves_a_lower_bound(self, runs_of):
        (run,) = runs_of(Recording(gpus=(0, 1), usematcha=True).spend({0: 50}).end())
        assert (run.total_energy_j, run.total_is_lower_bound) == (50, True)

    def test_a_gpu_listed_twice(self, runs_of):
        (run,) = runs_of(Recording(gpus=(0, 0), usematcha=True).steps(100, 10).end())
        assert (run.total_energy_j, run.energy_per_step_j, run.avg_power_w, run.peak_power_w) == (1000, 10, 10, 700)

    def test_a_killed_run_has_the_sum_of_its_steps(self, runs_of):
        (run,) = runs_of(Recording(usematcha=True).spend(500).steps(3, 10))
        assert (run.total_energy_j, run.total_is_lower_bound, run.avg_power_w, run.split) == (30, True, None, None)

    def test_the_start_up_is_not_guessed(self, runs_of):
        (run,) = runs_of(Recording(usematcha=True).spend(500).steps(3, 10).spend(7).end())
        assert run.split == Split(None, 30, 507)


class TestOurFiles:
    def test_the_warm_up_is_a_step_and_belongs_to_the_start_up(self, runs_of):
        recording = Recording().spend(100).energy().step(60, warmup=True).step(60).energy().steps(2, 30)
        (run,) = runs_of(recording.spend(7).end())
        assert (run.steps.total_steps, run.energy_per_step_j, run.split) == (4, 40, Split(160, 120, 7))

    def test_steps_that_begin_between_two_running_totals(self, runs_of):
        recording = Recording().spend(70).energy().spend(35, 0.5)
        for _ in range(3):
            recording.step(300, 0.5).energy().step(300, 0.5)
        (run,) = runs_of(recording.spend(70).end())
        assert run.split == Split(105, 1800, 70)

    def test_steps_of_unknown_energy_do_not_dilute_the_mean(self, runs_of):
        (run,) = runs_of(Recording().step(10).step(None).step(20).end(incomplete=True))
        assert (run.steps.total_steps, run.energy_per_step_j, run.total_is_lower_bound) == (3, 15, True)

    def test_a_killed_run_has_its_last_running_total(self, runs_of):
        (run,) = runs_of(Recording().spend(100).energy().steps(3, 10).energy().step(10))
        assert (run.total_energy_j, run.finished, run.steps.total_steps) == (130, False, 4)
        assert run.split == Split(100, 30, 0)

    def test_a_launcher_and_its_ranks(self, runs_of):
        owner = Recording(gpus=(0, 1, 2)).spend(50).energy().spend(500, 10).end()
        ranks = [Recording(at=1, gpus=(i,), rank=i, owner=owner).steps(4, j) for i, j in enumerate([100, 100, 120])]
        (run,) = runs_of(owner, *ranks)
        assert (run.total_energy_j, run.finished, run.steps.total_steps, run.energy_per_step_j) == (1650, True, 4, 320)
        assert run.split == Split(150, 1280, 220)
        assert run.steps.max_gpu_deviation == pytest.approx(0.2)

    @given(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=9), min_size=2, max_size=3))
    def test_ranks_that_group_their_steps_differently_or_stop_early(self, tmp_path_factory, groupings):
        ranks = [Recording(gpus=(rank,), rank=rank) for rank in range(len(groupings))]
        for rank, gaps in zip(ranks, groupings, strict=True):
            for gap in [1, *gaps]:
                rank.step(10 * gap, gap, gap=gap)
        (run,) = summarize(write(tmp_path_factory.mktemp("ranks") / "run.jsonl", *ranks))
        assert run.steps.total_steps == 1 + max(map(sum, groupings))
        assert run.energy_per_step_j == pytest.approx(10 * len(ranks))

    def test_scripts_that_run_in_turn_under_one_owner(self, runs_of):
        owner = Recording().spend(200, 20).end()
        (run,) = runs_of(owner, *(Recording(at=at, owner=owner).steps(5, 10) for at in (1, 10)))
        assert (run.steps.total_steps, run.energy_per_step_j) == (10, 10)

    def test_a_restart_continues_the_run(self, runs_of):
        (run,) = runs_of(Recording().steps(3, 10).end(), Recording(at=900, attempt=1).steps(2, 10).end())
        assert (run.total_energy_j, run.steps.total_steps, run.duration_s, run.peak_power_w) == (50, 5, 5, 700)

    def test_a_gpu_that_is_handed_over_adds_up(self, runs_of):
        heir = Recording(rank=1).spend(60, 10).end(gpus=[{"idx": 0, "energy_j": 60, "avg_power_w": 10}])
        (run,) = runs_of(Recording(rank=0).spend(40, 4).end(), heir)
        assert run.total_energy_j == pytest.approx(100)

    def test_launches_on_two_hosts_that_follow_closely(self, runs_of):
        lives = [("a", 0, 10), ("b", 0, 12), ("a", 11, 10), ("b", 13, 8), ("c", 9000, 5)]
        runs = runs_of(*(Recording(host=host, at=at).spend(5, seconds).end() for host, at, seconds in lives))
        assert [run.hostnames for run in runs] == [("a", "b"), ("a", "b"), ("c",)]

    def test_parts_in_any_order_are_one_process(self, tmp_path):
        start, *rest = Recording().steps(11, 10).end().records
        for part, record in enumerate(rest, 1):
            (tmp_path / f"run.{part}.jsonl").write_text(as_text([start | {"part": part}, record]))
        for paths, count in [([tmp_path], 1), (sorted(tmp_path.iterdir()), 1), ([tmp_path, tmp_path], 2)]:
            assert [(run.steps.total_steps, run.finished) for run in summarize(*paths)] == [(11, True)] * count
        (tmp_path / "run.4.jsonl").unlink()
        said = []
        summarize_runs([tmp_path], said.append)
        assert ["part 4 of this process is missing" in message for message in said] == [True]

    def test_spaces_and_nulls_from_other_tools(self, file):
        file.write_text("".join(json.dumps({"warmup": None, "rank": 0.0} | record) + "\n" for record in RUN.records))
        assert [run.energy_per_step_j for run in summarize(file)] == [10]
