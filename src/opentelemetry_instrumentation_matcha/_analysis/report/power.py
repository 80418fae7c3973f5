"""Finds each GPU's power over time, from the best records that a run has."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import operator
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..process import Process
from ..summary import Interval
from .curves import Curve

# A counter ticks ten times a second, so energy over much less than this says little of power.
_SAMPLE_S = 0.45
_SHORTEST_SAMPLE_S = 0.2
_LEAST_RUNNING_TOTALS = 3  # with fewer, steps give a finer picture
_SHORTEST_MEAN_S = 0.01  # a window that barely touches a sample has no mean
# A record with under 5% of the next one's energy is a stall, and a sensor that stalls in a fifth of them is slow.
_STALL, _SLOW_SENSOR_STALLS = 0.05, 0.2
_SHORTEST_GAP_S = 2.0  # that breaks a line; running totals are a second apart


class _Samples(NamedTuple):
    ends: Sequence[float]
    seconds: Sequence[float]
    joules: Sequence[float]  # NaN where unknown, and 0 where a sensor had stopped


class GpuPower:
    """One GPU's power against Unix time. Its time may have gaps, which count for nothing."""

    def __init__(self, sources: Iterable[_Samples]) -> None:
        ends, seconds, joules = array("d"), array("d"), array("d")
        for source in sorted(sources, key=lambda source: source.ends[0]):
            reached = ends[-1] if ends else -math.inf  # another process may have reported the same time
            keep = [
                length >= _SHORTEST_SAMPLE_S and energy > 0 and end - length / 2 > reached
                for end, length, energy in zip(*source, strict=True)
            ]
            for column, values in zip((ends, seconds, joules), source, strict=True):
                column.extend(itertools.compress(values, keep))
        self.ends, self.seconds = ends, seconds
        self.watts = array("f", map(operator.truediv, joules, seconds))
        self._joules_before = array("d", itertools.accumulate(joules, initial=0.0))
        self._seconds_before = array("d", itertools.accumulate(seconds, initial=0.0))

    def __bool__(self) -> bool:
        return bool(self.ends)

    @property
    def span(self) -> Interval:
        return self.ends[0] - self.seconds[0], self.ends[-1]

    def joules_until(self, time: float) -> float:
        """Returns the energy that the GPU had used by then."""
        return self._until(time)[0]

    def mean_w(self, windows: Iterable[Interval]) -> float | None:
        """Returns the mean power over the known time in some windows, or None if there is none."""
        joules = seconds = 0.0
        for start, end in windows:
            (start_j, start_s), (end_j, end_s) = self._until(start), self._until(end)
            joules, seconds = joules + end_j - start_j, seconds + end_s - start_s
        return joules / seconds if seconds > _SHORTEST_MEAN_S and joules > 0 else None

    def curve(self, origin: float, points: int) -> Curve:
        """Returns watts against the seconds since `origin`, with NaN in each gap."""
        if len(self.ends) == 1:
            return Curve([time - origin for time in self.span], 2 * self.watts)
        rows = [int(row) for row in Curve(range(len(self.ends)), self.watts).thinned(points).x]
        times, watts = [], []
        for before, row in itertools.pairwise([rows[0], *rows]):
            time = self.ends[row] - self.seconds[row] / 2 - origin
            known_s = self._seconds_before[row + 1] - self._seconds_before[before + 1]
            if self.ends[row] - self.ends[before] - known_s > max(known_s, _SHORTEST_GAP_S):
                times.append(time)
                watts.append(math.nan)
            times.append(time)
            watts.append(self.watts[row])
        return Curve(times, watts)

    def _until(self, time: float) -> tuple[float, float]:
        row = bisect.bisect_right(self.ends, time)
        begun_s = max(0.0, time - self.ends[row] + self.seconds[row]) if row < len(self.ends) else 0.0
        begun_j = begun_s and begun_s * self.watts[row]
        return self._joules_before[row] + begun_j, self._seconds_before[row] + begun_s


def power_by_gpu(processes: Sequence[Process]) -> dict[str, GpuPower]:
    """Finds each GPU's power from running totals, else from steps as in usematcha's files, else from its total."""
    powers: dict[str, GpuPower] = {}
    frequent = [process for process in processes if len(process.running_s) >= _LEAST_RUNNING_TOTALS]
    for read, writers in ((_running_totals, frequent), (_steps, processes), (_running_totals, processes)):
        sources: dict[str, list[_Samples]] = collections.defaultdict(list)
        for process in writers:
            wanted = {index for index in process.ever_listed if process.gpu_key(index) not in powers}
            for index, samples in read(process, wanted):
                if samples.ends:
                    sources[process.gpu_key(index)].append(samples)
        powers |= {key: power for key, found in sources.items() if any((power := GpuPower(found)).watts)}
    return powers


def _running_totals(process: Process, wanted: set[int]) -> Iterator[tuple[int, _Samples]]:
    ends = [process.start + seconds for seconds in process.running_s]
    seconds = _differences(process.running_s)
    for index, column in process.running_j.by_index().items():
        if index in wanted:
            joules = _evened(_differences(column), seconds)
            # The total of a GPU that has gone silent still creeps, as its calibration settles.
            silent = set(process.states[index].silent_times) if index in process.states else set()
            if process.finished and silent.intersection(ends[-2:-1]):
                silent.add(ends[-1])
            for row in (row for row, end in enumerate(ends) if end in silent) if silent else ():
                joules[row] = math.nan
            yield index, _Samples(ends, seconds, joules)


def _evened(joules: array[float], seconds: Sequence[float]) -> array[float]:
    """Spreads the energy of a sensor that is slower than the records over those in which it stood still."""
    moves = [row for row, (before, own) in enumerate(itertools.pairwise(joules), 1) if before < _STALL * own]
    for row in moves if len(moves) >= max(2, _SLOW_SENSOR_STALLS * len(joules)) else ():
        first = row - 2 if row > 1 and joules[row - 2] < _STALL * joules[row] else row - 1
        if total_s := sum(seconds[first : row + 1]):
            watts = sum(joules[first : row + 1]) / total_s
            joules[first : row + 1] = array("d", (watts * length for length in seconds[first : row + 1]))
    return joules


def _steps(process: Process, wanted: set[int]) -> Iterator[tuple[int, _Samples]]:
    if not wanted or not (total_s := sum(process.step_seconds)):
        return
    rows = len(process.step_seconds)
    stride = min(rows, math.ceil(_SAMPLE_S * rows / max(total_s, _SAMPLE_S)))
    starts = range(0, rows - stride + 1, stride)

    def summed(column: array[float]) -> Sequence[float]:
        return column if stride == 1 else array("d", (sum(column[start : start + stride]) for start in starts))

    columns = process.steps.gpu_energy_j.by_index()
    if not columns and len(process.gpus) == 1:
        columns = dict.fromkeys(process.gpus, process.steps.energy_j)
    ends, seconds = process.step_ends[stride - 1 :: stride], summed(process.step_seconds)
    for index in wanted & columns.keys():
        yield index, _Samples(ends, seconds, summed(columns[index]))


def _differences(totals: Sequence[float]) -> array[float]:
    return array("d", map(operator.sub, totals, itertools.chain([0.0], totals)))
