"""The limit on how fast spans and histogram points are made."""

from __future__ import annotations


class TokenBucket:
    """Allows a steady rate, and a burst of up to `most`. It starts full."""

    def __init__(self, per_second: float, most: float) -> None:
        self._per_second = per_second
        self._most = self._left = most

    def take(self, wanted: int, after_s: float) -> int:
        """Take as many as are left of those wanted, `after_s` seconds since the last call, and return how many."""
        self._left = min(self._left + self._per_second * after_s, self._most)
        taken = max(0, min(wanted, int(self._left)))
        self._left -= taken
        return taken
