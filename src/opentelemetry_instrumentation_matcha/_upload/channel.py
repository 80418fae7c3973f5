"""Takes one signal to its endpoint in batches, and decides what becomes of a batch that is not accepted.

A refused batch is set aside, so that it holds up nothing else and is not tried again unasked. But an endpoint that
refuses everything says nothing about the data. So a refusal counts only once the endpoint has accepted something more.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .._messages import counted
from .cursor import Cursor, Entry, Marks, cursor_folder
from .encoding import Item, encode_request
from .endpoint import Endpoint
from .events import Event
from .metrics import MetricBatch
from .spans import SpanBatch
from .transports import DeliveryError, RefusedError, TooLargeError

_MAX_BATCH_RECORDS = 500_000  # bounds the memory of their marks, where few records make a span or a point
_LEAST_LIMIT_BYTES = 2000  # to call a request this small too large is the fault of the endpoint, and not of the data
_MOST_REASONS = 5  # of an endpoint's that are told, since it may word each reply differently
_SILENT_WAIT_S = 3.0  # a longer one would look like a hang
_POLL_S = 0.05  # for an interrupt, during a wait


class Channel:
    """One signal's batch, endpoint and cursor. `retry` sends what was set aside, as well as what is new."""

    def __init__(
        self, batch: SpanBatch | MetricBatch, endpoint: Endpoint, warn: Callable[[str], None], *, retry: bool
    ) -> None:
        self.noun = batch.noun
        self.endpoint = endpoint
        self.sent = 0
        self.failure: str | None = None
        self.has_skipped = False
        self.has_skipped_refused = False
        self._has_skipped_accepted = False
        self._batch = batch
        self._warn = warn
        self._retry = retry
        self._folder = cursor_folder() / endpoint.identity
        self._max_request_bytes = batch.max_request_bytes
        self._cursor: Cursor
        self._marks = bytearray()  # of the records in the batch
        self._first_position = 0
        self._is_skipping = False
        self._interrupts: list[int] = []
        self._reasons: set[str] = set()
        self._rejected = 0  # items of requests that were accepted in part
        self._set_aside = 0
        self._refused: list[tuple[Cursor, Marks, int]] = []  # batches since the last acceptance, and their items

    def open_cursor(self, file: Path, first: bytes, *, afresh: bool = False) -> Cursor:
        """Turns to the file that has this first mark. The caller closes its cursor."""
        self._cursor = Cursor(self._folder, first, lambda message: self._warn(f"{file}: {message}"), afresh=afresh)
        return self._cursor

    def look_up(self, mark: bytes) -> Entry | None:
        """Gives the cursor's entry for the file's next record, unless that is to be sent."""
        entry = self._cursor.read(mark)
        if entry and entry.is_set_aside:
            if self._retry:
                return None
            self.has_skipped_refused = True
        elif entry:
            self._has_skipped_accepted = True
        return entry

    def offer(self, position: int, mark: bytes, event: Event | None) -> None:
        """Takes the file's next record, and sends the batch if that fills it."""
        if self.failure:
            return
        entry = self.look_up(mark) if position < self._cursor.length else None
        is_done = entry is not None or (event is not None and event.is_repeat)
        if is_done != self._is_skipping:
            self.flush()
            self._is_skipping = is_done
        if is_done:
            self.has_skipped = True
            if event:
                self._batch.skip(event)
            if entry and entry.ends_batch:  # so that each series is left as that batch left it
                self._batch.take()
            return
        batch = self._batch
        if not self._marks:
            self._first_position = position
        self._marks += mark
        if event:
            batch.add(event)
        # The other half is for what joins a batch as it ends, so that most go in one request.
        is_large = 2 * batch.size >= self._max_request_bytes
        if batch.is_full or is_large or position - self._first_position >= _MAX_BATCH_RECORDS:
            self.flush()

    def flush(self) -> None:
        """Sends the batch as it stands."""
        items, marks = self._batch.take(), Marks(self._first_position, bytes(self._marks))
        self._marks.clear()
        if marks.digests and not self.failure:
            with _interrupts_deferred(self._interrupts):
                try:
                    self._send_batch(items, marks)
                except DeliveryError as error:
                    self.failure = str(error)

    def finish(self, *, endpoint_works: bool) -> None:
        """Sets aside a refused batch that was the last, if it is the only one and the endpoint has accepted others."""
        if endpoint_works and len(self._refused) == 1:
            self._set_refused_aside()

    @property
    def was_accepted(self) -> bool:
        """Whether the endpoint has accepted any of these files, in this upload or an earlier one."""
        return bool(self.sent) or self._has_skipped_accepted

    @property
    def has_unsent(self) -> bool:
        return bool(self.failure or self._refused)

    def losses(self) -> Iterator[str]:
        """Says what the endpoint would not take."""
        name = self.endpoint.name
        if self._set_aside:
            yield f"set aside {counted(self._set_aside, self.noun)} that {name} refused (--retry sends them again)"
        if self._rejected:
            yield f"{name} rejected {counted(self._rejected, self.noun)} from batches that it took in part"
        if unsent := sum(count for _, _, count in self._refused):
            yield f"{name} refused {counted(unsent, self.noun)} and accepted none after them, so they stay unsent"

    def _send_batch(self, items: list[Item], marks: Marks) -> None:
        sent, rejected = self.sent, self._rejected
        refused = self._send_items(items) if items else 0
        if refused:
            self._refused.append((self._cursor, marks, refused))
        elif items and self.sent == sent:  # all rejected, which OTLP forbids retrying, though nothing would be repeated
            self._cursor.write(marks, set_aside=True)
            self._set_aside, self._rejected = self._set_aside + len(items), rejected
        else:
            self._cursor.write(marks)
        if self.sent > sent:
            self._set_refused_aside()

    def _send_items(self, items: list[Item]) -> int:
        """Sends items in as many requests as their size needs, and gives the number that were refused."""
        request = encode_request(items)
        size = len(request)
        if size <= self._max_request_bytes or len(items) == 1:
            try:
                receipt = self.endpoint.send(request, self._wait)
            except RefusedError as error:
                if isinstance(error, TooLargeError) and size < _LEAST_LIMIT_BYTES:
                    raise
                if not isinstance(error, TooLargeError) or len(items) == 1:
                    self._tell(f"refused a batch of {self.noun}s ({error})")
                    return len(items)
                self._max_request_bytes = size * 3 // 4  # which each half should fit
            else:
                rejected = min(max(receipt.rejected, 0), len(items))
                if rejected:
                    self._tell(f"rejects {self.noun}s: {receipt.message or 'it gives no reason'}")
                elif receipt.message:
                    self._tell(f"warns: {receipt.message}")
                self.sent += len(items) - rejected
                self._rejected += rejected
                return 0
        half = len(items) // 2
        return self._send_items(items[:half]) + self._send_items(items[half:])

    def _set_refused_aside(self) -> None:
        for cursor, marks, count in self._refused:
            cursor.write(marks, set_aside=True)
            self._set_aside += count
        self._refused.clear()

    def _tell(self, reason: str) -> None:
        if len(self._reasons) < _MOST_REASONS:
            self._reasons.add(reason)
            self._warn(f"{self.endpoint.name} {reason}")

    def _wait(self, seconds: float, why: str) -> None:
        if seconds > _SILENT_WAIT_S:
            self._warn(f"waiting {seconds:.0f} s to try {self.endpoint.name} again ({why})")
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            if self._interrupts:
                raise DeliveryError(why)
            time.sleep(_POLL_S)


@contextlib.contextmanager
def _interrupts_deferred(received: list[int]) -> Iterator[None]:
    """Holds back SIGINT and SIGTERM, to learn whether the batch under way arrived. A second signal does not wait."""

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
        signal.raise_signal(received.pop())
