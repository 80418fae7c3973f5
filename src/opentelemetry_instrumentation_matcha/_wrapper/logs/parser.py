"""Turns a job's output into reports of steps and metrics, and keeps up with any amount of it.

Parsing a line in Python is slow, and the job waits while its pipe is full. So each block of lines is first searched
for keywords in bulk, and only the lines that hold one, the candidates, are parsed. When even those are too many, they
are a flood, of which only the first and last few are parsed. benchmarks/log_parser.py measures the throughput.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping

from ..._semconv import MOST_VALUES
from ..._steps.log_lines import LogReport
from .classify import PAUSES, TRAINING_BARS, Kind, classify, is_whole_bar, scores_among, without_escapes
from .counting import StepCounting

_MAX_LINE_BYTES = 1 << 20  # a longer line passes unread, so that memory stays flat
_MAX_NAME_LENGTH = 64  # anything longer is a sentence, not a name

_MAX_CANDIDATES = 128  # in one read; more are a flood, whose steps share one energy window anyway
_FULL_PIPE_BYTES = 48 * 1024  # of a pipe's 64 KiB: the job may be waiting for us, so a flood starts sooner
_MAX_CANDIDATES_IN_FULL_PIPE = 12
_FLOOD_EDGE = 4  # lines parsed at each end of a flood, to learn the count's stride
_EXACTLY_COUNTED_LINES = 8000  # of floods; after these the count is high enough that a loose bound will do
_MAX_FILTER_ROUNDS = 4  # each takes out more false positives, and searches the whole block again


class LogParser:
    """Parses a job's lines one by one. There is one for each job, since stdout and stderr share a count of steps.

    Raises:
        ValueError: If `step_pattern` is not a regular expression with a group.
    """

    def __init__(self, step_pattern: str | None = None) -> None:
        self.step_pattern = None if step_pattern is None else _compile(step_pattern)
        self._counting = StepCounting()

    def parse(self, text: str) -> LogReport | None:
        """Reads one line, with any escape codes and backspaces still in it."""
        entries, takes_suffix = classify(text, self.step_pattern)
        report = None
        for entry in entries:
            step, advance, pause, resumed, guess = self._counting.follow(entry)
            metrics = entry.metrics
            if step is None and entry.kind in (*TRAINING_BARS, Kind.INNER_BAR):
                metrics = {}
            elif step is None and entry.kind is Kind.LOSS_PAIR:
                metrics = scores_among(metrics)
            if (metrics := _recordable(metrics)) or step is not None or pause:
                latest = LogReport(step, advance, metrics, takes_suffix and step is not None, pause, resumed, guess)
                report = _merge(report, latest) if report else latest
        return report

    def might_count(self, text: str) -> bool:
        """Whether a line could bear on the count of steps. Asking changes nothing."""
        return any(entry.kind not in (Kind.SCORES, *PAUSES) for entry in classify(text, self.step_pattern)[0])

    def skip(self, lines: int) -> None:
        """Notes that some lines, which may have been steps, will not be parsed."""
        self._counting.skip(lines)


def _compile(step_pattern: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(step_pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{step_pattern!r} is not a regular expression: {error}") from None
    if not pattern.groups:
        raise ValueError(f"{step_pattern!r} has no group; put the step number in parentheses, as in 'step (\\d+)'")
    return pattern


def _recordable(metrics: Mapping[str, float]) -> dict[str, float]:
    kept = [(name, value) for name, value in metrics.items() if math.isfinite(value) and len(name) <= _MAX_NAME_LENGTH]
    if len(kept) > MOST_VALUES:
        kept.sort(key=lambda metric: "loss" not in metric[0])
    return dict(kept[:MOST_VALUES])


def _merge(first: LogReport, second: LogReport) -> LogReport:
    """Makes one report for a line that holds two. It has the step of the one that moved the count."""
    main, other = (second, first) if first.step is None or (second.step and second.advance != 0) else (first, second)
    advances = [report.advance for report in (first, second) if report.step is not None]
    advance = None if not advances or None in advances else sum(filter(None, advances))
    metrics = _recordable({**other.metrics, **main.metrics})
    pause, resumed = second.pause or (first.pause and second.advance == 0), first.resumed or second.resumed
    return main._replace(advance=advance, metrics=metrics, pause=pause, resumed=resumed and not first.pause)


class LogStream:
    """Cuts the bytes of one output stream into lines for a parser. A carriage return ends a line too."""

    def __init__(self, parser: LogParser) -> None:
        self._parser = parser
        self._unfinished = bytearray()  # kept only until it is too long to parse
        self._peeked = 0  # its length when `peek` last looked
        self._parsed = 0  # its length when `peek` last parsed it
        self._skipped = 0
        self._false_positives = _FalsePositives(parser.might_count)

    def feed(self, chunk: bytes) -> list[tuple[int, LogReport]]:
        """Gives the reports of the lines that end in this chunk, each with the offset of its terminator."""
        stop = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        reports = []
        if stop:
            first = min(end for end in (chunk.find(b"\n"), chunk.find(b"\r")) if end >= 0)
            self._keep(chunk[:first])
            if report := self.close():
                reports.append((first, report))
            reports += [(first + end, report) for end, report in self._parse_block(chunk[first:stop])]
        self._keep(chunk[stop:])
        return reports

    def peek(self) -> LogReport | None:
        """Parses the unfinished line now if it is a whole progress bar, whose terminator comes a step late."""
        if len(self._unfinished) in (0, self._peeked) or len(self._unfinished) > _MAX_LINE_BYTES:
            return None
        self._peeked = len(self._unfinished)
        if not is_whole_bar(text := self._unfinished.decode(errors="replace")):
            return None
        self._parsed = self._peeked
        return self._parser.parse(text)

    def close(self) -> LogReport | None:
        """Ends the unfinished line, and gives its report unless `peek` already has."""
        line, parsed = bytes(self._unfinished), self._parsed
        self._unfinished.clear()
        self._peeked = self._parsed = 0
        if len(line) == parsed or len(line) > _MAX_LINE_BYTES:
            return None
        return next((report for _, report in self._parse_block(line + b"\n")), None)

    def _keep(self, text: bytes) -> None:
        self._unfinished += text[: _MAX_LINE_BYTES + 1 - len(self._unfinished)]

    def _parse_block(self, block: bytes) -> list[tuple[int, LogReport]]:
        """Parses the candidates among some whole lines. A line is known by the offset of its end."""
        shape = block.translate(_SHAPE)
        limit = _MAX_CANDIDATES if len(block) < _FULL_PIPE_BYTES else _MAX_CANDIDATES_IN_FULL_PIPE
        if pattern := self._parser.step_pattern:
            ends = _find_matches(pattern, block)
        else:
            shape, ends = self._find_likely_steps(block, shape, limit)
        if len(ends) <= limit:
            return self._parse_lines(block, shape, ends)
        head, tail = (ends[:_FLOOD_EDGE], ends[-_FLOOD_EDGE:]) if pattern else _find_flood_edges(shape)
        reports = self._parse_lines(block, shape, head)
        self._skip(block, shape, head[-1] + 1, _line_start(shape, tail[0]))
        return reports + self._parse_lines(block, shape, tail)

    def _find_likely_steps(self, block: bytes, shape: bytes, limit: int) -> tuple[bytes, list[int]]:
        """Finds the candidates. While they are a flood, false positives are blanked out of the shape."""
        ends = _find_candidates(shape, 0, len(shape), limit)
        for _ in range(_MAX_FILTER_ROUNDS):
            if len(ends) <= limit or not self._false_positives.are_among(block, shape, ends):
                break
            shape = self._false_positives.blank_out(shape)
            ends = _find_candidates(shape, 0, len(shape), limit)
        return shape, ends

    def _skip(self, block: bytes, shape: bytes, start: int, stop: int) -> None:
        """Tells the parser how many steps it may have missed. A tight bound costs more, and matters only early on."""
        if self._skipped < _EXACTLY_COUNTED_LINES and not self._parser.step_pattern:
            lines = len(_find_candidates(shape, start, stop, limit=stop))
        else:
            lines = max(block.count(b"\n", start, stop), block.count(b"\r", start, stop))
        self._skipped += lines
        self._parser.skip(lines)

    def _parse_lines(self, block: bytes, shape: bytes, ends: list[int]) -> list[tuple[int, LogReport]]:
        lines = ((end, block[_line_start(shape, end) : end]) for end in ends)
        return [
            (end, report)
            for end, line in lines
            if len(line) <= _MAX_LINE_BYTES and (report := self._parser.parse(line.decode(errors="replace")))
        ]


# Finding candidates, with no Python call for each line

# A block's shape matches it byte for byte: lower case, every digit 0, `:` for `=`, and a line feed ending every line.
_SHAPE = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ123456789=\r\t", b"abcdefghijklmnopqrstuvwxyz000000000:\n ")
# As after `step`, or after `steps`, `step_idx`, `step_num` and `step_count`.
_THEN_A_NUMBER = rb"""(?:s|[_inc][a-z]{1,6}|)[ :#"'\[(]*[0\x1b]"""
_A_SCORE = rb"[ _/](?:acc|ppl|perplexity|bpb)"
# Each starts with a literal, which `re` finds ten times as fast as it finds one of several.
_KEYWORDS = [
    re.compile(keyword + rb"[^\n]*")
    for keyword in (
        rb"st(?:ep" + _THEN_A_NUMBER + rb"|(?<=test)" + _A_SCORE + rb")",
        rb"it(?:(?:er(?:ation|\(train\)|)|r)" + _THEN_A_NUMBER + rb"|/s| \[0)",
        rb"""loss(?:[^ a-z:\n][^ :\n]{0,24}|es| train| value|)[ :"'\[]+(?:[-.0\x1b]|nan|inf|tensor|array)""",
        rb"/(?:it\b|\x1b|[ 0][ 0,]{0,32}[\[\](\x1b])",
        rb"ch(?:eckpoint(?![^ :\n])|(?<=epoch|batch)" + _THEN_A_NUMBER + rb")",
        rb"lr[ :]+[0\x1b]",
        rb"l:(?:(?<=trl:)|(?<=[ |,_t]l:)) *(?:-?0+\.0|nan)",
        rb"v(?:al[a-z]{0,7}" + _A_SCORE + rb"|ed(?<=saved))",
    )
]


def _find_candidates(shape: bytes, start: int, stop: int, limit: int) -> list[int]:
    """Finds the lines that hold a keyword, in order. Once it has more than `limit`, it gives up on the rest."""
    ends: set[int] = set()
    for keyword in _KEYWORDS:
        ends.update(map(re.Match.end, itertools.islice(keyword.finditer(shape, start, stop), limit + 1)))
        if len(ends) > limit:
            break
    return sorted(ends)


def _find_flood_edges(shape: bytes) -> tuple[list[int], list[int]]:
    """Finds the first and the last few candidates, without searching what lies between."""

    def widen(find: Callable[[int], list[int]]) -> list[int]:
        size = 256
        while len(ends := find(size)) < _FLOOD_EDGE and size < len(shape):
            size *= 2
        return ends

    head = widen(lambda size: _find_candidates(shape, 0, _line_start(shape, size), size))
    tail = widen(lambda size: _find_candidates(shape, max(0, len(shape) - size), len(shape), size))
    return head[:_FLOOD_EDGE], tail[-_FLOOD_EDGE:]


def _find_matches(pattern: re.Pattern[str], block: bytes) -> list[int]:
    """Finds the lines that the user's pattern matches."""
    block = block.replace(b"\r", b"\n")
    lines = without_escapes(block.decode(errors="replace")).split("\n")[:-1]
    if not any(matches := list(map(pattern.search, lines))):
        return []
    lengths = itertools.accumulate(map(len, block.split(b"\n")))
    return list(itertools.compress(map(int.__add__, lengths, itertools.count()), matches))


def _line_start(shape: bytes, end: int) -> int:
    return shape.rfind(b"\n", 0, end) + 1


class _FalsePositives:
    """Learns the shapes of candidates that are never steps, so that a flood of them hides no real one."""

    _MAX_LEARNT_AT_ONCE = 16  # each costs a parse
    _MAX_SHAPES = _MAX_SHAPE_BYTES = 1024  # about a megabyte in all

    def __init__(self, might_count: Callable[[str], bool]) -> None:
        self._might_count = might_count
        self._replacements: dict[bytes, bytes] = {}  # blanks for a false positive's shape, and itself for a step's

    def are_among(self, block: bytes, shape: bytes, ends: list[int]) -> bool:
        """Whether any of these lines is a false positive. A shape is judged only once it has come twice."""
        known = self._replacements
        if len(known) > self._MAX_SHAPES:
            known.clear()
        room = len(known) + self._MAX_LEARNT_AT_ONCE
        seen: set[bytes] = set()
        for end in ends:
            start = _line_start(shape, end)
            line = shape[start:end]
            if line not in seen:
                seen.add(line)
            elif line not in known and len(known) < room and len(line) <= self._MAX_SHAPE_BYTES:
                might_count = self._might_count(block[start:end].decode(errors="replace"))
                known[line] = line if might_count else b" " * len(line)
        return any(known.get(line, line) != line for line in seen)

    def blank_out(self, shape: bytes) -> bytes:
        """Replaces every known false positive with spaces."""
        lines = shape.split(b"\n")
        return b"\n".join(map(self._replacements.get, lines, lines))
