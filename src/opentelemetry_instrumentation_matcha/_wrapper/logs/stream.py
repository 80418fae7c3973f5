"""Cuts one stream's bytes into segments, and keeps up with any amount of output."""

from __future__ import annotations

from . import sieve
from .bars import read_bar
from .decoys import Decoys
from .parser import LONGEST_LINE, LogParser, Report
from .text import normalised, without_escapes

_MOST_PARSED = 128  # lines in a chunk; more are a flood, and share one energy window anyway
_TORRENT_BYTES, _MOST_PARSED_IN_TORRENT = 48 * 1024, 12  # a pipe this full may be holding the job up
_FLOOD_EDGE = 4  # lines parsed at each end of a flood
_COUNTED_CLOSELY = 8000  # lines
_MOST_SIFTINGS = 4


class LogStream:
    """One for each output stream. A segment ends at a carriage return or a line feed."""

    def __init__(self, parser: LogParser) -> None:
        self._parser = parser
        self._unfinished = bytearray()  # kept only until it is too long to parse
        self._peeked = 0  # its length when `peek` last looked
        self._parsed = 0  # its length when `peek` last parsed it
        self._passed_over = 0
        self._decoys = Decoys(parser.might_count)

    def feed(self, chunk: bytes) -> list[tuple[int, Report]]:
        """The reports of the segments that end in this chunk, each with the offset of its terminator."""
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

    def peek(self) -> Report | None:
        """Parses the unfinished segment now if it is a whole progress bar, whose terminator comes a step late."""
        if len(self._unfinished) in (0, self._peeked) or len(self._unfinished) > LONGEST_LINE:
            return None
        self._peeked = len(self._unfinished)
        text = self._unfinished.decode(errors="replace")
        bar = read_bar(normalised(without_escapes(text)), nested=False)
        if not bar or bar.rest:
            return None
        self._parsed = self._peeked
        return self._parser.parse(text)

    def close(self) -> Report | None:
        """Ends the unfinished segment."""
        segment, parsed = bytes(self._unfinished), self._parsed
        self._unfinished.clear()
        self._peeked = self._parsed = 0
        if len(segment) == parsed or len(segment) > LONGEST_LINE:
            return None
        return next((report for _, report in self._parse_block(segment + b"\n")), None)

    def _keep(self, text: bytes) -> None:
        self._unfinished += text[: LONGEST_LINE + 1 - len(self._unfinished)]

    def _parse_block(self, block: bytes) -> list[tuple[int, Report]]:
        """Parses whole lines."""
        shape = sieve.fold(block)
        most = _MOST_PARSED if len(block) < _TORRENT_BYTES else _MOST_PARSED_IN_TORRENT
        if pattern := self._parser.step_pattern:
            ends = list(sieve.matching_lines(pattern, block))
            if len(ends) > most:
                return self._parse_flood(block, shape, ends[:_FLOOD_EDGE], ends[-_FLOOD_EDGE:])
        else:
            shape, ends = self._sift(block, shape, most)
            if len(ends) > most:
                head, tail = sieve.first_cued(shape, _FLOOD_EDGE), sieve.last_cued(shape, _FLOOD_EDGE)
                return self._parse_flood(block, shape, head, tail)
        return self._parse_lines(block, shape, ends)

    def _sift(self, block: bytes, shape: bytes, most: int) -> tuple[bytes, list[int]]:
        ends = sieve.cued_lines(shape, 0, len(shape), most)
        for _ in range(_MOST_SIFTINGS):
            if len(ends) <= most or not self._decoys.among(block, shape, ends):
                break
            shape = self._decoys.blanked(shape)
            ends = sieve.cued_lines(shape, 0, len(shape), most)
        return shape, ends

    def _parse_flood(self, block: bytes, shape: bytes, head: list[int], tail: list[int]) -> list[tuple[int, Report]]:
        reports = self._parse_lines(block, shape, head)
        self._pass_over(block, shape, head[-1] + 1, sieve.line_start(shape, tail[0]))
        return reports + self._parse_lines(block, shape, tail)

    def _pass_over(self, block: bytes, shape: bytes, start: int, stop: int) -> None:
        """Tells the parser how many steps it may have missed. A tight bound costs more, and matters only early on."""
        if self._passed_over < _COUNTED_CLOSELY and not self._parser.step_pattern:
            lines = len(sieve.cued_lines(shape, start, stop, stop))
        else:
            lines = max(block.count(b"\n", start, stop), block.count(b"\r", start, stop))
        self._passed_over += lines
        self._parser.pass_over(lines)

    def _parse_lines(self, block: bytes, shape: bytes, ends: list[int]) -> list[tuple[int, Report]]:
        lines = ((end, block[sieve.line_start(shape, end) : end]) for end in ends)
        return [
            (end, report)
            for end, line in lines
            if len(line) <= LONGEST_LINE and (report := self._parser.parse(line.decode(errors="replace")))
        ]
