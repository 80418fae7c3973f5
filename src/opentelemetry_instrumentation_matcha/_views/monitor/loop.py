"""The monitor's main thread, which waits for snapshots, keys and signals, and shows each snapshot."""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Literal

from ..._log import captured_warnings
from ..._messages import CommandError, say
from ..._monitor.monitor import Monitor
from ..._monitor.snapshot import Snapshot
from ..stdout import handling_write_errors
from . import layout
from .terminal import Terminal, abandon_if_stalled, is_terminal, write, write_plain

_Request = Literal["quit", "switch", "redraw", "suspend"]

_KEYS: dict[str, _Request] = {"q": "quit", "p": "switch", "\x0c": "redraw"}
_SCREEN_SIGNALS: dict[str, _Request] = {"SIGWINCH": "redraw", "SIGTSTP": "suspend"}
_ENDING_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_SIGNAL_CHECK_S = 0.5  # a signal that lands on another thread does not end the main thread's wait
_PIPE_WIDTH = 160  # a pipe has no width, and this holds the table of devices with little left out


def show(monitor: Monitor, *, once: bool, as_json: bool) -> int:
    """Start a monitor and show its snapshots until the user stops it. Returns the exit status."""
    if sys.stdout is None:
        raise CommandError("there is nowhere to print, as standard output is closed")
    is_live = is_terminal() and not (once or as_json)
    status, events = 0, _Events()
    monitor.start(events.deliver)
    with handling_write_errors():
        try:
            with events.handling_signals(is_live=is_live):
                if is_live:
                    _show_live(events)
                elif once:
                    _print(monitor.checked(next(events.ready_snapshots())), as_json=as_json)
                else:
                    for snapshot in events.ready_snapshots():
                        _print(snapshot, as_json=as_json, blank_lines=1)
        except _Interrupted as interruption:
            status = interruption.status
            abandon_if_stalled()
        if monitor.latest and not (once or as_json):
            write_plain(layout.summary(monitor.latest))
    return status


def _print(snapshot: Snapshot, *, as_json: bool, blank_lines: int = 0) -> None:
    if as_json:
        write(f"{layout.snapshot_json(snapshot)}\n")
    else:
        width = shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns
        write_plain([*layout.page(snapshot, width), *[[]] * blank_lines])


def _show_live(events: _Events) -> None:
    """Show the live screen. It takes the terminal only once there is a snapshot, and not for an error."""
    first = next(event for event in events if isinstance(event, Snapshot))
    terminal = Terminal()
    with captured_warnings() as warnings:  # they would be lost with the screen
        try:
            terminal.take()
            terminal.listen(events.press)
            _draw_until_quit(terminal, first, events)
        finally:
            events.ignore_ending_signals()
            terminal.give_back()
            for warning in warnings:
                say(warning)


def _draw_until_quit(terminal: Terminal, snapshot: Snapshot, events: _Events) -> None:
    shows_graphs = True
    for event in itertools.chain([snapshot], events):
        if isinstance(event, Snapshot):
            snapshot = event
        elif event == "quit":
            return
        elif event == "switch":
            shows_graphs = not shows_graphs
        elif event == "suspend":
            terminal.give_back()
            os.kill(os.getpid(), signal.SIGSTOP)
            terminal.take()
        terminal.draw(layout.screen(snapshot, *terminal.size, shows_graphs=shows_graphs), afresh=event == "redraw")


class _Interrupted(BaseException):
    """An ending signal. It is raised in the main thread, so that it also ends a write that is blocked."""

    def __init__(self, number: int) -> None:
        self.status = 0 if number == signal.SIGINT else 128 + number  # Ctrl-C is the usual way to stop


class _Events:
    """The queue through which other threads and signal handlers reach the main thread."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Snapshot | CommandError | _Request] = queue.SimpleQueue()  # safe in a handler
        self._is_ending = False

    def __iter__(self) -> Iterator[Snapshot | _Request]:
        while True:
            with contextlib.suppress(queue.Empty):
                if isinstance(event := self._queue.get(timeout=_SIGNAL_CHECK_S), CommandError):
                    raise event
                yield event

    def ready_snapshots(self) -> Iterator[Snapshot]:
        """Wait for the snapshots that come once the sensors have had time to give their first figures."""
        return (event for event in self if isinstance(event, Snapshot) and event.is_ready)

    def deliver(self, event: Snapshot | CommandError) -> None:
        """Queue an error, or a snapshot unless the main thread is behind, as it is with a slow reader."""
        if self._queue.empty() or isinstance(event, CommandError):
            self._queue.put(event)

    def press(self, key: str) -> None:
        """Queue what a key asks for, if anything."""
        if key in _KEYS:
            self._queue.put(_KEYS[key])

    def ignore_ending_signals(self) -> None:
        """Keep any further signal from cutting short the restoring of the terminal."""
        self._is_ending = True

    @contextlib.contextmanager
    def handling_signals(self, *, is_live: bool) -> Iterator[None]:
        """Turn the ending signals into `_Interrupted`, and a live screen's signals into requests."""
        handlers: dict[str, Callable[[int, object], None]] = dict.fromkeys(_ENDING_SIGNALS, self._interrupt)
        if is_live:
            handlers |= dict.fromkeys(_SCREEN_SIGNALS, self._request)
        before = {}
        for name, handler in handlers.items():
            number = getattr(signal, name, None)
            if number and not (name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN):  # as under nohup
                before[number] = signal.signal(number, handler)
        try:
            yield
        finally:
            for number, earlier in before.items():
                signal.signal(number, earlier)

    def _interrupt(self, number: int, _: object) -> None:
        if not self._is_ending:
            self._is_ending = True
            raise _Interrupted(number)

    def _request(self, number: int, _: object) -> None:
        self._queue.put(_SCREEN_SIGNALS[signal.Signals(number).name])
