"""Calls the callable in batches, and waits for the device after each."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable

from ..._meter.clock import Clock

# Long enough that the device's pause at each wait is lost in it, and short enough that little is ever queued.
_BATCH_S = 0.1


class Caller:
    def __init__(self, fn: Callable[[], object], wait: Callable[[object], object], clock: Clock) -> None:
        self._fn = fn
        self._wait = wait
        self._now = clock.now
        self._size = 1

    def call_first(self) -> None:
        result = self._fn()
        if inspect.iscoroutine(result) or inspect.isgenerator(result):
            result.close()
        elif not inspect.isasyncgen(result):
            self._wait(result)
            return
        raise TypeError(
            f"matcha: the callable returned a {type(result).__name__} object, so its work has not run; "
            "pass one that runs it, such as lambda: asyncio.run(f()) or lambda: list(f())"
        )

    def call_until(self, end: float) -> int:
        """Gives the number of calls, which is at least one. Their work is all done."""
        calls = self._call_batch()
        while self._now() < end:
            calls += self._call_batch()
        return calls

    def _call_batch(self) -> int:
        fn, now, size = self._fn, self._now, self._size
        began, really_began = now(), time.monotonic()
        calls, overdue = 1, began + 2 * _BATCH_S  # calls can turn slow
        while calls < size and now() < overdue:
            fn()
            calls += 1
        self._wait(fn())  # no other result is kept, as they could fill the device's memory
        seconds = now() - began
        if not seconds and time.monotonic() - really_began > _BATCH_S:
            raise RuntimeError("matcha: the callable takes no simulated time; have it call Simulation.advance()")
        # Only a wait shows how long queued work takes, so a batch grows no faster than by doubling.
        self._size = math.ceil(calls * min(2.0, _BATCH_S / seconds if seconds else math.inf))
        return calls
