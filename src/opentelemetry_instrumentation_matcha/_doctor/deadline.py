"""Calls that may never return."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class NoAnswerError(Exception):
    pass


class Call(Generic[_T]):
    """Starts at once, on a daemon thread. An executor's threads would be joined at exit, hung or not."""

    def __init__(self, function: Callable[_P, _T], *arguments: _P.args, **keywords: _P.kwargs) -> None:
        self._value: _T
        self._error: Exception | None = None

        def call() -> None:
            try:
                self._value = function(*arguments, **keywords)
            except Exception as error:  # noqa: BLE001 (`result` raises it)
                self._error = error

        self._began = time.monotonic()
        self._thread = threading.Thread(target=call, name="matcha-doctor", daemon=True)
        self._thread.start()

    def result(self, within_s: float | None = None) -> _T:
        """The time counts from the start of the call, so that waits for several calls do not add up."""
        self._thread.join(None if within_s is None else self._began + within_s - time.monotonic())
        if self._thread.is_alive():
            raise NoAnswerError(f"no answer within {within_s:g} s")
        if self._error:
            raise self._error
        return self._value

    def outcome(self, within_s: float) -> _T | Exception:
        """The result, or whatever stood in its way."""
        try:
            return self.result(within_s)
        except Exception as error:  # noqa: BLE001 (drivers and broken packages raise anything)
            return error


def describe(error: BaseException) -> str:
    """Our own errors are written for users. Anyone else's makes little sense without its class."""
    is_ours = type(error).__module__.startswith("opentelemetry_instrumentation_matcha.")
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
