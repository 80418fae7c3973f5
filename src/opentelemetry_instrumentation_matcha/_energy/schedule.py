"""What the job was doing at each moment, in the form that the fit needs.

`Schedule` turns spans, which nest, overlap and are reported late, into adjoining segments, each with the name of its
innermost span. `Naming` splits the names that may hide several powers. `Layout` numbers the names that repeat, and
works out what a sensor would read if each had a given power.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

from .curve import HISTORY_S
from .readings import SensorWindow

MOST_NAMES = 12
"""How many names get a power of their own. The cost of a fit grows with the square of this."""

_BETWEEN = ""  # the name of the time in no span
_REVISION_S = 5.0  # news of a span can change this much of the past; anything older has been settled
_SLACK_S = 1.0  # ended spans are dropped in batches of this length, since each batch costs a sweep
_MOST_OPEN, _MOST_ENDED, _MOST_SEGMENTS, _MOST_DEPTH = 256, 5000, 10_000, 32  # bound the memory and a sweep's time
_NEGLIGIBLE_S = 1e-3  # far below any sensor's resolution, so a shorter time between two spans goes with the first
_ENCLOSING_S = 3.0  # a span this long is the setting for other threads' spans, and does not compete with them
_LONGEST_LATE_S = 2.0  # a longer span that is reported only at its end may find its start already settled

_LEAST_REPEATS = 3  # fewer spans say nothing of what is usual for their name
_STEP_CUTS = tuple(part / 6 for part in range(6))  # uses half of MOST_NAMES
_SPAN_CUTS = (0.0, 0.1, 0.3, 0.7, 0.9)  # finer at the ends, whose power a neighbour could be blamed for
_LEAST_CUT_SHARE = 0.2  # of the time; a name with less has too few readings to share among five parts
_LONG_RATIO, _LEAST_LONG_S = 4.0, 0.01  # well beyond jitter, and long enough for a sensor to see


@dataclass(eq=False, slots=True)
class Activity:
    """A span. One with no thread is reported only once it has ended, and need not nest with others."""

    name: str
    thread: int | None
    is_step: bool
    start: float = math.inf
    end: float = math.inf


class Segment(NamedTuple):
    """A period throughout which one span was the innermost."""

    start: float
    end: float
    name: Hashable  # None where no one name holds, as when spans overlap
    is_whole_step: bool = False


class Schedule:
    """The segments of the last half minute. Even reading it revises it, so it belongs to one thread."""

    def __init__(self) -> None:
        self.active_at = -math.inf
        """When a span last began or ended."""
        self._open: dict[Activity, None] = {}
        self._ended: deque[Activity] = deque(maxlen=_MOST_ENDED)
        self._segments: list[Segment] = []
        self._now = -math.inf
        self._late_until = -math.inf  # the end of the latest span that was reported only then
        self._valid_until = math.inf  # how far the segments need no revision

    def note(self, activity: Activity, start: float, end: float) -> None:
        """Say that an activity is open, with an infinite end, or that it has ended."""
        is_late = activity.thread is None
        if activity.end < math.inf or end < start or (is_late and end - start > _LONGEST_LATE_S):
            return
        self._valid_until = min(self._valid_until, activity.start, start)
        self.active_at = max(self.active_at, self._now)
        activity.start, activity.end = start, end
        if end < math.inf:
            self._open.pop(activity, None)
            self._ended.append(activity)
            if is_late:
                self._late_until = max(self._late_until, end)
        elif len(self._open) < _MOST_OPEN:
            self._open[activity] = None

    def clear(self) -> None:
        """Forget every span, which leaves nothing to fit."""
        self._open.clear()
        self._ended.clear()
        self._segments.clear()

    def advance(self, now: float) -> None:
        """Move on to the present, and drop the spans that no news can affect any more."""
        self._now, ended = now, self._ended
        if ended and ended[0].end < now - _REVISION_S - _SLACK_S:
            self._revise()
            while ended and ended[0].end < now - _REVISION_S:
                ended.popleft()

    def segments(self, start: float, end: float) -> list[Segment]:
        """Return those that a period touches, whole. They adjoin, but may stop short of either end."""
        self._revise()
        segments = self._segments
        first = bisect_right(segments, start, key=itemgetter(1))
        return segments[first : bisect_left(segments, end, key=itemgetter(0))]

    def _revise(self) -> None:
        """Rebuild the segments from the earliest time of which there is news."""
        segments, until = self._segments, self._now
        if until - self._late_until < _LONGEST_LATE_S:  # the next is under way, and has not been reported
            until = min(until, self._late_until)
        since = max(self._valid_until, self._now - _REVISION_S - 2 * _SLACK_S)
        if since >= until:
            return
        kept = bisect_left(segments, since, key=itemgetter(1))
        if kept < len(segments) and segments[kept].start > self._now - _REVISION_S:
            since = min(since, segments[kept].start)
        elif segments and (kept < len(segments) or since > segments[-1].end):
            last = segments[min(kept, len(segments) - 1)]
            segments[min(kept, len(segments) - 1) :] = [Segment(last.start, max(since, last.start), last.name)]
            kept = len(segments)
        del segments[kept:]
        if len(self._ended) == _MOST_ENDED:  # too many for any sensor to tell apart
            segments.append(Segment(since, until, None))
        else:
            self._sweep(since, until)
        self._valid_until = until
        old = bisect_left(segments, self._now - HISTORY_S, key=itemgetter(1))
        del segments[: max(old, len(segments) - _MOST_SEGMENTS)]

    def _sweep(self, since: float, until: float) -> None:
        """Go through the spans' starts and ends in order, and add a segment between each and the next."""
        live = [a for a in (*self._open, *reversed(self._ended)) if a.end > since and a.start < min(until, a.end)]
        live.sort(key=lambda activity: (activity.start, -activity.end))  # a parent before its child
        events = [(max(a.start, since), a) for a in live] + [(a.end, a) for a in live if a.end < until]
        events.sort(key=itemgetter(0))
        stack: dict[Activity, None] = {}
        for time, activity in events:
            self._extend(since, time, stack)
            since = time
            if activity in stack:
                del stack[activity]
            else:
                stack[activity] = None
        self._extend(since, until, stack)

    def _extend(self, start: float, end: float, stack: dict[Activity, None]) -> None:
        if end <= start:
            return
        name: Hashable = None
        segments, is_whole, is_step = self._segments, False, False
        if not stack:
            name = _BETWEEN
        elif len(stack) <= _MOST_DEPTH and (inner := self._innermost(stack)):
            name, is_step = inner.name, inner.is_step
            if inner.thread is not None and not any(a.is_step and a.thread is not None for a in stack):
                name = (name, "outside steps")  # an evaluation often has the names of training, and not its powers
            is_whole = inner.start >= start - _NEGLIGIBLE_S and inner.end <= end + _NEGLIGIBLE_S
            is_whole &= end - start > (inner.end - inner.start) / 2
        if segments and not is_whole:
            last = segments[-1]
            if end - start < _NEGLIGIBLE_S or (last.name == name and not last.is_whole_step):
                segments[-1] = Segment(last.start, end, last.name, last.is_whole_step)
                return
        segments.append(Segment(start, end, name, is_whole and is_step))

    def _innermost(self, stack: dict[Activity, None]) -> Activity | None:
        """Return None if two of them run side by side, so that neither accounts for the power."""
        inner = outer = None
        for activity in stack:  # in the order of their starts
            if inner is None or activity.end <= inner.end:
                inner = activity
            if activity.thread is not None:
                if outer and self._are_concurrent(outer, activity):
                    return None
                outer = activity
        return inner

    def _are_concurrent(self, earlier: Activity, later: Activity) -> bool:
        if min(earlier.end, self._now) - earlier.start > _ENCLOSING_S:
            return False
        straddles = later.end > earlier.end + _NEGLIGIBLE_S and later.start > earlier.start + _NEGLIGIBLE_S
        return straddles or later.thread != earlier.thread


class Naming(NamedTuple):
    """The rules for what gets a power of its own. A span's name is a start, but one name can hide several powers."""

    long_from_s: Mapping[Hashable, float] = {}
    """A wait that is far longer than usual is of another kind: the GPU has run out of work."""
    cut_names: frozenset[Hashable] = frozenset()
    """Power changes within these spans, in the same way each time."""
    cuts_steps: bool = False
    """A step with no spans inside it has phases all the same."""

    @classmethod
    def by_length(cls, segments: Iterable[Segment]) -> Naming:
        """Tell the long spans of each name from its short ones, where they differ enough."""
        long_from_s = {}
        for name, lengths in _lengths(s for s in segments if not s.is_whole_step).items():
            lengths.sort()
            short, long = lengths[max(_LEAST_REPEATS - 1, len(lengths) // 10)], lengths[-_LEAST_REPEATS]
            if long > max(_LONG_RATIO * short, _LEAST_LONG_S):
                long_from_s[name] = max(math.sqrt(short * long), long / _LONG_RATIO)
        return cls(long_from_s)

    def cutting(self, segments: Sequence[Segment]) -> Naming:
        """Also cut the names with the most time into parts, as far as there is room."""
        seconds = repeating_names(segments)
        room = (MOST_NAMES - len(seconds)) // (len(_SPAN_CUTS) - 1)
        least_s = _LEAST_CUT_SHARE * sum(seconds.values())
        return self._replace(cut_names=frozenset(name for name in list(seconds)[:room] if seconds[name] > least_s))

    def apply(self, segments: Sequence[Segment]) -> Sequence[Segment]:
        """Return the segments renamed and cut by these rules."""
        return list(self._renamed(segments)) if any(self) else segments

    def _renamed(self, segments: Iterable[Segment]) -> Iterator[Segment]:
        for start, end, name, is_whole_step in segments:
            is_long = end - start > self.long_from_s.get(name, math.inf)
            kind = (name, "long") if is_long else name
            cuts = _STEP_CUTS if is_whole_step and self.cuts_steps else _SPAN_CUTS if kind in self.cut_names else ()
            if cuts and math.isfinite(end):
                edges = pairwise([*(start + (end - start) * cut for cut in cuts), end])
                yield from (Segment(a, b, (kind, part)) for part, (a, b) in enumerate(edges))
            else:
                yield Segment(start, end, kind, is_whole_step)


def repeating_names(segments: Iterable[Segment]) -> dict[Hashable, float]:
    """Return the seconds of the repeating names that take the most time, the longest first."""
    totals = [(name, sum(lengths)) for name, lengths in _lengths(segments).items()]
    return dict(sorted(totals, key=lambda total: -total[1])[:MOST_NAMES])


def _lengths(segments: Iterable[Segment]) -> dict[Hashable, list[float]]:
    lengths = defaultdict(list)
    for start, end, name, _ in segments:
        lengths[name].append(end - start)
    return {name: own for name, own in lengths.items() if len(own) >= _LEAST_REPEATS and name is not None}


class Layout:
    """Segments with a column for each of some names. Column `len(names)` stands for all other time."""

    def __init__(self, segments: Sequence[Segment], names: Iterable[Hashable]) -> None:
        self.names = list(names)
        column_of, other = {name: column for column, name in enumerate(self.names)}, len(self.names)
        first, last = segments[0].start, segments[-1].end
        self._edges = [first - 1e3, *(s.start for s in segments), last, last + 1e3]  # so that no search falls off
        self._columns = [other, *(column_of.get(s.name, other) for s in segments), other]
        self._others_before = list(accumulate((column == other for column in self._columns), initial=0))

    def is_named(self, start: float, end: float) -> bool:
        """Say whether the names cover the whole of a period."""
        others, edges = self._others_before, self._edges
        is_inside = edges[1] <= start and end < edges[-2]
        return is_inside and others[bisect_right(edges, end)] == others[bisect_right(edges, start) - 1]

    def has_edge(self, start: float, end: float) -> bool:
        """Say whether a segment ends within a period."""
        return bisect_right(self._edges, start) != bisect_right(self._edges, end)

    def position(self, time: float) -> tuple[int, float]:
        """Return the column at a time, and for how long it has held."""
        i = bisect_right(self._edges, time) - 1
        return self._columns[i], time - self._edges[i]

    def pieces(self, start: float, end: float) -> Iterator[tuple[float, float, int]]:
        """Yield the start, end and column of each segment's part of a period."""
        edges, i = self._edges, bisect_right(self._edges, start)
        while (edge := edges[i]) < end:
            yield start, edge, self._columns[i - 1]
            start, i = edge, i + 1
        yield start, end, self._columns[i - 1]

    def seconds(self, start: float, end: float) -> list[float]:
        """Return each column's time within a period."""
        seconds = [0.0] * (len(self.names) + 1)
        for a, b, column in self.pieces(start, end):
            seconds[column] += b - a
        return seconds

    def shares(self, times: Sequence[float], window: SensorWindow) -> list[list[float]]:
        """Return, for each name, its share of the window of a reading at each time."""
        width, delay = window
        shares = [[0.0] * len(times) for _ in range(len(self.names) + 1)]
        for row, time in enumerate(times):
            for a, b, column in self.pieces(time - delay - width, time - delay):
                shares[column][row] += (b - a) / width
        return shares[:-1]

    def predict(
        self, watts: Sequence[float], other_w: float, times: Sequence[float], *windows: SensorWindow
    ) -> list[list[float]]:
        """Return, for each window, what it would read at each time if the names had these `watts`."""
        edges, by_column = self._edges, (*watts, other_w)
        power = [by_column[column] for column in self._columns]
        joules = list(accumulate((w * (b - a) for w, (a, b) in zip(power, pairwise(edges), strict=True)), initial=0.0))

        def integrals(before_s: float) -> list[float]:
            return [
                joules[i := bisect_right(edges, time - before_s) - 1] + power[i] * (time - before_s - edges[i])
                for time in times
            ]

        return [
            [(b - a) / width for a, b in zip(integrals(delay + width), integrals(delay), strict=True)]
            for width, delay in windows
        ]
