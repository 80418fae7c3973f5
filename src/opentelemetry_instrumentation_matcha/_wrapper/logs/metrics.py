"""Reads named numbers: finds each number, then names it from the text since the number before."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

_MOST_METRICS = 64
_LONGEST_NAME = 64
_LONGEST_LABEL = 96

_VALUE = re.compile(
    r"""(?=[-+.0-9ni]) (?<![\w@.]) (?<![a-z]-)
    ( [-+]? (?: (?: [0-9]{1,3}(?:,[0-9]{3})+(?![0-9]) | [0-9]+ ) (?:\.[0-9]+)? | \.[0-9]+ ) (?:e[-+]?[0-9]+)?
      | (?<!of\ ) -?(?:nan|inf)\b )                                # but not `number of nan iterations`
    (?: ( (?:[-:./][0-9]+)+ )                                      # the rest of a time, date, version or fraction
      | ( [a-z]{1,4} ) \b (?:/[a-z]+\b(?![:=]))?                   # an attached unit
      | %? \ (?:[a-z]+[0-9]+\ )? ( [mun]?s|secs?|seconds|min|[kmgt]i?b|mfu|[a-z]+/s(?:ec)? )
        (?! [\w/] | \ ?[:=] | \ +[0-9] )                           # a unit set apart, unless it is the next name
    )?""",
    re.VERBOSE | re.ASCII,
)
# Matched against the text backwards, so that it starts at the number and never has to search.
_LABEL_REVERSED = re.compile(
    r"""(?: \(rosnet | \(yarra | ["'\[] )? \ * (?P<sign>[:=]?) \ * ["']?
    (?P<label> (?:\)[^()]{1,24}\(\ ?)? [\w@][\w./@-]* (?:\ [\w@][\w./@-]*){0,5} )""",
    re.VERBOSE | re.ASCII,
)
_PUNCTUATION = re.compile(r"[^a-z0-9]+")
_SOURCE_FILES = (".py", ".cc", ".cpp", ".cu")
_FILLERS = {"info", "debug", "warning", "done", "completed", "finished", "is", "was", "and", "with", "the", "batches"}
_PREPOSITIONS = {"to", "of", "at", "in", "on", "for", "from", "by", "than", "after", "every"}
_SPLITS = {"train", "training", "val", "valid", "validation", "eval", "test"}
_NOT_METRICS = {
    *("step", "iter", "iteration", "warmup_step", "epoch_step", "micro_step", "global_step", "val_step", "eval_step"),
    *("energy", "avg_power", "peak_power", "samples", "matcha_energy", "total", "duration"),
    *("eta", "v_num", "rank", "local_rank", "pid", "dp", "pp", "tp"),
}


class _Label(NamedTuple):
    name: str
    simple: bool  # one word and a sign, as usematcha reads; it took no unit that stood apart


def read_metrics(text: str) -> dict[str, float]:
    """Every named number in lower-case text. NaN is kept, because a loss of NaN still marks a training step."""
    metrics: dict[str, float] = {}
    parts = iter(_VALUE.split(text))
    for before, number, rest, unit, unit_apart in zip(parts, parts, parts, parts, parts, strict=False):
        if rest:
            continue
        if label := _label(before[-_LONGEST_LABEL:]):
            name = label.name
            if name in _NOT_METRICS:
                continue
            if unit := unit or (None if label.simple else unit_apart):
                name = f"{name}_{unit.replace('/', '_')}"
        elif not (name := _named_by_unit(unit or unit_apart or "")):
            continue
        metrics.setdefault(name, float(number.replace(",", "")))
    return metrics


def reportable(metrics: Mapping[str, float]) -> dict[str, float]:
    kept = [(name, value) for name, value in metrics.items() if math.isfinite(value) and len(name) <= _LONGEST_NAME]
    if len(kept) > _MOST_METRICS:
        kept.sort(key=lambda metric: "loss" not in metric[0])
    return dict(kept[:_MOST_METRICS])


@functools.lru_cache(maxsize=1024)  # a job prints the same labels on every line
def _label(before: str) -> _Label | None:
    if not (found := _LABEL_REVERSED.match(before[::-1])):
        return None
    sign, label = found["sign"], found["label"][::-1]
    words = [word for word in label.split() if word not in _FILLERS]
    if not words or label.endswith(_SOURCE_FILES) or not (sign or before.endswith(" ")):
        return None
    if not sign and words[-1] in _PREPOSITIONS:
        return None
    if sign == "=" and not label.endswith(")"):  # `key=value` has no spaces in its key
        words = words[-2:] if len(words) > 1 and words[-2] in _SPLITS else words[-1:]
    name = _PUNCTUATION.sub("_", " ".join(words)).strip("_")
    if not name[:1].isalpha():
        return None
    return _Label("time" if name == "took" else name, bool(sign) and len(words) == 1 and "/" not in label)


def _named_by_unit(unit: str) -> str:
    if unit in ("ms", "s"):
        return f"time_{unit}"
    return unit.replace("/", "_") if unit == "mfu" or "/" in unit else ""
