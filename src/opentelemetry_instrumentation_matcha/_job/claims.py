"""Locks that make each GPU count once in a run, however many of its processes could report it."""

from __future__ import annotations

import errno
import socket
import sys

from .launchers import digest


class Claims:
    """Each lock is a name in Linux's abstract socket namespace: it needs no file, and goes when its process does.

    The sockets never listen, so nothing can connect to them.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: dict[str, socket.socket] = {}

    def take(self, uuid: str) -> bool | None:
        """Whether this process now holds the GPU. None if the system offers no such lock."""
        if sys.platform != "linux":
            return None
        try:
            lock = self._held[uuid] = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
            lock.bind(f"\0matcha/{digest(self._run)}/{digest(uuid)}")
        except OSError as error:
            self.release(uuid)
            return False if error.errno == errno.EADDRINUSE else None
        return True

    def release(self, uuid: str) -> None:
        if lock := self._held.pop(uuid, None):
            lock.close()

    def release_all(self) -> None:
        """After a fork this closes only the child's copies."""
        for uuid in list(self._held):
            self.release(uuid)
