"""Reads progress bars: tqdm's, Keras's, and those drawn with box characters."""

from __future__ import annotations

import re
from typing import NamedTuple

from . import words
from .counts import find_named_count
from .metrics import read_metrics
from .sighting import UNNAMED, Kind, Sighting

_TQDM = re.compile(
    r"""(?<![\w./]) (?P<count>[0-9.]{1,18}[kmgt]?) (?:/(?P<total>[0-9.]{1,18}[kmgt]?|\?)|[a-z]{1,12})
    \ \[[0-9:]{4,12} (?:<[0-9:?]{1,12})? ,\ {1,8}(?P<speed>[0-9.?]{1,12}) (?P<rate>[^,\]]{1,24})
    (?P<postfix>(?:[^\[\]]|\[[^\[\]]{0,64}\]){0,1024}) \]""",
    re.VERBOSE | re.ASCII,
)
_DRAWN = re.compile(
    r"[━─╸] {1,8}(?P<count>[0-9]{1,18})/(?P<total>[0-9]{1,18}) [0-9:• .-]{0,40}(?P<rate>it/s|s/it)(?P<postfix>.*)"
)
_KERAS = re.compile(
    r"(?P<count>[0-9]{1,18})/(?P<total>[0-9]{1,18}|unknown) (?:━{1,80} |\[[=>.]{1,80}\] - |- )?"
    r"(?:eta: [0-9:]{1,12}s?|[0-9]{1,9}s|[0-9:]{4,12}(?= [0-9]{1,9}[mu]?s/step))"
    r"(?:(?: - [0-9a-z]{1,12}/epoch)?(?: -)? [0-9]{1,9}[mu]?s/step)?(?P<postfix> - .*|$)"
)
_METER = re.compile(r" {0,3}[0-9]{1,3}%(?:\|| [━─╸]| $)|[━─╸]")
_STEP_RATE = re.compile(r" ?(?:s/ ?)?(?:it|iters?|steps?|batch|batches|ba|updates?)(?:/s)?")
_TRAINING_LABEL = re.compile(r"(?<![a-z])(?:train(?:ing)?|steps?|iter(?:ations?)?s?|(?:fine-?|pre)t[a-z]{3,7})\b")
_OTHER_ACTIVITY = re.compile(r"\b(?![a-z-]{0,5}(?:train|tun|learn|runn|warn))[a-z]{3,16}ing\b")
_ONLY_A_RANK = re.compile(r"\[?(?:rank|default)? ?[0-9]{0,9}\]?")
_COUNTS_EPOCHS = re.compile(r"\bepochs?\W*$")
_EPOCH_RATE = re.compile(r" ?(?:s/ ?)?epochs?(?:/s)?")
_ONLY_BATCHES = re.compile(r"(?:mini[ -]?)?batch(?:es)?")  # inference labels its bars so too
_SPEED = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_EPOCH_THEN_STEP = re.compile(r"([0-9]{1,9})\|([0-9]{1,18})\|")  # torchtune
_EPOCH_THEN_MEMORY = re.compile(r"([0-9]{1,9})/[0-9]{1,9} {1,12}[0-9.]{1,8}g ")  # Ultralytics


class Bar(NamedTuple):
    sighting: Sighting | None  # None for a bar that says nothing about training
    rest: str  # what was printed after it on the same line


def read_bar(line: str, *, nested: bool) -> Bar | None:
    """None if the line does not start with a complete bar. A `nested` one is drawn beneath another."""
    if found := _KERAS.match(line):
        return Bar(_keras(found), "")
    if found := (" [" in line and ("/s" in line or "s/" in line) and _TQDM.search(line)) or _DRAWN.search(line):
        label = _METER.split(line[: found.start() + (found.re is _DRAWN)], maxsplit=1)[0].rstrip(": ")
        return Bar(_labelled(label, found, nested), line[found.end() :].strip())
    return None


def _keras(bar: re.Match[str]) -> Sighting | None:
    metrics = read_metrics(bar["postfix"])
    if not words.has_training_loss(metrics):
        return None
    return Sighting(Kind.KERAS_BAR, metrics, int(bar["count"]), _total(bar), name="bar")


def _labelled(label: str, bar: re.Match[str], nested: bool) -> Sighting | None:
    if _COUNTS_EPOCHS.search(label) or _EPOCH_RATE.fullmatch(bar["rate"]):
        return Sighting(Kind.EPOCHS_BAR, {})
    if words.EVALUATION.search(label):
        return Sighting(Kind.EVALUATION, {}, UNNAMED)
    if words.CHECKPOINT.search(label):
        return Sighting(Kind.CHECKPOINT, {}, UNNAMED)
    if not bar["count"].isdigit() or not _STEP_RATE.fullmatch(bar["rate"]):
        return None
    if words.OTHER_WORK.search(label) or words.WARM_UP.search(label):
        return None
    text = f"{label} | {bar['postfix']}"
    sighting = Sighting(Kind.BAR, read_metrics(text), int(bar["count"]), _total(bar), name="bar")
    if found := _EPOCH_THEN_STEP.match(label):
        return _in_epoch(sighting._replace(step=int(found[2]), total=None, name="global"), int(found[1]))
    if found := _EPOCH_THEN_MEMORY.match(label):
        return _in_epoch(sighting._replace(metrics={}), int(found[1]))
    if (count := find_named_count(text)) and count.name == "global":
        sighting = sighting._replace(step=count.step, total=count.total, name="global")
    unlabelled = not sighting.metrics and _ONLY_A_RANK.fullmatch(label)
    if unlabelled or (_ONLY_BATCHES.fullmatch(label) and not words.shows_training(sighting.metrics)):
        kind = Kind.INNER_BAR if nested and unlabelled else Kind.BARE_BAR
        return sighting._replace(kind=kind, nested=nested, pace_s=_pace_s(bar)) if sighting.total else None
    return _if_training(sighting, label)


def _if_training(sighting: Sighting, label: str) -> Sighting | None:
    if not words.shows_training(sighting.metrics) and (
        _OTHER_ACTIVITY.search(label) or not (_TRAINING_LABEL.search(label) or words.EPOCH.search(label))
    ):
        return None
    if not (found := words.EPOCH.search(label)):
        return sighting
    epoch = words.to_int(found["epoch"])
    if found["epochs"] and words.to_int(found["epochs"]) == sighting.total and abs(sighting.step - epoch) <= 1:
        return Sighting(Kind.EPOCHS_BAR, {})
    return _in_epoch(sighting, epoch)


def _in_epoch(sighting: Sighting, epoch: int) -> Sighting:
    return sighting._replace(epoch=epoch, metrics={**sighting.metrics, "epoch": float(epoch)})


def _pace_s(bar: re.Match[str]) -> float:
    if bar.re is not _TQDM or not _SPEED.fullmatch(bar["speed"]) or not (speed := float(bar["speed"])):
        return 0.0
    return 1 / speed if bar["rate"].endswith("/s") else speed


def _total(bar: re.Match[str]) -> int | None:
    return int(bar["total"]) if (bar["total"] or "").isdigit() else None
