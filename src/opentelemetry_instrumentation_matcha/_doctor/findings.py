"""What the doctor has to say. A problem stops energy from being measured or delivered; advice does not."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from .._log import forget_warnings


class Finding(NamedTuple):
    id: str  # public, through --json
    message: str
    remedy: str
    is_problem: bool


def problem(name: str, message: str, remedy: str) -> Finding:
    return Finding(name, message, remedy, is_problem=True)


def advice(name: str, message: str, remedy: str) -> Finding:
    return Finding(name, message, remedy, is_problem=False)


@contextlib.contextmanager
def overheard() -> Iterator[list[str]]:
    """Collects the warnings that a job would have been given, in place of printing them."""
    heard: list[str] = []

    def hear(record: logging.LogRecord) -> bool:
        heard.append(record.getMessage().removeprefix("matcha: "))
        return False

    logger = logging.getLogger("opentelemetry_instrumentation_matcha")
    forget_warnings()
    logger.addFilter(hear)
    try:
        yield heard
    finally:
        logger.removeFilter(hear)
