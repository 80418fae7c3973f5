"""From reported lines to step windows and estimates, on the manual clock."""

import contextlib
import json
import math
import re
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha import MatchaInstrumentor
from opentelemetry_instrumentation_matcha._wrapper.logs.parser import LogParser
from opentelemetry_instrumentation_matcha._wrapper.own_steps import OwnSteps
from opentelemetry_instrumentation_matcha._wrapper.step_lines import JobLog
from support.nvml import GPU_IS_LOST

IDLE_W = 70
LABELLED = Path(__file__).parents[3] / "shared" / "data" / "loglines-more.json"


@contextlib.contextmanager
def wrapped(bench):
    """Gives a function that prints a job's text after some work, and returns what the user then sees."""
    with bench.running():
        run = MatchaInstrumentor()._runtime.run
        lines = JobLog(LogParser(), run, OwnSteps(run.process), series=None).new_listener()

        def log(seconds, text, watts=None):
            bench.work(seconds, watts)
            return lines.annotate(text.encode(), bench.clock.now()).decode()

        bench.work(1, 400)
        yield log


def counted(bench):
    return [(s.attributes["matcha.step"], s.attributes["matcha.step_count"]) for s in bench.spans("train.step")]


def estimate(line):
    return float(re.search(r"energy:([\d.]+)J/step", line)[1])


@pytest.mark.parametrize("board", ["buffered", "lossy", "no-counter"])
def test_steps_shorter_than_a_counter_tick_get_their_energy(make_bench, board):
    bench = make_bench(board)
    with wrapped(bench) as log:
        shown = [log(0.0201, f"step {n} loss 2.5\n") for n in range(1, 501)]
    assert counted(bench) == [(n, 1) for n in range(2, 501)]
    assert bench.mean_error(bench.spans("train.step")) < 0.02
    assert [estimate(line) for line in shown[1:]] == pytest.approx([8.04] * 499, rel=0.05)


def test_steps_beyond_the_span_rate_share_windows_and_are_all_counted(bench):
    with wrapped(bench) as log:
        for n in range(3001):
            log(0.007, f"step {n} loss 2.5\n")
        bench.provider.force_flush()
        assert bench.points("matcha.train.step.energy")[0].count == 3000
    assert sum(count for _, count in counted(bench)) == 3000
    assert len(counted(bench)) <= 50 * 22 + 1


def test_a_window_longer_than_the_timeline_is_estimated_and_settled(bench):
    with wrapped(bench) as log:
        log(1, "step 0 loss 2.5\n")
        bench.work(100, 600)
        line = log(100, "step 1000 loss 2.5\n", 200)
    assert estimate(line) == pytest.approx(80, rel=0.01)
    assert int(re.search(r"peak_power:(\d+)W", line)[1]) == pytest.approx(600, rel=0.05)
    assert bench.spans("train.step")[0].attributes["matcha.energy_per_step_j"] == pytest.approx(80, rel=0.01)


def test_a_burst_ends_one_window_and_the_first_is_a_warm_up(bench):
    with wrapped(bench) as log:
        for first, last, seconds in [(1, 40, 4), (41, 80, 4), (81, 90, 1)]:
            shown = log(seconds, "".join(f"step {n} loss 2.5\n" for n in range(first, last + 1)))
            assert ("energy" in shown) == (first > 1)
    assert [estimate(line) for line in shown.splitlines()] == pytest.approx([40] * 10, rel=0.03)
    assert counted(bench) == [(40, 40), (80, 40), (90, 10)]
    warmup, *steps = (span.attributes for span in bench.spans("train.step"))
    assert warmup["matcha.warmup"]
    assert [step["matcha.energy_per_step_j"] for step in steps] == pytest.approx([40, 40], rel=0.02)


def test_a_suffix_goes_before_the_lines_ending_however_that_arrives(bench):
    with wrapped(bench) as log:
        log(1, "step 1 loss 2.5\n")
        assert re.fullmatch(r"step 2 loss 2.5 energy:\S+ \S+ \S+W\r\n", log(1, "step 2 loss 2.5\r\n"))
        assert log(1, "step 3 loss 2.5") == "step 3 loss 2.5"
        assert estimate(log(0.5, "\n")) == pytest.approx(400, rel=0.03)
        assert log(1, "step 4 loss 2.5\r") == "step 4 loss 2.5\r"


def test_other_ranks_lines_add_no_step_and_the_first_value_stands(bench):
    with wrapped(bench) as log:
        for n in range(1, 5):
            log(0.5, f"step {n} loss 1.0\n")
            log(0.02, f"step {n} loss 2.0 grad_norm 3.0\n")
    assert counted(bench) == [(2, 1), (3, 1), (4, 1)]
    last = bench.spans("train.step")[-1].attributes
    assert (last["matcha.train.metric.loss"], last["matcha.train.metric.grad_norm"]) == (1.0, 3.0)


def bar(count, total, label="", rate=2.5):
    return f"{label}{100 * count // total:3}%|██  | {count}/{total} [00:04<00:09,  {rate:.2f}it/s]"


def whole_bar(total, **options):
    return [bar(count, total, **options) for count in range(0, total + 1, total // 4)]


LINES = [f"step {n} loss 2.5" for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("lines", "last_steps"),
    [
        pytest.param(whole_bar(800) + LINES, [2, 3], id="data, then lines"),
        pytest.param(whole_bar(800) * 2 + whole_bar(40) + LINES, [2, 3], id="several passes over data"),
        pytest.param([*whole_bar(800)[:2], bar(201, 800), *LINES], [3], id="a bar that is cut short"),
        pytest.param([*whole_bar(8), "step 8 loss 2.5", "step 16 loss 2.5"], [16], id="equal by chance"),
        pytest.param(whole_bar(800) + whole_bar(8, label="Training: "), [4, 6, 8], id="data, then a labelled bar"),
        pytest.param(whole_bar(8) + whole_bar(8, label="Training: "), [4, 6, 8], id="a pass over the same batches"),
        pytest.param([*whole_bar(8)[:3], *whole_bar(8, label="Training: ")[3:]], [4, 6, 8], id="a label that is late"),
        pytest.param(whole_bar(800, rate=90) + whole_bar(8), [4, 6, 8], id="data, then a bare bar"),
        pytest.param(whole_bar(800, rate=250) + whole_bar(8, rate=150), [4, 6, 8], id="data, then fast training"),
        pytest.param(whole_bar(800, rate=250), [], id="only data"),
        pytest.param([*whole_bar(800, rate=9000), "{'loss': 2.5}"], [], id="data, then a trainer with no bar"),
        pytest.param(whole_bar(8), [4, 6, 8], id="only training"),
        pytest.param([*whole_bar(8), "step 8 loss 2.5"], [4, 6, 8], id="training and its summary"),
        pytest.param([*whole_bar(8, rate=250), "{'train_loss': 2.5}"], [4, 6, 8], id="fast, with a loss"),
        pytest.param(whole_bar(8, rate=250) * 2, [4, 6, 8, 2, 4, 6, 8], id="fast, with epochs"),
    ],
)
def test_a_bare_bar_counts_only_if_it_turns_out_to_train(bench, lines, last_steps):
    with wrapped(bench) as log:
        for line in lines:
            log(3, f"{line}\n", IDLE_W)
    assert [last for last, _ in counted(bench)] == last_steps


@pytest.mark.parametrize(
    "before", [[], whole_bar(800, rate=90), whole_bar(800, rate=900)], ids=["none", "slow", "fast"]
)
@pytest.mark.parametrize(("step_s", "steps"), [(0.2, 40), (3, 5), (10, 3)])
def test_a_bare_bar_counts_within_seconds_while_the_gpu_works(bench, before, step_s, steps):
    with wrapped(bench) as log:
        for line in before:
            log(3, f"{line}\n", IDLE_W)
        for count in range(1, steps + 1):
            log(step_s, f"{bar(count, 999)}\n", 400)
            assert len(counted(bench)) >= count - 1 - math.ceil(5 / step_s)
    assert counted(bench) == [(count, 1) for count in range(2, steps + 1)]


def test_work_before_and_after_a_bar_over_data_does_not_make_it_training(bench):
    with wrapped(bench) as log:
        for line in whole_bar(800):
            log(1.5, f"{line}\n", IDLE_W)
        for line in LINES:
            log(30, f"{line}\n", 400)
    assert counted(bench) == [(2, 1), (3, 1)]


@pytest.mark.parametrize(("beside", "seconds"), [("{'loss': 2.5}", 10), ("step 2 loss 2.5", 10), ("hello", 320)])
def test_on_idle_gpus_a_bare_bars_steps_wait_for_a_loss_or_five_minutes(bench, beside, seconds):
    with wrapped(bench) as log:
        for count in (1, 2):
            log(1, f"{bar(count, 99)}\n", IDLE_W)
        log(10, f"{beside}\n")
        assert not counted(bench)
        log(1, f"{bar(3, 99)}\n")
        bench.work(seconds)
        assert counted(bench) == [(2, 1), (3, 1)]


def test_a_burst_after_a_bar_over_data_is_the_warm_up(bench):
    with wrapped(bench) as log:
        log(1, "\n".join([*whole_bar(800), *LINES, ""]))
    assert counted(bench) == [(3, 3)]


@pytest.mark.skipif(not LABELLED.exists(), reason="the labelled lines are not here")
@pytest.mark.parametrize("number", range(5))
def test_the_labelled_logs(bench, number):
    lines = json.loads(LABELLED.read_text(encoding="utf-8"))[number]["lines"]
    with wrapped(bench) as log:
        for line in lines:
            log(1, f"{line['text']}\n")
    steps = [line for line in lines if line["step"] is not None][1:]  # the first has no known start
    for span, line in zip(bench.spans("train.step"), steps, strict=True):
        assert span.attributes["matcha.step"] == line["step"]
        assert {name: span.attributes[f"matcha.train.metric.{name}"] for name in line["metrics"]} == line["metrics"]


def last_window_s(bench):
    span = bench.spans("train.step")[-1]
    return (span.end_time - span.start_time) / 1e9


@pytest.mark.parametrize(
    ("numbers", "pause"),
    [
        ((8, 9, 10, 11), "step:10/40 val_loss:1.0"),
        ((8, 9, 10, 11), "val loss 1.0"),
        ((8, 9, 10, 11), "Evaluating iter 5/5"),
        ((8, 9, 10, 11), "step 11: train loss 4.3, val loss 4.4"),
        ((8, 9, 10, 11), bar(8, 8, "val: ")),
        ((8, 9, 10, 11), "Model saved to out/a.pt"),
        ((8, 9, 10, 11), "Wrote a checkpoint"),
        ((0, 10, 20, 30), "step:20/40 val_loss:1.0"),
        ((0, 10, 20, 30), "step:20/40 val_loss:1.0\nval acc 0.5"),
        ((0, 10, 20, 30), "Saved checkpoint at step 20"),
        ((20, 30, 40, 10), "val loss 1.0"),
    ],
)
def test_a_pause_straight_after_a_step_is_not_billed_to_the_next(bench, numbers, pause):
    count = (numbers[-1] - numbers[-2]) % 40
    with wrapped(bench) as log:
        for n in numbers[:-1]:
            log(0.2 * count, f"step:{n}/40 train_loss:1.0\n")
        assert log(5, f"{pause}\n") == f"{pause}\n"
        line = log(0.2 * count, f"step:{numbers[-1]}/40 train_loss:1.0\n")
    assert counted(bench) == [(n, count) for n in numbers[1:]]
    assert last_window_s(bench) == pytest.approx(0.2 * count)
    assert estimate(line) == pytest.approx(80, rel=0.05)


@pytest.mark.parametrize(
    ("numbers", "pause", "then_s"),
    [
        pytest.param((230, 240, 250), "step 250: train loss 4.3, val loss 4.4", 0.2, id="nanoGPT"),
        pytest.param((180, 190, 200), "Iter 200: Val loss 1.512, Val took 14.208s", 0.2, id="MLX-LM"),
        pytest.param((10, 20, 30), "val loss 1.0", 0.2, id="no step named"),
        pytest.param((10, 20, 30), "Evaluating iter 20/20", 0.2, id="its own count"),
        pytest.param((9, 10, 200), "val loss 1.0", 0.2, id="only the first steps are all logged"),
        pytest.param((8, 9, 10), "Saved checkpoint at step 5", 0.2, id="in the background"),
        pytest.param((8, 9, 10), "val loss 1.0", 0.001, id="the step is printed afterwards"),
    ],
)
def test_a_pause_that_may_fall_among_steps_leaves_their_window(bench, numbers, pause, then_s):
    with wrapped(bench) as log:
        for n in numbers[:-1]:
            log(2, f"iter {n}: loss 1.0\n")
        log(5, f"{pause}\n")
        line = log(then_s, f"iter {numbers[-1]}: loss 1.0\n")
    assert last_window_s(bench) == pytest.approx(5 + then_s)
    assert estimate(line) == pytest.approx(400 * (5 + then_s) / (numbers[-1] - numbers[-2]), rel=0.05)


@pytest.mark.parametrize("label", ["", "val: "])
def test_the_time_between_two_epochs_bars_is_not_billed(bench, label):
    with wrapped(bench) as log:
        for _ in range(3):
            for total, name in [(20, ""), (8, label)]:
                for count in range(0, total + 1, 4):
                    log(0.4, f"\r{bar(count, total, name)}")
                log(0, "\n")
    spans = bench.spans("train.step")
    assert [count for _, count in counted(bench)] == [4] * 14
    assert [span.attributes["matcha.energy_per_step_j"] for span in spans] == pytest.approx([40] * 14, rel=0.05)


def test_lines_that_never_stop_arriving_together_get_a_suffix(bench):
    with wrapped(bench) as log:
        shown = [log(0.002, f"step {n} loss 2.5\n") for n in range(300)]
    assert [estimate(line) for line in shown[60:]] == pytest.approx([0.8] * 240, abs=0.11)


def test_a_lost_gpu_gives_no_suffix(bench):
    with wrapped(bench) as log:
        log(1, "step 1 loss 2.5\n")
        bench.gpus[0].error = GPU_IS_LOST
        assert log(10, "step 2 loss 2.5\n") == "step 2 loss 2.5\n"


def test_the_stated_error_covers_a_job_that_prints_before_its_gpu_has_done(bench):
    lengths_s = [bench.random.uniform(0.04, 0.14) for _ in range(200)]
    with wrapped(bench) as log:
        for number, seconds in enumerate(lengths_s, 2):  # so each line comes when the step before it is done
            log(seconds, f"step {number} loss 2.5\n", 600)
    steps = [span.attributes for span in bench.spans("train.step")[:-1]]
    misses_j = [abs(step["matcha.energy_j"] - 600 * lengths_s[step["matcha.step"] - 1]) for step in steps]
    assert sum(miss_j > 10 for miss_j in misses_j) > 100
    assert sum(miss_j > step["matcha.energy_error_j"] for miss_j, step in zip(misses_j, steps, strict=True)) <= 10
