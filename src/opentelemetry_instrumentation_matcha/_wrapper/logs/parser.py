"""Turns one segment of output into a report."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from .bars import read_bar
from .counts import Count
from .lines import read_line, step_sighting
from .loops import Loops
from .metrics import read_metrics, reportable
from .sighting import BARS, PAUSES, Kind, Sighting
from .text import normalised, without_escapes
from .words import NUMBER, scores, to_int

LONGEST_LINE = 1 << 20

_CURSOR_UP = "\x1b[A"  # how tqdm returns from a bar drawn beneath another
_NUMBER = re.compile(NUMBER)
_TOTAL = re.compile(rf" ?/ {{0,12}}({NUMBER})")


class Report(NamedTuple):
    step: int | None  # as printed; None for a line that is no training step but has scores worth recording
    advance: int | None  # steps since the last report: 0 for a repeat, None if it cannot be known
    metrics: Mapping[str, float]
    annotate: bool  # whether text may be appended to the line
    pause: bool = False  # the line shows evaluation or a checkpoint, and training may go on from here
    resumed: bool = False  # the steps of `advance` all ran after the last line with `pause`


class LogParser:
    """One for each job. It holds the state that stdout and stderr share."""

    def __init__(self, step_pattern: str | None = None) -> None:
        self.step_pattern = None if step_pattern is None else _compile(step_pattern)
        self._loops = Loops()

    def parse(self, text: str) -> Report | None:
        """Reads one segment, with any escape codes and backspaces still in it."""
        sightings, annotate = self._read(text)
        report = None
        for seen in sightings:
            step, advance, pause, resumed = self._loops.follow(seen)
            metrics = {} if step is None and (seen.kind in BARS or seen.kind is Kind.INNER_BAR) else seen.metrics
            if step is None and seen.kind is Kind.ESTIMATE:
                metrics = scores(metrics, "")
            if (metrics := reportable(metrics)) or step is not None or pause:
                report = _joined(report, Report(step, advance, metrics, annotate and step is not None, pause, resumed))
        return report

    def might_count(self, text: str) -> bool:
        """Whether a segment could bear on the count of steps. Asking changes nothing."""
        return any(seen.kind not in (Kind.METRICS, *PAUSES) for seen in self._read(text)[0])

    def pass_over(self, lines: int) -> None:
        """Notes that some lines, which may have been steps, will not be parsed."""
        self._loops.pass_over(lines)

    def _read(self, text: str) -> tuple[list[Sighting], bool]:
        """What the segment shows, and whether it may be annotated."""
        if len(text) > LONGEST_LINE:
            return [], False
        plain = without_escapes(text)
        line = normalised(plain)
        bar = read_bar(line, nested=text.endswith(_CURSOR_UP))
        annotate = not bar and not (line.endswith("}") and '{"' in line.replace("{ ", "{"))
        if self.step_pattern:
            return _matches(self.step_pattern, plain, Kind.BAR if bar else Kind.LINE), annotate
        if not bar:
            return read_line(line), annotate
        return ([bar.sighting] if bar.sighting else []) + (read_line(bar.rest) if bar.rest else []), annotate


def _compile(step_pattern: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(step_pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{step_pattern!r} is not a regular expression: {error}") from None
    if not pattern.groups:
        raise ValueError(f"{step_pattern!r} has no group; put the step number in parentheses, as in 'step (\\d+)'")
    return pattern


def _matches(pattern: re.Pattern[str], plain: str, kind: Kind) -> list[Sighting]:
    group = pattern.groupindex.get("step", 1)
    if not (found := pattern.search(plain)) or not _NUMBER.fullmatch(number := (found[group] or "").strip()):
        return []
    start, end = found.span(group)
    total = _TOTAL.match(plain, end)
    before = normalised(plain[:start])
    line = f"{before} | {normalised(plain[total.end() if total else end :])}"
    count = Count("pattern", to_int(number), to_int(total[1]) if total else None, *[len(before)] * 3)
    return [step_sighting(kind, line, count, read_metrics(line))]


def _joined(first: Report | None, second: Report) -> Report:
    """One report for a line that holds two. It is named for the one that moved the count."""
    if first is None:
        return second
    main, other = (second, first) if first.step is None or (second.step and second.advance != 0) else (first, second)
    advances = [report.advance for report in (first, second) if report.step is not None]
    advance = None if not advances or None in advances else sum(filter(None, advances))
    metrics = reportable({**other.metrics, **main.metrics})
    pause, resumed = second.pause or (first.pause and second.advance == 0), first.resumed or second.resumed
    return main._replace(advance=advance, metrics=metrics, pause=pause, resumed=resumed and not first.pause)
