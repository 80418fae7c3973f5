"""How trouble is reported inside a job: one warning per cause, and never an exception."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from types import TracebackType

_logger = logging.getLogger("opentelemetry_instrumentation_matcha")
_warned: set[str] = set()


def warn_once(cause: str, message: str) -> None:
    """Log `message` unless this process has already warned about `cause`."""
    if cause not in _warned:
        _warned.add(cause)
        _logger.warning("matcha: %s", message)


def forget_warnings() -> None:
    """Let each cause be warned about again, as for a new run."""
    _warned.clear()


@contextlib.contextmanager
def captured_warnings() -> Iterator[list[str]]:
    """Collect the warnings that a job would have been given, in place of printing them."""
    messages: list[str] = []

    def capture(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            messages.append(record.getMessage().removeprefix("matcha: "))
        return False

    forget_warnings()
    _logger.addFilter(capture)
    try:
        yield messages
    finally:
        _logger.removeFilter(capture)


def report_bug(doing: str, error: BaseException) -> None:
    """Report an exception of ours. The traceback is kept out of the job's output unless it asks for DEBUG."""
    cause = f"{type(error).__name__} while {doing}"
    if cause not in _warned:
        _logger.debug("matcha: failed while %s", doing, exc_info=error)
    warn_once(cause, f"failed while {doing} ({type(error).__name__}: {error}); the job is not affected")


class Contained:
    """A reusable context manager that turns an exception into a warning."""

    def __init__(self, doing: str) -> None:
        self._doing = doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        report_bug(self._doing, error)
        return True
