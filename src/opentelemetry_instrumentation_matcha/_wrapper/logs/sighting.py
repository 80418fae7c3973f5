"""What one line shows, judged without the lines before it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Kind(enum.Enum):
    LINE = enum.auto()
    SAMPLES = enum.auto()  # a line whose count is probably of samples, in batches of unknown size
    ESTIMATE = enum.auto()  # only a training and a validation loss: evaluation, unless the job prints nothing else
    BAR = enum.auto()
    BARE_BAR = enum.auto()  # no label and no loss, so it could be any loop
    INNER_BAR = enum.auto()  # a bare bar beneath another: training under a bar of epochs, and otherwise evaluation
    EPOCHS_BAR = enum.auto()
    KERAS_BAR = enum.auto()  # its epoch is on a line of its own, and evaluation draws the same bar
    EPOCH = enum.auto()  # that line
    BAR_METRICS = enum.auto()  # a dict with a loss and no step, which belongs to the bar's count
    METRICS = enum.auto()  # no training step, but scores worth keeping
    EVALUATION = enum.auto()  # a line or a bar, perhaps with scores
    CHECKPOINT = enum.auto()


BARS = (Kind.BAR, Kind.BARE_BAR, Kind.KERAS_BAR)
PAUSES = (Kind.EVALUATION, Kind.CHECKPOINT)
UNNAMED = -1  # the step of a pause that names none


class Sighting(NamedTuple):
    kind: Kind
    metrics: Mapping[str, float]
    step: int = 0
    total: int | None = None
    epoch: int | None = None
    name: str = ""  # what the line calls its count
    rank: str | None = None
    nested: bool = False  # a bare bar that is drawn beneath another
    pace_s: float = 0.0  # a bare bar's time for each count; 0 if it shows none
