"""One pass over the files, which feeds both signals."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from .._records.reader import RunFileError, read_records
from .channel import Channel
from .cursor import Mark, next_mark
from .decoder import Decoder
from .endpoint import Endpoint
from .events import Event
from .exporters import Signal
from .fields import FieldError
from .metrics import MetricBatch
from .progress import Progress
from .spans import SpanBatch


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Replay:
    def __init__(self, line_counts: Mapping[Path, int], endpoints: Mapping[Signal, Endpoint]) -> None:
        self._line_counts = line_counts
        self._progress = Progress(sum(line_counts.values()), lambda: f"sent {self.tally()}")
        self._decoder = Decoder()
        warn = self._progress.warn
        self.bad_files = 0
        self.channels = [
            Channel("span", SpanBatch(), endpoint, warn)
            if signal == "traces"
            else Channel("metric point", MetricBatch(warn), endpoint, warn)
            for signal, endpoint in endpoints.items()
        ]

    def tally(self) -> str:
        return " and ".join(counted(channel.sent, channel.noun) for channel in self.channels)

    def unended_runs(self) -> set[str]:
        return self._decoder.unended_runs()

    def run(self, *, force: bool) -> None:
        if force:  # all at once, so that a forced upload that stops half way resumes like any other
            for file in filter(Path.is_file, self._line_counts):
                self._clear_cursors(file)
        lines_before = 0
        try:
            for file, line_count in self._line_counts.items():
                if not self._has_failed():
                    self._send(file, lines_before, afresh=force)
                lines_before += line_count
        finally:
            self._progress.erase()

    def _clear_cursors(self, file: Path) -> None:
        with contextlib.suppress(RunFileError):
            for _, first, _ in itertools.islice(_events(file, Decoder(), lambda _: None), 1):
                for channel in self.channels:
                    with channel.reading(file, first, afresh=True):
                        pass

    def _send(self, file: Path, lines_before: int, *, afresh: bool) -> None:
        with contextlib.ExitStack() as cursors:
            try:
                for line, mark, event in _events(file, self._decoder, self._progress.warn):
                    for channel in self.channels:
                        if mark.position == 0:
                            cursors.enter_context(channel.reading(file, mark, afresh=afresh))
                        channel.offer(mark, event)
                    if self._has_failed():
                        return
                    self._progress.reach(lines_before + line)
            except RunFileError as error:
                self._progress.warn(str(error))
                self._decoder.forget()
                self.bad_files += 1
            for channel in self.channels:
                channel.flush()

    def _has_failed(self) -> bool:
        return all(channel.failure for channel in self.channels)


def _events(file: Path, decoder: Decoder, warn: Callable[[str], None]) -> Iterator[tuple[int, Mark, Event | None]]:
    mark = None
    for line, record in read_records(file, warn):
        try:
            event = decoder.decode(record)
        except FieldError as error:
            raise RunFileError(f"{file}, line {line}: {error}") from None
        mark = next_mark(mark, record)
        yield line, mark, event
