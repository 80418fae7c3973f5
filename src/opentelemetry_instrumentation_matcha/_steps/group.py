"""Neighbouring steps that share a window, and the limits on how fast they are recorded."""

from __future__ import annotations

from collections.abc import Callable

from opentelemetry.context import Context, get_current

from .._energy import Activity
from .._meter.period import StepTally
from .._meter.progress import StepSource
from .._meter.window import Measurement, Timing, Window

Record = Callable[["Steps", Measurement], object]

_STEP = "train.step"
# Putting a step in the histograms takes the GIL from the job for some 20 µs, so a sustained flood is thinned.
_TIMED_PER_SECOND, _TIMED_BURST = 2000, 50_000


class Steps(Window):
    def __init__(self, start: float, last: int, source: StepSource, record: Record, *, warmup: bool = False) -> None:
        super().__init__(start, Timing.HOST if source is StepSource.LOG else Timing.MARKED)
        self.elastic = warmup
        self.activity = None if warmup else Activity(_STEP, None, is_step=True)
        self.last = last
        self.durations_s: list[float] = []  # of those that go in the histograms
        self.reached = start
        self.context: Context | None = None
        self.values: dict[str, float] = {}
        self._source = source
        self._record = record

    @property
    def tally(self) -> StepTally:
        return StepTally(self.last, self.count, self._source, warmup=self.elastic, values=self.values)

    def note_context(self) -> None:
        self.context = get_current()

    def holds(self, time: float) -> bool:
        return self.end >= time

    def settled(self, measurement: Measurement) -> None:
        self._record(self, measurement)


class Allowance:
    """A token bucket."""

    def __init__(self, per_second: float, most: float) -> None:
        self._per_second = per_second
        self._most = self._left = most

    def take(self, wanted: int, after_s: float) -> int:
        """As many as are left, `after_s` seconds since the last call."""
        self._left = min(self._left + self._per_second * after_s, self._most)
        taken = max(0, min(wanted, int(self._left)))
        self._left -= taken
        return taken


def histogram_allowance() -> Allowance:
    return Allowance(_TIMED_PER_SECOND, _TIMED_BURST)
