"""Carries the child's output to ours, unchanged and at once, showing it to a listener on the way. POSIX only."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import select
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from typing import Protocol

from .._log import Contained
from .._messages import say
from .._records.destination import write_fully

_CHUNK_BYTES = 2**16
_QUIET_S = 0.05
_LINGER_S = 0.2  # for the child's own helpers to end after it has
_MOST_LEFT_BEHIND = 2**20  # the largest pipe that a process can ask for

_listening = Contained("reading a log line")


class Listener(Protocol):
    def annotate(self, chunk: bytes, time: float) -> bytes: ...

    def pause(self) -> None:
        """Nothing has come for a moment."""

    def end(self) -> None: ...


class _Channel:
    """A pseudo-terminal in front of a terminal, and a pipe in front of anything else."""

    def __init__(self, target: int, listener: Listener) -> None:
        self.target = target
        self.listener = listener
        self.quiet_at = math.inf
        self.bytes_left = math.inf
        self._has_failed = False
        self.source, self.inlet = _terminal_like(target) or os.pipe()

    def fileno(self) -> int:
        return self.source

    def carry(self) -> bool:
        """Pass on one chunk, and say whether there can be another."""
        try:
            chunk = os.read(self.source, _CHUNK_BYTES)
        except OSError:  # how a pseudo-terminal ends
            return False
        if not chunk:
            return False
        now = time.monotonic()
        self.quiet_at, self.bytes_left = now + _QUIET_S, self.bytes_left - len(chunk)
        with _listening:
            chunk = self.listener.annotate(chunk, now)
        try:
            write_fully(self.target, chunk)
        except BrokenPipeError:  # as after `| head`; closing our end tells the child, as it would be told without us
            return False
        except OSError as error:
            if not self._has_failed and error.errno != errno.EIO:
                say(f"the job's output cannot be written ({error.strerror}); the job goes on")
            self._has_failed = True
        return True

    def hand_over(self) -> None:
        """Something that the child left running still writes here, and would die of a closed pipe when we exit."""
        with contextlib.suppress(OSError):
            subprocess.Popen(["cat"], stdin=self.source, stdout=self.target, stderr=subprocess.DEVNULL)


class Passage:
    def __init__(self, new_listener: Callable[[], Listener]) -> None:
        targets = [target for target in (2, 1) if _is_open(target)]  # stderr first: a bar there precedes its values
        if len(targets) == 2 and os.path.sameopenfile(1, 2):  # one channel keeps their order
            self._by_target = dict.fromkeys(targets, _Channel(1, new_listener()))
        else:
            self._by_target = {target: _Channel(target, new_listener()) for target in targets}
        self._channels = list(dict.fromkeys(self._by_target.values()))
        self._deadline = math.inf
        self._thread = threading.Thread(target=self._carry, name="matcha-output", daemon=True)

    def inlet(self, target: int) -> int | None:
        return channel.inlet if (channel := self._by_target.get(target)) else None

    def start(self) -> None:
        """Once the child has its inlets."""
        for channel in self._channels:
            os.close(channel.inlet)
        self._thread.start()

    def resize(self) -> bool:
        return any([_copy_size(channel.target, channel.source) for channel in self._channels])  # noqa: C419

    def child_has_exited(self) -> None:
        for channel in self._channels:
            channel.bytes_left = _MOST_LEFT_BEHIND
        self._deadline = time.monotonic() + _LINGER_S

    def wait(self, timeout_s: float | None) -> None:
        self._thread.join(timeout_s)

    def _carry(self) -> None:
        while channels := self._channels:
            is_late = time.monotonic() > self._deadline
            has_news = any(channel.quiet_at < math.inf for channel in channels)
            ready = select.select(channels, [], [], 0 if is_late else _QUIET_S if has_news else _LINGER_S)[0]
            for channel in channels:
                if channel in ready and not channel.carry():
                    self._close(channel)
                elif is_late and (channel not in ready or channel.bytes_left < 0):
                    channel.hand_over()
                    self._close(channel)
                elif channel not in ready and time.monotonic() >= channel.quiet_at:
                    channel.quiet_at = math.inf
                    with _listening:
                        channel.listener.pause()

    def _close(self, channel: _Channel) -> None:
        self._channels = [other for other in self._channels if other is not channel]
        os.close(channel.source)
        with _listening:
            channel.listener.end()


def _terminal_like(target: int) -> tuple[int, int] | None:
    if not os.isatty(target):
        return None
    try:
        master, slave = os.openpty()
        modes = termios.tcgetattr(target)
        modes[1] &= ~termios.OPOST  # the real terminal translates newlines
        termios.tcsetattr(slave, termios.TCSANOW, modes)
    except (OSError, termios.error):
        return None
    _copy_size(target, master)
    return master, slave


def _copy_size(terminal: int, master: int) -> bool:
    try:
        fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
    except OSError:
        return False
    return True


def _is_open(descriptor: int) -> bool:
    """Whether we were started with it. Anything that we opened in its place is not inheritable."""
    with contextlib.suppress(OSError):
        return os.get_inheritable(descriptor)
    return False
