"""Real jobs under opentelemetry-instrument, in real time on stand-in GPUs."""

import importlib.util

import pytest

from support.bench import ENERGY
from support.jobs import BRIEF, INSTRUMENT, ROOT, free_port
from support.nvml import uuid

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("preloaded_frameworks")]
EXAMPLES = ROOT / "examples/frameworks"
# On a CPU, DeepSpeed would spend minutes compiling its own all-reduce.
NO_COMPILING = "import deepspeed; deepspeed.ops.__compatible_ops__.clear(); "


def needs(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


def steps_of(jobs, rank=None):
    spans = [span.attributes for span in jobs.got.all_spans if span.attributes["matcha.role"] == "step"]
    return sorted((step for step in spans if step.get("matcha.rank") == rank), key=lambda step: step["matcha.step"])


def check(steps, count, source, watts):
    assert sum(step["matcha.step_count"] for step in steps) == steps[-1]["matcha.step"] == count
    assert {step["matcha.step_source"] for step in steps} == {source}
    assert [step["matcha.avg_power_w"] for step in steps] == pytest.approx([watts] * len(steps), rel=BRIEF)


@pytest.mark.parametrize(
    ("example", "package", "source", "variables"),
    [
        ("hf_trainer", "transformers", "huggingface", {}),
        ("lightning_trainer", "lightning", "lightning", {}),
        ("keras_fit", "keras", "keras", {}),
        ("keras_fit", "jax", "keras", {"KERAS_BACKEND": "jax"}),
        ("jax_steps", "jax", "span", {}),
        ("mlx_steps", "mlx", "span", {}),
    ],
)
def test_an_example_exports_exactly_its_steps(jobs, example, package, source, variables):
    needs(package)
    jobs.with_gpus(300)
    done = jobs.run(INSTRUMENT, jobs.python, EXAMPLES / f"{example}.py", **variables)
    check(steps := steps_of(jobs), 20, source, 300)
    assert "matcha.train.metric.loss" in steps[-1]
    assert all(step.get("matcha.samples") for step in steps) == (source != "span")
    assert len(steps) == 20 or variables  # on JAX, Keras's reports can overtake each other
    assert "matcha:" not in done.stderr


def test_deepspeed_counts_each_step_once_on_each_rank(jobs):
    needs("deepspeed")
    jobs.with_gpus(300, 200)
    source = f"import runpy; runpy.run_path({str(EXAMPLES / 'deepspeed_zero.py')!r})"
    jobs.run(INSTRUMENT, *jobs.torchrun("--nproc-per-node=2"), jobs.script(NO_COMPILING + source))
    for rank, watts in enumerate([300, 200]):
        check(steps := steps_of(jobs, rank), 20, "deepspeed", watts)
        assert sum(step["matcha.samples"] for step in steps) == 20 * 2 * 256
        assert (steps[-1]["matcha.train.metric.learning_rate"], steps[-1]["matcha.train.metric.loss"] > 0) == (
            1e-3,
            True,
        )


def test_deepspeed_resumes_saves_pipelines_and_gives_way_to_the_trainer(jobs):
    needs("deepspeed")
    jobs.with_gpus(300)
    source = """
        import deepspeed, itertools, torch, transformers
        from torch import nn

        deepspeed.ops.__compatible_ops__.clear()
        deepspeed.init_distributed("gloo")
        config = {"train_batch_size": 1, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}

        def train(engine, steps):
            for _ in range(steps):
                engine.backward(engine(torch.ones(2)).sum())
                engine.step()

        def build(stage):
            zero = {"zero_optimization": {"stage": stage}}
            return deepspeed.initialize(model=nn.Linear(2, 1), config=config | zero)[0]

        train(engine := build(1), 3)
        engine.save_checkpoint("saved")
        (engine := build(1)).load_checkpoint("saved")
        train(engine, 2)

        pipe = deepspeed.PipelineModule([nn.Linear(2, 1)], num_stages=1, loss_fn=nn.MSELoss())
        engine = deepspeed.initialize(model=pipe, config=config)[0]
        for _ in range(2):
            engine.train_batch(itertools.repeat((torch.ones(1, 2), torch.ones(1, 1))))

        class Model(nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum()}

        class Trainer(transformers.Trainer):
            def training_step(self, *args, **kwargs):
                train(inner, 1)
                return super().training_step(*args, **kwargs)

        inner = build(0)
        arguments = transformers.TrainingArguments("out", max_steps=2, save_strategy="no", use_cpu=True)
        Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 16).train()

        import opentelemetry_instrumentation_matcha as matcha

        matcha.MatchaInstrumentor().uninstrument()
        train(engine := build(1), 6)
        with matcha.session():  # which has not seen the engine being built
            train(engine, 2)
    """
    place = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    jobs.instrumented(source, OTEL_PYTHON_MATCHA_MAX_SPANS_PER_SECOND="1000", **place)
    steps = [span.attributes for span in sorted(jobs.got.spans("train.step"), key=lambda span: span.end_time)]
    counted = [
        (step["matcha.step_source"], step["matcha.step"] - n)
        for step in steps
        for n in reversed(range(step["matcha.step_count"]))
    ]
    assert counted[:-2] == [("deepspeed", n) for n in (1, 2, 3, 4, 5, 1, 2)] + [("huggingface", 1), ("huggingface", 2)]
    assert counted[-2:] == [("deepspeed", 7), ("deepspeed", 8)]
    # Only the pipeline and the Trainer are given batches.
    assert sum(step.get("matcha.samples", 0) for step in steps) == 2 * 1 + 2 * 8
    assert [ENERGY in span.attributes for span in jobs.got.spans("train.checkpoint")] == [True]


def test_keras_keeps_running_ahead_and_counts_several_steps_in_an_execution(jobs):
    needs("jax")
    jobs.with_gpus(300)
    source = """
        import keras, numpy

        class Check(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                import sys
                print(sys._getframe(1).f_locals["self"]._async_train)

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", steps_per_execution=4)
        model.fit(numpy.ones((10, 2)), numpy.ones((10, 1)), batch_size=1, epochs=2, verbose=0, callbacks=[Check()])
        print(int(model.optimizer.iterations))
    """
    assert jobs.instrumented(source, KERAS_BACKEND="jax").stdout.split() == ["True", "20"]
    check(steps := steps_of(jobs), 20, "keras", 300)
    assert sum(step["matcha.samples"] for step in steps) == 20


def test_fsdp_counts_each_step_once_on_each_rank(jobs):
    jobs.with_gpus(300, 200)
    source = """
        import torch
        from torch.distributed import device_mesh, fsdp

        model = fsdp.fully_shard(torch.nn.Linear(64, 64), mesh=device_mesh.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(10):
            model(torch.ones(4, 64)).sum().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
    """
    jobs.run(INSTRUMENT, *jobs.torchrun("--nproc-per-node=2"), jobs.script(source))
    for rank, watts in enumerate([300, 200]):
        check(steps_of(jobs, rank), 10, "optimizer", watts)


@pytest.mark.parametrize("instrumented", [False, True])
def test_the_callbacks_keys_cover_the_host_and_each_gpu_counts_once(jobs, instrumented):
    needs("transformers")
    jobs.with_gpus(300, 200)
    source = """
        import time, torch, transformers
        from opentelemetry_instrumentation_matcha.callbacks import StepEnergyCallback

        class Model(torch.nn.Linear):
            def forward(self, input_ids):
                time.sleep(0.1)
                return {"loss": super().forward(input_ids.float()).sum()}

        arguments = transformers.TrainingArguments(
            "out", max_steps=4, logging_steps=4, save_strategy="no", report_to="none", use_cpu=True, ddp_backend="gloo",
            per_device_train_batch_size=1, include_num_input_tokens_seen="all", disable_tqdm=True,
        )
        data = [{"input_ids": torch.arange(10)}] * 16
        transformers.Trainer(Model(10, 1), arguments, train_dataset=data, callbacks=[StepEnergyCallback()]).train()
    """
    outer = [INSTRUMENT] * instrumented
    done = jobs.run(
        *outer, *jobs.torchrun("--nproc-per-node=2"), jobs.script(source), OTEL_PYTHON_MATCHA_OUTPUT="run.jsonl"
    )
    assert done.stderr.count("matcha_energy gpus:2x") == 1
    assert float(done.stdout.partition("'matcha/power_avg_w': ")[2].split(",")[0].strip("'")) == pytest.approx(
        500, rel=BRIEF
    )
    steps, (end,) = jobs.records("step"), jobs.records("session_end")
    assert sorted(gpu["idx"] for step in steps for gpu in step["gpus"]) == [0] * 4 + [1] * 4
    assert sum(step["tokens"] for step in steps) == 80
    assert [gpu["uuid"] for gpu in jobs.records("session_start")[0]["gpus"]] == [uuid(0), uuid(1)]
    assert len(end["gpus"]) == 2
