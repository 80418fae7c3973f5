"""The recent past of each quantity, a second at a time."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from .snapshot import Series, mean

_Key = TypeVar("_Key", bound=Hashable)


class History(Generic[_Key]):
    def __init__(self, seconds: int) -> None:
        self.second = 0
        self._seconds = seconds
        self._series: dict[_Key, collections.deque[float | None]] = {}
        self._this_second: dict[_Key, list[float | None]] = {}

    def add(self, now: float, values: Mapping[_Key, float | None]) -> None:
        second = math.floor(now)
        passed = min(second - self.second, self._seconds)
        self.second = second
        if passed:
            self._this_second.clear()
            for series in self._series.values():
                # One second can slip between two readings. Any more is a gap.
                series.extend(itertools.repeat(series[-1] if passed == 2 else None, passed))
        for key, value in values.items():
            if key not in self._series:
                self._series[key] = collections.deque([None], maxlen=self._seconds)
            self._this_second.setdefault(key, []).append(value)
            self._series[key][-1] = mean(self._this_second[key])

    def series(self) -> dict[_Key, Series]:
        return {key: tuple(series) for key, series in self._series.items()}
