"""Samples and tokens under the real frameworks, on the manual clock. The truth is what the model is given."""

import pytest

import opentelemetry_instrumentation_matcha as matcha

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]

LENGTHS = [3, 9, 4, 2, 8, 8, 5, 2, 7, 6, 3]
ROWS = [{"input_ids": list(range(1, length + 1))} for length in LENGTHS]
IN_FOURS = [(18, 4), (23, 4), (16, 3)]
ARGUMENTS = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
ARGUMENTS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
ARGUMENTS |= {"train_sampling_strategy": "sequential"}


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def work_of(bench):
    return list(zip(bench.of_steps("matcha.tokens"), bench.of_steps("matcha.samples"), strict=True))


def kinds_of(bench):
    return {*bench.of_steps("matcha.token_kind"), bench.run().attributes.get("matcha.token_kind")}


@pytest.fixture
def trainer(bench, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, **inputs):
            bench.work(0.1, 400)
            return {"loss": self.weight.sum()}

    def make(data=ROWS, collate=pad, callbacks=(), **options):
        arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, **ARGUMENTS | options)
        return transformers.Trainer(Model(1, 1), arguments, collate, data, ROWS, callbacks=list(callbacks))

    return make


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"include_num_input_tokens_seen": "all"},
        {"data": Stream(), "max_steps": 6},
        {"data": Stream(), "max_steps": 6, "accelerator_config": {"dispatch_batches": False}},
        {"collate": transformers.DataCollatorWithFlattening()},
        {"collate": transformers.DataCollatorWithFlattening(), "data": Stream(), "max_steps": 6},
    ],
    ids=["evaluation", "workers", "its own count", "dispatched", "stream", "padding-free", "padding-free stream"],
)
def test_the_trainer_has_its_real_tokens(bench, trainer, options):
    with bench.running():
        trainer(num_train_epochs=2, **options).train()
    assert (work_of(bench), kinds_of(bench)) == (IN_FOURS * 2, {"non_padding"})
    assert bench.points("matcha.train.tokens")[0].value == 2 * sum(LENGTHS)


@pytest.mark.parametrize("data", [ROWS, Stream()], ids=["rows", "stream"])
def test_a_resumed_trainer_leaves_out_what_it_skips(bench, trainer, tmp_path, data):
    trainer(data, max_steps=1, save_strategy="steps", save_steps=1).train()
    with bench.running():
        trainer(data, max_steps=3).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert work_of(bench) == IN_FOURS[1:]


def test_without_a_mask_padding_is_counted_and_that_is_said(bench, trainer):
    with bench.running():
        trainer(collate=lambda rows: {"input_ids": pad(rows)["input_ids"]}).train()
    assert (work_of(bench), kinds_of(bench)) == ([(26, 4), (26, 4), (17, 3)], {"with_padding"})


def test_the_trainers_own_count_serves_where_it_knows_more(bench, trainer):
    with bench.running():
        made = trainer(
            ROWS, lambda rows: {"input_ids": pad(rows)["input_ids"]}, include_num_input_tokens_seen="non_padding"
        )
        made.processing_class = type("Tokenizer", (), {"pad_token_id": 0})()
        made.train()
    assert (work_of(bench), kinds_of(bench)) == (IN_FOURS, {"non_padding"})


@pytest.mark.parametrize("has_decoder_inputs", [False, True])
def test_a_decoders_tokens_count_too(bench, trainer, has_decoder_inputs):
    def collate(rows):
        labels = torch.tensor([[5, 6, -100]] * len(rows))
        return pad(rows) | {"labels": labels} | ({"decoder_input_ids": labels.abs()} if has_decoder_inputs else {})

    with bench.running():
        made = trainer(collate=collate)
        made.model.config = transformers.T5Config()
        made.train()
    assert work_of(bench) == [(tokens + 2 * samples, samples) for tokens, samples in IN_FOURS]


def test_prompts_that_are_loaded_for_several_steps_are_no_steps_samples(bench, trainer):
    with bench.running():
        made = trainer(max_steps=2)
        prompts = torch.utils.data.DataLoader(ROWS * 4, 4, collate_fn=lambda rows: {"prompts": rows})
        made.get_train_dataloader = lambda: made.accelerator.prepare(prompts)  # as GRPOTrainer does
        made.train()
    assert work_of(bench) == [(None, None)] * 2


def test_a_callback_alone_has_each_steps_work(bench, trainer, capsys):
    seen, callback = [], matcha.callbacks.StepEnergyCallback()

    class Reader(transformers.TrainerCallback):
        def on_step_end(self, *arguments, **keywords):
            seen.append((callback.last_step.tokens, callback.last_step.samples))

    with bench.alone():
        trainer(callbacks=[callback, Reader()]).train()
    result = callback.result
    assert (seen, callback.last_step.tokens, callback.last_step.token_kind) == (IN_FOURS, 16, "non_padding")
    assert (result.total_tokens, result.total_train_samples) == (57, 11)
    assert (result.energy_per_token_j, result.tokens_per_s) == pytest.approx((160 / 39, 39 / 0.4), rel=0.1)
    assert capsys.readouterr().err.endswith("samples_per_s:17.50 token_kind:non_padding\n")


def test_what_a_later_callback_records_is_on_its_own_step(bench, trainer):
    class Recorder(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **keywords):
            matcha.record(tokens=100 * state.global_step)

    with bench.running():
        trainer(callbacks=[callback := matcha.callbacks.StepEnergyCallback(quiet=True), Recorder()]).train()
    assert (work_of(bench), kinds_of(bench)) == ([(100, 4), (200, 4), (300, 3)], {None})
    assert (callback.last_step.tokens, bench.points("matcha.train.tokens")[0].value) == (300, 600)


def test_accelerates_batches_are_counted_before_they_reach_a_device_that_cannot_be_read(bench):
    from accelerate.data_loader import prepare_data_loader

    with bench.running():
        optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)])
        data = torch.utils.data.DataLoader(ROWS, 4, collate_fn=pad)
        for batch in prepare_data_loader(data, torch.device("meta"), put_on_device=True):
            assert batch["attention_mask"].is_meta
            bench.work(0.1)
            weight.sum().backward()
            optimizer.step()
    assert (work_of(bench), kinds_of(bench)) == (IN_FOURS, {"non_padding"})


@pytest.mark.parametrize(("replicas", "expected"), [(2, [(16 // 2, 1), (14 // 2, 1)]), (1, [(None, None)] * 4)])
def test_a_rank_takes_its_share_of_what_accelerate_gives_its_neighbours_too(bench, monkeypatch, replicas, expected):
    from accelerate.data_loader import prepare_data_loader

    data = torch.utils.data.DataLoader(ROWS, 3, collate_fn=pad)
    prepared = prepare_data_loader(data, num_processes=replicas, process_index=0)
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    with bench.running():
        for _ in prepared:
            bench.span("step", 0.1)
    assert work_of(bench) == expected


@pytest.fixture
def trl_trainer(bench, tmp_path):
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(12)}, "w11"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w10")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}

    def make(method, rows, **options):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=12, **sizes))
        model.model.embed_tokens.register_forward_hook(lambda *arguments: bench.work(0.1, 400))
        options = ARGUMENTS | {"bf16": False, "gradient_checkpointing": False} | options
        arguments, data = getattr(trl, f"{method}Config")(tmp_path, **options), datasets.Dataset.from_list(rows)
        reference = {"ref_model": type(model)(model.config)} if method == "DPO" else {}
        return getattr(trl, f"{method}Trainer")(
            model, args=arguments, train_dataset=data, processing_class=tokenizer, **reference
        )

    return make


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_free": True, "max_length": None},
        {"padding_free": True, "max_length": None, "pad_to_multiple_of": 8},
        {"packing": True, "max_length": 12, "pad_to_multiple_of": 8},
    ],
    ids=["padded", "padding-free", "filled up", "packed"],
)
def test_trl_fine_tuning_has_its_real_tokens(bench, trl_trainer, options):
    with bench.running():
        (made := trl_trainer("SFT", ROWS, **options)).train()
    tokens, samples = zip(*work_of(bench), strict=True)
    assert (sum(tokens), sum(samples), kinds_of(bench)) == (sum(LENGTHS), len(made.train_dataset), {"non_padding"})
    assert options.get("packing") or work_of(bench) == IN_FOURS


def test_a_preference_is_one_sample_with_the_tokens_of_both_answers(bench, trl_trainer):
    rows = [{"prompt": "w1 w2", "chosen": " w3 w4 w5 w10", "rejected": " w6 w10"}] * 8
    with bench.running():
        trl_trainer("DPO", rows).train()
    assert work_of(bench) == [(4 * (6 + 4), 4)] * 2


@pytest.mark.parametrize("data", [ROWS, Stream()], ids=["rows", "stream"])
@pytest.mark.parametrize("has_loader", [True, False])
def test_lightning(bench, data, has_loader):
    pl = pytest.importorskip("lightning.pytorch")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            bench.work(0.1, 400)
            return self.layer.weight.sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Batches:
        def __iter__(self):
            return (pad(ROWS[start : start + 2]) for start in range(0, len(ROWS), 2))

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loaders = [torch.utils.data.DataLoader(data, size, collate_fn=pad) for size in (2, 5)]
    with bench.running():
        trainer = pl.Trainer(accelerator="cpu", max_epochs=2, accumulate_grad_batches=2, val_check_interval=3, **quiet)
        trainer.fit(Module(), loaders[0] if has_loader else Batches(), loaders[1])
    assert (work_of(bench), kinds_of(bench)) == (IN_FOURS * 2, {"non_padding"})


@pytest.mark.parametrize(
    ("executed", "accumulated", "samples"), [(1, None, [4, 4, 2] * 2), (2, None, [8, 2] * 2), (1, 2, [8, 6, 6])]
)
def test_keras(bench, executed, accumulated, samples):
    keras, np = pytest.importorskip("keras"), pytest.importorskip("numpy")

    class Working(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            bench.work(0.1, 400)

        def on_train_batch_end(self, batch, logs=None):
            """Keeps Keras from reporting on other threads, which the manual clock cannot order."""

    data = np.ones((10, 2), "float32"), np.ones((10, 1), "float32")
    with bench.running():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(
            keras.optimizers.SGD(gradient_accumulation_steps=accumulated), "mse", steps_per_execution=executed
        )
        model.fit(*data, 4, 2, 0, [Working()], validation_data=data)
    assert bench.of_steps("matcha.samples") == samples
    assert model.train_function.__code__.co_name == "train_function"
