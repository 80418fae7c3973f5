"""Learns the shapes of lines that only look like steps, so that a crowd of them hides no real one."""

from __future__ import annotations

from collections.abc import Callable

from .sieve import line_start

_MOST_NEW = 16  # shapes judged for one look at a chunk
_MOST_SHAPES = 1024
_LONGEST_SHAPE = 1024


class Decoys:
    def __init__(self, might_count: Callable[[str], bool]) -> None:
        self._might_count = might_count
        self._stand_ins: dict[bytes, bytes] = {}  # blanks for a decoy's shape, and itself for a step's

    def among(self, block: bytes, shape: bytes, ends: list[int]) -> bool:
        """Whether any of these lines is a decoy. A shape is judged only once it has come twice."""
        if len(self._stand_ins) > _MOST_SHAPES:
            self._stand_ins.clear()
        most_known = len(self._stand_ins) + _MOST_NEW
        seen: set[bytes] = set()
        for end in ends:
            start = line_start(shape, end)
            line = shape[start:end]
            if line not in seen:
                seen.add(line)
            elif line not in self._stand_ins and len(self._stand_ins) < most_known and len(line) <= _LONGEST_SHAPE:
                real = self._might_count(block[start:end].decode(errors="replace"))
                self._stand_ins[line] = line if real else b" " * len(line)
        return any(self._stand_ins.get(line, line) != line for line in seen)

    def blanked(self, shape: bytes) -> bytes:
        lines = shape.split(b"\n")
        return b"\n".join(map(self._stand_ins.get, lines, lines))
