"""Takes windows in on the settling task: puts them on the GPU's clock, and tells the schedule what they were."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable

from .._energy import Schedule, StepTimes
from .boundaries import NO_LAG, UNKNOWN_LAG, Boundaries, Lag
from .sensor import drain
from .window import Timing, Window

_MOST_UNSTARTED = 10_000


class Intake:
    def __init__(self, boundaries: Boundaries) -> None:
        self.schedule = Schedule()
        self.step_times = StepTimes()
        self._boundaries = boundaries
        self.known_until = -math.inf
        # Those whose start, or end, the GPU has yet to reach.
        self._unstarted: deque[weakref.ref[Window]] = deque(maxlen=_MOST_UNSTARTED)
        self._unended: deque[Window] = deque()

    def __len__(self) -> int:
        return len(self._unended)

    def note_open(self, window: Window) -> None:
        if window.activity and window.activity.thread is not None:
            self._unstarted.append(weakref.ref(window))

    def update(self, give_up_until: float = -math.inf) -> None:
        """Learn how far the GPU has got. It is not waited for at boundaries up to `give_up_until`."""
        self.known_until = self._boundaries.update(give_up_until)

    def place(self, ended: Iterable[Window], now: float) -> list[Window]:
        """Those, new or kept from before, that the GPU has finished."""
        self._unended.extend(ended)
        placed = []
        for window in drain(self._unended):
            if self._is_known(window, window.end):
                self._place_whole(window)
                placed.append(window)
            else:
                window.end_lag = Lag(math.inf, None)
                self._unended.append(window)
        for opened in drain(self._unstarted):
            if not (unended := opened()) or not unended.activity or unended.activity.end < math.inf:
                continue
            if self.place_start(unended):
                self.schedule.note(unended.activity, unended.gpu_start, math.inf)
            else:
                self._unstarted.append(opened)
        self.schedule.advance(now)
        return placed

    def place_start(self, window: Window) -> bool:
        """Whether the GPU has reached it."""
        if not self._is_known(window, window.start):
            return False
        if window.accounts is None:  # else it has been placed, before its boundary was forgotten
            window.start_lag = self._lag(window, window.start)
        return True

    def lag_so_far(self, window: Window, end: float) -> Lag:
        """For an estimate, which cannot wait: place a window's start as well as can be, and give its end's lag."""
        if window.timing is Timing.GIVEN:
            return NO_LAG
        self.update()
        if self._is_known(window, end):
            self.place_start(window)
            return self._lag(window, end)
        if window.accounts is None:  # both ends by the host's clock, until it is placed
            window.start_lag = UNKNOWN_LAG
        return UNKNOWN_LAG

    def _place_whole(self, window: Window) -> None:
        self.place_start(window)
        window.end_lag = self._lag(window, window.end)
        if activity := window.activity:
            self.schedule.note(activity, window.gpu_start, window.gpu_end)
            if activity.is_step:
                self.step_times.add(window.gpu_start, window.gpu_end, window.count)

    def _is_known(self, window: Window, time: float) -> bool:
        return window.timing is not Timing.MARKED or time <= self.known_until

    def _lag(self, window: Window, time: float) -> Lag:
        if window.timing is Timing.MARKED:
            return self._boundaries.lag(time)
        return self._boundaries.unmarked_lag if window.timing is Timing.HOST else NO_LAG
