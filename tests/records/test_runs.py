"""From records to runs and their summaries."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opentelemetry_instrumentation_matcha._analysis.summary import Split, summarize_runs
from support.runfiles import Recording, as_text, write


def summarize(*paths):
    return summarize_runs(paths, pytest.fail)


@pytest.fixture
def runs_of(file):
    return lambda *recordings: summarize(write(file, *recordings))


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

    def test_an_id_that_cards_on_several_hosts_have(self, runs_of, usematcha):
        hosts = [Recording(host=host, usematcha=usematcha).steps(4, 600).end() for host in "abcd"]
        for host in hosts:
            host.records[0]["gpus"][0]["uuid"] = "00ff74b5-0000-1000-8000-000000000000"
        (run,) = runs_of(*hosts)
        assert (len(run.gpu_names), run.avg_power_w) == (4, 2400)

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

    @settings(max_examples=30, deadline=None)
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
        records = Recording().steps(3, 10).end().records
        file.write_text("".join(json.dumps({"warmup": None, "rank": 0.0} | record) + "\n" for record in records))
        assert [run.energy_per_step_j for run in summarize(file)] == [10]
