"""Uploads run files in one pass that feeds both signals, and says how it went."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from .._files import FileError, numbered_lines, open_text
from .._messages import CommandError, counted, say
from .._records.model import Record, RecordError
from .._records.reader import RunFileError, error_at, find_files, natural_order, read_run_file
from . import exporters
from .channel import Channel
from .cursor import CursorError, next_mark
from .endpoint import Endpoint
from .events import Event, EventReader
from .exporters import Signal
from .metrics import MetricBatch
from .spans import SpanBatch

_RECORDS_PER_LOOK = 64  # at the clock, for progress
_REDRAW_S = 0.2  # progress looks live on a terminal,
_LOG_S = 10.0  # and does not fill a log


def upload(paths: Iterable[Path], *, force: bool, retry: bool) -> str:
    """Sends what is new in some run files to where the OTEL_* variables say.

    Args:
        paths: The files, or folders of them.
        force: Whether to send everything.
        retry: Whether to send what was set aside, too.

    Returns:
        A line that says what was sent.

    Raises:
        CommandError: If anything could not be read or sent.
    """
    with contextlib.ExitStack() as stack:
        endpoints = {
            kind: stack.enter_context(contextlib.closing(Endpoint(kind, name)))
            for kind, name in _chosen_exporters().items()
        }
        try:
            replay = _Replay(_count_lines_of_files(paths), endpoints, retry=retry)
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
        remedy = f"; {resume}" if replay.has_unsent() else ""
        raise CommandError(f"{'; '.join(problems)}. Sent {replay.sent()}{remedy}")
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
    lines = 0
    with contextlib.suppress(FileError), open_text(file) as text:  # an error is reported when the file's turn comes
        for number, _ in numbered_lines(file, text):
            lines = number
    return lines


class _Replay:
    """One pass over the files."""

    def __init__(self, line_counts: Mapping[Path, int], endpoints: Mapping[Signal, Endpoint], *, retry: bool) -> None:
        self.events = EventReader()
        self._line_counts = line_counts
        self._progress = _Progress(sum(line_counts.values()), self.sent)
        self._bad_files = 0
        warn = self._progress.warn
        self._channels = [
            Channel(SpanBatch() if kind == "traces" else MetricBatch(endpoint, warn), endpoint, warn, retry=retry)
            for kind, endpoint in endpoints.items()
        ]

    def run(self, *, force: bool) -> None:
        """Sends the files in turn, until every signal has failed."""
        try:
            if force:  # all at once, so that a forced upload that stops half way resumes like any other
                for file, first in self._first_marks():
                    for channel in self._channels:
                        channel.open_cursor(file, first, afresh=True).close()
            if force or not self._has_nothing_new():
                self._send_files(force=force)
        finally:
            self._progress.erase()
        for channel in self._channels:
            if channel.has_skipped_refused:
                say(f"{channel.noun}s that {channel.endpoint.name} refused before are set aside; --retry sends them")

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
        problems += [loss for channel in self._channels for loss in channel.losses()]
        if self._bad_files:
            problems.append(f"{counted(self._bad_files, 'file')} could not be read to the end")
        return problems

    def has_unsent(self) -> bool:
        """Whether the next upload of the same files would have something to send."""
        return bool(self._bad_files) or any(channel.has_unsent for channel in self._channels)

    def result(self) -> str:
        """Sums up an upload that had no problems."""
        files = counted(len(self._line_counts), "file")
        where = " and ".join(dict.fromkeys(channel.endpoint.name for channel in self._channels))
        skipped = any(channel.has_skipped for channel in self._channels)
        if skipped and not any(channel.sent for channel in self._channels):
            return f"Nothing new in {files} for {where}; --force sends everything again"
        return f"Sent {self.sent()} from {files} to {where}{'; the rest was sent before' if skipped else ''}"

    def _first_marks(self) -> Iterator[tuple[Path, bytes]]:
        for file in filter(Path.is_file, self._line_counts):
            with contextlib.suppress(RunFileError):  # reported when its turn comes
                for _, first, _ in itertools.islice(_read(file, EventReader().read, warn=lambda _: None), 1):
                    yield file, first

    def _has_nothing_new(self) -> bool:
        """Checks the records against the cursors, which is twice as fast as also rebuilding the metrics from them."""
        firsts = dict(self._first_marks())
        if len(firsts) < len(self._line_counts):
            return False
        for (file, first), channel in itertools.product(firsts.items(), self._channels):
            with contextlib.closing(channel.open_cursor(file, first)) as cursor:
                if cursor.length < self._line_counts[file] - 1:  # it has grown by more than a line that is cut off
                    return False
        events = EventReader()
        if not all(self._is_done(file, first, events) for file, first in firsts.items()):
            return False
        self.events = events
        for channel in self._channels:
            channel.has_skipped = True
        return True

    def _is_done(self, file: Path, first: bytes, events: EventReader) -> bool:
        with contextlib.ExitStack() as cursors, contextlib.suppress(RunFileError):  # reported when its turn comes
            for channel in self._channels:
                cursors.callback(channel.open_cursor(file, first).close)
            marks = (mark for _, mark, _ in _read(file, events.skim, self._progress.warn))
            return all(channel.look_up(mark) for mark in marks for channel in self._channels)
        return False

    def _send_files(self, *, force: bool) -> None:
        lines_before = 0
        for file, line_count in self._line_counts.items():
            if not self._has_failed():
                self._send(file, lines_before, afresh=force and not file.is_file())
            lines_before += line_count
        for channel in self._channels:
            channel.finish(endpoint_works=any(other.was_accepted for other in self._channels))

    def _send(self, file: Path, lines_before: int, *, afresh: bool) -> None:
        with contextlib.ExitStack() as cursors:
            try:
                for position, (line, mark, event) in enumerate(_read(file, self.events.read, self._progress.warn)):
                    for channel in self._channels:
                        if position == 0:
                            cursors.callback(channel.open_cursor(file, mark, afresh=afresh).close)
                        channel.offer(position, mark, event)
                    if channel.failure and self._has_failed():
                        return
                    if position % _RECORDS_PER_LOOK == 0:
                        self._progress.show(lines_before + line)
            except RunFileError as error:
                self._progress.warn(str(error))
                self.events.forget()
                self._bad_files += 1
            for channel in self._channels:
                channel.flush()

    def _has_failed(self) -> bool:
        return all(channel.failure for channel in self._channels)


def _read(
    file: Path, read_event: Callable[[Record, str], Event | None], warn: Callable[[str], None]
) -> Iterator[tuple[int, bytes, Event | None]]:
    """Yields the line number, the mark and the event of each record in a file."""
    mark = b""
    for line, record, text in read_run_file(file, warn):
        try:
            event = read_event(record, text)
        except RecordError as error:
            raise error_at(file, line, error) from None
        mark = next_mark(mark, text)
        yield line, mark, event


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
