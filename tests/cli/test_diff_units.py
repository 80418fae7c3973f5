"""Energy per token and per sample in `matcha diff` and `matcha report`, and the choice of the verdict's unit."""

import random
import re

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.runfiles import Recording

REAL, PADDED = {"token_kind": "non_padding"}, {"token_kind": "with_padding"}


def training(joules, steps=60, seconds=1.0, start=None, **counts):
    """Its warm-up would show in any figure that it got into."""
    run = Recording(**start or {}).spend(100).energy().step(900, 5.0, warmup=True, **counts)
    return run.steps(steps, joules, seconds, **counts).end()


def varying(batch_size, steps, seed):
    """Sentences of random length, at 0.01 J a token and 10 J a step."""
    run, lengths = Recording(), random.Random(seed)
    for _ in range(steps):
        tokens = sum(lengths.randint(5, 200) for _ in range(batch_size))
        run.step(10 + tokens / 100, tokens=tokens, **REAL)
    return run.end()


def ranks(*counts, gpus=None, world_size=None):
    starts = [
        {"rank": rank, "world_size": world_size or len(counts), "gpus": (gpus[rank] if gpus else rank,)}
        for rank in range(len(counts))
    ]
    return [training(50, start=start, **own) for start, own in zip(starts, counts, strict=True)]


def work(run):
    return [run[name] for name in ("energy_per_token_j", "tokens_per_s", "energy_per_sample_j", "samples_per_s")]


def test_a_larger_batch_that_halves_the_energy_per_token_passes_the_gate(diff, files):
    paths = files(training(50, tokens=1000, samples=4, **REAL), training(100, 60, 2.5, tokens=4000, samples=16, **REAL))
    result = diff("--fail-above", "5%", *paths)
    assert (result.status, result.err) == (0, "")
    assert result.rows["energy/token"] == ["0.0500 J", "0.0250 J", "-0.0250 J", "-50.0%"]
    assert result.rows["tokens/s"] == ["1000", "1600", "+600", "+60.0%"]
    assert result.rows["tokens counted"] == ["without padding"] * 2
    assert "change per token: -50.0%, which stands out" in result.out
    assert "their steps differ (4 and 16 samples), so they are compared per token" in result.out
    _, run = diff("--json", *paths).runs
    assert work(run) == [0.025, 1600, 6.25, 6.4]
    assert (run["total_tokens"], run["total_train_samples"], run["token_kind"]) == (244_000, 976, "non_padding")
    assert run["change"]["verdict"] == {"unit": "token", "energy_pct": -50, "noise_pct": 0.1, "stands_out": True}
    assert (run["change"]["energy_per_step_pct"], run["change"]["energy_per_sample_pct"]) == (100, -50)


@pytest.mark.parametrize(
    ("per", "failure"),
    [
        ("step", "its energy per step is +100.0%"),
        ("tokens", None),
        ("sample", "its energy per sample is +25.0%"),
        ("run", "its total energy is +75.0%"),
    ],
)
def test_per_chooses_what_the_verdict_and_the_gate_compare(diff, files, per, failure):
    paths = files(training(50, tokens=10, samples=5), training(100, tokens=40, samples=8))
    result = diff("--per", per, "--fail-above", "5", *paths)
    assert result.status == bool(failure)
    assert failure in result.err if failure else not result.err
    assert f"change per {per.removesuffix('s')}: " in result.out


@pytest.mark.parametrize(
    ("first", "second", "unit"),
    [
        ({"tokens": 100, "samples": 4}, {"tokens": 100, "samples": 4}, "step"),
        ({"tokens": 100, "samples": 4}, {"tokens": 400, "samples": 4}, "token"),
        ({"tokens": 100, "samples": 4}, {"samples": 8}, "sample"),
        ({"tokens": 100}, {}, "step"),
        ({"tokens": 100, "samples": 4, **REAL}, {"tokens": 400, "samples": 4, **PADDED}, "step"),
        ({"tokens": 100, "samples": 4, **REAL}, {"tokens": 400, "samples": 8, **PADDED}, "sample"),
    ],
)
def test_the_unit_is_a_step_unless_the_steps_hold_different_work(diff, files, first, second, unit):
    _, run = diff("--json", *files(training(50, **first), training(50, **second))).runs
    assert run["change"]["verdict"]["unit"] == unit


@pytest.mark.parametrize(
    ("first", "second", "unit"),
    [
        ([4, 4, 4, 4, 2] * 2, [8, 8, 2] * 3, "sample"),
        ([8, 8, 2] * 4, [16, 2] * 5, "sample"),
        ([8, 8, 2] * 3, [8, 2, 8, 8, 2], "step"),
    ],
)
def test_short_last_batches_do_not_hide_a_short_runs_batch_size(diff, files, first, second, unit):
    runs = Recording(), Recording()
    for run, sizes in zip(runs, (first, second), strict=True):
        for size in sizes:
            run.step(10 + size, samples=size)
    _, run = diff("--json", *files(*(run.end() for run in runs))).runs
    assert run["change"]["verdict"]["unit"] == unit


@pytest.mark.parametrize("steps", [12, 200])
@pytest.mark.parametrize(("batch_size", "unit"), [(8, "step"), (12, "token")])
def test_sentences_of_varying_length_are_no_difference_in_work(diff, files, steps, batch_size, unit):
    for seed in range(4):
        _, run = diff("--json", *files(varying(8, steps, seed), varying(batch_size, steps, seed + 100))).runs
        assert run["change"]["verdict"]["unit"] == unit


@pytest.mark.parametrize("per", ["token", "run"])
def test_the_same_job_twice_is_within_the_noise_in_any_unit(diff, files, per):
    assert "which is within" in diff("--per", per, *files(varying(8, 200, 1), varying(8, 200, 2))).out


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (lambda: ranks({"tokens": 100}, {"tokens": 300}), [0.25, 400, None, None]),
        (lambda: ranks({"tokens": 100}, {"tokens": 0}), [1, 100, None, None]),
        (lambda: ranks({"tokens": 100}, {"tokens": 300}, gpus=[0, 0]), [0.125, 400, None, None]),
        (lambda: ranks({"tokens": 100, "samples": 2}, {"samples": 2}), [None, None, 25, 4]),
        (lambda: ranks({"tokens": 100}, {"tokens": 100}, world_size=3), [None] * 4),
        (lambda: [training(50, start={"rank": 0}, tokens=9), Recording(rank=1, gpus=(1,)).spend(9).end()], [None] * 4),
        (
            lambda: Recording().steps(3, 10, tokens=100).steps(3, 70, 9.0).step(20, tokens=0).end(),
            [0.166667, 75, None, None],
        ),
        (lambda: Recording().steps(3, 10, tokens=100).step(None, 3.0, tokens=900).end(), [0.1, 200, None, None]),
        (lambda: Recording().step(9, tokens=9).step(None, tokens=3).step(9, tokens=9).end(), [1, 7, None, None]),
        (lambda: Recording().step(10, tokens=-5).step(10, tokens=10**400).end(), [None] * 4),
    ],
)
def test_all_ranks_energy_is_divided_by_all_ranks_counts(diff, files, job, expected):
    _, run = diff("--json", *files(training(50), job())).runs
    assert work(run) == expected


def test_ranks_whose_fast_steps_share_records_differently_add_up(diff, files):
    first = Recording(rank=0).steps(6, 10, tokens=100).end()
    second = Recording(rank=1, gpus=(1,)).steps(2, 30, 3.0, gap=3, tokens=900).end()
    assert work(diff("--json", *files(training(50), [first, second])).runs[1])[:2] == [0.05, 400]


def test_another_number_of_ranks_is_compared_per_token_or_else_warned_of(diff, files):
    result = diff(*files(ranks({"tokens": 200}), ranks({"tokens": 100}, {"tokens": 100})))
    assert "change per token: +100.0%" in result.out
    assert "may not hold the same work (1 and 2 ranks)" in diff(*files(ranks({}), ranks({}, {}))).out


def test_padded_tokens_are_never_compared_with_real_ones(diff, files):
    paths = files(training(50, tokens=100, **REAL), training(50, tokens=400, **PADDED))
    result = diff(*paths)
    assert result.rows["energy/token"] == ["0.500 J", "0.125 J"]
    assert "tokens with padding cannot be compared" in result.out
    assert diff("--json", *paths).runs[1]["change"]["energy_per_token_pct"] is None
    result = diff("--per", "token", *paths)
    assert (result.status, result.out) == (1, "")
    assert "a counted them without padding and b counted them with padding" in result.err
    assert "counted padding differently" in diff(*files(training(50, tokens=1), training(50, tokens=4, **REAL))).out


@pytest.mark.parametrize(
    ("per", "job", "message"),
    [
        ("token", lambda: training(1, samples=4), "b has no count of tokens; .*tokens=.*--per step or sample or run"),
        ("sample", lambda: ranks({"samples": 4}, {}), "b has no count of samples for some ranks"),
        ("sample", lambda: ranks({"samples": 4}, world_size=2), "b lacks the records of some ranks"),
        ("step", lambda: Recording().spend(5).end(), "b has no steps; record it with matcha wrap.*--per run"),
        ("step", lambda: training(1, steps=0), "b has no measured step after its warm-up"),
        ("run", lambda: Recording().step(None).end(), "b has no measured energy"),
    ],
)
def test_a_unit_that_a_run_lacks_is_an_error_with_its_remedy(diff, files, per, job, message):
    result = diff("--per", per, "--fail-above", "1000", *files(training(50, tokens=9, samples=4), job()))
    assert (result.status, result.out) == (1, "")
    assert re.search(f"cannot compare per {per}: {message}", result.err)


def test_a_sweep_is_compared_in_one_unit(diff, files):
    paths = files(training(50, tokens=100), training(60, tokens=100), training(80, 60, 4.0, tokens=200))
    result = diff("--fail-above", "5", *paths)
    assert result.rows["energy/token (J)"] == ["0.500", "0.600", "0.400*"]
    assert "change per token, against the first run:" in result.out
    assert result.rows["change"] == ["—", "+20.0%", "-20.0%"]
    assert (result.status, result.err.count("\n"), result.err[:15]) == (1, 1, "matcha: b fails")


def test_a_report_has_the_same_figures_and_unit(files, capsys):
    paths = files(training(50, tokens=1000, samples=4, **REAL), training(100, tokens=4000, samples=16, **REAL))
    assert main(["report", *map(str, paths)]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "Per token 0.0250 J 4,000 tokens/s, without padding Per sample 6.25 J 16.0 samples/s" in text
    assert "0.0250 J 4,000 -50.0%" in text
    assert "The change is per token" in text


def test_a_short_runs_loss_is_drawn_against_all_of_its_energy(files, capsys):
    run = Recording().step(10, 0.05, warmup=True, train_metrics={"loss": 4})
    run.steps(24, 10, 0.05, train_metrics={"loss": 1})
    assert main(["report", *map(str, files(run.end()))]) == 0
    assert "loss: 4.000 at 10.0 J, then 1.000 at 250 J." in capsys.readouterr().out
