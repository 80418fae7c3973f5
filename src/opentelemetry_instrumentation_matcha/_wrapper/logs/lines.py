"""Judges an ordinary line: a training step, scores from something else, or neither."""

from __future__ import annotations

import re

from . import words
from .counts import Count, find_count
from .metrics import read_metrics
from .sighting import UNNAMED, Kind, Sighting
from .text import unmerged

_NEARBY = 160  # characters on each side of a count that can say what it counts

_RANK = re.compile(r"(?:rank|\[default|pid)[ :=_]{0,3}([0-9]{1,9})|^\[?([0-9,]{1,9})(?:: |\])")
_EPOCH_HEADING = re.compile(r"epoch ([0-9]{1,9})/[0-9]{1,9}")
_LOSS_VALUE = re.compile(r"loss[\w\"')]{0,24}(?: value)?[ :=\"']{1,8}-?[0-9]{1,9}\.[0-9]")
_HELD_OUT_SCORE = re.compile(r"(?:val|test)[\w/ -]{0,40}(?:acc|ppl|perplexity|bpb)")
_ESTIMATE = re.compile(r"\W{1,4}train loss [0-9.]{1,24}, val loss [0-9.]{1,24}")
_LOSS_AT = re.compile(r"loss\b[^:=|,]{0,32} (?:at|after|for|on) $")
_ITS_VALUE = re.compile(r" ?(?::|=|is) {0,4}(?=-?[0-9]|nan)")
_UP_TO_A_NUMBER = re.compile(r"[^0-9]*")
_OPEN_CALL = re.compile(r"[a-z]\((?:[^()]|\([^()]*\))*$")
_LAST_WORD = re.compile(r"([a-z]+)[ :]*$")
_SETTING = re.compile(r"\b(?:max|min|total|num|last|first|start|initial|final|next|micro|time|decay|accumulation) $")
_MENTION = re.compile(r"\b(?:at|from|after|before|to|until|on|for|in|of|by|every|per|each|the|a|this|since|during) $")
_INTRODUCES_STEPS = {"train", "training", "info", "debug", "progress"}
# What may follow a count that has no loss beside it: nothing, `done`, or a measurement. Not a sentence.
_TERSE = re.compile(
    r"""[^a-z]* (?: $ | (?:done|complete|completed|finished|ok|eta|epoch|ms|s)\b | (?<=[0-9])[a-z]
      | [a-z][\w./@]* ["']? \ ?[:=] \ * ["']? (?:-?[0-9]|nan)
      | [a-z][\w./@]* (?:\ [a-z][\w/()]*){0,4} (?: :\ *-?[0-9] | \ -?[0-9]+ (?:\.[0-9]|[a-z]|\ m?s\b|\ ?[,|]|$) )
      | [a-z_]+ \ [0-9]+ \ [a-z_]+ [ :=]+ -?[0-9] )""",
    re.VERBOSE | re.ASCII,
)
_ONE_WORD = re.compile(r" \w{1,24}")
_DOCKER = re.compile(r" ?: (?:from|run|copy|add|env|arg|expose|workdir|cmd|entrypoint|label|user|volume) ")


def read_line(line: str) -> list[Sighting]:
    """Usually one sighting or none, but ranks can share a line."""
    count = find_count(line)
    if count and len(copies := unmerged(line, count.digits_at)) > 1:
        return [sighting for copy in copies if (sighting := _judge(copy, find_count(copy)))]
    return [sighting] if (sighting := _judge(line, count)) else []


def step_sighting(kind: Kind, line: str, count: Count, metrics: dict[str, float]) -> Sighting:
    epoch = count.epoch
    if epoch is None and ("ep" in line or "train: " in line) and (found := words.EPOCH.search(line)):
        epoch = words.to_int(found["epoch"])
        if found[0].startswith("train"):
            metrics.pop("train", None)
    if epoch is not None:
        metrics.setdefault("epoch", float(epoch))
    rank = _RANK.search(line, 0, count.start)
    return Sighting(kind, metrics, count.step, count.total, epoch, count.name, rank and (rank[1] or rank[2]))


def _judge(line: str, count: Count | None) -> Sighting | None:
    if not count:
        if heading := _EPOCH_HEADING.fullmatch(line):
            return Sighting(Kind.EPOCH, {}, epoch=int(heading[1]))
        return _no_step(line, None)
    before, after = line[max(0, count.start - _NEARBY) : count.start], line[count.end :]
    if _LOSS_AT.search(before) and (value := _ITS_VALUE.match(after)):
        after = f" loss: {after[value.end() :]}"
    between = _UP_TO_A_NUMBER.findall(after[:_NEARBY])[0]
    bare_allowed = _stands_alone(line, count, before, after)
    if not (bare_allowed or _could_show_training(line)) or _is_other_work(before, between):
        return _no_step(line, count)
    metrics = read_metrics(f"{line[: count.start]} | {after}")
    if _is_evaluation(before, between, metrics) or not (bare_allowed or _shows_training(count, metrics)):
        return _no_step(line, count, metrics)
    kind = Kind.ESTIMATE if _ESTIMATE.fullmatch(after) else Kind.SAMPLES if count.name == "samples" else Kind.LINE
    return step_sighting(kind, line, count, metrics)


def _could_show_training(line: str) -> bool:
    """Spares most prose the cost of reading its numbers."""
    return any(word in line for word in ("loss", "lr", "learning", "norm", "reward", "entropy", "nll", "cost", "objec"))


def _shows_training(count: Count, metrics: dict[str, float]) -> bool:
    if count.name in ("batch", "other") and not count.total:  # `batch: 32, lr: 0.1` is a list of settings
        return words.has_training_loss(metrics)
    return words.shows_training(metrics)


def _is_other_work(before: str, between: str) -> bool:
    return bool(
        _SETTING.search(before[-16:])
        or words.OTHER_WORK.search(f"{before} {between}")
        or ("warm" in before and words.WARM_UP.search(before))
        or ("(" in before and _OPEN_CALL.search(before))
    )


def _is_evaluation(before: str, between: str, metrics: dict[str, float]) -> bool:
    if words.EVALUATION.search(f"{before} {between}"):
        return not words.has_training_loss(name for name in metrics if "train" in name)
    return not words.shows_training(metrics) and any(map(words.is_held_out, metrics))


def _stands_alone(line: str, count: Count, before: str, after: str) -> bool:
    """Whether the count is a step even with no loss or learning rate beside it."""
    if count.name in ("other", "fraction") or _MENTION.search(before[-16:]):
        return False
    terse = _TERSE.match(after[:_NEARBY]) or (count.total is None and _ONE_WORD.fullmatch(after))
    if not terse or _DOCKER.match(after):
        return False
    label = line[count.start : count.digits_at]
    if " = " in label or "=[" in label or ("{" not in before and ('"' in label or "'" in label)):  # code or settings
        return False
    if count.name in ("global", "step", "iter") or words.EPOCH.search(before):
        return True
    if (word := _LAST_WORD.search(before[-24:])) and word[1] not in _INTRODUCES_STEPS:
        return False
    return count.total is not None or label == "batch "


def _no_step(line: str, count: Count | None, metrics: dict[str, float] | None = None) -> Sighting | None:
    seen = _scores(line, metrics)
    if seen and seen.kind is Kind.BAR_METRICS:
        return seen
    scores = seen.metrics if seen else {}
    if any(map(words.is_held_out, scores)) or (count and _counts_evaluation(line, count)):
        kind = Kind.EVALUATION
    elif ("checkpoint" in line or "saved" in line) and words.CHECKPOINT.search(line):
        kind = Kind.CHECKPOINT
    else:
        return seen
    return Sighting(kind, scores, count.step, count.total) if count else Sighting(kind, scores, UNNAMED)


def _counts_evaluation(line: str, count: Count) -> bool:
    before = line[max(0, count.start - _NEARBY) : count.start]
    return ("val" in before or "test" in before) and bool(words.EVALUATION.search(before))


def _scores(line: str, metrics: dict[str, float] | None) -> Sighting | None:
    if not (_LOSS_VALUE.search(line) or _HELD_OUT_SCORE.search(line)):
        return None
    metrics = read_metrics(line) if metrics is None else metrics
    if "{'loss': " in line or '{"loss": ' in line:
        return Sighting(Kind.BAR_METRICS, metrics)
    if evaluation := words.EVALUATION.search(line):
        prefix = "test_" if evaluation[0].startswith("test") else "val_"
    elif words.OTHER_WORK.search(line) or words.WARM_UP.search(line):
        return None
    else:
        prefix = ""
    scores = words.scores(metrics, prefix)
    return Sighting(Kind.METRICS, scores) if scores else None
