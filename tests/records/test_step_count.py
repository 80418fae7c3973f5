"""`matcha diff`, `report` and `upload` find the same steps in a file."""

import json

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.runfiles import Recording, as_text, write


def ranks_that_echo_each_line():
    run = Recording(usematcha=True).step(0.5, 0.001, number=0)  # the first rank's line 0 only opened a window
    for number in range(1, 11):
        run.step(100, number=number).step(0.5, 0.001, number=number)
    return [run.end()]


def ranks_that_share_a_file():
    return [Recording(at=rank / 100, usematcha=True).steps(10, 10).spend(5).end() for rank in (0, 1)]


def a_rank_that_trails():
    run = Recording(usematcha=True).steps(3, 10).step(0.5, 0.001, number=2).step(10, gap=2, number=4)
    return [run.steps(6, 10).end()]


def two_ranks():
    owner = Recording(gpus=(0, 1))
    ranks = [Recording(at=0.1, gpus=(rank,), owner=owner, rank=rank).steps(10, 10) for rank in (0, 1)]
    return [owner.spend(110, 11).end(), *ranks]


def two_attempts():
    return [Recording().steps(4, 10), Recording(at=100, attempt=1).steps(6, 10).end()]


def one_process():
    return [Recording().steps(10, 10).end()]


@pytest.fixture
def count_steps(receiver, capsys, monkeypatch):
    """Gives the numbers of steps that diff and report find, and the number that upload sends."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")  # so that a repeat would add up

    def count_steps(path, *upload_flags):
        totals = set()
        for command in (["diff", str(path)], ["report"]):
            assert main([command[0], "--json", *command[1:], str(path)]) == 0
            totals |= {run["total_steps"] for run in json.loads(capsys.readouterr().out)["runs"]}
        assert main(["upload", str(path), "--otlp", receiver.endpoint, *upload_flags]) == 0
        uploaded = sum(point.count for points in receiver.series("matcha.train.step.duration") for point in points)
        assert len(receiver.spans("train.step")) == uploaded
        return totals, uploaded

    return count_steps


@pytest.mark.parametrize("copies", [1, 2], ids=["once", "joined to itself"])
@pytest.mark.parametrize(
    ("job", "ranks"),
    [
        (one_process, 1),
        (two_ranks, 2),
        (two_attempts, 1),
        (ranks_that_echo_each_line, 1),
        (ranks_that_share_a_file, 2),
        (a_rank_that_trails, 1),
    ],
)
def test_ten_steps_are_ten_for_each_rank(file, count_steps, job, ranks, copies):
    file.write_text(write(file, *job()).read_text() * copies)
    assert count_steps(file) == ({10}, 10 * ranks)


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_file_beside_its_own_copy(file, count_steps, flags):
    write(file.with_name("copy.jsonl"), *(job := one_process()))
    assert count_steps(write(file, *job).parent, *flags) == ({10}, 10)


def test_a_file_joined_to_an_earlier_copy(file, count_steps):
    run = Recording().steps(4, 10)
    file.write_text(run.text() + run.steps(6, 10).end().text())
    assert count_steps(file) == ({10}, 10)


def test_the_pieces_of_a_rotated_file_are_no_copies(file, receiver):
    """A process repeats its first record when it finds its file gone."""
    start, *steps = Recording().steps(9, 10).records
    for name, first in zip("abc", (6, 0, 3), strict=True):
        file.with_name(f"{name}.jsonl").write_text(as_text([start, *steps[first : first + 3]]))
    assert main(["upload", str(file.parent), "--otlp", receiver.endpoint]) == 0
    assert len(receiver.spans("train.step")) == 9
