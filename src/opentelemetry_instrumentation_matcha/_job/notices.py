"""Lets a descendant tell the run's owner something: that it counts its own steps, or that a collector is dead.

A notice is a datagram to a name in Linux's abstract socket namespace. It stays queued if its sender exits.
"""

from __future__ import annotations

import contextlib
import socket
import sys
from typing import Literal

from .launchers import digest
from .lineage import Lineage

Topic = Literal["steps", "collectors"]


def send_notice(lineage: Lineage, topic: Topic, text: str = "") -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(text.encode(), socket.MSG_DONTWAIT, _address(lineage, topic))


class Notices:
    def __init__(self, lineage: Lineage, topic: Topic) -> None:
        self._address = _address(lineage, topic)
        self._socket: socket.socket | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                listener.bind(self._address)
                self._socket = listener

    def has_one(self) -> bool:
        with contextlib.suppress(OSError):
            return self._socket is not None and self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT) == b""
        return False

    def take(self) -> list[str]:
        texts = []
        with contextlib.suppress(OSError):
            while listener := self._own_socket():
                texts.append(listener.recv(512, socket.MSG_DONTWAIT).decode(errors="replace"))
        return texts

    def close(self) -> None:
        if listener := self._own_socket():
            listener.close()

    def _own_socket(self) -> socket.socket | None:
        """A job that closes descriptors may since have given this one's number to a file of its own."""
        if self._socket:
            with contextlib.suppress(OSError):
                if self._socket.getsockname() == self._address.encode():
                    return self._socket
            self._socket.detach()
        return None


def _address(lineage: Lineage, topic: Topic) -> str:
    return f"\0matcha/{digest(lineage.run_id)}/{topic}/{lineage.owner_pid}"
