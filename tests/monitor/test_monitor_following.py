"""Following run files while they are written."""

import gzip
import os

import pytest

from opentelemetry_instrumentation_matcha._meter.manual_clock import ManualClock
from opentelemetry_instrumentation_matcha._monitor.follower import Follower
from support.runfiles import EPOCH_S, Recording, as_text, write


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def following(path):
    """A function that lets some seconds pass, and gives the run as it then stands."""
    clock = ManualClock()
    clock.unix_shift_ns = EPOCH_S * 10**9 - clock.time_ns()
    follower = Follower(path, clock)

    def look(seconds=2.5):
        clock.sleep(seconds)
        return follower.run

    return look


def figures(run):
    return run.step, run.energy_per_step_j


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_file_is_followed_from_before_it_exists_until_its_run_ends(path):
    look, run = following(path), Recording("first")
    assert (look().state, look().problem) == ("waiting", f"{path}: no such file or folder")
    write(path, run)
    assert look()[:3] == ("running", None, "first")
    append(path, as_text(run.step(90.0, 0.6, gap=3, train_metrics={"loss": 2.5}).records[-1:]))
    assert (*figures(found := look()), found.step_duration_s) == (3, 30, pytest.approx(0.2))
    assert found.train_metrics == {"loss": 2.5}
    assert look(30).state == "silent"
    append(path, as_text(run.end().records[-1:]))
    assert (look().state, *figures(look())) == ("finished", 3, 30)


def test_half_a_line_waits_for_its_other_half(path):
    run = Recording().step(10.0)
    look = following(write(path, run))
    line = as_text(run.step(20.0).records[-1:])
    append(path, line[:90])
    assert figures(look()) == (1, 10)
    append(path, line[90:])
    assert figures(look()) == (2, 20)


def test_a_run_that_carries_on_from_a_killed_ones_half_line_is_found(path):
    path.write_text(Recording("killed").steps(9, 10.0).text()[:-40] + Recording("next", at=20).text())
    assert following(path)()[2:5:2] == ("next", None)


@pytest.mark.parametrize("steps", [1, 40])
def test_a_file_that_is_replaced_is_read_anew(path, steps):
    look = following(write(path, Recording("old", at=100).steps(20, 10.0)))
    assert figures(look()) == (20, 10)
    write(path, Recording("new").steps(steps, 7.0))
    assert figures(look()) == (steps, 7)


def test_a_folder_is_followed_through_rotation(tmp_path):
    run = Recording().steps(3, 10.0)
    part = write(tmp_path / "run.node01.ab.1.jsonl", run)
    look = following(tmp_path)
    assert figures(look()) == (3, 10)
    part.with_suffix(".jsonl.gz").write_bytes(gzip.compress(run.step(11.0).text().encode()))
    part.unlink()
    assert figures(look()) == (4, 11)
    (tmp_path / "run.node01.ab.2.jsonl").write_text(as_text([run.records[0], run.step(12.0).records[-1]]))
    assert (*figures(look()), look().problem) == (5, 12, None)


def test_only_the_ends_of_a_huge_file_are_read(path):
    run = Recording().step(10.0)
    write(path, run)
    os.truncate(path, 2**40)  # a hole, which takes no space
    append(path, "\n" + as_text(run.step(20.0, number=10**9).records[-1:]))
    assert figures(following(path)()) == (10**9, 20)


def test_skipping_the_middle_of_a_file_cuts_no_record(path):
    found = following(write(path, Recording().steps(3000, 10.0)))()
    assert path.stat().st_size > 2**20
    assert (*figures(found), found.problem) == (3000, 10, None)


def test_ranks_add_up_over_the_latest_step_that_all_have_written(path):
    owner = Recording(gpus=(0, 1))
    ahead = Recording(owner=owner, rank=0, gpus=(0,)).step(10.0).step(20.0).step(500.0)
    behind = Recording(owner=owner, rank=1, gpus=(1,)).step(6.0, 2, gap=2)
    found = following(write(path, owner, ahead, behind))()
    assert (*figures(found), found.step_gpus) == (3, 23, 2)


def test_a_process_that_stopped_stepping_is_left_out(path):
    stopped, going = Recording(gpus=(0,)).step(99.0), Recording(gpus=(1,)).steps(30, 10.0)
    found = following(write(path, stopped, going))()
    assert (*figures(found), found.step_gpus) == (30, 10, 1)


@pytest.mark.parametrize(("hosts", "joules"), [(("a", "a"), 10), (("a", "b"), 20)])
def test_each_gpu_counts_once(path, hosts, joules):
    for rank, host in enumerate(hosts):
        write(path.with_name(f"run.{host}{rank}.jsonl"), Recording(host=host, rank=rank).step(10.0))
    assert figures(following(path)()) == (1, joules)


@pytest.mark.parametrize(("gpus", "joules"), [((0, 1), 20), ((0, 0), None)])
def test_ranks_whose_first_records_were_skipped_add_up_only_if_their_gpus_differ(path, gpus, joules):
    path.write_text(as_text(Recording(gpus=(gpu,)).step(10.0).records[-1] for gpu in gpus))
    assert figures(following(path)()) == (1, joules)


@pytest.mark.parametrize("fields", [{"warmup": True}, {"incomplete": True}, {"gpus": [{"idx": 0}]}])
def test_a_step_with_no_sound_energy_shows_none(path, fields):
    assert figures(following(write(path, Recording().step(10.0).step(20.0, **fields)))()) == (2, None)


def test_a_step_that_ends_before_it_starts_has_no_duration(path):
    found = following(write(path, Recording().step(10.0, duration_s=-60.0)))()
    assert (found.state, found.step, found.step_duration_s) == ("running", 1, None)


@pytest.mark.parametrize("usematcha", [False, True])
def test_an_earlier_run_under_the_same_id_is_left_behind(path, usematcha):
    earlier = Recording(gpus=(0, 1), usematcha=usematcha).steps(5, 10.0).end()
    later = Recording(at=6, usematcha=usematcha)
    look = following(write(path, earlier, later))
    assert (look().state, look().step) == ("running", None)
    append(path, as_text(later.step(7.0).records[-1:]))
    assert figures(look()) == (1, 7)


def test_a_line_that_usematcha_saw_from_two_ranks_is_one_step(path):
    run = Recording(usematcha=True)
    for number in (1, 2, 3):
        run.step(90.0, 0.9, number=number).step(10.0, 0.1, number=number)
    found = following(write(path, run))()
    assert (*figures(found), found.step_duration_s) == (3, 100, pytest.approx(1))


def test_simulated_gpus_of_two_hosts_count_apart_although_their_uuids_are_alike(path):
    hosts = [Recording(host=host, backend="simulated").step(10.0) for host in "ab"]
    hosts[1].records[0]["gpus"] = hosts[0].records[0]["gpus"]
    assert figures(following(write(path, *hosts))()) == (1, 20)


def test_of_two_runs_side_by_side_the_later_one_is_shown(tmp_path):
    write(tmp_path / "a.jsonl", Recording("later", at=2).steps(2, 10.0))
    write(tmp_path / "b.jsonl", Recording("earlier").steps(9, 10.0))
    assert following(tmp_path)().run_id == "later"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.strip().encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: f'{text}[1]\n{{"type":"step"}}\n{"[" * 10**5}\n\x1a'.encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(path, save):
    path.write_bytes(save(Recording().steps(3, 10.0).text()))
    assert figures(following(path)()) == (3, 10)


def test_what_cannot_be_followed_is_named(path, tmp_path):
    path.write_text("step 1 loss 2.5\n")
    assert following(path)().problem == f"{path}: not a run file"
    write(path, Recording().step(10.0).step(20.0, step="2"))
    assert (following(path)().step, following(path)().problem[:31]) == (1, 'skipped a record: "step" must b')
    path.write_text(Recording().text() + "Traceback\n")
    assert following(path)().problem == "skipped a line that is not a record"
    path.write_bytes(gzip.compress(b"x" * 9_000_000, 1))
    assert following(path)().problem == f"{path}, line 1: over 8,000,000 characters long"
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "only a regular file" in following(pipe)().problem


def test_work_adds_up_over_ranks_and_a_shared_gpu_counts_once(path):
    ranks = [Recording(rank=rank, world_size=3, gpus=(gpu,)) for rank, gpu in enumerate([0, 0, 1])]
    ranks[0].steps(2, 30.0, 0.5, tokens=1000, samples=4, token_kind="non_padding")
    ranks[1].step(60.0, 1.0, gap=2, tokens=4000, samples=8, token_kind="non_padding")
    ranks[2].steps(2, 10.0, 0.5, tokens=0, samples=0, token_kind="non_padding")
    run = following(write(path, *ranks))()
    assert (run.energy_per_token_j, run.tokens_per_s, run.token_kind) == (40 / 3000, 6000, "non_padding")
    assert (run.energy_per_sample_j, run.samples_per_s) == (5, 16)


@pytest.mark.parametrize(("world_size", "fields"), [(2, {}), (3, {"tokens": 5}), (2, {"tokens": 5, "warmup": True})])
def test_there_is_no_figure_per_token_unless_every_rank_counted_a_measured_step(path, world_size, fields):
    first = Recording(rank=0, world_size=world_size).step(30.0, tokens=5)
    second = Recording(rank=1, world_size=world_size, gpus=(1,)).step(30.0, **fields)
    run = following(write(path, first, second))()
    assert (run.step, run.energy_per_token_j, run.tokens_per_s) == (1, None, None)
