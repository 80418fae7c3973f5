"""Picks out of a block of output the lines worth parsing, with no Python call for each line."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from .text import without_escapes

_FOLD = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ123456789\r\t", b"abcdefghijklmnopqrstuvwxyz000000000\n ")
_THEN_A_NUMBER = rb"""[ :=#"'\[(]*[0\x1b]"""
# Each starts with a literal, which `re` finds ten times as fast as it finds one of several.
_CUES = [
    re.compile(cue + rb"[^\n]*")
    for cue in (
        rb"step(?:s|_num|)" + _THEN_A_NUMBER,
        rb"it(?:(?:er|erations?|ers|er_num|er\(train\)|r)" + _THEN_A_NUMBER + rb"|/s| \[0)",
        rb"""loss(?:[^ a-z:=\n][^ :=\n]{0,24}|es| train| value|)[ :="'\[]+(?:[-.0\x1b]|nan|inf|tensor|array)""",
        rb"/(?:it\b|\x1b|[ 0][ 0,]{0,32}[\[\](\x1b])",
        rb"ch(?:eckpoint(?![^ :\n])|(?<=epoch|batch)(?:_idx|)" + _THEN_A_NUMBER + rb")",
        rb"lr[ :=]+[0\x1b]",
        rb"v(?:al[a-z]{0,7}[ _/](?:acc|ppl|perplexity|bpb)|ed(?<=saved))",
        rb"test[ _/](?:acc|ppl|perplexity|bpb)",
    )
]


def fold(block: bytes) -> bytes:
    """The block's shape, byte for byte: lower case, every digit 0, and every line ending in a line feed."""
    return block.translate(_FOLD)


def cued_lines(shape: bytes, start: int, stop: int, most: int) -> list[int]:
    """Where the lines that hold a cue end, in order. Once it has found more than `most`, it returns any of them."""
    ends: set[int] = set()
    for cue in _CUES:
        ends.update(map(re.Match.end, itertools.islice(cue.finditer(shape, start, stop), most + 1)))
        if len(ends) > most:
            break
    return sorted(ends)


def first_cued(shape: bytes, lines: int) -> list[int]:
    size = 256
    while len(ends := cued_lines(shape, 0, shape.rfind(b"\n", 0, size) + 1, size)) < lines and size < len(shape):
        size *= 2
    return ends[:lines]


def last_cued(shape: bytes, lines: int) -> list[int]:
    size = 256
    while len(ends := cued_lines(shape, max(0, len(shape) - size), len(shape), size)) < lines and size < len(shape):
        size *= 2
    return ends[-lines:]


def line_start(shape: bytes, end: int) -> int:
    return shape.rfind(b"\n", 0, end) + 1


def matching_lines(pattern: re.Pattern[str], block: bytes) -> Iterator[int]:
    """Where the lines that the user's pattern matches end."""
    block = block.replace(b"\r", b"\n")
    lines = without_escapes(block.decode(errors="replace")).split("\n")[:-1]
    matches = list(map(pattern.search, lines))
    if not any(matches):
        return iter(())
    lengths = itertools.accumulate(map(len, block.split(b"\n")))
    return itertools.compress(map(int.__add__, lengths, itertools.count()), matches)
