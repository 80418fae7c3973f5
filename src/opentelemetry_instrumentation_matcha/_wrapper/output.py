"""Copies the job's stdout and stderr to ours at once, and lets a listener read and annotate them. POSIX only."""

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

_STDOUT, _STDERR = 1, 2
_CHUNK_BYTES = 2**16  # what a pipe holds by default
_IDLE_S = 0.05  # of silence, after which an unfinished line is probably all that there is
_LINGER_S = 0.2  # for the job's own helpers to end after it has
_MAX_BYTES_AFTER_EXIT = 2**20  # the largest pipe that a process can ask for

_listening = Contained("reading a log line")


class Listener(Protocol):
    """Reads one of the job's streams."""

    def annotate(self, chunk: bytes, time: float) -> bytes:
        """Reads a chunk that arrived at this time, and gives what to write in its place."""

    def idle(self) -> None:
        """Notes that nothing has come for a moment."""

    def end(self) -> None:
        """Notes that the stream has ended."""


class OutputRelay:
    """Stands between the job and our stdout and stderr, and copies on a thread of its own."""

    def __init__(self, new_listener: Callable[[], Listener]) -> None:
        targets = list(filter(_was_inherited, (_STDERR, _STDOUT)))  # stderr first: a bar there precedes its values
        if len(targets) == 2 and os.path.sameopenfile(_STDOUT, _STDERR):  # one stream keeps their order
            by_target = dict.fromkeys(targets, _Stream(_STDOUT, new_listener()))
        else:
            by_target = {target: _Stream(target, new_listener()) for target in targets}
        self.job_descriptors = [by_target[n].write_end if n in by_target else None for n in (_STDOUT, _STDERR)]
        """The job's stdout and stderr. One is None if ours is closed, and so stays closed for the job."""
        self._streams = list(dict.fromkeys(by_target.values()))
        self._stdout = by_target.get(_STDOUT)
        self._deadline = math.inf
        self._thread = threading.Thread(target=self._copy_all, name="matcha-output", daemon=True)

    @property
    def is_mid_line(self) -> bool:
        """Whether the last line on stdout has no newline yet."""
        return self._stdout is not None and self._stdout.is_mid_line

    def start(self) -> None:
        """Starts copying, once the job has its descriptors."""
        for stream in self._streams:
            os.close(stream.write_end)
        self._thread.start()

    def resize(self) -> bool:
        """Gives each pseudo-terminal the size of the real one, and says whether there was any."""
        return any([_copy_size(stream.target, stream.read_end) for stream in self._streams])  # noqa: C419

    def job_has_exited(self) -> None:
        """Limits the copying to what the job has left in its pipes."""
        for stream in self._streams:
            stream.bytes_left = _MAX_BYTES_AFTER_EXIT
        self._deadline = time.monotonic() + _LINGER_S

    def wait(self, timeout_s: float | None = None) -> None:
        """Waits until everything has been copied."""
        self._thread.join(timeout_s)

    def _copy_all(self) -> None:
        while streams := self._streams:
            is_late = time.monotonic() > self._deadline
            any_active = any(stream.idle_at < math.inf for stream in streams)
            ready = select.select(streams, [], [], 0 if is_late else _IDLE_S if any_active else _LINGER_S)[0]
            for stream in streams:
                if stream in ready and not stream.copy_chunk():
                    self._close(stream)
                elif is_late and (stream not in ready or stream.bytes_left < 0):
                    stream.hand_over_to_cat()
                    self._close(stream)
                elif stream not in ready and time.monotonic() >= stream.idle_at:
                    stream.idle_at = math.inf
                    with _listening:
                        stream.listener.idle()

    def _close(self, stream: _Stream) -> None:
        self._streams = [other for other in self._streams if other is not stream]
        os.close(stream.read_end)
        with _listening:
            stream.listener.end()


class _Stream:
    """A pseudo-terminal in front of one of our descriptors if that is a terminal, and otherwise a pipe."""

    def __init__(self, target: int, listener: Listener) -> None:
        self.target = target
        self.listener = listener
        self.read_end, self.write_end = _open_terminal_like(target) or os.pipe()
        self.idle_at = math.inf
        self.bytes_left = math.inf
        self.is_mid_line = False
        self._has_failed = False

    def fileno(self) -> int:
        """Gives `select` the descriptor to watch."""
        return self.read_end

    def copy_chunk(self) -> bool:
        """Passes one chunk on, and says whether there can be another."""
        try:
            chunk = os.read(self.read_end, _CHUNK_BYTES)
        except OSError:  # how a pseudo-terminal ends
            return False
        if not chunk:
            return False
        now = time.monotonic()
        self.idle_at, self.is_mid_line = now + _IDLE_S, not chunk.endswith(b"\n")
        self.bytes_left -= len(chunk)
        with _listening:
            chunk = self.listener.annotate(chunk, now)
        try:
            write_fully(self.target, chunk)
        except BrokenPipeError:  # as after `| head`; closing our end tells the job, as it would be told without us
            return False
        except OSError as error:
            if not self._has_failed and error.errno != errno.EIO:
                say(f"the job's output cannot be written ({error.strerror}); the job goes on")
            self._has_failed = True
        return True

    def hand_over_to_cat(self) -> None:
        """Keeps the stream flowing for whatever the job left running, which would die of a closed pipe when we exit."""
        with contextlib.suppress(OSError):
            subprocess.Popen(["cat"], stdin=self.read_end, stdout=self.target, stderr=subprocess.DEVNULL)


def _open_terminal_like(target: int) -> tuple[int, int] | None:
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


def _was_inherited(descriptor: int) -> bool:
    """Whether we were started with it. Anything that we opened in its place is not inheritable."""
    with contextlib.suppress(OSError):
        return os.get_inheritable(descriptor)
    return False
