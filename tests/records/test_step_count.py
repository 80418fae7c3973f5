"""`matcha diff` and `matcha upload` find the same steps in a file."""

import json

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.otlp import Receiver
from support.runfiles import Recording, write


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


@pytest.mark.parametrize("job", [ranks_that_echo_each_line, ranks_that_share_a_file, a_rank_that_trails])
def test_ten_steps_are_ten_for_both(file, job, capsys, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(file.parent))
    path = str(write(file, *(processes := job())))
    assert main(["diff", "--json", path, path]) == 0
    assert [run["total_steps"] for run in json.loads(capsys.readouterr().out)["runs"]] == [10, 10]
    with Receiver() as got:
        status = main(["upload", path, "--otlp", got.endpoint])
        got.shutdown()
    assert status == 0
    assert [point.count for point in got.last_points("matcha.train.step.duration")] == [10] * len(processes)
    assert len(got.spans("train.step")) == 10 * len(processes)
