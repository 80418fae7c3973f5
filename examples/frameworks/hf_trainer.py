"""A tiny GPT-2 under the Hugging Face Trainer, built from a config. There is no matcha code in it.

opentelemetry-instrument python examples/frameworks/hf_trainer.py
"""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

STEPS = 20

config = GPT2Config(vocab_size=100, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (256, 64))]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        gradient_accumulation_steps=2,
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        report_to="none",
    )
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data[:32]).train()
