"""Turns what the training thread is seen to do into a window for each phase."""

from __future__ import annotations

import enum
import math
import threading
from collections.abc import Callable

from ..._energy import Activity
from ..._log import warn_once
from ..._meter.meter import Meter
from ..._meter.period import PhaseName
from ..._meter.progress import Progress
from ..._meter.window import Measurement, Timing, Window
from ..group import Allowance

Record = Callable[[PhaseName, Measurement], None]

_MEASURED_PER_SECOND, _MEASURED_BURST = 1000, 10_000
_MOST_BLIND_UPDATES = 10


class _Doing(enum.Enum):
    UNKNOWN = enum.auto()  # what comes next will tell
    LOADING = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class _Phase(Window):
    def __init__(self, start: float, record: Record) -> None:
        super().__init__(start, Timing.MARKED)
        self.name = PhaseName.DATA
        self._record = record

    def settled(self, measurement: Measurement) -> None:
        self._record(self.name, measurement)


class PhaseLog:
    """The training thread is the one that last built or updated an optimizer."""

    def __init__(self, meter: Meter, progress: Progress, record: Record) -> None:
        self._meter = meter
        self._progress = progress
        self._record = record
        self._mark = meter.boundaries.mark_phase
        self._allowance = Allowance(_MEASURED_PER_SECOND, _MEASURED_BURST)
        self._thread: int | None = None
        self._doing = _Doing.UNKNOWN
        self._open: _Phase | None = None
        self._loaded_at: float | None = None
        self._saw_backward = self._may_be_evaluating = False
        self._unconfirmed: tuple[_Phase, float] | None = None  # the data of a pass with no gradients, and its end
        self._blind_updates = 0.0

    @property
    def is_listening(self) -> bool:
        """To the calling thread. Whatever runs inside the backward pass is part of it."""
        return threading.get_ident() == self._thread and not (self.is_in_backward or self._progress.is_paused)

    @property
    def is_in_backward(self) -> bool:
        return self._doing is _Doing.BACKWARD

    @property
    def awaits_forward(self) -> bool:
        return self._doing in (_Doing.UNKNOWN, _Doing.LOADING)

    def built(self) -> None:
        self._thread = threading.get_ident()
        if not self._open:
            self._turn(self._mark(), None, _Doing.UNKNOWN)

    def begin_loading(self) -> None:
        if self._doing is not _Doing.LOADING:
            is_forward = self._doing is _Doing.FORWARD and not self._may_be_evaluating
            self._turn(self._mark(), PhaseName.FORWARD if is_forward else None, _Doing.LOADING)
            self._unconfirmed = None

    def end_loading(self, *, has_batch: bool) -> None:
        if has_batch:
            self._loaded_at = self._mark()
        else:  # the epoch is over, and whatever comes next is no wait for data
            self._turn(self._mark(), None if self._may_be_evaluating else PhaseName.DATA, _Doing.UNKNOWN)

    def begin_forward(self, *, has_gradients: bool) -> None:
        """A pass with no gradients is an evaluation, unless a backward pass comes before the next batch."""
        if self.awaits_forward:
            time, self._may_be_evaluating, self._saw_backward = self._mark(), not has_gradients, False
            self._unconfirmed = None if has_gradients or not self._open else (self._open, time)
            self._turn(time, PhaseName.DATA if has_gradients else None, _Doing.FORWARD)

    def begin_backward(self) -> None:
        if self._unconfirmed:
            self._close(*self._unconfirmed, PhaseName.DATA)
        self._unconfirmed, self._may_be_evaluating = None, False
        self._end_load(_Doing.FORWARD)  # no module was seen, as inside a compiled function
        self._turn(self._mark(), PhaseName.FORWARD, _Doing.BACKWARD)

    def end_backward(self) -> None:
        self._saw_backward, self._blind_updates = True, -math.inf
        self._turn(self._mark(), PhaseName.BACKWARD, _Doing.UNKNOWN)

    def updated(self, time: float) -> None:
        """With no backward pass seen, there is no saying where the update began."""
        if self.is_in_backward or self._progress.is_paused:
            return
        self._thread, self._unconfirmed = threading.get_ident(), None
        if self._saw_backward:
            self._end_load(_Doing.UNKNOWN)  # the next batch was fetched ahead of the update
        self._saw_backward &= self._doing is _Doing.UNKNOWN
        self._turn(time, PhaseName.OPTIMIZER if self._saw_backward else None, _Doing.UNKNOWN)
        self._blind_updates += 1
        if self._blind_updates == _MOST_BLIND_UPDATES:
            warn_once("phases", "PHASES has seen no call of backward(), so it cannot divide this job's steps")

    def _end_load(self, doing: _Doing) -> None:
        if self._doing is _Doing.LOADING and self._loaded_at:
            self._turn(self._loaded_at, PhaseName.DATA, doing)

    def _turn(self, time: float, ended: PhaseName | None, doing: _Doing) -> None:
        phase, self._open, self._doing, self._loaded_at = self._open, _Phase(time, self._record), doing, None
        self._meter.open(self._open)
        if phase and ended:
            self._close(phase, time, ended)

    def _close(self, phase: _Phase, time: float, name: PhaseName) -> None:
        if time <= phase.start:
            return
        if self._allowance.take(1, time - phase.start):
            phase.name, phase.activity = name, Activity(name.value, None, is_step=False)
            self._meter.close(phase, time)
        else:
            self._meter.dropped["phase"] += 1
