"""Gets each signal to the child exactly once.

The child shares our process group, so Ctrl-C, `kill -- -PGID` and a scheduler that signals every process reach it
without our help. Only a signal aimed at our own process id must be passed on. The signal itself does not say which
kind it is, so a witness is asked whether it got one too.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from .witness import Witness

_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SPREAD_S = 0.05  # for a sender to get round all of a job's processes
_SPACING_S = 0.01  # or the kernel would merge two of a kind


class Signals:
    """From construction until `release`, none of these signals ends this process."""

    def __init__(self, command: Sequence[str]) -> None:
        self.saw_ctrl_c = False
        self._numbers = [getattr(signal, name) for name in _NAMES] if os.name == "posix" else [signal.SIGINT]
        self._previous: dict[int, Any] = {}
        self._early = b""
        self._late: set[int] = set()
        if os.name == "posix":
            self._arrivals, alarm = os.pipe()
            os.set_blocking(alarm, False)
            signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
            self._catch(signal.SIGCHLD)
            self._witness = Witness(self._numbers, command)
        for number in self._numbers:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup; the child must inherit that
                self._catch(number)

    def expect_child(self) -> None:
        """What has arrived so far cannot have reached it."""
        if os.name == "posix":
            self._early = self._take(wait_s=0)

    def relay_until_exit(self, child: subprocess.Popen[bytes], on_resize: Callable[[], bool]) -> int:
        """`on_resize` says whether the child should look at its terminal's size again."""
        if os.name != "posix":  # a console sends Ctrl-C to all of its processes
            return child.wait()
        for number in [*self._numbers, signal.SIGWINCH]:
            self._catch(number)
        for number in set(self._early).intersection(self._numbers):
            _send(child, number, times=1)
        while child.poll() is None:
            self._relay(child, self._take(wait_s=1.0), on_resize)
        self.saw_ctrl_c |= signal.SIGINT in self._take(wait_s=0)
        self._witness.dismiss()
        return child.returncode

    def listen_for_stop(self) -> Callable[[], bool]:
        """Once the child has gone, a signal is meant for us. Gives a way to ask whether one has come since."""
        for number in self._numbers:
            if self._previous.get(number, signal.SIG_IGN) != signal.SIG_IGN:
                signal.signal(number, lambda arrived, _: self._late.add(arrived))
        return lambda: bool(self._late)

    @property
    def saw_late_ctrl_c(self) -> bool:
        return signal.SIGINT in self._late

    def release(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _relay(self, child: subprocess.Popen[bytes], arrived: bytes, on_resize: Callable[[], bool]) -> None:
        since = time.monotonic() - 2 * _SPREAD_S
        if not set(arrived).isdisjoint(self._numbers):
            time.sleep(_SPREAD_S)
            arrived += self._take(wait_s=0)
        self.saw_ctrl_c |= signal.SIGINT in arrived
        for number, count in Counter(arrived).items():
            if number == signal.SIGWINCH and on_resize():
                _send(child, number, times=1)
            elif number in self._numbers and not (self._witness.saw(number, count, since) and _is_in_our_group(child)):
                _send(child, number, count)

    def _catch(self, number: int) -> None:
        self._previous.setdefault(number, signal.signal(number, lambda *_: None))

    def _take(self, wait_s: float) -> bytes:
        return os.read(self._arrivals, 4096) if select.select([self._arrivals], [], [], wait_s)[0] else b""


def die_of_ctrl_c() -> None:
    """A shell on our terminal leaves its loop only if we die of the signal. It shows that as 130 too."""
    with contextlib.suppress(OSError, AttributeError):
        os.close(os.open("/dev/tty", os.O_RDONLY))
        if os.getsid(0) != os.getpid():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


def _send(child: subprocess.Popen[bytes], number: int, times: int) -> None:
    for sent in range(times):
        time.sleep(_SPACING_S if sent else 0)
        with contextlib.suppress(OSError):
            child.send_signal(number)


def _is_in_our_group(child: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(OSError):
        return os.getpgid(child.pid) == os.getpgrp()
    return False
