"""Calls that may never return, such as those into a driver or to a collector."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class NoAnswerError(Exception):
    """A call did not return in time."""


class BackgroundCall(Generic[_T]):
    """A call that starts at once on a daemon thread. An executor's threads would be joined at exit, hung or not."""

    def __init__(self, function: Callable[..., _T], *arguments: object) -> None:
        self._outcome: _T | Exception

        def call() -> None:
            try:
                self._outcome = function(*arguments)
            except Exception as error:  # noqa: BLE001 (drivers and broken packages raise anything)
                self._outcome = error

        self._began = time.monotonic()
        self._thread = threading.Thread(target=call, name="matcha-doctor", daemon=True)
        self._thread.start()

    def outcome(self, timeout_s: float) -> _T | Exception:
        """Wait for what the call returns or raises, and give a NoAnswerError if it takes too long.

        The time counts from the start of the call, so that the waits for several calls do not add up.
        """
        self._thread.join(self._began + timeout_s - time.monotonic())
        return NoAnswerError(f"no answer within {timeout_s:g} s") if self._thread.is_alive() else self._outcome

    def result(self) -> _T:
        """Wait for a call that keeps its own time limit, and return or raise as it did."""
        self._thread.join()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome
