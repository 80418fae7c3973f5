"""When the GPU reaches the start or end of a step or span. The host queues work and runs ahead, so that is later."""

from __future__ import annotations

import math
import threading
from typing import NamedTuple

from .._job.framework import is_in_backward, may_queue_work, wait_for_torch
from .._log import warn_once
from .clock import Clock


class Lag(NamedTuple):
    """How much later than the host the GPU reached a boundary."""

    seconds: float
    error_s: float | None  # None if the GPU was not followed, so that it may have been any time later


NO_LAG, UNKNOWN_LAG = Lag(0.0, 0.0), Lag(0.0, None)


class Boundaries:
    """By the host's clock. The job's threads mark boundaries, and the meter asks about them under its lock."""

    def __init__(self, clock: Clock) -> None:
        self.gpu_may_lag = False
        """Whether the job queues work for its GPUs, as far as can be told."""
        self._now = clock.now
        self._training_thread = threading.main_thread().ident  # or the one that last marked a step

    def follows_span(self, is_step: bool) -> bool:
        """Whether a span that the caller opens now is worth marking."""
        return False

    def mark_step(self) -> float:
        """Mark a boundary between steps, and give the host's time of it."""
        return self.mark(is_step=True) or self._now()

    def mark_phase(self) -> float:
        return self.mark(is_step=False) or self._now()

    def mark(self, *, is_step: bool) -> float | None:
        """Give the host's time of a boundary, or None if the GPU is not being followed and any time will do."""
        return None

    def catch_up(self, wait_s: float = 0.0) -> bool:
        """Whether the GPU has reached every boundary so far, as of now or within some time."""
        return True

    def update(self, give_up_until: float = -math.inf) -> float:
        """Give the host time up to which `lag` is final. Boundaries up to `give_up_until` are made so."""
        self.gpu_may_lag = self.gpu_may_lag or may_queue_work()
        return math.inf

    def lag(self, time: float) -> Lag:
        """At the latest boundary that was marked by a host time."""
        return self.unmarked_lag

    @property
    def unmarked_lag(self) -> Lag:
        return UNKNOWN_LAG if self.gpu_may_lag else NO_LAG

    def stop(self) -> None:
        pass

    def _change_thread(self) -> None:
        if not is_in_backward():  # which runs on a thread of autograd's, and may step optimizers there
            self._training_thread = threading.get_ident()


class SyncedBoundaries(Boundaries):
    """Waits for the GPU at each boundary, so that it never lags."""

    _failed_at = math.inf

    def follows_span(self, is_step: bool) -> bool:
        return is_step or threading.get_ident() == self._training_thread

    def mark(self, *, is_step: bool) -> float | None:
        if is_step and threading.get_ident() != self._training_thread:
            self._change_thread()
        if self._failed_at < math.inf:
            return None
        try:
            wait_for_torch()
        except Exception as error:  # noqa: BLE001
            self._failed_at = self._now()
            warn_of_host_clock(error)
        return self._now()

    def lag(self, time: float) -> Lag:
        return NO_LAG if time < self._failed_at else self.unmarked_lag


def warn_of_host_clock(error: Exception) -> None:
    reason = str(error).partition("\n")[0]  # PyTorch adds lines of advice
    warn_once(
        "clock", f"the GPU's clock cannot be followed ({reason}), so steps are timed on the host, with a wider error"
    )
