"""The vocabulary that tells training from everything else. All text here is in lower case."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

NUMBER = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,5}|[0-9]{1,18})(?![0-9])"  # always fits an int64

_HELD_OUT = r"val|valid|validat(?:e|ion|ing)|eval|evaluat(?:e|ed|ion|ing)|test|testing"
# A word stands alone: `test` counts, and the host `gpu-test-1` and the file `test.py` do not.
_ALONE = r"(?<![\w./-])(?:{})(?![\w/-]|\.\w)"

EVALUATION = re.compile(_ALONE.format(rf"(?:{_HELD_OUT})(?:_(?:step|iter|batch))?|sanity"), re.ASCII)
OTHER_WORK = re.compile(
    _ALONE.format(
        r"checkpoint(?:s|ing)?|ckpt|sav(?:e|ed|ing)|resum(?:e|ed|ing)|restor(?:ed|ing)|(?:down|up)?load(?:ed|ing)"
        r"|skipping|overflow|stopping(?:_early)?|best|sampling|generating|predict(?:ing|ion)?|inference|calibrat\w{1,4}"
        r"|[a-z]{1,24}error|exception|traceback|failed|timeout|config(?:uration)?|args|arguments|hyperparameters"
        r"|wandb(?=: )"
    ),
    re.ASCII,
)
CHECKPOINT = re.compile(_ALONE.format(r"checkpoint|saved"), re.ASCII)
WARM_UP = re.compile(_ALONE.format(r"warm(?:ing)?[ -]?up"), re.ASCII)
EPOCH = re.compile(
    rf"(?<![a-z_])(?:epoch(?:\([a-z]{{1,8}}\))?|ep|train(?=: [0-9]{{1,9}} \[))[ :=#\"'\[(]{{0,12}}(?P<epoch>{NUMBER})"
    rf"(?!\.[0-9])(?: ?(?:/|of) {{0,8}}(?P<epochs>{NUMBER}))?",
    re.ASCII,
)

_HELD_OUT_NAME = re.compile(rf"(?:^|_)(?:{_HELD_OUT})(?:_|$)")
_LOSS = r"(?<!packet_)loss(?!less|_(?:scal|weight|coef|factor))"
_LOSS_NAME = re.compile(rf"{_LOSS}|(?:^|_)(?:nll|cost|objective)(?:_|$)")
_UPDATE_NAME = re.compile(r"(?:^|_)(?:lr|learning_rate|grad_norm|gnorm|reward|entropy)(?:_|$)")
_SCORE_NAME = re.compile(rf"{_LOSS}|(?:^|_)(?:acc|accuracy|ppl|perplexity|bpb)(?![a-z])")


def to_int(number: str) -> int:
    return int(number.replace(",", ""))


def is_held_out(name: str) -> bool:
    return bool(_HELD_OUT_NAME.search(name))


def has_training_loss(names: Iterable[str]) -> bool:
    return any(_LOSS_NAME.search(name) and not is_held_out(name) for name in names)


def shows_training(metrics: Mapping[str, float]) -> bool:
    return has_training_loss(metrics) or any(_UPDATE_NAME.search(name) and not is_held_out(name) for name in metrics)


def scores(metrics: Mapping[str, float], prefix: str) -> dict[str, float]:
    """The metrics that say how good the model is. `prefix` goes on those that do not name their split."""
    return {
        name if is_held_out(name) or "train" in name else prefix + name: value
        for name, value in metrics.items()
        if _SCORE_NAME.search(name) or is_held_out(name)
    }
