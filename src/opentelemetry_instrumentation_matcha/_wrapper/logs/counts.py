"""Finds the number on an ordinary line that is most likely to count steps."""

from __future__ import annotations

import itertools
import re
from typing import NamedTuple

from .words import EPOCH, NUMBER, to_int

_MOST_TRIED = 8

# In order of preference, for a line that has several: `epoch 2 | iter 80 step 20`.
_NAMES = {
    "global": r"global[_ ]?(?:step|iter)s?|num_updates",
    "step": r"(?:(?:train|training|opt|optim|optimizer|cur|current)_?)?step(?:_num)?",
    "iter": r"(?:(?:train|training|cur|current)_)?(?:iter(?:ation|_num|\(train\))?|itr)",
    "batch": r"(?:mini-?)?batch(?:_idx)?",
    "other": r"steps|iters|iterations|updates?|it",  # as often a setting as a count
}
_PREFERENCE = list(_NAMES)
_NAMED = re.compile(
    rf"""(?=[bcgimnostu]) (?<![a-z_.-]) (?:(?<![a-z]/)|(?<=train/)|(?<=trainer/))  # not `max_step` or `ms/step`
    (?:{"|".join(f"(?P<{name}>{words})" for name, words in _NAMES.items())})
    [ :=\#"'\[(]{{1,16}} (?P<count>{NUMBER}) (?![.:-][0-9]|%|[a-z](?!tep|ter))
    (?:\ {{0,8}}(?:/|of)\ {{0,12}}(?P<total>{NUMBER}))?""",
    re.VERBOSE | re.ASCII,
)
_FRACTION = re.compile(
    rf"""(?=[\[0-9]) (?P<bracket>\[\ {{0,12}})? (?<![0-9./,]) (?P<count>{NUMBER}) \ ?/\ {{0,12}} (?P<total>{NUMBER})
    (?![./][0-9] | \ [0-9]{{2}}:[0-9]{{2}})  # not a date
    (?P<percent>\ ?\(\ {{0,3}}[0-9.]{{1,6}}%\))?""",
    re.VERBOSE | re.ASCII,
)
_EPOCH_AND_BATCH = re.compile(rf"\[(?P<epoch>[0-9]{{1,9}}), {{1,12}}(?P<count>{NUMBER})\](?= {{1,4}}loss)")
_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?:fold|trial|rank|gpu|node|worker|layer|phase|stage|round|run|shard|file|task|acc|accuracy|correct|episode)"
    r"[ :=#(]{0,4}$"
)


class Count(NamedTuple):
    name: str  # one of _NAMES, or `bracket`, `fraction` or `samples` for a count with no name
    step: int
    total: int | None
    start: int
    digits_at: int
    end: int
    epoch: int | None = None


def find_count(line: str) -> Count | None:
    return find_named_count(line) or _find_fraction(line) or _find_pair(line)


def find_named_count(line: str) -> Count | None:
    counts = [
        _count(next(name for name in _NAMES if found[name]), found)
        for found in itertools.islice(_NAMED.finditer(line), _MOST_TRIED)
    ]
    best = min(counts, key=lambda count: _PREFERENCE.index(count.name), default=None)
    if best and best.name in ("batch", "other") and not best.total:  # `[5/100] loss 2.1 batch 32`
        fraction = _find_fraction(line[: best.start])
        return fraction or best
    return best


def _find_fraction(line: str) -> Count | None:
    if "/" not in line:
        return None
    epoch = EPOCH.search(line)
    loss_at = line.find("loss") % (len(line) + 1)
    for found in itertools.islice(_FRACTION.finditer(line), _MOST_TRIED):
        count = _count("bracket" if found["bracket"] else "fraction", found)
        if (
            (epoch and epoch.start() <= count.digits_at < epoch.end())
            or count.step > (count.total or 0)
            or (count.start > loss_at and not found["bracket"])
            or _COUNTS_SOMETHING_ELSE.search(line, max(0, count.start - 16), count.start)
        ):
            continue
        if not epoch and line.startswith("][", count.end) and (inner := _FRACTION.match(line, count.end + 1)):
            return _count("bracket", inner)._replace(epoch=count.step)
        # PyTorch's tutorials, and the many scripts that grew from them, print samples in these two ways.
        after_epoch = found["percent"] and "train epoch" in line[: count.start]
        after_loss = count.start > loss_at and (count.total or 0) >= 1000
        return count._replace(name="samples") if after_epoch or after_loss else count
    return None


def _find_pair(line: str) -> Count | None:
    if not (found := _EPOCH_AND_BATCH.search(line)):
        return None
    step, epoch = to_int(found["count"]), int(found["epoch"])
    return Count("batch", step, None, found.start(), found.start("count"), found.end(), epoch)


def _count(name: str, found: re.Match[str]) -> Count:
    total = to_int(found["total"]) if found["total"] else None
    return Count(name, to_int(found["count"]), total, found.start(), found.start("count"), found.end())
