"""The real Keras on its torch back end, on the manual clock. test_examples.py also runs it on JAX."""

import csv
import threading

import pytest

import opentelemetry_instrumentation_matcha as matcha
from support.bench import ENERGY

pytest.importorskip("torch")
np = pytest.importorskip("numpy")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

DATA = (np.ones((10, 2), "float32"), np.ones((10, 1), "float32"))


@pytest.fixture
def keras():
    return pytest.importorskip("keras")


@pytest.fixture
def model(bench, keras):
    class Model(keras.Sequential):
        def train_step(self, data):
            bench.work(0.25, 400)
            return super().train_step(data)

        def test_step(self, data):
            bench.work(2, 200)
            return super().test_step(data)

    def make(learning_rate=0.125, **options):
        made = Model([keras.Input((2,)), keras.layers.Dense(1)])
        made.compile(keras.optimizers.SGD(learning_rate, **options), "mse")
        return made

    return make


@pytest.fixture
def fit(keras):
    class Synchronous(keras.callbacks.Callback):
        """Keeps Keras from reporting on other threads, which the manual clock cannot order."""

        def on_train_batch_end(self, batch, logs=None):
            pass

    return lambda model, *callbacks, **options: model.fit(*DATA, 1, 2, 0, [Synchronous(), *callbacks], **options)


def test_it_is_picked_up_and_numbers_go_on_across_epochs_and_calls(bench, model, fit):
    with bench.running():
        history = fit(made := model(), validation_data=DATA, validation_batch_size=10)
        fit(made)
    steps = [span.attributes for span in bench.spans("train.step")]
    assert bench.steps() == [(n, "keras") for n in range(1, 41)]
    assert [step[ENERGY] for step in steps] == pytest.approx([100] * 40, rel=0.06)
    assert (steps[9]["matcha.train.metric.loss"], steps[9]["matcha.train.metric.learning_rate"]) == (
        history.history["loss"][0],
        0.125,
    )
    assert [span.attributes[ENERGY] for span in bench.spans("train.eval")] == pytest.approx([400] * 2, rel=0.05)
    assert list(history.history) == ["loss", "val_loss"]


def test_accumulation_counts_as_the_optimizer_does(bench, model, fit):
    with bench.running():
        fit(made := model(gradient_accumulation_steps=4))
    assert bench.steps() == [(n, "keras") for n in range(1, int(made.optimizer.iterations) + 1)]
    assert [span.attributes[ENERGY] for span in bench.spans("train.step")] == pytest.approx([400] * 5, rel=0.05)


def test_a_scheduled_learning_rate_is_given_only_where_it_is_known(bench, keras, model, fit):
    with bench.running():
        fit(model(keras.optimizers.schedules.ExponentialDecay(0.5, 10, 0.5)))
    rates = {
        s.attributes["matcha.step"]: s.attributes.get("matcha.train.metric.learning_rate")
        for s in bench.spans("train.step")
    }
    assert {step: rate for step, rate in rates.items() if rate} == {1: 0.5, 11: 0.25}


def test_the_callback_reaches_the_history_and_a_logger_listed_before_it(bench, keras, model, fit, tmp_path):
    callback = matcha.callbacks.KerasEnergyCallback(quiet=True)
    with bench.running():
        history = fit(model(), keras.callbacks.CSVLogger(tmp_path / "log.csv"), callback).history
    assert history["matcha/energy_j"] == pytest.approx([1000, 2000], rel=0.05)
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["matcha/energy_step_j"]) for row in rows] == history["matcha/energy_step_j"]
    assert len(bench.steps()) == callback.result.total_steps == 20


def test_each_step_gets_its_own_energy_when_it_is_reported_after_the_next_was_queued(bench, cuda, keras):
    class Loss:
        """Keras reads it on a thread of its pool, where that waits for the GPU."""

        def __init__(self):
            self.is_overtaken = threading.Event()

        def __float__(self):
            assert self.is_overtaken.wait(60)
            return 1.0

    class Model(keras.Sequential):
        def train_step(self, data):
            cuda.wait(leaving_s=0.1)
            cuda.launch("step", 0.5, 600, spread=0.6)
            losses.append(Loss())
            for loss in losses if len(losses) == len(DATA[0]) else losses[:-1]:
                loss.is_overtaken.set()
            return {"loss": losses[-1]}

    losses, made = [], Model([keras.Input((2,)), keras.layers.Dense(1)])
    made.compile("sgd", "mse")
    with bench.running():
        made.fit(*DATA, batch_size=1, verbose=0)
    steps = bench.spans("train.step")[1:]
    for step in steps:
        last, count = step.attributes["matcha.step"], step.attributes["matcha.step_count"]
        assert step.attributes[ENERGY] == pytest.approx(sum(cuda.true_j("step")[last - count : last]), rel=0.05)
    assert steps[-1].attributes["matcha.step"] == 10
