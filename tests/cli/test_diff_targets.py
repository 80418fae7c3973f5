"""`matcha diff --to-reach`: the energy and time until a logged value first met a target."""

import math

import pytest

from support.runfiles import Recording


def learning(values, joules=10, name="loss", run=None, end=True):
    """A start-up of 100 J in 2 s, and then a step of a second for each value."""
    run = (run or Recording()).spend(100, 2.0).energy()
    for value in values:
        run.step(joules, train_metrics={name: value})
        if not run.usematcha:
            run.energy()
    return run.spend(500).end() if end else run


def reach(diff, paths, target="loss<=2"):
    found = diff("--json", "--to-reach", target, *paths).runs[1]["to_reach"]
    return [found[name] for name in ("reached", "energy_j", "duration_s", "step", "value")]


def test_a_run_with_dearer_steps_can_get_there_for_less(diff, files):
    paths = files(learning([5, 4, 3, 2.5, 2.2, 2.1, 2.0, 1]), learning([3, 1.9, 2.5, 1], joules=18))
    result = diff("--to-reach", "loss<=2.0", "--fail-above", "0", *paths)
    assert (result.status, result.err) == (0, "")
    assert result.rows["energy"] == ["170 J", "136 J", "-34 J", "-20.0%"]
    assert result.rows["at step"] == ["7", "2"]
    assert "change to reach loss<=2: -20.0% in energy, -55.6% in time" in result.out
    assert diff("--json", "--to-reach", "loss<=2", *paths).runs[1]["change"]["energy_to_reach_pct"] == -20
    result = diff("--to-reach", "loss<=2", "--fail-above", "5", *reversed(paths))
    assert (result.status, "a fails: its energy to reach loss<=2 is +25.0%" in result.err) == (1, True)
    assert "energy per step" in diff("--to-reach", "loss<=2", "--per", "step", "--fail-above", "5", *paths).err


@pytest.mark.parametrize(
    ("name", "target", "step"),
    [
        ("loss", " loss ≤ 2 ", 2),
        ("loss", "LOSS<2e0", 3),
        ("loss", "loss>3", 4),
        ("loss", "loss≥3", 1),
        ("loss", "loss < -0.5", 5),
        ("train_loss", "Train/Loss<=2", 2),
        ("Eval Loss", "eval_loss<=2", 2),
        ("损失", "损失<=2", 2),
        ("p<1", "p<1<=2", 2),
    ],
)
def test_a_target_is_read_as_people_type_it(diff, files, name, target, step):
    assert reach(diff, files(learning([]), learning([3, 2, 1, 4, -1], name=name)), target)[3] == step


def test_of_two_names_that_read_alike_the_one_that_was_typed_counts(diff, files):
    run = Recording().step(1, train_metrics={"a_b": 1, "A/B": 9}).step(1, train_metrics={"a_b": 1, "A/B": 1}).end()
    paths = files(learning([]), run)
    assert [reach(diff, paths, target)[3] for target in ("a_b<2", "A/B<2")] == [1, 2]


@pytest.mark.parametrize(
    "target", ["loss", "loss=2", "loss==2", "<=2", " <2", "loss<=", "loss<nan", "loss=<2", "a<2,5"]
)
def test_anything_else_is_refused(diff, capsys, target):
    with pytest.raises(SystemExit):
        diff("--to-reach", target, "a", "b")
    assert "is not a target such as 'loss<=2.0'" in capsys.readouterr().err


def test_an_unknown_name_lists_those_that_exist(diff, files):
    result = diff("--to-reach", "los<2", *files(learning([1]), learning([1], name="accuracy")))
    assert (result.status, result.out) == (1, "")
    assert "no run logged a number named 'los'; they logged accuracy and loss" in result.err


def test_a_run_that_never_got_there_is_named_with_its_best_and_fails_the_gate(diff, files):
    paths = files(learning([2]), learning([3, 2.25, math.nan, -math.inf, 4]), learning([1], name="accuracy"))
    result = diff("--to-reach", "loss<=2", *paths)
    assert (result.status, result.rows["at step"]) == (0, ["1", "never", "never"])
    assert "b never reached loss<=2: its best was 2.25, at step 2" in result.out
    assert "c never reached loss<=2: it logged no number by that name" in result.out
    assert reach(diff, paths) == [False, None, None, 2, 2.25]
    result = diff("--to-reach", "loss<=2", "--fail-above", "1000", *paths)
    assert (result.status, result.err.count("fails: it never reached")) == (1, 2)


@pytest.mark.parametrize(("joules", "status"), [(10, 0), (900, 1)])
def test_a_baseline_that_never_got_there_is_beaten_only_with_less_than_it_used(diff, files, joules, status):
    result = diff("--to-reach", "loss<=2", "--fail-above", "5", *files(learning([3]), learning([1], joules)))
    assert (result.status, "the baseline never reached" in result.err) == (status, bool(status))


def test_a_value_outside_steps_counts_from_when_it_was_logged(diff, files):
    run = learning([1, 1], end=False).spend(40).energy().add("metric", {"name": "eval_loss", "value": 1.5, "step": 2})
    assert reach(diff, files(learning([]), run.spend(99).end()), "eval_loss<2") == [True, 160, 5, 2, 1.5]


@pytest.mark.parametrize(("others", "step"), [([9, 4, 2.5, 2], 3), ([9, math.nan, math.nan, 2], 4), ([], 2)])
def test_ranks_values_are_averaged_and_their_energy_added(diff, files, others, step):
    first = learning([3, 2, 1, 1], run=Recording(rank=0))
    second = learning(others or [0] * 4, name="loss" if others else "other", run=Recording(rank=1, gpus=(1,)))
    assert reach(diff, files(learning([]), [first, second]))[:4] == [True, 200 + 20 * step, 2 + step, step]


@pytest.mark.parametrize("is_killed", [False, True])
def test_work_that_a_restart_lost_counts_and_the_wait_does_not(diff, files, is_killed):
    first = learning([5, 4, 3], end=False)
    first = first if is_killed else first.end(ended_by="SIGTERM")
    paths = files(learning([2], 500), [first, learning([4, 3, 2], run=Recording(at=5000, host="node02", attempt=1))])
    assert reach(diff, paths)[:3] == [True, 260, 10]
    assert ("only a lower bound" in diff("--to-reach", "loss<=2", "--fail-above", "5", *paths).err) == is_killed


def test_a_run_that_was_killed_after_it_got_there_has_exact_figures(diff, files):
    paths = files(learning([2]), learning([2, 1], end=False))
    assert diff("--to-reach", "loss<=2", "--fail-above", "0", *paths).status == 0


def test_usematcha_s_energy_outside_steps_is_shared_out_by_time(diff, files):
    run = Recording(usematcha=True).spend(60, 3.0)
    for step, (loss, echo) in enumerate([(4, 4), (1, 4), (1, 2), (1, 1)], 1):
        run.step(200, number=step, train_metrics={"train_loss": loss})
        run.step(0.0, 0.001, number=step, train_metrics={"train_loss": echo})
    found = reach(diff, files(learning([]), run.spend(20).end()), "train_loss<=2")
    assert found == pytest.approx([True, 660, 6, 3, 1.5], rel=0.001)
