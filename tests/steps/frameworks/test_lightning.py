"""The real Lightning Trainer under both of its names, on the manual clock."""

import pickle

import pytest

import opentelemetry_instrumentation_matcha as matcha
from support.bench import ENERGY

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


def near(value):
    return pytest.approx(value, rel=0.05)


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def pl(request):
    return pytest.importorskip(request.param)


@pytest.fixture
def module(pl, bench):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            bench.work(0.25, 400)
            self.log("accuracy", float(self.global_step))
            return self.layer(batch).sum() * 0 + 3

        def validation_step(self, batch, index):
            bench.work(2, 200)
            self.log("val_loss", 1.5)

        def on_save_checkpoint(self, checkpoint):
            bench.work(1, 100)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.125)

    return Module


@pytest.fixture
def fit(pl, tmp_path):
    def run(module, ckpt_path=None, **options):
        defaults = {"max_epochs": 2, "log_every_n_steps": 2, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = pl.Trainer(default_root_dir=tmp_path, enable_model_summary=False, **defaults | options)
        trainer.fit(module, *(torch.utils.data.DataLoader(torch.ones(n, 1)) for n in (8, 1)), ckpt_path=ckpt_path)
        return trainer

    return run


def test_it_is_picked_up_with_accumulation_validation_and_checkpoints(bench, module, fit):
    with bench.running():
        trainer = fit(module(), accumulate_grad_batches=2)
    steps = [span.attributes for span in bench.spans("train.step")]
    assert bench.steps() == [(n, "lightning") for n in range(1, 9)]
    assert [step[ENERGY] for step in steps] == near([200] * 8)
    assert {(step["matcha.train.metric.loss"], step["matcha.train.metric.learning_rate"]) for step in steps} == {
        (3, 0.125)
    }
    assert [step.get("matcha.train.metric.accuracy") for step in steps[:4]] == [None, 1, None, 3]
    assert [span.attributes[ENERGY] for span in bench.spans("train.eval")] == near([400] * 2)  # and no sanity check
    assert [span.attributes[ENERGY] for span in bench.spans("train.checkpoint")] == near([100] * 2)
    assert bench.points("matcha.train.metric.val_loss")[0].value == 1.5
    assert [type(callback).__name__ for callback in trainer.callbacks] == ["ModelCheckpoint"]
    assert "matcha" not in type(trainer).save_checkpoint.__code__.co_filename


def test_a_step_has_the_learning_rate_that_it_used(bench, module, fit):
    class Scheduled(module):
        def configure_optimizers(self):
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := super().configure_optimizers(), 0.5)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    with bench.running():
        fit(Scheduled(), max_steps=2)
    assert [s.attributes["matcha.train.metric.learning_rate"] for s in bench.spans("train.step")] == [0.125, 0.0625]


def test_two_optimizers_make_one_step(bench, module, fit):
    class Gan(module):
        automatic_optimization = False

        def training_step(self, batch, index):
            bench.work(0.25)
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD([parameter]) for parameter in self.parameters()]

    with bench.running():
        fit(Gan(), max_epochs=1)
    assert bench.steps() == [(n, "lightning") for n in range(2, 17, 2)]
    assert {span.attributes["matcha.step_count"] for span in bench.spans("train.step")} == {1}


def test_validation_in_the_middle_of_a_step_is_a_phase_of_it(bench, module, fit):
    with bench.running():
        fit(module(), max_epochs=1, accumulate_grad_batches=4, val_check_interval=6, enable_checkpointing=False)
    assert [span.attributes[ENERGY] for span in bench.spans("train.step")] == near([400, 800])
    assert [span.attributes["matcha.role"] for span in bench.spans("train.eval")] == ["phase"]


def test_the_callback_reaches_tensorboard_and_resumes(bench, module, fit, scalars, tmp_path):
    callback = matcha.callbacks.LightningEnergyCallback(quiet=True)
    with bench.running():
        trainer = fit(module(), callbacks=[callback], max_epochs=1)
        board = scalars(tmp_path)
        fit(module(), trainer.checkpoint_callback.best_model_path, callbacks=[callback])
    assert board["matcha/energy_step_j"].keys() == board["accuracy"].keys()
    assert (board["matcha/energy_step_j"][7], board["matcha/energy_j"][7]) == pytest.approx((100, 800), rel=0.1)
    assert bench.steps() == [(n, "lightning") for n in range(1, 17)]
    assert (callback.result.total_steps, callback.result.total_energy_j) == (8, near(1300))
    assert not [name for name in bench.metrics() if "metric.matcha" in name]


@pytest.mark.parametrize("explicit", [False, True])
def test_the_callbacks_can_be_pickled_while_they_train(bench, module, fit, explicit):
    class Pickling(module):
        def on_train_batch_end(self, *arguments):
            self.copies = pickle.loads(pickle.dumps(self.trainer.callbacks[0]))

    with bench.running():
        fit(made := Pickling(), max_epochs=1, callbacks=[matcha.callbacks.LightningEnergyCallback()] * explicit)
    assert (type(made.copies).__name__, len(bench.steps())) == (
        "LightningEnergyCallback" if explicit else "MatchaCallback",
        8,
    )


def test_the_jobs_own_step_spans_win(bench, module, fit):
    class Traced(module):
        def training_step(self, batch, index):
            with bench.tracer.start_as_current_span("training_step"):
                return super().training_step(batch, index)

    with bench.running():
        fit(Traced(), max_epochs=1)
    assert bench.steps() == [(n, "span") for n in range(1, 9)]


def test_phases_divide_each_of_its_steps_and_leave_validation_out(bench, module, fit, warnings):
    class Module(module):
        def training_step(self, batch, index):
            bench.work(0.1, 100)
            loss = self.layer(batch).sum()
            bench.work(0.2, 400)
            loss.register_hook(lambda _: bench.work(0.4, 600))
            return loss

    with bench.running(phases=True, clock="sync"):
        fit(Module())
    assert bench.values("matcha.train.phase.energy", by="matcha.phase") == near(
        {"train.data": 15 * 10, "train.forward": 15 * 80, "train.backward": 15 * 240}
    )
    assert warnings() == []


def test_each_step_gets_its_own_energy_on_a_gpu_that_runs_behind(bench, cuda, module, fit):
    class Behind(module):
        def training_step(self, batch, index):
            cuda.wait(leaving_s=0.1)
            cuda.launch("step", 0.5, 600, spread=0.6)
            return self.layer(batch).sum()

    with bench.running():
        fit(Behind(), max_epochs=1, limit_val_batches=0, enable_checkpointing=False)
    assert [span.attributes[ENERGY] for span in bench.spans("train.step")[1:]] == near(cuda.true_j("step")[1:])
