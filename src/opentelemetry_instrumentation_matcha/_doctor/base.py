"""Has what the doctor's checks share: findings, calls that may never return, and errors put into words."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_SHORTEST_SECRET = 4  # hiding every "1" would garble a message and protect nothing


class NoAnswerError(Exception):
    """A call did not return in time."""


class Finding(NamedTuple):
    """Something that is wrong, and what to do about it."""

    id: str  # public, through --json
    message: str
    remedy: str
    is_problem: bool


def problem(name: str, message: str, remedy: str) -> Finding:
    """Make a finding that stops energy from being measured or delivered."""
    return Finding(name, message, remedy, is_problem=True)


def advice(name: str, message: str, remedy: str) -> Finding:
    """Make a finding that does not fail the checkup."""
    return Finding(name, message, remedy, is_problem=False)


def call_each(
    function: Callable[[_Item], _Result], items: Iterable[_Item], timeout_s: float
) -> list[tuple[_Item, _Result | None, Exception | None]]:
    """Call a function on all items at once, and return each with its result or else its error.

    A call that hangs is left behind on a daemon thread. An executor would wait for it at the exit.
    """
    outcomes: list[tuple[_Item, _Result | None, Exception | None]]
    outcomes = [(item, None, NoAnswerError(f"no answer within {timeout_s:g} s")) for item in items]

    def call(position: int) -> None:
        item = outcomes[position][0]
        try:
            outcomes[position] = item, function(item), None
        except Exception as error:  # noqa: BLE001 (drivers and broken packages raise anything)
            outcomes[position] = item, None, error

    threads = [threading.Thread(target=call, args=[position], daemon=True) for position in range(len(outcomes))]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return outcomes.copy()  # so that a late answer changes nothing


def describe(error: BaseException) -> str:
    """Put an error into words. Ours are written for users, and anyone else's makes little sense without its class."""
    is_ours = type(error).__module__.startswith("opentelemetry_instrumentation_matcha.")
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


def without_secrets(text: str) -> str:
    """Hide the exporters' credentials in a reply or an error, since people paste the report into bug reports."""
    secrets = {form for secret in _secrets() for form in (secret, unquote(secret), *unquote(secret).split())}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def _secrets() -> Iterator[str]:
    """Yield the values of headers, and each endpoint's user, password and query values."""
    for name, value in os.environ.items():
        if name.startswith("OTEL_") and name.endswith("_HEADERS"):
            yield from (header.split("=", 1)[-1].strip() for header in value.split(","))
        elif name.startswith("OTEL_") and name.endswith("_ENDPOINT"):
            yield from re.split("[:/]", value.rpartition("@")[0].split("://", 1)[-1])
            yield from (pair.split("=", 1)[-1] for pair in value.partition("?")[2].split("&"))
