"""Reduces a segment to the plain lines that the job meant to print."""

from __future__ import annotations

import re

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|\([0-B])")
_OUR_SUFFIX = re.compile(r" energy:[^ ]{1,32}/step avg_power:[^ ]{1,32} peak_power:[0-9.]{1,32}w")
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_SAME_DIGITS = str.maketrans("123456789", "0" * 9)
_MOST_READ = 8192
_MOST_MERGED = 16


def without_escapes(text: str) -> str:
    return _ESCAPE.sub("", text).replace("\b", "")


def normalised(plain: str) -> str:
    """In lower case, without our own suffix, and cut to its two ends if it is very long."""
    if len(plain) > _MOST_READ:
        start, end = plain[: _MOST_READ // 2], plain[-_MOST_READ // 2 :]
        plain = f"{start.rpartition(' ')[0]} | {end.partition(' ')[2]}"  # at spaces, so as not to halve a number
    return _OUR_SUFFIX.sub("", plain.lower()).replace("\t", "  ").strip()


def unmerged(line: str, count_at: int) -> list[str]:
    """Splits the text of several ranks that share a line: each copy opens as the line does, up to its count."""
    shape = line.translate(_SAME_DIGITS)
    opening = shape[: count_at + 1]
    starts = [0]
    start = 0
    while count_at and len(starts) < _MOST_MERGED and (start := shape.find(opening, start + len(opening))) > 0:
        only_a_count = line[count_at:start].isdigit()
        if only_a_count or (
            line[start - 1] not in " _/" and _sequel(line, start + count_at) == _sequel(line, count_at)
        ):
            starts.append(start)
    return [line[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def _sequel(line: str, count_at: int) -> str:
    return line[count_at : count_at + 32].translate(_WITHOUT_DIGITS)[:4]
