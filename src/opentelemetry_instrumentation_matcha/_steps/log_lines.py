"""Steps that a program reports in its log, as `matcha wrap` reads them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class LogReport(NamedTuple):
    """What one line of a log says about training."""

    step: int | None  # as printed; None for a line that is no training step but has scores worth recording
    advance: int | None  # steps since the last report: 0 for a repeat, None if it cannot be known
    metrics: Mapping[str, float]
    annotate: bool  # whether text may be appended to the line
    pause: bool = False  # the line shows evaluation or a checkpoint, and training may go on from here
    resumed: bool = False  # the steps of `advance` all ran after the last line with `pause`
