import shlex

import pytest

from opentelemetry_instrumentation_matcha._records.redact import redact_command

SECRET = "s3cr3tVALUE0123456789"


@pytest.mark.parametrize(
    ("command", "stored"),
    [
        ("train --token {}", "train --token ***"),
        ("train --hf_token={} --lr 3", "train --hf_token=*** --lr 3"),
        ("train '--password=two words {}'", "train --password=***"),
        ("train --wandb-api-key {} --apiKey {}", "train --wandb-api-key *** --apiKey ***"),
        ("train logger.wandb.api_key={} +db.password={}", "train logger.wandb.api_key=*** +db.password=***"),
        ("env HF_TOKEN={} AWS_SECRET_ACCESS_KEY={} train", "env HF_TOKEN=*** AWS_SECRET_ACCESS_KEY=*** train"),
        ("train --db postgres://me:{}@db/runs", "train --db postgres://***@db/runs"),
        ("train 'https://host/a?X-Amz-Signature={}&part=1'", "train 'https://host/a?X-Amz-Signature=***&part=1'"),
        (
            "train --api-key-prod {} --API_KEY_2={} HF_TOKEN_WRITE={}",
            "train --api-key-prod *** --API_KEY_2=*** HF_TOKEN_WRITE=***",
        ),
        ("train --wandbKey {} --authkey {} --jwt {}", "train --wandbKey *** --authkey *** --jwt ***"),
        ("train --opts WANDB.API_KEY {} SOLVER.LR 3", "train --opts WANDB.API_KEY *** SOLVER.LR 3"),
        ("train 'AccountName=a;AccountKey={}'", "train 'AccountName=a;AccountKey=***'"),
        ("sh -c 'curl -u me:{} https://u:p/{}@host'", "sh -c 'curl -u *** https://***@host'"),
        ("train https://hooks.slack.com/services/T/B/{}", "train https://hooks.slack.com/services/***"),
        ("train hf_{} sk-{}", "train *** ***"),
        ("curl -H 'x-custom: {}' -u me:{}", "curl -H *** -u ***"),
        ("matcha run --otlp-header x-honeycomb-team={} true", "matcha run --otlp-header *** true"),
        ("sh -c 'env TOKEN={} train --secret \"a {}\" --lr 3'", "sh -c 'env TOKEN=*** train --secret *** --lr 3'"),
        ("sh -c 'wandb login {} && train'", "sh -c 'wandb login *** && train'"),
        ("sh -c 'curl -H \"Authorization: Bearer {}\"'", "sh -c 'curl -H \"Authorization: ***\"'"),
        ('train \'{"api_key": "{}", "lr": 3}\'', 'train \'{"api_key": ***, "lr": 3}\''),
    ],
)
def test_a_secret_is_hidden_and_the_rest_kept(command, stored):
    assert redact_command(shlex.split(command.replace("{}", SECRET)), {}) == shlex.split(stored)


def test_a_secret_of_the_environment_is_hidden_wherever_it_is():
    environ = {"WANDB_API_KEY": SECRET, "PWD": "/home/project", "USER": "somebody-long"}
    assert redact_command(["/home/project/train", f"x{SECRET}", "somebody-long"], environ) == [
        "/home/project/train",
        "x***",
        "somebody-long",
    ]


def test_ordinary_training_options_are_kept():
    command = shlex.split(
        "python -u train.py --max-tokens 512 --tokenizer gpt2 --num_key_value_heads=8 --monkey 3 --keys a,b "
        "--use-auth-token --lr 3e-4 --commit 0123456789abcdef0123456789abcdef01234567 https://example.org/data.tar"
    )
    assert redact_command(command, {}) == command


def test_a_huge_command_is_cut_short():
    stored = redact_command(["a" * 10**6 + f" --token {SECRET}", *map(str, range(10**4))], {})
    assert (len(stored), stored[0]) == (1024, "a" * 4096 + "...")
