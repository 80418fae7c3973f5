"""What the main thread waits for: snapshots, keys and signals."""

from __future__ import annotations

import contextlib
import queue
import signal
from collections.abc import Callable, Iterator
from typing import Literal

from .._messages import CommandError
from .snapshot import Snapshot

Request = Literal["quit", "switch", "redraw", "suspend"]

_KEYS: dict[str, Request] = {"q": "quit", "p": "switch", "\x0c": "redraw"}
_SCREEN_SIGNALS: dict[str, Request] = {"SIGWINCH": "redraw", "SIGTSTP": "suspend"}
_ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


class Interrupted(BaseException):
    """Raised in the main thread, so that it also ends a write that is blocked."""

    def __init__(self, number: int) -> None:
        self.status = 0 if number == signal.SIGINT else 128 + number  # Ctrl-C is the usual way to stop


class Events:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Snapshot | CommandError | Request] = queue.SimpleQueue()  # safe in a handler
        self._is_ending = False

    def __iter__(self) -> Iterator[Snapshot | Request]:
        while True:
            with contextlib.suppress(queue.Empty):
                # A signal that lands on another thread does not end the wait.
                if isinstance(event := self._queue.get(timeout=0.5), CommandError):
                    raise event
                yield event

    def deliver(self, news: Snapshot | CommandError) -> None:
        if self._queue.empty() or isinstance(news, CommandError):  # a slow reader misses some
            self._queue.put(news)

    def press(self, key: str) -> None:
        if key in _KEYS:
            self._queue.put(_KEYS[key])

    def end(self) -> None:
        """From now on no signal cuts short the restoring of the terminal."""
        self._is_ending = True

    @contextlib.contextmanager
    def hearing_signals(self, *, has_screen: bool) -> Iterator[None]:
        handlers: dict[str, Callable[[int, object], None]] = dict.fromkeys(_ENDING_SIGNALS, self._interrupt)
        if has_screen:
            handlers |= dict.fromkeys(_SCREEN_SIGNALS, self._request)
        before = {
            number: signal.signal(number, handler)
            for name, handler in handlers.items()
            if (number := getattr(signal, name, None)) and not (name == "SIGHUP" and _is_ignored(number))  # by nohup
        }
        try:
            yield
        finally:
            for number, earlier in before.items():
                signal.signal(number, earlier)

    def _interrupt(self, number: int, _: object) -> None:
        if not self._is_ending:
            self.end()
            raise Interrupted(number)

    def _request(self, number: int, _: object) -> None:
        self._queue.put(_SCREEN_SIGNALS[signal.Signals(number).name])


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) is signal.SIG_IGN
