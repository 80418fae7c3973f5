"""How many steps a line stands for, given the lines before it."""

import pytest

from opentelemetry_instrumentation_matcha._steps.log_lines import Guess, LogReport
from opentelemetry_instrumentation_matcha._wrapper.logs.parser import LogParser

NO_STEP = "no step"
UP = "\x1b[A"


def advances(lines):
    reports = map(LogParser().parse, lines)
    return [report.advance if report and report.step is not None else NO_STEP for report in reports]


def steps(*numbers, shape="step {} loss 2.5"):
    return [shape.format(*number) if isinstance(number, tuple) else shape.format(number) for number in numbers]


def bar(count, total, label="", postfix="", rate="2.50it/s"):
    return f"{label}{100 * count // total:3}%|██  | {count}/{total} [00:04<00:09,  {rate}{postfix}]"


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        pytest.param([1, 2, 10, 20, 30], [None, 1, 8, 10, 10], id="every N"),
        pytest.param([1, 1, 2, 2, 3, 3], [None, 0, 1, 0, 1, 0], id="two ranks"),
        pytest.param([1, 2, 1, 3, 2, 4, 3, 4], [None, 1, 0, 1, 0, 1, 0, 0], id="a lagging rank"),
        pytest.param([1, 1, 2, 3, 4, 5, 2, 3, 6], [None, 0, 1, 1, 1, 1, 0, 0, 1], id="a rank far behind"),
        pytest.param([1, 2, 3, 4, 5, 1, 2], [None, 1, 1, 1, 1, None, 1], id="a restart"),
        pytest.param([1, 1, 2, 2, 3, 3, 4, 4, 1, 1, 2], [None, 0, 1, 0, 1, 0, 1, 0, None, 0, 1], id="ranks restart"),
        pytest.param([100, 110, 120, 50, 60], [None, 10, 10, None, 10], id="a rollback"),
    ],
)
def test_a_count_alone(numbers, expected):
    assert advances(steps(*numbers)) == expected


@pytest.mark.parametrize("numbers", [[1, 2, 3, 1, 2, 3, 4], [1, 2, 3, 4, 5, 1, 6, 2, 7, 3, 8]])
def test_an_ambiguous_jump_back_never_gives_a_wrong_advance(numbers):
    result = advances(steps(*numbers))
    assert set(result) <= {None, 0, 1}
    assert result.count(None) > 1


@pytest.mark.parametrize(
    ("shape", "numbers", "expected"),
    [
        ("Epoch {} step {}/250", [(1, 100), (1, 200), (2, 100), (2, 200)], [None, 100, 150, 100]),
        ("Epoch: [{}][{}/3] loss 2.5", [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)], [None, 1, 1, 1, 1]),
        ("Epoch {} step {}/50", [(1, 50), (2, 50), (3, 50)], [None, 50, 50]),
        ("Epoch {} step {}/900", [(1, 10), (1, 20), (2, 10)], [None, 10, None]),
        ("Epoch {} step {}", [(1, 10), (1, 20), (2, 10), (2, 20)], [None, 10, None, 10]),
        ("Epoch {} step {}", [(1, 1), (1, 2), (2, 1)], [None, 1, 1]),
        ("Epoch {} step {}", [(1, 10), (1, 20), (2, 30), (2, 40)], [None, 10, 10, 10]),
        ("Epoch {} step {}/3", [(1, 2), (1, 3), (2, 1), (1, 3), (2, 1), (2, 2)], [None, 1, 1, 0, 0, 1]),
        ("step {}/3", [1, 2, 3, 1, 2], [None, 1, 1, 1, 1]),
        ("step {}/4", [1, 1, 2, 2, 3, 3, 4, 1, 4, 1, 2], [None, 0, 1, 0, 1, 0, 1, 1, 0, 0, 1]),
        ("Train Epoch: 1 [{}/60000 (1%)] Loss: 2.5", [0, 640, 1280], [None, None, None]),
        ("loss: 2.5  [{}/60000]", [64, 6464], [None, None]),
        ("step {}: train loss 2.5, val loss 2.6", [0, 500, 1000], [NO_STEP, None, 500]),
    ],
)
def test_epochs_and_totals(shape, numbers, expected):
    assert advances(steps(*numbers, shape=shape)) == expected


@pytest.mark.parametrize("prefix", ["[rank{}]:", "{}: ", "[default{}]:", "(Worker pid=7{}) "])
def test_named_ranks_may_lag_by_any_amount(prefix):
    epoch = range(1, 9)
    order = [(0, n) for n in epoch] + [(1, n) for n in epoch[:-1]] + [(0, 1), (1, 8), (1, 1), (1, 2), (0, 2)]
    assert advances(steps(*order, shape=prefix + "step {}/8")) == [None] + [1] * 7 + [0] * 7 + [1, 0, 0, 1, 0]


@pytest.mark.parametrize("shape", ["step {}", "step {} loss 2.5", "iter {}: time 12ms", "[{}/9] loss 2.5"])
def test_ranks_merged_onto_one_line(shape):
    one, two, three = steps(1, 2, 3, shape=shape)
    parser = LogParser()
    reports = [parser.parse(line) for line in (one + one, two + three, two + three)]
    assert [report[:2] for report in reports] == [(1, None), (3, 2), (2, 0)]
    assert reports[0].metrics == LogParser().parse(one).metrics


def test_one_count_in_several_wordings():
    assert advances(["step 1", "step: 2", "iter 3", "iteration 4", "[5/100]"]) == [None, 1, 1, 1, 1]


def test_two_lines_for_each_step_count_once():
    lines = [line for n in (10, 20, 30) for line in (f"step={n}, lr=[0.1]", f"micro_step={4 * n}/global_step={n}, a=1")]
    assert advances(lines) == [None, 0, 10, 0, 10, 0]


def test_a_bar_beside_global_steps_counts_once():
    lines = []
    for step in range(30):
        lines.append(bar(step % 10 + 1, 10, f"Epoch {step // 10}: "))
        if step % 2:
            lines.append(f"step {step + 1} loss 2.5")
    first, *rest = advances(lines)
    assert (first, set(rest), sum(rest)) == (None, {0, 1}, 29)


def test_buffered_lines_do_not_recount_what_the_bar_counted():
    lines = []
    for start in (1, 21):
        lines += [bar(n, 99, "Training: ") for n in range(start, start + 20)] + steps(*range(start, start + 20))
    assert sum(advances(lines)[1:]) == 39


def test_a_new_loop_takes_over():
    lines = steps(1, 2, 3) + steps(10, 20, 30, shape="iter {} loss 2.5")
    assert advances(lines) == [None, 1, 1, 0, None, 10]


def test_a_bare_bar_trains_until_another_proves_to():
    prepare, train = [bar(5, 9), bar(9, 9)], [bar(1, 50), bar(2, 50), "{'loss': 2.5}"]
    evaluate = [bar(3, 7) + "\x1b[A", bar(4, 7), bar(5, 7), bar(7, 7)]
    expected = [None, 4, None, 1, 0] + [NO_STEP] * 4 + [48, NO_STEP, NO_STEP]
    assert advances([*prepare, *train, *evaluate, bar(50, 50), bar(1, 8), bar(2, 8)]) == expected


@pytest.mark.parametrize(("line", "expected"), [("step 0", [0, None, 1]), ("step 0 loss 2.5", [0, 0, 0])])
def test_a_bare_bar_replaces_a_stray_line_but_not_a_training_one(line, expected):
    assert advances([line, bar(1, 50), bar(2, 50), bar(3, 50)])[1:] == expected


def test_a_second_trainer_is_known_by_its_loss():
    lines = [bar(9, 9), "{'loss': 2.5}", bar(1, 50), "{'loss': 2.5}", bar(2, 50), bar(3, 50), bar(4, 50)]
    assert advances(lines)[-2:] == [1, 1]


def test_a_bar_that_starts_again():
    counts = [0, 30, 60, 60, 0, 25, 20, 60, 0, 60]
    expected = [NO_STEP, None, 30, 0, NO_STEP, 25, 0, 35, NO_STEP, 60]
    assert advances(bar(n, 60, postfix=", loss=2.5") for n in counts) == expected


def whole_bar(total, label="", end="", **options):
    return [bar(count, total, label, **options) + end for count in range(total + 1)]


def total_steps(lines):
    return sum(advance for advance in advances(lines) if advance not in (None, NO_STEP))


@pytest.mark.parametrize(
    ("before", "epoch"),
    [
        pytest.param([], whole_bar(20) + whole_bar(8), id="bare"),
        pytest.param([], [*whole_bar(20), "train loss 1.0", *whole_bar(30), "val loss 1.0"], id="a loss after each"),
        pytest.param([], [*whole_bar(20), *whole_bar(8), "train loss 1.0"], id="a loss after both"),
        pytest.param([], whole_bar(20, "Batches: ") + whole_bar(8, "Batches: "), id="batches"),
        pytest.param([], [bar(0, 3, "Epoch: "), *whole_bar(20, end=UP), *whole_bar(8, end=UP)], id="under epochs"),
        pytest.param([], [bar(1, 3, "Epoch 1/3: "), *whole_bar(20, end=UP)], id="under numbered epochs"),
        pytest.param([], [bar(1, 3, rate="2.50s/epoch"), *whole_bar(20, end=UP)], id="under a rate of epochs"),
        pytest.param([], [*whole_bar(20, "Batches: ", UP), bar(1, 3, rate="8.00s/it")], id="batches under a bare bar"),
        pytest.param([bar(8, 8)], whole_bar(20) + whole_bar(8), id="validation first"),
        pytest.param([bar(900, 900, rate="450.00it/s")], whole_bar(20) + whole_bar(8), id="data first"),
    ],
)
def test_only_the_training_bar_of_each_epoch_counts(before, epoch):
    assert total_steps(before + epoch * 3) == 59  # all but the first, whose start is unknown


@pytest.mark.parametrize(
    ("before", "epoch"),
    [([], whole_bar(20) + whole_bar(8, rate="4.00s/it")), (whole_bar(90), whole_bar(20))],
    ids=["slow validation", "slow data"],
)
def test_a_bare_bar_that_comes_round_again_takes_the_lead(before, epoch):
    assert total_steps(before + epoch * 4) - total_steps(before + epoch * 2) == 40
    assert advances([*before, *epoch, *whole_bar(20)])[-19:] == [1] * 19


def test_step_lines_take_over_from_a_bare_bar_that_repeated():
    assert advances(whole_bar(20, "Batches: ") * 2 + steps(1, 2, 3))[-3:] == [None, 1, 1]


@pytest.mark.parametrize("label", ["", "Batches: "])
def test_evaluation_beneath_a_bare_training_bar_never_counts(label):
    train, evaluate = whole_bar(50), whole_bar(80, label, UP)
    assert total_steps([*train[:10], *evaluate, *evaluate, *train[10:30], *evaluate, *train[30:]]) == 49


def test_keras_epochs_and_evaluation():
    line = "{0}/{0} - 3s - 6ms/step - loss: 0.25".format
    lines = ["Epoch 1/2", line(469), "Epoch 2/2", line(469), line(79)]
    assert advances(lines) == [NO_STEP, None, NO_STEP, 469, NO_STEP]


def test_a_line_printed_after_a_bar_keeps_its_metrics():
    parser = LogParser()
    parser.parse(bar(1, 50))
    assert parser.parse(bar(2, 50) + "{'loss': 2.5}") == LogReport(
        2, 1, {"loss": 2.5}, False, guess=Guess(True, is_final=True)
    )
