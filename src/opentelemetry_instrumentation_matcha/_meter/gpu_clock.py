"""Finds when the GPU reaches the start or end of a step or span. The host runs ahead of it, so that is later.

There is a class for each way of doing so, which the CLOCK setting chooses. `Boundaries` goes by the host's clock,
`SyncedBoundaries` waits for the GPU, and `GpuClockBoundaries` follows the GPU's own clock.
"""

from __future__ import annotations

import math
import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from .._energy.curve import HISTORY_S
from .._job.framework import (
    TorchView,
    has_other_framework,
    initialized_cuda,
    is_in_backward,
    may_queue_work,
    wait_for_torch,
)
from .._log import warn_once
from .clock import Clock, Task
from .cuda_events import CudaDriver, DeviceClock, GraphCaptures
from .sensor import drain

_POLL_S = 0.5  # far sooner than a window settles
# Now and then one event is polled closely, to tie the two clocks together: every 2 ms, or 2% of the wait so far.
_CLOSE_POLL_INTERVAL_S, _CLOSE_POLL_S, _CLOSE_POLL_SHARE = 5.0, 0.002, 0.02
_HANDOVER_S = 1e-4  # for a woken thread to run
_IDLE_LAG_S = 1e-3  # an event that is done this soon met an idle stream
_HUNG_S = 60.0  # a GPU that takes longer to reach a boundary has probably hung
_MOST_PENDING = 1024  # bounds the number of events, which are never freed
_MOST_PLACED = 100_000  # bounds memory under a flood of spans


class Lag(NamedTuple):
    """How much later than the host the GPU reached a boundary."""

    seconds: float
    error_s: float | None  # None if the GPU was not followed, so that it may have been any time later


NO_LAG, UNKNOWN_LAG = Lag(0.0, 0.0), Lag(0.0, None)


class Boundaries:
    """Times boundaries by the host's clock.

    The job's threads mark them. The meter asks about them under a lock, since `update` changes what `lag` reads.
    """

    def __init__(self, clock: Clock) -> None:
        self.gpu_may_lag = False
        """Whether the job queues work for its GPUs, as far as can be told."""
        self._now = clock.now

    def follows_span(self, is_step: bool) -> bool:
        """Whether a span that the caller opens now is worth marking."""
        return False

    def mark_step(self) -> float:
        """Mark a boundary between steps, and return the host's time of it."""
        return self.mark(is_step=True) or self._now()

    def mark_phase(self) -> float:
        """Mark a boundary inside a step, and return the host's time of it."""
        return self.mark(is_step=False) or self._now()

    def mark(self, *, is_step: bool) -> float | None:
        """Mark a boundary and return its host time, or None if the GPU is not being followed and any time will do."""
        return None

    def catch_up(self, wait_s: float = 0.0) -> bool:
        """Wait up to `wait_s` for the GPU to reach every boundary so far, and say whether it has."""
        return True

    def update(self, give_up_until: float = -math.inf) -> float:
        """Return the host time up to which `lag` is final. Boundaries up to `give_up_until` are made so."""
        self.gpu_may_lag = self.gpu_may_lag or may_queue_work()
        return math.inf

    def lag(self, time: float) -> Lag:
        """Return the lag at the latest boundary that was marked by a host time."""
        return self.unmarked_lag

    @property
    def unmarked_lag(self) -> Lag:
        """The lag at a moment that was not marked."""
        return UNKNOWN_LAG if self.gpu_may_lag else NO_LAG

    def stop(self) -> None:
        """Stop following the GPU, and undo any patches."""


class _TrainingThreadBoundaries(Boundaries):
    """Follows steps on any thread, but other spans only on the thread that last marked a step."""

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._training_thread = threading.main_thread().ident

    def follows_span(self, is_step: bool) -> bool:
        return is_step or threading.get_ident() == self._training_thread

    def _note_step_thread(self) -> None:
        # The backward pass runs on a thread of autograd's, and may step optimizers there.
        if threading.get_ident() != self._training_thread and not is_in_backward():
            self._training_thread = threading.get_ident()


class SyncedBoundaries(_TrainingThreadBoundaries):
    """Waits for the GPU at each boundary, so that it never lags."""

    _failed_at = math.inf

    def mark(self, *, is_step: bool) -> float | None:
        if is_step:
            self._note_step_thread()
        if self._failed_at < math.inf:
            return None
        try:
            wait_for_torch()
        except Exception as error:  # noqa: BLE001
            self._failed_at = self._now()
            _warn_of_host_clock(error)
        return self._now()

    def lag(self, time: float) -> Lag:
        return NO_LAG if time < self._failed_at else self.unmarked_lag


@dataclass(slots=True)  # quicker to make than a NamedTuple
class _Mark:
    """A boundary that the GPU has not yet been seen to reach."""

    host_time: float
    events: Sequence[tuple[DeviceClock, Any]]  # none where the GPU could not be followed


class _Placed(NamedTuple):
    """A boundary with the time, on the host's clock, at which the GPU reached it."""

    host_time: float
    gpu_time: float
    error_s: float | None


class GpuClockBoundaries(_TrainingThreadBoundaries):
    """Times boundaries by the GPU's clock once PyTorch has started CUDA, and otherwise by the host's.

    The training thread records an event on the job's own stream, and adds a mark to `_pending`. A task of ours asks
    which events are done and when, and moves their marks to `_read`. The meter moves those to `_placed`, where `lag`
    looks them up. Nothing waits for the GPU, and no stream or context is created.
    """

    def __init__(self, clock: Clock, torch: TorchView) -> None:
        super().__init__(clock)
        self._clock = clock
        self._torch = torch
        self._cuda: Any = None
        self._is_off = False
        self._starting = threading.Lock()
        self._driver: CudaDriver | None = None
        self._captures = GraphCaptures()
        self._task: Task | None = None
        self._clocks: dict[int, DeviceClock] = {}
        self._followed: tuple[DeviceClock, ...] = ()
        self._step_stream: Any = None
        self._is_marking = False
        self._marked_at = -math.inf
        self._was_followed = True
        self._pending: deque[_Mark] = deque()
        self._read: deque[_Placed] = deque(maxlen=_MOST_PLACED)
        # These belong to the task.
        self._polls = 0
        self._is_relaxed = self._has_other_queue = False
        self._close_poll: tuple[_Mark, float] | None = None
        self._close_poll_due = -math.inf
        # These belong to the meter.
        self._known_until = self._placed_until = -math.inf
        self._placed: list[_Placed] = []

    def stop(self) -> None:
        self._is_off = True
        if self._task:
            self._task.stop()
        self._captures.stop_watching()
        for clock in self._clocks.copy().values():
            clock.release()

    def _fail(self, error: Exception) -> None:
        self._pending.append(_Mark(self._now(), ()))
        self._is_off = True
        _warn_of_host_clock(error)

    # On the job's threads

    def follows_span(self, is_step: bool) -> bool:
        has_cuda = self._cuda or ("torch" in sys.modules and initialized_cuda())
        return bool(has_cuda) and super().follows_span(is_step)

    def mark(self, *, is_step: bool) -> float | None:
        if self._is_off or not (cuda := self._cuda or initialized_cuda()):
            return None
        if is_step:
            self._note_step_thread()
        self._is_marking = True
        try:
            if not (self._followed or self._start(cuda)):
                return None
            if (now := self._now()) <= self._marked_at:  # a coarse clock must not make two marks one
                now = math.nextafter(self._marked_at, math.inf)
            self._marked_at = now
            # One mark without events stands for all those that follow it.
            if (events := self._record(cuda, is_step)) or self._was_followed:
                self._pending.append(_Mark(now, events))
            self._was_followed = bool(events)
            if len(self._pending) == _MOST_PENDING // 2 and self._task:
                self._task.wake()
        except Exception as error:  # noqa: BLE001
            self._fail(error)
            return None
        finally:
            self._is_marking = False
        return now

    def _start(self, cuda: Any) -> bool:
        """Start following, if the job has a context yet. Recording an event on a device without one would create it."""
        self._torch.look_at_thread(self._now())
        self._choose_devices(cuda)
        if self._followed and self._starting.acquire(blocking=False):
            self._cuda, self._driver = cuda, CudaDriver.of_torch()
            self._captures.watch(cuda)
            self._task = self._clock.repeat("gpu-clock", self._poll)
        return bool(self._followed)

    def _choose_devices(self, cuda: Any) -> None:
        ordinals = sorted(self._torch.working_ordinals())
        for ordinal in ordinals:
            if ordinal not in self._clocks:
                self._clocks.setdefault(ordinal, DeviceClock(cuda, ordinal))  # another thread may have got there first
        self._followed = tuple(self._clocks[ordinal] for ordinal in ordinals) or self._followed

    def _record(self, cuda: Any, is_step: bool) -> Sequence[tuple[DeviceClock, Any]]:
        if self._captures.under_way or len(self._pending) >= _MOST_PENDING or cuda.is_current_stream_capturing():
            return ()
        current, events = cuda.current_device(), []
        stream = cuda.current_stream(current)  # which PyTorch looks up without the driver
        if is_step or self._step_stream is None:
            self._step_stream = stream
        elif stream != self._step_stream:  # a side stream says nothing of the steps' progress
            return ()
        for clock in self._followed:
            its_stream = stream if clock.ordinal == current else cuda.default_stream(clock.ordinal)  # never capturing
            events.append((clock, clock.record(its_stream)))
        return events

    # On the task that reads events

    def _poll(self) -> float | None:
        behind = None
        try:
            with self._captures.reading:
                if not (self._is_off or self._captures.under_way):
                    self._prepare_thread()
                    behind = self._read_events()
        except Exception as error:  # noqa: BLE001
            self._fail(error)
        self._polls += 1
        return None if self._is_off else self._next_poll_s(behind)

    def _prepare_thread(self) -> None:
        cuda = self._cuda
        if not self._close_poll:
            self._choose_devices(cuda)
            self._has_other_queue = has_other_framework() and not self._torch.trains_on_cuda
        if cuda.current_device() != (ordinal := self._followed[0].ordinal):
            cuda.set_device(ordinal)  # this thread's, or CUDA would create a context for device 0
        if self._driver and not self._is_relaxed:
            cuda.is_current_stream_capturing()  # harmless, and the runtime makes that context current for the driver
            self._driver.relax_capture_mode()
            self._is_relaxed = True

    def _read_events(self) -> _Mark | None:
        """Read the marks that the GPU has reached, and return the first that it has not."""
        pending = self._pending
        if self._driver and (events := next((mark.events for mark in pending.copy() if mark.events), None)):
            self._driver.wait_until_free(events[0][1])
        while pending and not (self._is_off or self._captures.under_way):
            mark, now = pending[0], self._now()
            if False in [clock.has_reached(event, now) for clock, event in mark.events]:
                return mark
            self._read.append(self._time_of(mark))
            pending.popleft()
        return None

    def _time_of(self, mark: _Mark) -> _Placed:
        """Time a boundary that the GPU has reached. With several devices, the last to reach it counts."""
        host_time, events = mark.host_time, mark.events
        if not events:
            return _Placed(host_time, host_time, None)
        times, errors_s = zip(*[clock.read(event, host_time, self._now()) for clock, event in events], strict=True)
        last, lagging = max(times), [time for time in times if time > host_time + _IDLE_LAG_S]
        if self._has_other_queue and not lagging:  # PyTorch may only be loading the data
            return _Placed(host_time, last, None)
        return _Placed(host_time, last, max(errors_s) + last - min(lagging, default=last))

    def _next_poll_s(self, behind: _Mark | None) -> float:
        now = self._now()
        if self._close_poll and self._close_poll[0] is not behind:
            self._close_poll, self._close_poll_due = None, now + _CLOSE_POLL_INTERVAL_S
        if behind and not self._close_poll and now >= self._close_poll_due:
            self._close_poll = behind, now
        if self._close_poll:
            return min(max(_CLOSE_POLL_SHARE * (now - self._close_poll[1]), _CLOSE_POLL_S), _POLL_S)
        return _POLL_S

    # For the meter

    def update(self, give_up_until: float = -math.inf) -> float:
        super().update()
        now, ago = self._now(), self._clock.pauses.ago
        # In this order, so that no mark slips from one stage to the next unseen.
        until = self._known_until if self._is_marking else math.nextafter(now, -math.inf)
        pending = self._pending.copy()
        for placed in drain(self._read):
            self._place(*placed)
        give_up_until = math.inf if self._is_off else max(give_up_until, ago(_HUNG_S, now), self._placed_until)
        behind_at = max((clock.behind_at for clock in self._followed), default=-math.inf)
        for mark in pending:
            if mark.host_time > give_up_until:
                until = min(until, math.nextafter(mark.host_time, -math.inf))
                break
            self._place(mark.host_time, behind_at, None)
        self._known_until = max(until, give_up_until)
        old = bisect_right(self._placed, ago(HISTORY_S, now), key=itemgetter(1)) - 1
        del self._placed[: max(old, len(self._placed) - _MOST_PLACED, 0)]
        return self._known_until

    def lag(self, time: float) -> Lag:
        if not (placed := self._placed):
            return self.unmarked_lag
        if not (following := bisect_right(placed, time, key=itemgetter(0))):
            return NO_LAG
        _, gpu_time, error_s = placed[following - 1]
        return Lag(max(gpu_time - time, 0.0), error_s)

    def catch_up(self, wait_s: float = 0.0) -> bool:
        marked_at, began, polls = self._marked_at, self._now(), self._polls
        while self._task and not self._is_off and self._awaits(marked_at):
            now = self._now()
            waited_s = now - began - self._clock.pauses.within(began, now)
            if waited_s >= (wait_s if self._polls > polls else max(wait_s, _CLOSE_POLL_S)):
                return False
            self._task.wake()
            self._clock.sleep(min(max(waited_s, _HANDOVER_S), _CLOSE_POLL_S))
        return True

    def _place(self, host_time: float, gpu_time: float, error_s: float | None) -> None:
        """Fix a boundary's time, once only, since windows may already meet there."""
        if host_time > self._placed_until:
            reached_at = self._placed[-1].gpu_time if self._placed else -math.inf
            self._placed.append(_Placed(host_time, max(host_time, gpu_time, reached_at), error_s))
            self._placed_until = host_time

    def _awaits(self, time: float) -> bool:
        """Whether a boundary up to a time is neither reached nor given up."""
        return any(self._placed_until < mark.host_time <= time for mark in self._pending.copy())


def _warn_of_host_clock(error: Exception) -> None:
    reason = str(error).partition("\n")[0]  # PyTorch adds lines of advice
    warn_once(
        "GPU clock failed",
        f"the GPU's clock cannot be followed ({reason}), so steps are timed on the host, with a wider error",
    )
