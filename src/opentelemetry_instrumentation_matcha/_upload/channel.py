"""Takes one signal from the records to the endpoint, and marks only what the endpoint acknowledged in full."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from .cursor import Cursor, Mark, cursor_folder
from .endpoint import DeliveryError, Endpoint
from .events import Event

_MAX_RECORDS = 50_000
_MAX_LENGTH = 1_000_000  # as ASCII text, which protobuf exceeds by less than half; gRPC's limit is 4 MB


class Batch(Protocol):
    length: int

    @property
    def is_full(self) -> bool: ...

    def add(self, event: Event) -> None: ...

    def skip(self, event: Event) -> None:
        """For an event that was sent before."""

    def take(self) -> tuple[object, int]:
        """What to give the exporter, and how many items that is."""


class Channel:
    def __init__(self, noun: str, batch: Batch, endpoint: Endpoint, warn: Callable[[str], None]) -> None:
        self.noun = noun
        self.endpoint = endpoint
        self.sent = 0
        self.rejected = 0
        self.found_sent_records = False
        self.failure: str | None = None
        self._batch = batch
        self._warn = warn
        self._folder = cursor_folder() / endpoint.identity
        self._cursor: Cursor
        self._unsent: list[Mark] = []
        self._is_skipping = False

    @contextlib.contextmanager
    def reading(self, file: Path, first: Mark, *, afresh: bool) -> Iterator[None]:
        self._cursor = Cursor(self._folder, first, lambda message: self._warn(f"{file}: {message}"))
        with contextlib.closing(self._cursor):
            if afresh:
                self._cursor.clear()
            yield

    def offer(self, mark: Mark, event: Event | None) -> None:
        if self.failure:
            return
        if (was_sent := self._cursor.holds(mark)) != self._is_skipping:
            self.flush()
            self._is_skipping = was_sent
        if was_sent:
            self.found_sent_records = True
            if event:
                self._batch.skip(event)
            return
        self._unsent.append(mark)
        if event:
            self._batch.add(event)
        if self._batch.is_full or self._batch.length >= _MAX_LENGTH or len(self._unsent) >= _MAX_RECORDS:
            self.flush()

    def flush(self) -> None:
        (payload, count), marks, self._unsent = self._batch.take(), self._unsent, []
        if marks and not self.failure:
            with _interrupt_deferred():
                if not count or self._deliver(payload, count):
                    self._cursor.add(marks)

    def _deliver(self, payload: object, count: int) -> bool:
        try:
            receipt = self.endpoint.send(payload)
        except DeliveryError as error:
            self.failure = str(error)
            return False
        # A rejection is about the data, such as its age, so the next batch may fare better.
        rejected = min(max(receipt.rejected, 0), count)
        if rejected and not self.rejected:
            self._warn(f"{self.endpoint.name} rejects {self.noun}s: {receipt.message or 'it gives no reason'}")
        elif receipt.message and not (self.sent or self.rejected):
            self._warn(f"{self.endpoint.name} warns: {receipt.message}")
        self.sent += count - rejected
        self.rejected += rejected
        return not rejected


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """A batch that is under way may arrive, so wait to learn whether it did. A second signal does not wait."""
    received: list[int] = []

    def defer(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    heeded = (number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN)
    handlers = {number: signal.signal(number, defer) for number in heeded}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
