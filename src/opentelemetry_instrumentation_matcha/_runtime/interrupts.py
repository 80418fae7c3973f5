"""Keeps Ctrl-C, or an exception from one of the job's signal handlers, from cutting short the end of a run."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from . import sigaction

_Handler = Callable[[int, FrameType | None], Any]

_holds: list[object] = []


def are_held() -> bool:
    """Say whether the main thread is inside `held`, and so is ending a run."""
    return bool(_holds)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Run signal handlers at once as usual, but raise their exception after the block. A second Ctrl-C is not held."""
    if _holds or threading.current_thread() is not threading.main_thread():
        yield
        return
    raised: list[BaseException] = []

    def run_and_hold(handler: _Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if raised and isinstance(error, KeyboardInterrupt):
                raise
            raised.append(error)

    def restore(number: int, ours: _Handler, handler: _Handler) -> None:
        if signal.getsignal(number) is ours:  # a handler may install another
            _set_python_handler(number, handler)

    with contextlib.ExitStack() as undo:
        _holds.append(undo)
        undo.callback(_holds.clear)
        for number in signal.Signals:
            if callable(handler := signal.getsignal(number)):
                undo.callback(restore, number, ours := functools.partial(run_and_hold, handler), handler)
                _set_python_handler(number, ours)
        yield
    if raised:
        raise raised[0]


@contextlib.contextmanager
def ignored() -> Iterator[None]:
    """Hold interrupts during the exit, where Python would do nothing with their exception but print it."""
    with contextlib.suppress(BaseException), held():
        yield


def exit_handler(call: Callable[[], object]) -> Callable[[], None]:
    """Return an exit handler that makes a call with interrupts ignored, even one that is already due.

    A function would raise that one before its first line. A generator resumes inside its `with`.
    """

    def calls() -> Iterator[None]:
        while True:
            with contextlib.suppress(Exception, KeyboardInterrupt, SystemExit):
                yield
            with ignored():
                call()

    next(handler := calls())
    return handler.__next__


def _set_python_handler(number: int, handler: _Handler) -> None:
    """A native library may have put its own handler in front of Python's, which `signal.signal` would remove."""
    action = sigaction.sigaction(number) if sigaction.IS_AVAILABLE else None
    signal.signal(number, handler)
    if action:
        sigaction.sigaction(number, action)
