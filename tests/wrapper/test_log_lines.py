"""What one line shows. The lines are made up in each framework's shape, and the expected results are model-labelled."""

import json
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._steps.log_lines import LogReport
from opentelemetry_instrumentation_matcha._wrapper.logs.parser import LogParser, LogStream

LABELLED = Path(__file__).parents[3] / "shared" / "data" / "loglines.json"
TIMES = "[00:12<00:38,  7.85it/s"
NAMES_OF_COUNTS = [
    *("step_idx", "step idx", "step_id", "step_count", "step_no", "n_step", "update_step", "global_step_idx", "gstep"),
    *("iter_idx", "n_iter", "iteration_index", "batch_id", "total step", "total_steps", "Total Iter", "tot_it"),
]

STEPS = [
    ("step 5", 5, {}),
    ("Step: 5", 5, {}),
    ("iter 5", 5, {}),
    ("ITERATION 5", 5, {}),
    ("training step 5", 5, {}),
    ("Step 5/100", 5, {}),
    ("step 5 end", 5, {}),
    ("step 5 of 100 done", 5, {}),
    ("Finished step 5 in 0.3s", 5, {}),
    ("step 5 took 0.31s", 5, {"time_s": 0.31}),
    ("step 5 tokens=4096", 5, {"tokens": 4096}),
    ("step 5 tokens 4096 acc 0.5", 5, {"tokens": 4096, "acc": 0.5}),
    ("step 5 loss 2", 5, {"loss": 2}),
    ("train_step 5 loss=tensor(2.5)", 5, {"loss": 2.5}),
    ("step 5 loss=2.5 val_loss=2.75", 5, {"loss": 2.5, "val_loss": 2.75}),
    ("step 5 (warmup) loss 2.5", 5, {"loss": 2.5}),
    ("loss=2.5 step=5", 5, {"loss": 2.5}),
    ("\x1b[1mstep\x1b[0m \x1b[36m5\x1b[0m", 5, {}),
    ("[5/100]", 5, {}),
    ("[5/100] loss 2.1", 5, {"loss": 2.1}),
    ("[5/100] acc=0.5", 5, {"acc": 0.5}),
    ("batch 10", 10, {}),
    ("  batch 1000 loss: 1.75", 1000, {"loss": 1.75}),
    ("gpu-test-1 test.py:40 step 7 loss: 1.5", 7, {"loss": 1.5}),
    ("Epoch 1, Step 20, Loss: 0.52", 20, {"epoch": 1, "loss": 0.52}),
    ("Epoch [1/5], Step [100/600], Loss: 0.31", 100, {"epoch": 1, "loss": 0.31}),
    ("Epoch 2/5 Batch 30/600 Loss 0.31", 30, {"epoch": 2, "loss": 0.31}),
    ("[2,  4000] loss: 1.85", 4000, {"epoch": 2, "loss": 1.85}),
    ("[1/25][50/782] Loss_D: 0.61 Loss_G: 4.2", 50, {"epoch": 1, "loss_d": 0.61, "loss_g": 4.2}),
    ("Training loss (for one batch) at step 200: 1.25", 200, {"loss": 1.25}),
    ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.25", 640, {"epoch": 1, "loss": 1.25}),
    ("| epoch   1 |   200/ 2983 batches | lr 20.00 | ms/batch 15.5 | loss  7.6", 200, {"ms_batch": 15.5, "loss": 7.6}),
    *((f"INFO {name}=40 loss=2.5", 40, {"loss": 2.5}) for name in NAMES_OF_COUNTS),
    ("step_idx: 140, epoch: 1, batch: 40, avg loss: 2.5", 140, {"avg_loss": 2.5}),
    ("total step: 140, epoch: 1, batch: 40, loss: 2.5", 140, {"loss": 2.5}),
    ("step: 40, total step: 900, loss: 2.5", 40, {"loss": 2.5}),
    ("total_steps=900 step=40 loss=2.5", 40, {"loss": 2.5}),
    ("s:40 trl:2.5", 40, {"trl": 2.5}),
    ("10:11:12 INFO s=40/900 lr=0.1 tl=2.5 batch=32", 40, {"tl": 2.5}),
    ("e:1 i:40 l:2.5 s:12", 40, {"l": 2.5}),
    ("epoch 1 it:40 | l: 2.5", 40, {"l": 2.5}),
    ("[st:40] loss:2.5", 40, {"loss": 2.5}),
    ("step 40 s:12 loss:2.5", 40, {"s": 12}),
    # PyTorch's ImageNet example, and torchvision's references
    ("Epoch: [3][ 101/5005]\tTime  0.31 ( 0.35)\tLoss 6.9e+00 (7.0e+00)\tAcc@1   0.39 (  0.1)", 101, {"acc_1": 0.39}),
    ("Epoch: [0]  [  10/5005]  eta: 0:41:02  lr: 0.1  img/s: 812.5  loss: 6.9 (7.0)", 10, {"img_s": 812.5, "lr": 0.1}),
    # fairseq, mmengine, detectron2
    ("| INFO | train_inner | epoch 002:    13 / 487 loss=4.6, wps=2100, num_updates=500", 500, {"loss": 4.6}),
    ("03/09 10:11:12 - mmengine - INFO - Epoch(train)  [2][ 150/3125]  lr: 1.0e-01  loss: 2.5", 150, {"epoch": 2}),
    ("03/09 10:11:12 - mmengine - INFO - Iter(train) [  50/8000]  eta: 1 day, 2:03:04  loss: 2.5", 50, {"loss": 2.5}),
    ("[03/09 10:11:12 d2.utils.events]:  eta: 0:17:09  iter: 39  total_loss: 1.25", 39, {"total_loss": 1.25}),
    # NeMo, GPT-NeoX, litgpt, OLMo, composer, nanotron, MaxText, verl, open_clip, nanochat
    ("Training epoch 0, iteration 7/99 | global_step: 8 | reduced_train_loss: 9.5 | val_loss: 9.1", 8, {"epoch": 0}),
    (" samples/sec: 51.5 | iteration      200/  320000 | lm_loss: 6.5E+00 |", 200, {"samples_sec": 51.5}),
    ("Epoch 1 | iter 32 step 4 | loss train: 1.5, val: n/a | iter time: 310.5 ms (step)", 4, {"iter_time_ms": 310.5}),
    ("[2026-03-09 10:11:12] INFO     [olmo.train:816, rank=0] [step=3/7000,epoch=0]", 3, {"epoch": 0}),
    ("0: [batch=3/100]:", 3, {}),
    ("03/09/2026 10:11:12 [INFO|DP=0|PP=0|TP=0]: iteration: 3 / 15 | lm_loss: 5.5", 3, {"lm_loss": 5.5}),
    ("completed step: 9, seconds: 0.5, TFLOP/s/device: 150.5, loss: 9.5", 9, {"tflop_s_device": 150.5}),
    ("(Runner pid=41) step:2 - actor/entropy:0.5 - val/score:0.25 - timing_s/step:38.5", 2, {"timing_s_step": 38.5}),
    ("| INFO | Train Epoch: 0 [  8192/320000 (3%)] Data (t): 0.5 LR: 0.001 Loss: 9.5 (9.6)", 8192, {"data_t": 0.5}),
    ("1epoch:train:101-200batch: iter_time=0.001, loss=2.5", 200, {"epoch": 1, "loss": 2.5}),
    ("step 00012/21400 (0.06%) | loss: 7.5 | dt: 480.5ms | tok/sec: 1,090,000", 12, {"tok_sec": 1_090_000}),
]
UNTOUCHABLE_STEPS = [
    ('{"step": 5, "loss": 2.5, "lr": 1e-4}', 5, {"loss": 2.5, "lr": 1e-4}),
    ('{"ts":"2026-03-09T10:11:12Z","train/loss":2.5,"train/global_step":5}', 5, {"train_loss": 2.5}),
    (f"Steps:   3%|▎  | 27/900 {TIMES}, lr=0.0001, step_loss=0.25]", 27, {"step_loss": 0.25}),
    (f"[rank0]:  3%|#  | 27/900 {TIMES}]", 27, {}),
    (f"Batches:   3%|#  | 27/900 {TIMES}]", 27, {}),
    (f"Training:   3%|#  | 27/900 {TIMES}]", 27, {}),
    ("Epoch 2/9:   3%|▎  | 27/900 [00:12<00:38,  1.5s/batch, loss=0.5]", 27, {"epoch": 2, "loss": 0.5}),
    ("27it [00:12,  2.25it/s, loss=0.5]", 27, {"loss": 0.5}),
    (f"      3/100   2.1G   1.25   0.75   42   640:  45%|████▌  | 27/60 {TIMES}]", 27, {"epoch": 3}),
    ("      3/100   2.1G   1.25   0.75   42   640: 45% ━━━━━╸────── 27/60 1.6it/s 7.0s", 27, {"epoch": 3}),
    ("Epoch 1/9 ━━━╸━━━━━━ 27/60 0:00:12 • 0:00:38 7.85it/s v_num: 0.000 loss: 0.5", 27, {"loss": 0.5}),
    ("469/469 - 3s - 6ms/step - loss: 0.25 - val_loss: 0.5", 469, {"loss": 0.25, "val_loss": 0.5}),
    (" 27/469 [>.............] - ETA: 1:03 - loss: 0.25", 27, {"loss": 0.25}),
    ("Training on dataset:  45%|████▌     | 27/60 [00:03<00:04,  7.85it/s]", 27, {}),
]
LABELS_OF_DATA = [
    *("part-train.csv", "train-00000-of-00002", "train_v2.tar.gz", "data/train", "train/cats", "Train set"),
    *("Running tokenizer on train dataset", "Map (train)", "Filter train", "Tokenise train", "Extract train"),
    *("Load epoch 1", "Loading weights", "Generating train split", "Training tokenizer", "train images"),
    *("steps.parquet", "Tokenization (train)", "load_train", "tokenize_train", "prep train", "Fetch train"),
]
NOT_STEPS = [
    "Step 3/7 : RUN pip install torch==2.1",
    "Step 4/7 : ENV WORKERS=4",
    "Step 5/7 : EXPOSE 8080",
    "STEP 1/4: FROM python:3.11",
    "Step 2: Load 500 files",
    "Step 2: tokenizing",
    "#6 [2/7] RUN apt-get update",
    "[2/9] Building CXX object a.o",
    "[1/3] /usr/local/cuda/bin/nvcc -DWITH_CUDA=1 -c a.cu",
    "[ 45%] Linking CXX shared library",
    "Downloading [3/7]",
    "   ━━━━━━━━━━━━━━━━━━━━ 12.5/80.1 MB 9.1 MB/s eta 0:00:08",
    "model.bin:  10%|█  | 440M/4.40G [00:04<00:36, 110MB/s]",
    f"Tokenizing train set:  10%|█  | 10/100 {TIMES}]",
    f"Fetching 4 files:  25%|█  | 1/4 {TIMES}]",
    f"Epoch:  20%|█  | 2/10 {TIMES}, loss=0.5]",
    f"Epoch 3/10:  20%|█  | 2/10 {TIMES}]",
    f"Validating:  20%|█  | 2/10 {TIMES}, loss=0.5]",
    f"   Class  Images  Instances  Box(P  R  mAP50):  50%|█  | 1/2 {TIMES}]",
    "32/32 ━━━━━━━━━━━━━━━━━━━━ 0s 2ms/step",
    "Processing batch 3/10",
    "Receiving objects:  45% (450/1000)",
    "64 bytes from 127.0.0.1: 3/4 received, packet loss: 25%",
    '  File "train.py", line 88, in step',
    "    step = 5",
    '  "global_step": 500,',
    "Namespace(lr=0.1, betas=(0.9, 0.99), step=30)",
    "config: lr=0.1 step=30",
    "batch: 32, lr: 0.1",
    "steps: 1000 lr: 0.001",
    "Gradient Accumulation steps = 4",
    "time per step: 30",
    "     Train time/batch: 12",
    "warmup step 3 loss 9.5",
    "Saving checkpoint at step 40, loss 2.5",
    "step 40: saved to out/40.pt",
    "New best model at step 40 with loss 2.5",
    "ValueError: step 3 has loss 1e9",
    "wandb: train/global_step 500",
    "Epoch 3/10",
    "step \u0665",
    "step " + "9" * 19,
    "step 0.5",
    "total step: 900",
    "total steps: 900, lr: 0.1",
    "save_step_idx=40",
    "s:40",
    "s:40 lr:0.1 l:12",
    "s:0.5 trl:2.5",
    "s:40 tel:2.5",
    "trl:2.5 s:40",
    "tok/s:40 trl:2.5",
    "elapsed s: 40 l: 2.5",
    "took 3 s: 40 l: 2.5",
    *(f"{label}:  10%|█  | 10/100 {TIMES}]" for label in LABELS_OF_DATA),
    "#0:  10%|█  | 10/100 [00:12<00:38,  7.85ba/s]",
    " 10%|█  | 10/100 [00:12<00:38,  7.85ba/s]",
    "train:  10%|█  | 10/100 [00:12<00:38,  7.85 examples/s]",
]
SCORES = [
    ("Step 250 | Validation bpb: 1.25", {"validation_bpb": 1.25}),
    ("eval step 3 loss 2.5 time 1.5", {"val_loss": 2.5}),
    ("step 30 | eval | loss 2.5", {"val_loss": 2.5}),
    ("val_step 3 loss: 2.5", {"val_loss": 2.5}),
    ("step=30 val/loss=2.5", {"val_loss": 2.5}),
    ('{"split": "val", "step": 30, "loss": 2.5}', {"val_loss": 2.5}),
    ("Epoch(val) [1][50/79]  loss: 2.5", {"val_loss": 2.5}),
    ("Test set: Average loss: 0.05, Accuracy: 9800/10000 (98%)", {"test_average_loss": 0.05}),
    ("Epoch [3/10], Loss: 0.25", {"loss": 0.25}),
    ("    train/CrossEntropyLoss=3.5", {"train_crossentropyloss": 3.5}),
    ("Done. Total steps: 900, loss: 2.5", {"loss": 2.5}),
    ("val_step_idx=3 loss: 2.5", {"val_loss": 2.5}),
    ("{'loss': 2.5, 'epoch': 0.5}", {"loss": 2.5, "epoch": 0.5}),
]


def read(text, parser=None):
    """Through a stream, so that the line has to get past the keyword search as well."""
    reports = LogStream(parser or LogParser()).feed(f"\n{text}\n".encode())
    return reports[0][1] if reports else None


@pytest.mark.parametrize(("text", "step", "metrics"), STEPS + UNTOUCHABLE_STEPS)
def test_a_training_step_is_found(text, step, metrics):
    report = read(text)
    assert report.step == step
    assert report.metrics.items() >= metrics.items()
    assert report.annotate == ((text, step, metrics) in STEPS)


@pytest.mark.parametrize("text", NOT_STEPS)
def test_other_output_is_ignored(text):
    assert LogParser().parse(text) is None


@pytest.mark.parametrize(("text", "metrics"), SCORES)
def test_scores_without_a_step_are_kept_under_their_split(text, metrics):
    assert read(text) == LogReport(None, None, metrics, False)


@pytest.mark.parametrize(
    ("text", "metrics"),
    [
        (
            "train_time:200ms mfu:35% a.b = -1e-3 (Grad=2)",
            {"train_time_ms": 200, "mfu": 35, "a_b": -0.001, "grad": 2},
        ),
        ("loss=1 loss=2 time: 12 ms", {"loss": 1, "time": 12}),
        ("loss=nan lr=inf big=1e999 ok=1", {"ok": 1}),
        ("loss=1 total=5 duration=2 samples=3 eta: 5:12:33 at 2026-03-09", {"loss": 1}),
        ("| grad norm: 0.5 | wait (ms): 3 | peak mem 9.5 GB", {"grad_norm": 0.5, "wait_ms": 3, "peak_mem_gb": 9.5}),
        ("| loss 2.5 | 30.5 ms | 41.5% MFU | 900 tok/s", {"loss": 2.5, "time_ms": 30.5, "mfu": 41.5, "tok_s": 900}),
        ("lr=2 损失: 1 λ_1=3 μ_1=4 r+: 5 r-: 6", {"lr": 2, "损失": 1, "λ_1": 3, "μ_1": 4, "r+": 5, "r-": 6}),
        ("lr 0.5 tok/s 900", {"lr": 0.5, "tok_s": 900}),
        ("loss:2.5 energy:119.9J/step avg_power:600W peak_power:600W", {"loss": 2.5}),
        (f"loss=1 {'k' * 65}=2", {"loss": 1}),
    ],
)
def test_metric_names(text, metrics):
    assert read(f"step 1 {text}").metrics == metrics


def test_the_loss_survives_the_limit_on_metrics():
    metrics = read("step 1 " + " ".join(f"m{n}=1" for n in range(99)) + " loss=2").metrics
    assert len(metrics) == 64
    assert metrics["loss"] == 2


@pytest.mark.parametrize(
    ("pattern", "text", "step"),
    [
        (r"^tick (\d+)", "\x1b[1mtick\x1b[0m 7 loss=2.5", 7),
        (r"(\w+) #(?P<step>[\d,]+)", "eval #1,007 loss=2.5", 1007),
        (r"tick (\d+)", "step 7 loss=2.5", None),
        (r"tick (\w+)", "tick seven loss=2.5", None),
        (r"tick (\d+)?", "tick loss=2.5", None),
        (r"tick (\d+)", "tick \u0667 loss=2.5", None),
        (r"Tick (\d+)", "tick 7 loss=2.5", None),
    ],
)
def test_a_pattern_overrides_detection(pattern, text, step):
    assert read(text, LogParser(pattern)) == (step and LogReport(step, None, {"loss": 2.5}, True))


@pytest.mark.parametrize(("pattern", "problem"), [("step (", "not a regular expression"), (r"step \d+", "no group")])
def test_a_bad_pattern_is_explained(pattern, problem):
    with pytest.raises(ValueError, match=problem):
        LogParser(pattern)


@pytest.mark.skipif(not LABELLED.exists(), reason="the labelled lines are not here")
@pytest.mark.parametrize("one_parser", [False, True])
def test_the_labelled_lines(one_parser):
    parser = LogParser()
    for framework in json.loads(LABELLED.read_text(encoding="utf-8")):
        parser = parser if one_parser else LogParser()
        for line in framework["lines"]:
            report = read(line["text"], parser)
            found = (report.step, report.metrics) if report and report.step is not None else (None, {})
            assert found == (line["step"], line["metrics"]), line["text"]
