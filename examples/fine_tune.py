"""Fine-tunes the last block of distilgpt2 on padded sentences. There is no matcha code in it.

opentelemetry-instrument python examples/fine_tune.py --batch-size 4
"""

import argparse
import itertools
import tempfile

import transformers

MODEL = "distilbert/distilgpt2"
SUBJECTS = ["The sun", "A small dog", "Nobody", "The oldest engineer on the team"]
ENDINGS = ["rose.", "went home early.", "saw it.", "had never measured the energy of a step."]

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--steps", type=int, default=52)  # enough for a verdict from `matcha diff`
options = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
tokenizer.pad_token = tokenizer.eos_token
sentences = itertools.cycle(f"{subject} {ending}" for subject in SUBJECTS for ending in ENDINGS)
data = [tokenizer(sentence) for sentence in itertools.islice(sentences, options.batch_size * options.steps)]

model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=options.batch_size, num_train_epochs=1, save_strategy="no", report_to="none"
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(model, arguments, collator, data).train()
