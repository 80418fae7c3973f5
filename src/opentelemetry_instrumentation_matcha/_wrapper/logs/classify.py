"""Says what one line of output shows: a training step, a progress bar, an evaluation, a checkpoint, or nothing.

Nothing here remembers earlier lines. Past `classify`, all text is in lower case and free of escape codes.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .fields import EPOCH, INTEGER, Count, find_count, find_named_count, read_metrics, to_int

NO_STEP = -1  # the step of an evaluation or a checkpoint that names none


class Kind(enum.Enum):
    """The kinds of line that bear on a job's steps."""

    STEP = enum.auto()
    SAMPLES = enum.auto()  # a step line whose count is probably of samples, in batches of unknown size
    LOSS_PAIR = enum.auto()  # only a training and a validation loss: evaluation, unless the job prints nothing else
    BAR = enum.auto()
    BARE_BAR = enum.auto()  # no label and no loss, so it could be any loop
    INNER_BAR = enum.auto()  # a bare bar beneath another: training under a bar of epochs, and otherwise evaluation
    EPOCHS_BAR = enum.auto()
    KERAS_BAR = enum.auto()  # its epoch is in a heading, and evaluation draws the same bar
    EPOCH_HEADING = enum.auto()
    BAR_METRICS = enum.auto()  # a dict with a loss and no step, which belongs to the bar's count
    SCORES = enum.auto()  # no training step, but metrics that say how good the model is
    EVALUATION = enum.auto()  # a line or a bar, perhaps with scores
    CHECKPOINT = enum.auto()


TRAINING_BARS = (Kind.BAR, Kind.BARE_BAR, Kind.KERAS_BAR)
PAUSES = (Kind.EVALUATION, Kind.CHECKPOINT)


class Entry(NamedTuple):
    """What a line shows, judged without the lines before it."""

    kind: Kind
    metrics: Mapping[str, float]
    step: int = 0
    total: int | None = None
    epoch: int | None = None
    name: str = ""  # what the line calls its count
    rank: str | None = None
    nested: bool = False  # a bare bar that is drawn beneath another
    seconds_per_count: float = 0.0  # of a bare bar; 0 if it shows no rate


def classify(text: str, step_pattern: re.Pattern[str] | None) -> tuple[list[Entry], bool]:
    """Gives the entries of a line as it was printed, and whether a suffix may be appended to it.

    There is usually one entry or none, but ranks can share a line, and text can follow a bar. A `step_pattern`
    replaces all the rules here.
    """
    plain = without_escapes(text)
    line = _normalize(plain)
    bar = _read_bar(line, nested=text.endswith(_CURSOR_UP))
    takes_suffix = not bar and not (line.endswith("}") and '{"' in line.replace("{ ", "{"))  # JSON must stay valid
    if step_pattern:
        return _read_with_pattern(step_pattern, plain, Kind.BAR if bar else Kind.STEP), takes_suffix
    if not bar:
        return _read_line(line), takes_suffix
    return ([bar.entry] if bar.entry else []) + (_read_line(bar.rest) if bar.rest else []), takes_suffix


def is_whole_bar(text: str) -> bool:
    """Whether the text is a complete progress bar, with nothing after it."""
    bar = _read_bar(_normalize(without_escapes(text)), nested=False)
    return bar is not None and not bar.rest


# Plain text

_MAX_LENGTH_READ = 8192  # bounds the work on one line; of a longer one, the two ends are read

_CURSOR_UP = "\x1b[A"  # how tqdm returns from a bar drawn beneath another
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|\([0-B])")
_OUR_SUFFIX = re.compile(r" energy:[^ ]{1,32}/step avg_power:[^ ]{1,32} peak_power:[0-9.]{1,32}w")


def without_escapes(text: str) -> str:
    """Removes a terminal's escape codes and backspaces."""
    return _ESCAPE.sub("", text).replace("\b", "")


def _normalize(plain: str) -> str:
    if len(plain) > _MAX_LENGTH_READ:
        start, end = plain[: _MAX_LENGTH_READ // 2], plain[-_MAX_LENGTH_READ // 2 :]
        plain = f"{start.rpartition(' ')[0]} | {end.partition(' ')[2]}"  # at spaces, so as not to halve a number
    return _OUR_SUFFIX.sub("", plain.lower()).replace("\t", "  ").strip()


# The words that tell training from everything else

_HELD_OUT = r"val|valid|validat(?:e|ion|ing)|eval|evaluat(?:e|ed|ion|ing)|test|testing"
_LOSS = r"(?<!packet_)loss(?!less|_(?:scal|weight|coef|factor))"


def _whole_word(words: str) -> re.Pattern[str]:
    """Compiles a pattern that finds `test`, but not the host `gpu-test-1` or the file `test.py`."""
    return re.compile(rf"(?<![\w./-])(?:{words})(?![\w/-]|\.\w)", re.ASCII)


_EVALUATION = _whole_word(rf"(?:{_HELD_OUT})(?:_(?:step|iter|batch)(?:_idx?)?)?|sanity")
_CHECKPOINT = _whole_word(r"checkpoint|saved")
_WARM_UP = _whole_word(r"warm(?:ing)?[ -]?up")
_OTHER_WORK = _whole_word(
    r"checkpoint(?:s|ing)?|ckpt|sav(?:e|ed|ing)|resum(?:e|ed|ing)|restor(?:ed|ing)|(?:down|up)?load(?:ed|ing)"
    r"|skipping|overflow|stopping(?:_early)?|best|sampling|generating|predict(?:ing|ion)?|inference|calibrat\w{1,4}"
    r"|[a-z]{1,24}error|exception|traceback|failed|timeout|config(?:uration)?|args|arguments|hyperparameters"
    r"|wandb(?=: )"
)
_HELD_OUT_NAME = re.compile(rf"(?:^|_)(?:{_HELD_OUT})(?:_|$)")
_LOSS_NAME = re.compile(rf"{_LOSS}|(?:^|_)(?:nll|cost|objective)(?:_|$)")
_UPDATE_NAME = re.compile(r"(?:^|_)(?:lr|learning_rate|grad_norm|gnorm|reward|entropy)(?:_|$)")
_SCORE_NAME = re.compile(rf"{_LOSS}|(?:^|_)(?:acc|accuracy|ppl|perplexity|bpb)(?![a-z])")
# A line with none of these has no loss or update, so most prose is spared the cost of reading its numbers.
_TRAINING_HINTS = ("loss", "lr", "learning", "norm", "reward", "entropy", "nll", "cost", "objec")


def scores_among(metrics: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """Picks the metrics that say how good the model is. `prefix` goes on those that do not name their split."""
    return {
        name if _HELD_OUT_NAME.search(name) or "train" in name else prefix + name: value
        for name, value in metrics.items()
        if _SCORE_NAME.search(name) or _HELD_OUT_NAME.search(name)
    }


def has_explicit_training_loss(names: Iterable[str]) -> bool:
    """Whether a loss says in its own name that it is of training, as `train_loss` does."""
    return _has_training_loss(name for name in names if "train" in name)


def _has_training_loss(names: Iterable[str]) -> bool:
    return any(_LOSS_NAME.search(name) and not _HELD_OUT_NAME.search(name) for name in names)


def _shows_training(metrics: Mapping[str, float]) -> bool:
    updates = (name for name in metrics if _UPDATE_NAME.search(name) and not _HELD_OUT_NAME.search(name))
    return _has_training_loss(metrics) or any(updates)


# Ordinary lines

_CONTEXT_LENGTH = 160  # characters on each side of a count that can say what it counts
_MAX_MERGED_RANKS = 16  # bounds the work on one line

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_SAME_DIGITS = str.maketrans("123456789", "0" * 9)
_RANK = re.compile(r"(?:rank|\[default|pid)[ :=_]{0,3}([0-9]{1,9})|^\[?([0-9,]{1,9})(?:: |\])")
_EPOCH_HEADING = re.compile(r"epoch ([0-9]{1,9})/[0-9]{1,9}")
_LOSS_VALUE = re.compile(r"loss[\w\"')]{0,24}(?: value)?[ :=\"']{1,8}-?[0-9]{1,9}\.[0-9]")
_HELD_OUT_SCORE = re.compile(r"(?:val|test)[\w/ -]{0,40}(?:acc|ppl|perplexity|bpb)")
_LOSS_PAIR = re.compile(r"\W{1,4}train loss [0-9.]{1,24}, val loss [0-9.]{1,24}")
_LOSS_AT = re.compile(r"loss\b[^:=|,]{0,32} (?:at|after|for|on) $")
_ITS_VALUE = re.compile(r" ?(?::|=|is) {0,4}(?=-?[0-9]|nan)")
_UP_TO_A_NUMBER = re.compile(r"[^0-9]*")
_OPEN_CALL = re.compile(r"[a-z]\((?:[^()]|\([^()]*\))*$")
_LAST_WORD = re.compile(r"([a-z]+)[ :]*$")
_SETTING = re.compile(r"\b(?:max|min|total|num|last|first|start|initial|final|next|micro|time|decay|accumulation) $")
_MENTION = re.compile(r"\b(?:at|from|after|before|to|until|on|for|in|of|by|every|per|each|the|a|this|since|during) $")
_SUMMARY = _whole_word(r"final|finished|completed?|done")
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


def _read_line(line: str) -> list[Entry]:
    count = find_count(line)
    if count and len(copies := _split_ranks(line, count.digits_at)) > 1:
        return [entry for copy in copies if (entry := _read_entry(copy, find_count(copy)))]
    return [entry] if (entry := _read_entry(line, count)) else []


def _split_ranks(line: str, count_at: int) -> list[str]:
    """Splits the text of several ranks that share a line. Each copy opens as the line does, up to its count."""
    shape = line.translate(_SAME_DIGITS)
    opening = shape[: count_at + 1]
    starts = [0]
    start = 0
    while count_at and len(starts) < _MAX_MERGED_RANKS and (start := shape.find(opening, start + len(opening))) > 0:
        only_a_count = line[count_at:start].isdigit()
        if only_a_count or (
            line[start - 1] not in " _/" and _after_count(line, start + count_at) == _after_count(line, count_at)
        ):
            starts.append(start)
    return [line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _after_count(line: str, count_at: int) -> str:
    return line[count_at : count_at + 32].translate(_WITHOUT_DIGITS)[:4]


def _read_entry(line: str, count: Count | None) -> Entry | None:
    """Decides whether the count of one rank's line is a training step."""
    if not count:
        if heading := _EPOCH_HEADING.fullmatch(line):
            return Entry(Kind.EPOCH_HEADING, {}, epoch=int(heading[1]))
        return _other_entry(line, None)
    before, after = _before(line, count), line[count.end :]
    if _LOSS_AT.search(before) and (value := _ITS_VALUE.match(after)):  # `loss at step 200: 1.25`
        after = f" loss: {after[value.end() :]}"
    context = f"{before} {_UP_TO_A_NUMBER.findall(after[:_CONTEXT_LENGTH])[0]}"
    stands_alone = _stands_alone(line, count, before, after)
    if not (stands_alone or any(hint in line for hint in _TRAINING_HINTS)) or _is_other_work(before, context):
        return _other_entry(line, count)
    if count.name == "sum" and _SUMMARY.search(line):
        return _other_entry(line, count)
    metrics = read_metrics(f"{line[: count.start]} | {after}")
    is_training = _has_training_loss if count.may_be_a_setting else _shows_training  # not `batch: 32, lr: 0.1`
    if _is_evaluation(context, metrics) or not (stands_alone or is_training(metrics)):
        return _other_entry(line, count, metrics)
    kind = Kind.LOSS_PAIR if _LOSS_PAIR.fullmatch(after) else Kind.SAMPLES if count.name == "samples" else Kind.STEP
    return _step_entry(kind, line, count, metrics)


def _before(line: str, count: Count) -> str:
    return line[max(0, count.start - _CONTEXT_LENGTH) : count.start]


def _stands_alone(line: str, count: Count, before: str, after: str) -> bool:
    """Whether the count is a step even with no loss or learning rate beside it."""
    if count.name in ("other", "sum", "fraction") or _MENTION.search(before[-16:]):
        return False
    terse = _TERSE.match(after[:_CONTEXT_LENGTH]) or (count.total is None and _ONE_WORD.fullmatch(after))
    if not terse or _DOCKER.match(after):
        return False
    label = line[count.start : count.digits_at]
    if " = " in label or "=[" in label or ("{" not in before and ('"' in label or "'" in label)):  # code or settings
        return False
    if count.name in ("global", "step", "iter", "terse") or EPOCH.search(before):
        return True
    if (word := _LAST_WORD.search(before[-24:])) and word[1] not in _INTRODUCES_STEPS:
        return False
    return count.total is not None or label == "batch "


def _is_other_work(before: str, context: str) -> bool:
    return bool(
        _SETTING.search(before[-16:])
        or _OTHER_WORK.search(context)
        or ("warm" in before and _WARM_UP.search(before))
        or ("(" in before and _OPEN_CALL.search(before))
    )


def _is_evaluation(context: str, metrics: dict[str, float]) -> bool:
    if _EVALUATION.search(context):
        return not has_explicit_training_loss(metrics)
    return not _shows_training(metrics) and any(map(_HELD_OUT_NAME.search, metrics))


def _step_entry(kind: Kind, line: str, count: Count, metrics: dict[str, float]) -> Entry:
    epoch = count.epoch
    if epoch is None and ("ep" in line or "train: " in line) and (found := EPOCH.search(line)):
        epoch = to_int(found["epoch"])
        if found[0].startswith("train"):  # the 3 of `train: 3 [10/500]` is an epoch, and no metric
            metrics.pop("train", None)
    if epoch is not None:
        metrics.setdefault("epoch", float(epoch))
    rank = _RANK.search(line, 0, count.start)
    return Entry(kind, metrics, count.step, count.total, epoch, count.name, rank and (rank[1] or rank[2]))


def _other_entry(line: str, count: Count | None, metrics: dict[str, float] | None = None) -> Entry | None:
    """Reads a line that is no training step. `metrics` saves reading its numbers a second time."""
    scores = {}
    if _LOSS_VALUE.search(line) or _HELD_OUT_SCORE.search(line):
        metrics = read_metrics(line) if metrics is None else metrics
        if "{'loss': " in line or '{"loss": ' in line:
            return Entry(Kind.BAR_METRICS, metrics)
        if evaluation := _EVALUATION.search(line):
            scores = scores_among(metrics, "test_" if evaluation[0].startswith("test") else "val_")
        elif not (_OTHER_WORK.search(line) or _WARM_UP.search(line)):
            scores = scores_among(metrics)
    before = _before(line, count) if count else ""
    if any(map(_HELD_OUT_NAME.search, scores)) or (
        ("val" in before or "test" in before) and _EVALUATION.search(before)
    ):
        kind = Kind.EVALUATION
    elif ("checkpoint" in line or "saved" in line) and _CHECKPOINT.search(line):
        kind = Kind.CHECKPOINT
    else:
        return Entry(Kind.SCORES, scores) if scores else None
    return Entry(kind, scores, count.step, count.total) if count else Entry(kind, scores, NO_STEP)


# The user's own pattern

_INTEGER = re.compile(INTEGER)
_TOTAL = re.compile(rf" ?/ {{0,12}}({INTEGER})")


def _read_with_pattern(pattern: re.Pattern[str], plain: str, kind: Kind) -> list[Entry]:
    group = pattern.groupindex.get("step", 1)
    if not (found := pattern.search(plain)) or not _INTEGER.fullmatch(digits := (found[group] or "").strip()):
        return []
    start, end = found.span(group)
    total = _TOTAL.match(plain, end)
    before = _normalize(plain[:start])
    line, at = f"{before} | {_normalize(plain[total.end() if total else end :])}", len(before)
    count = Count("pattern", to_int(digits), to_int(total[1]) if total else None, start=at, digits_at=at, end=at)
    return [_step_entry(kind, line, count, read_metrics(line))]


# Progress bars: tqdm's, Keras's, and those drawn with box characters

_TQDM_BAR = re.compile(
    r"""(?<![\w./]) (?P<count>[0-9.]{1,18}[kmgt]?) (?:/(?P<total>[0-9.]{1,18}[kmgt]?|\?)|[a-z]{1,12})
    \ \[[0-9:]{4,12} (?:<[0-9:?]{1,12})? ,\ {1,8}(?P<speed>[0-9.?]{1,12}) (?P<rate>[^,\]]{1,24})
    (?P<postfix>(?:[^\[\]]|\[[^\[\]]{0,64}\]){0,1024}) \]""",
    re.VERBOSE | re.ASCII,
)
_BOX_BAR = re.compile(
    r"[━─╸] {1,8}(?P<count>[0-9]{1,18})/(?P<total>[0-9]{1,18}) [0-9:• .-]{0,40}(?P<rate>it/s|s/it)(?P<postfix>.*)"
)
_KERAS_BAR = re.compile(
    r"(?P<count>[0-9]{1,18})/(?P<total>[0-9]{1,18}|unknown) (?:━{1,80} |\[[=>.]{1,80}\] - |- )?"
    r"(?:eta: [0-9:]{1,12}s?|[0-9]{1,9}s|[0-9:]{4,12}(?= [0-9]{1,9}[mu]?s/step))"
    r"(?:(?: - [0-9a-z]{1,12}/epoch)?(?: -)? [0-9]{1,9}[mu]?s/step)?(?P<postfix> - .*|$)"
)
_END_OF_LABEL = re.compile(r" {0,3}[0-9]{1,3}%(?:\|| [━─╸]| $)|[━─╸]")
_STEP_RATE = re.compile(r" ?(?:s/ ?)?(?:it|iters?|steps?|batch|batches|ba|updates?)(?:/s)?")
_EPOCH_RATE = re.compile(r" ?(?:s/ ?)?epochs?(?:/s)?")
_TRAINING_LABEL = re.compile(r"(?<![a-z])(?:train(?:ing)?|steps?|iter(?:ations?)?s?|(?:fine-?|pre)t[a-z]{3,7})\b")
_OTHER_ACTIVITY = re.compile(r"\b(?![a-z-]{0,5}(?:train|tun|learn|runn|warn))[a-z]{3,16}ing\b")
# `train` often names the data that is being prepared: a file, a folder, or the training set.
_NAMES_DATA = re.compile(
    r"""train(?:ing)? (?: [\w-]{0,64} (?:\.[a-z]|/(?!val|eval|step|iter))
      | [\ _-] (?:data|sets?\b|split|files?\b|shard|[0-9]{5}-of
                 |corpus|images|examples|samples|features|texts?\b|tokenizer|bpe) )
    | /train | steps?\.[a-z] | (?<!\ on\ )(?<!\ on\ the\ ) \b(?:dataset|tokeni[sz]ation|extraction|conversion)\b
    | \b(?:(?:down|pre)?load|map|filter|tokeni[sz]e|encode|extract|read|parse|(?:pre-?)?process|prep(?:are)?
      |(?:pre)?fetch|convert|cache|build|scan|copy|write|pack|shuffle|resize|embed)(?:\b|_train)""",
    re.VERBOSE | re.ASCII,
)
_ONLY_A_RANK = re.compile(r"\[?(?:rank|default)? ?[0-9]{0,9}\]?")
_ONLY_BATCHES = re.compile(r"(?:mini[ -]?)?batch(?:es)?")  # inference labels its bars so too
_COUNTS_EPOCHS = re.compile(r"\bepochs?\W*$")
_SPEED = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_EPOCH_THEN_STEP = re.compile(r"([0-9]{1,9})\|([0-9]{1,18})\|")  # torchtune
_EPOCH_THEN_MEMORY = re.compile(r"([0-9]{1,9})/[0-9]{1,9} {1,12}[0-9.]{1,8}g ")  # Ultralytics


class _Bar(NamedTuple):
    """A complete progress bar at the start of a line."""

    entry: Entry | None  # None for a bar that says nothing about training
    rest: str  # what was printed after it


def _read_bar(line: str, *, nested: bool) -> _Bar | None:
    if bar := _KERAS_BAR.match(line):
        metrics = read_metrics(bar["postfix"])
        return _Bar(_bar_entry(Kind.KERAS_BAR, bar, metrics) if _has_training_loss(metrics) else None, "")
    if bar := (" [" in line and ("/s" in line or "s/" in line) and _TQDM_BAR.search(line)) or _BOX_BAR.search(line):
        label = _END_OF_LABEL.split(line[: bar.start() + (bar.re is _BOX_BAR)], maxsplit=1)[0].rstrip(": ")
        return _Bar(_read_labelled_bar(label, bar, nested), line[bar.end() :].strip())
    return None


def _read_labelled_bar(label: str, bar: re.Match[str], nested: bool) -> Entry | None:
    if _COUNTS_EPOCHS.search(label) or _EPOCH_RATE.fullmatch(bar["rate"]):
        return Entry(Kind.EPOCHS_BAR, {})
    if _EVALUATION.search(label):
        return Entry(Kind.EVALUATION, {}, NO_STEP)
    if _CHECKPOINT.search(label):
        return Entry(Kind.CHECKPOINT, {}, NO_STEP)
    if not bar["count"].isdigit() or not _STEP_RATE.fullmatch(bar["rate"]):
        return None
    if _OTHER_WORK.search(label) or _WARM_UP.search(label):
        return None
    text = f"{label} | {bar['postfix']}"
    entry = _bar_entry(Kind.BAR, bar, read_metrics(text))
    if found := _EPOCH_THEN_STEP.match(label):
        return _in_epoch(entry._replace(step=int(found[2]), total=None, name="global"), int(found[1]))
    if found := _EPOCH_THEN_MEMORY.match(label):
        return _in_epoch(entry._replace(metrics={}), int(found[1]))
    if (count := find_named_count(text)) and count.name == "global":
        entry = entry._replace(step=count.step, total=count.total, name="global")
    unlabelled = not entry.metrics and _ONLY_A_RANK.fullmatch(label)
    if unlabelled or (_ONLY_BATCHES.fullmatch(label) and not _shows_training(entry.metrics)):
        kind = Kind.INNER_BAR if nested and unlabelled else Kind.BARE_BAR
        maps_data = "ba" in bar["rate"].split("/")  # the unit of `datasets.map`
        bare = entry._replace(kind=kind, nested=nested, seconds_per_count=_bar_pace(bar))
        return bare if entry.total and not maps_data else None
    return _if_training(entry, label)


def _if_training(entry: Entry, label: str) -> Entry | None:
    """Keeps a bar that shows a loss, or whose label names training or an epoch."""
    epoch = EPOCH.search(label)
    if not _shows_training(entry.metrics) and (
        _OTHER_ACTIVITY.search(label) or _NAMES_DATA.search(label) or not (epoch or _TRAINING_LABEL.search(label))
    ):
        return None
    if not epoch:
        return entry
    number = to_int(epoch["epoch"])
    if epoch["epochs"] and to_int(epoch["epochs"]) == entry.total and abs(entry.step - number) <= 1:
        return Entry(Kind.EPOCHS_BAR, {})  # `Epoch 3/10: 2/10`
    return _in_epoch(entry, number)


def _bar_entry(kind: Kind, bar: re.Match[str], metrics: Mapping[str, float]) -> Entry:
    total = int(bar["total"]) if (bar["total"] or "").isdigit() else None
    return Entry(kind, metrics, int(bar["count"]), total, name="bar")


def _in_epoch(entry: Entry, epoch: int) -> Entry:
    return entry._replace(epoch=epoch, metrics={**entry.metrics, "epoch": float(epoch)})


def _bar_pace(bar: re.Match[str]) -> float:
    if bar.re is not _TQDM_BAR or not _SPEED.fullmatch(bar["speed"]) or not (speed := float(bar["speed"])):
        return 0.0
    return 1 / speed if bar["rate"].endswith("/s") else speed
