"""Uploads run files in one pass that feeds both signals, and says how it went."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from .._files import FileError, open_text
from .._messages import CommandError, counted, say
from .._records.model import RecordError
from .._records.reader import RunFileError, error_at, find_files, natural_order, read_run_file
from . import exporters
from .cursor import Cursor, CursorError, Mark, cursor_folder, next_mark
from .endpoint import DeliveryError, Endpoint
from .events import Event, EventReader
from .exporters import Signal
from .metrics import MetricBatch
from .spans import SpanBatch

_MAX_BATCH_RECORDS = 50_000  # bounds the memory of their marks, where few records make a span or a point
_MAX_BATCH_LENGTH = 1_000_000  # as ASCII text, which protobuf exceeds by less than half; gRPC's limit is 4 MB
_REDRAW_S = 0.2  # progress looks live on a terminal,
_LOG_S = 10.0  # and does not fill a log


def upload(paths: Iterable[Path], *, force: bool) -> str:
    """Sends what is new in some run files, or with `force` all of it, to where the OTEL_* variables say.

    Returns:
        A line that says what was sent.

    Raises:
        CommandError: If anything could not be read or sent.
    """
    logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)  # we report a failure ourselves, once
    with contextlib.ExitStack() as stack:
        endpoints = {
            kind: stack.enter_context(contextlib.closing(Endpoint(kind, name)))
            for kind, name in _chosen_exporters().items()
        }
        try:
            replay = _Replay(_count_lines_of_files(paths), endpoints)
        except (RunFileError, CursorError) as error:
            raise CommandError(str(error)) from error
        resume = f"run it again{' without --force' if force else ''} to resume"
        try:
            replay.run(force=force)
        except CursorError as error:
            raise CommandError(f"{error}. Sent {replay.sent()}; {resume}") from error
        except KeyboardInterrupt:
            say(f"interrupted. Sent {replay.sent()}; {resume}")
            raise
    if problems := replay.problems():
        raise CommandError(f"{'; '.join(problems)}. Sent {replay.sent()}; {resume}")
    for run_id in sorted(replay.events.unended_runs()):
        say(f"run {run_id} was killed or is still going, so it has no train.run span; hw.energy has its energy so far")
    return replay.result()


def _chosen_exporters() -> dict[Signal, str]:
    if not any(map(exporters.endpoint, exporters.SIGNALS)):
        raise CommandError("no endpoint to upload to; give --otlp URL, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    if not (chosen := {kind: name for kind in exporters.SIGNALS if (name := exporters.otlp_name(kind))}):
        raise CommandError("nothing to send; unset OTEL_SDK_DISABLED, OTEL_TRACES_EXPORTER and OTEL_METRICS_EXPORTER")
    return chosen


def _count_lines_of_files(paths: Iterable[Path]) -> dict[Path, int]:
    """Lists each file once, in order: a process's parts build on each other, and a shell puts part 10 before 2."""
    files = {file.resolve(): file for path in paths for file in find_files(path)}
    return {file: _count_lines(file) for file in sorted(files.values(), key=natural_order)}


def _count_lines(file: Path) -> int:
    if not file.is_file():  # a pipe can be read only once
        return 0
    lines = 1  # the last needs no newline
    with contextlib.suppress(FileError), open_text(file) as text:  # an error is reported when the file's turn comes
        while chunk := text.read(io.DEFAULT_BUFFER_SIZE):
            lines += chunk.count("\n")
    return lines


class _Replay:
    """One pass over the files."""

    def __init__(self, line_counts: Mapping[Path, int], endpoints: Mapping[Signal, Endpoint]) -> None:
        self.events = EventReader()
        self._line_counts = line_counts
        self._progress = _Progress(sum(line_counts.values()), self.sent)
        self._bad_files = 0
        warn = self._progress.warn
        self._channels = [
            _Channel(SpanBatch() if kind == "traces" else MetricBatch(warn), endpoint, warn)
            for kind, endpoint in endpoints.items()
        ]

    def run(self, *, force: bool) -> None:
        """Sends the files in turn, until every signal has failed."""
        if force:  # all at once, so that a forced upload that stops half way resumes like any other
            for file in filter(Path.is_file, self._line_counts):
                self._clear_cursors(file)
        lines_before = 0
        try:
            for file, line_count in self._line_counts.items():
                if not self._has_failed():
                    self._send(file, lines_before, afresh=force and not file.is_file())
                lines_before += line_count
        finally:
            self._progress.erase()

    def sent(self) -> str:
        """Says how much has been acknowledged, as in `3 spans and 12 metric points`."""
        return " and ".join(counted(channel.sent, channel.noun) for channel in self._channels)

    def problems(self) -> list[str]:
        """Says what could not be read or sent."""
        failed: dict[tuple[str, str], list[str]] = {}
        for channel in self._channels:
            if channel.failure:
                failed.setdefault((channel.endpoint.name, channel.failure), []).append(f"{channel.noun}s")
        problems = [f"could not send {' or '.join(nouns)} to {name} ({why})" for (name, why), nouns in failed.items()]
        problems += [
            f"{channel.endpoint.name} rejected {counted(channel.rejected, channel.noun)}, whose batches stay unsent"
            for channel in self._channels
            if channel.rejected
        ]
        if self._bad_files:
            problems.append(f"{counted(self._bad_files, 'file')} could not be read to the end")
        return problems

    def result(self) -> str:
        """Sums up an upload that had no problems."""
        files = counted(len(self._line_counts), "file")
        where = " and ".join(dict.fromkeys(channel.endpoint.name for channel in self._channels))
        skipped = any(channel.has_skipped for channel in self._channels)
        if skipped and not any(channel.sent for channel in self._channels):
            return f"Nothing new in {files} for {where}; --force sends everything again"
        return f"Sent {self.sent()} from {files} to {where}{'; the rest was sent before' if skipped else ''}"

    def _clear_cursors(self, file: Path) -> None:
        with contextlib.suppress(RunFileError):  # reported when its turn comes
            for _, first, _ in itertools.islice(_read(file, EventReader(), warn=lambda _: None), 1):
                for channel in self._channels:
                    channel.open_cursor(file, first, afresh=True).close()

    def _send(self, file: Path, lines_before: int, *, afresh: bool) -> None:
        with contextlib.ExitStack() as cursors:
            try:
                for line, mark, event in _read(file, self.events, self._progress.warn):
                    for channel in self._channels:
                        if mark.position == 0:
                            cursors.callback(channel.open_cursor(file, mark, afresh=afresh).close)
                        channel.offer(mark, event)
                    if self._has_failed():
                        return
                    self._progress.show(lines_before + line)
            except RunFileError as error:
                self._progress.warn(str(error))
                self.events.forget()
                self._bad_files += 1
            for channel in self._channels:
                channel.flush()

    def _has_failed(self) -> bool:
        return all(channel.failure for channel in self._channels)


def _read(file: Path, events: EventReader, warn: Callable[[str], None]) -> Iterator[tuple[int, Mark, Event | None]]:
    """Yields the line number, the mark and the event of each record in a file."""
    mark = None
    for line, record, text in read_run_file(file, warn):
        try:
            event = events.read(record, text)
        except RecordError as error:
            raise error_at(file, line, error) from None
        mark = next_mark(mark, text)
        yield line, mark, event


class _Channel:
    """Takes one signal to its endpoint, and marks in the cursor only what the endpoint acknowledged in full."""

    def __init__(self, batch: SpanBatch | MetricBatch, endpoint: Endpoint, warn: Callable[[str], None]) -> None:
        self.noun = batch.noun
        self.endpoint = endpoint
        self.sent = self.rejected = 0
        self.has_skipped = False
        self.failure: str | None = None
        self._batch = batch
        self._warn = warn
        self._folder = cursor_folder() / endpoint.identity
        self._cursor: Cursor
        self._unsent: list[Mark] = []  # of the records in the batch
        self._is_skipping = False

    def open_cursor(self, file: Path, first: Mark, *, afresh: bool) -> Cursor:
        """Turns to another file. The caller closes its cursor."""
        self._cursor = Cursor(self._folder, first, lambda message: self._warn(f"{file}: {message}"), afresh=afresh)
        return self._cursor

    def offer(self, mark: Mark, event: Event | None) -> None:
        """Takes the file's next record, and sends the batch if that fills it."""
        if self.failure:
            return
        was_sent = bool(event and event.is_repeat) or self._cursor.has(mark)
        if was_sent != self._is_skipping:
            self.flush()
            self._is_skipping = was_sent
        if was_sent:
            self.has_skipped = True
            if event:
                self._batch.skip(event)
            return
        self._unsent.append(mark)
        if event:
            self._batch.add(event)
        if self._batch.is_full or self._batch.length >= _MAX_BATCH_LENGTH or len(self._unsent) >= _MAX_BATCH_RECORDS:
            self.flush()

    def flush(self) -> None:
        """Sends the batch as it stands."""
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
    """Holds back SIGINT and SIGTERM, to learn whether the batch under way arrived. A second signal does not wait."""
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


class _Progress:
    """Shows progress on stderr: one redrawn line on a terminal, and elsewhere a plain line now and then."""

    def __init__(self, total_lines: int, sent: Callable[[], str]) -> None:
        self._total_lines = total_lines
        self._sent = sent
        self._on_terminal = bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        self._is_drawn = False
        self._due = 0.0
        self._warnings: set[str] = set()

    def show(self, lines: int) -> None:
        """Shows that this many lines have been read, unless it is too soon."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + (_REDRAW_S if self._on_terminal else _LOG_S)
        position = f"{100 * lines // self._total_lines}%" if lines <= self._total_lines else f"line {lines:,}"
        text = f"uploading, {position}: sent {self._sent()}"
        if self._on_terminal:
            self._draw(f"matcha: {text}")
        else:
            say(text)

    def warn(self, message: str) -> None:
        """Says a message once, on a line of its own."""
        if message not in self._warnings:
            self._warnings.add(message)
            self.erase()
            say(message)

    def erase(self) -> None:
        """Clears the terminal's line."""
        if self._is_drawn:
            self._draw("")

    def _draw(self, text: str) -> None:
        self._is_drawn = bool(text)
        with contextlib.suppress(OSError, ValueError):  # the terminal may have gone
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            sys.stderr.write(f"\r{text[: columns - 1]}\x1b[K")  # a line that wraps cannot be redrawn
            sys.stderr.flush()
