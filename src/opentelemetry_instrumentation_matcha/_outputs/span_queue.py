"""Tells the job's span processors of ended spans, from a task of its own, and loses none of the job's.

The processors are the job's code, and can be as slow as a network. So they hold up only this task, and neither the
meter nor the other outputs. A span of the job's is listed here from the moment that it ends. If its measurement never
comes, it goes on without one.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._log import Contained, warn_once
from .._meter.clock import Clock, Task
from .._meter.meter import LONGEST_END_S, MOST_PENDING, STALL_S, wait_while_progressing

_OVERDUE_S = 60.0  # longer than the meter ever waits for a GPU and its readings
_OVERDUE_AT_FLUSH_S = 10.0  # a flush that has failed for this long will not succeed
_EXPORT_WAIT_S = 12.0  # an OTLP exporter gives up after 10 s, so a processor that takes longer is stuck
_ROOM_WAIT_S = 1.5  # beyond that a batch processor is stuck, and drops spans as it would without us
_ROOM_POLL_S = 0.01
_LONGEST_PASS_S = 0.25  # as long as a fork waits for a pass to end
_IDLE_PASS_S = 10.0

_telling = Contained("passing a span to the job's processors")


@dataclass(eq=False, slots=True)
class PendingSpan:
    """A span whose processors have yet to be told that it has ended."""

    span: Any
    tell: Callable[[Any], object]
    variables: contextvars.Context | None = None  # only for a span that must not be lost


class SpanQueue:
    """Passes spans on in order, and no faster than the processors have room for them.

    Args:
        has_room: Whether the job's batch processors can take another span. Seconds' worth settle together, and would
            overflow a queue that keeps up with them as they end.
    """

    def __init__(self, clock: Clock, has_room: Callable[[], bool]) -> None:
        self._clock = clock
        self._has_room = has_room
        self._held: dict[PendingSpan, float] = {}  # each since a time, until its processors are told
        self._ready: deque[PendingSpan] = deque()
        self._task: Task | None = None
        self._is_passing = False
        self._passed = 0
        self._full_since = math.inf
        self._check_due = -math.inf
        self._is_closed = False

    @property
    def is_full(self) -> bool:
        return len(self._ready) >= MOST_PENDING

    def start(self) -> None:
        """Start the task. If there can be none, each span is passed on by whoever adds it."""
        with contextlib.suppress(RuntimeError):
            self._task = self._clock.repeat("spans", self._pass_on)

    def is_own_thread(self) -> bool:
        """Say whether the caller is a processor that the task is calling, and so cannot wait for it."""
        return bool(self._task and self._task.is_current())

    def hold(self, span: Any, tell: Callable[[Any], object]) -> PendingSpan:
        """List a span that must not be lost. `tell` will be called once, with the caller's context and baggage."""
        pending = PendingSpan(span, tell, contextvars.copy_context())
        self._held[pending] = self._clock.now()
        return pending

    def add(self, pending: PendingSpan) -> None:
        """Pass a span on in its turn. When the queue is full the caller does so itself, as it would without us."""
        if self._is_closed or self.is_full or not self._task:
            self._tell(pending)
            return
        self._ready.append(pending)
        if len(self._ready) == 1:
            self._task.wake()

    def flush(self, timeout_s: float) -> bool:
        """Wait for the spans that are ready now to be passed on, and say whether they were."""
        self._release_older_than(_OVERDUE_AT_FLUSH_S)
        return self._wait(timeout_s, stall_s=timeout_s)

    def wait_while_moving(self) -> None:
        """Wait for the spans that are ready, as the end of a run or session does: until the processors stall."""
        self._wait(LONGEST_END_S, STALL_S)

    def close(self) -> None:
        """Pass on what is left. Slow processors cost us our own spans, but the job's are waited for.

        Without us, the job would have waited as long when it ended them. Only a processor that is stuck loses them.
        """
        self._release_older_than(-math.inf)
        if self._task and not self.is_own_thread():
            if not self._wait(LONGEST_END_S, STALL_S):
                self._drop_our_spans()
                if not self._wait(math.inf, _EXPORT_WAIT_S):
                    warn_once(
                        "stuck processor", "one of the job's span processors is stuck, so the last spans are lost"
                    )
                    self._ready.clear()
            self._task.stop()
        self._is_closed = True
        while self._pass_next():  # any that were added meanwhile
            pass

    def abandon(self) -> None:
        """Stop in a forked child, where what was pending is the parent's to pass on."""
        self._is_closed, self._task = True, None
        self._held.clear()
        self._ready.clear()

    def _wait(self, timeout_s: float, stall_s: float) -> bool:
        if self._is_closed or self.is_own_thread():
            return True
        last = self._passed + len(self._ready) + self._is_passing
        return wait_while_progressing(
            self._clock,
            lambda: self._passed >= last or not (self._ready or self._is_passing),
            lambda: self._passed,
            stall_s=stall_s,
            timeout_s=timeout_s,
        )

    def _pass_on(self) -> float:
        began = self._clock.now()
        if began >= self._check_due:
            self._check_due = began + _IDLE_PASS_S
            self._release_older_than(_OVERDUE_S)
        while self._ready:
            now = self._clock.now()
            self._full_since = math.inf if self._has_room() else min(self._full_since, now)
            if now - began > _LONGEST_PASS_S or 0 <= now - self._full_since < _ROOM_WAIT_S:
                return _ROOM_POLL_S
            self._pass_next()
        return _IDLE_PASS_S

    def _pass_next(self) -> bool:
        """Pass on the span that has waited longest, and say whether there was one."""
        self._is_passing = True
        try:
            pending = self._ready.popleft()
        except IndexError:
            return False
        else:
            self._tell(pending)
            self._passed += 1
            return True
        finally:
            self._is_passing = False

    def _drop_our_spans(self) -> None:
        ours = [pending for pending in self._ready.copy() if pending.variables is None]
        for pending in ours:
            pending.tell = bool
        if ours:
            warn_once(
                "slow processors", f"the job's span processors are too slow for the last {len(ours)} of our spans"
            )

    def _release_older_than(self, seconds: float) -> None:
        before = self._clock.now() - seconds
        if overdue := [pending for pending, since in self._held.copy().items() if since < before]:
            ready = set(self._ready.copy())
            for pending in overdue:
                if pending not in ready:
                    self.add(pending)

    def _tell(self, pending: PendingSpan) -> None:
        with _telling:
            if pending.variables is None:
                pending.tell(pending.span)
            elif self._held.pop(pending, None) is not None:  # which only one thread can do
                pending.variables.run(pending.tell, pending.span)
