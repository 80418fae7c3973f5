"""Extracts the fields of a log line: the count that may be its step, and its named numbers.

All text here is in lower case. Every pattern takes time linear in the length of the line, which is why so many of
their repeats are bounded; benchmarks/log_parser.py checks that.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

INTEGER = r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,5}|[0-9]{1,18})(?![0-9])"  # always fits an int64
EPOCH = re.compile(
    rf"(?<![a-z_])(?:epoch(?:\([a-z]{{1,8}}\))?|ep|train(?=: [0-9]{{1,9}} \[))[ :=#\"'\[(]{{0,12}}(?P<epoch>{INTEGER})"
    rf"(?!\.[0-9])(?: ?(?:/|of) {{0,8}}(?P<epochs>{INTEGER}))?",
    re.ASCII,
)


def to_int(digits: str) -> int:
    """Converts text that matched `INTEGER`."""
    return int(digits.replace(",", ""))


# Counts

_MAX_COUNTS_TRIED = 8  # bounds the work on a line that is full of numbers
_MAX_TERSE_LENGTH = 192  # a logger's prefix, and the first few fields

_INDEX = r"(?:[_ ]?(?:idx?|index)|_?(?:num(?:ber)?|count|cnt|no)|)"  # as in `step_idx`

# In order of preference, for a line that has several: `epoch 2 | iter 80 step 20`.
_COUNT_NAMES = {
    "global": rf"global[_ -]?(?:step|iter|iteration)s?{_INDEX}|num_updates|g_?step",
    "step": rf"(?:(?:train|training|opt|optim|optimizer|update|cur|curr|current|n)_?)?step{_INDEX}",
    "iter": rf"(?:(?:train|training|cur|curr|current|n)_?)?(?:iter(?:ation|\(train\))?|itr){_INDEX}",
    "batch": rf"(?:mini-?)?batch{_INDEX}",
    "other": r"steps|iters|iterations|updates?|it",  # as often a setting as a count
    "sum": r"tot(?:al)?[_ -]?(?:step|iter|iteration|it|batch|update)(?:s|es)?",  # so far, or else planned
}
_PREFERENCE = list(_COUNT_NAMES)
_NAMED_COUNT = re.compile(
    rf"""(?=[bcgimnostu]) (?<![a-z_.-]) (?:(?<![a-z]/)|(?<=train/)|(?<=trainer/))  # not `max_step` or `ms/step`
    (?:{"|".join(f"(?P<{name}>{words})" for name, words in _COUNT_NAMES.items())})
    [ :=\#"'\[(]{{1,16}} (?P<count>{INTEGER}) (?![.:-][0-9]|%|[a-z](?!tep|ter))
    (?:\ {{0,8}}(?:/|of)\ {{0,12}}(?P<total>{INTEGER}))?""",
    re.VERBOSE | re.ASCII,
)
_FRACTION = re.compile(
    rf"""(?=[\[0-9]) (?P<bracket>\[\ {{0,12}})? (?<![0-9./,]) (?P<count>{INTEGER}) \ ?/\ {{0,12}} (?P<total>{INTEGER})
    (?![./][0-9] | \ [0-9]{{2}}:[0-9]{{2}})  # not a date
    (?P<percent>\ ?\(\ {{0,3}}[0-9.]{{1,6}}%\))?""",
    re.VERBOSE | re.ASCII,
)
_EPOCH_AND_BATCH = re.compile(rf"\[(?P<epoch>[0-9]{{1,9}}), {{1,12}}(?P<count>{INTEGER})\](?= {{1,4}}loss)")
_EPOCH_AND_BATCHES = re.compile(rf"\b(?P<epoch>[0-9]{{1,9}})epoch:train:[0-9]{{1,18}}-(?P<count>{INTEGER})batch")
# So short a name may mean seconds, a size or a seed. It counts steps only as a field of its own, with a loss to follow.
_TERSE_COUNT = re.compile(
    rf"""(?=[sgi]) (?<![^ |\[,]) (?:s|st|stp|gs|i|it) [:=]\ {{0,8}}
    (?P<count>{INTEGER}) (?:/(?P<total>{INTEGER}))? (?=[ |\],])
    (?=.{{0,64}}? (?<![\w/]) (?:t?l|loss|trl|(?:tr|trn|train)_?loss|train_l) [:=\ ]\ {{0,4}}
       (?:-?[0-9]{{1,9}}\.[0-9]|nan))""",
    re.VERBOSE | re.ASCII,
)
# A word or a number that makes the next letter its unit, as in `elapsed s: 12` and `took 3 s: 12`.
_WANTS_A_UNIT = re.compile(r"(?:^| )(?:(?!info |debug |train )[a-z_]+|(?<!epoch )(?<!ep )(?<!: )[0-9.]+) $")
_COUNTS_SOMETHING_ELSE = re.compile(
    r"(?:fold|trial|rank|gpu|node|worker|layer|phase|stage|round|run|shard|file|task|acc|accuracy|correct|episode)"
    r"[ :=#(]{0,4}$"
)


class Count(NamedTuple):
    """A number that may count steps, and where it stands in its line."""

    name: str  # one of _COUNT_NAMES, `terse`, or `bracket`, `fraction` or `samples` if it has no name
    step: int
    total: int | None
    start: int
    digits_at: int
    end: int
    epoch: int | None = None

    @property
    def may_be_a_setting(self) -> bool:
        """Whether it could as well be part of a configuration, as `batch: 32` and `steps: 1000` are."""
        return self.name in ("batch", "other", "sum") and not self.total


def find_count(line: str) -> Count | None:
    """Finds the number that is most likely to count steps."""
    return find_named_count(line) or _find_terse(line, len(line)) or _find_fraction(line) or _find_epoch_and_batch(line)


def find_named_count(line: str) -> Count | None:
    """Finds a count such as `step 5` or `iter: 5/100`, or a fraction before one that may be a setting."""
    counts = [
        _count(next(name for name in _COUNT_NAMES if found[name]), found)
        for found in itertools.islice(_NAMED_COUNT.finditer(line), _MAX_COUNTS_TRIED)
    ]
    if not counts:
        return None
    if (first := counts[0]).name == "sum" and "s" not in line[first.start : first.digits_at].replace("step", ""):
        best = first  # `total step: 900, batch: 20`. In the plural, or after another count, it may be the plan
    else:
        best = min(counts, key=lambda count: _PREFERENCE.index(count.name))
    if best.may_be_a_setting:  # `[5/100] loss 2.1 batch 32`
        return _find_fraction(line[: best.start]) or _find_terse(line, best.start) or best
    return best


def _find_terse(line: str, latest_start: int) -> Count | None:
    """Finds the count of `s:120 trl:2.31`."""
    found = _TERSE_COUNT.search(line, 0, _MAX_TERSE_LENGTH)
    if not found or found.start() > latest_start or _WANTS_A_UNIT.search(line, 0, found.start()):
        return None
    return _count("terse", found)


def _find_fraction(line: str) -> Count | None:
    if "/" not in line:
        return None
    epoch = EPOCH.search(line)
    loss_at = line.find("loss") if "loss" in line else len(line)
    for found in itertools.islice(_FRACTION.finditer(line), _MAX_COUNTS_TRIED):
        count = _count("bracket" if found["bracket"] else "fraction", found)
        if (
            (epoch and epoch.start() <= count.digits_at < epoch.end())
            or count.step > (count.total or 0)
            or (count.start > loss_at and not found["bracket"])
            or _COUNTS_SOMETHING_ELSE.search(line, max(0, count.start - 16), count.start)
        ):
            continue
        if not epoch and line.startswith("][", count.end) and (inner := _FRACTION.match(line, count.end + 1)):
            return _count("bracket", inner)._replace(epoch=count.step)  # `[1/25][50/782]`
        # PyTorch's tutorials, and the many scripts that grew from them, print samples in these two ways.
        after_epoch = found["percent"] and "train epoch" in line[: count.start]
        after_loss = count.start > loss_at and (count.total or 0) >= 1000
        return count._replace(name="samples") if after_epoch or after_loss else count
    return None


def _find_epoch_and_batch(line: str) -> Count | None:
    """Finds the count of `[2,  4000] loss: 1.85`, or of ESPnet's `2epoch:train:101-200batch`."""
    if not (found := _EPOCH_AND_BATCH.search(line) or ("epoch:" in line and _EPOCH_AND_BATCHES.search(line))):
        return None
    step, epoch = to_int(found["count"]), int(found["epoch"])
    return Count("batch", step, None, found.start(), found.start("count"), found.end(), epoch)


def _count(name: str, found: re.Match[str]) -> Count:
    total = to_int(found["total"]) if found["total"] else None
    return Count(name, to_int(found["count"]), total, found.start(), found.start("count"), found.end())


# Metrics

_MAX_LABEL_LENGTH = 96  # room for the longest name that is recorded, and the punctuation round it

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
    r"""(?: \(rosnet | \(yarra | ["'\[] )? \ * (?P<sign>[:=]?) \ * ["']?  # `tensor(` and `array(`
    (?P<label> (?:\)[^()]{1,24}\(\ ?)? [\w@][\w./@-]* (?:\ [\w@][\w./@-]*){0,5} )""",
    re.VERBOSE | re.ASCII,
)
_KEY_REVERSED = re.compile(r""" *[:=\uff1a] *["']?([+-]?[\w./@-]*[^\W\d_])""")
_PUNCTUATION = re.compile(r"[^a-z0-9]+")
_SOURCE_FILES = (".py", ".cc", ".cpp", ".cu")
_FILLERS = {"info", "debug", "warning", "done", "completed", "finished", "is", "was", "and", "with", "the", "batches"}
_PREPOSITIONS = {"to", "of", "at", "in", "on", "for", "from", "by", "than", "after", "every"}
_SPLITS = {"train", "training", "val", "valid", "validation", "eval", "test"}
_NOT_METRICS = {
    *("step", "iter", "iteration", "warmup_step", "epoch_step", "micro_step", "global_step", "val_step", "eval_step"),
    *("step_idx", "step_id", "val_step_idx", "total_step", "total_steps"),
    *("energy", "avg_power", "peak_power", "samples", "matcha_energy", "total", "duration"),
    *("eta", "v_num", "rank", "local_rank", "pid", "dp", "pp", "tp"),
}


class _Label(NamedTuple):
    """The name that the text before a number gives it."""

    name: str
    is_simple: bool  # one word and a sign: usematcha names those without a unit that stands apart, and so do we


def read_metrics(text: str) -> dict[str, float]:
    """Finds every number, and names it from the text since the number before.

    NaN is kept, because a loss of NaN still marks a training step.
    """
    metrics: dict[str, float] = {}
    parts = iter(_VALUE.split(text))
    for before, number, rest, unit, unit_apart in zip(parts, parts, parts, parts, parts, strict=False):
        if rest:
            continue
        if label := _read_label(before[-_MAX_LABEL_LENGTH:]):
            name = label.name
            if name in _NOT_METRICS:
                continue
            if unit := unit or (None if label.is_simple else unit_apart):
                name = f"{name}_{unit.replace('/', '_')}"
        elif not (name := _name_from_unit(unit or unit_apart or "")):
            continue
        metrics.setdefault(name, float(number.replace(",", "")))
    return metrics


@functools.lru_cache(maxsize=1024)  # a job prints the same labels on every line
def _read_label(before: str) -> _Label | None:
    return _read_plain_label(before) or _read_label_as_written(before)


def _read_label_as_written(before: str) -> _Label | None:
    """Reads a key that has no plain form, such as `λ_1` or `reward+`."""
    key = _KEY_REVERSED.match(before[::-1])
    return _Label(name, True) if key and ((name := key[1][::-1]).endswith(("+", "-")) or not name.isascii()) else None


def _read_plain_label(before: str) -> _Label | None:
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


def _name_from_unit(unit: str) -> str:
    if unit in ("ms", "s"):
        return f"time_{unit}"
    return unit.replace("/", "_") if unit == "mfu" or "/" in unit else ""
