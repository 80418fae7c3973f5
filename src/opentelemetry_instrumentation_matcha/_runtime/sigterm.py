"""Saves the run when SIGTERM would kill the process outright, and then lets it kill.

A Python handler would not do. The job would see it in `signal.getsignal`, and it never runs while the main thread is
stuck in a collective. So our handler is a function of the C library, `siginterrupt`. Called as a handler, all that it
does is clear the SA_RESTART flag of SIGTERM's action, and a task of ours watches that flag. The standard library's one
native handler, `faulthandler.register`, is no alternative: it reads running frames, and now and then crashes.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from signal import SIGTERM
from types import ModuleType
from typing import Any

from .._job.launchers import mpi_job
from .._log import Contained
from .._meter.clock import Clock, Task
from .._patches import Patches
from . import interrupts
from .sigaction import IS_AVAILABLE, SA_RESTART, SA_SIGINFO, Action, address_of, sigaction

_POLL_S = 0.2  # how long the job may outrun the signal; each look takes the GIL from it
_MOST_DELAY_S = 2.6  # with the poll and the process's teardown, under 3 s
# mpirun kills all ranks outright when one has died, and Open MPI's after 1 s in any case. This lets the others save.
_LEAST_DELAY_UNDER_MPI_S = 0.7
_REPORT_S = 0.15  # kept from that for saying what was not delivered
_PAUSE_S, _BETWEEN_PAUSES_S = 0.4, 0.002  # in between, the main thread can let go of a lock that we need
_SWITCH_INTERVAL_S = 1e-4  # so that the job's busy threads hand us the GIL 50 times sooner than usual
_IDLE_S = 3600.0  # the task that saves has nothing to do until it is woken

Save = Callable[[Callable[[], bool]], object]
"""Ends the run and exports it, given a function that says when the time is up."""


class SigtermWatch:
    """Stands in for SIGTERM's default action, and steps aside whenever the job has a handler of its own."""

    _task: Task | None
    _saver: Task | None
    _save: Save | None
    _saving_thread: int | None

    def __init__(self) -> None:
        self._patches = Patches()
        self._reset()

    def start(self, clock: Clock, save: Save) -> None:
        """Watch on behalf of a run, in place of any earlier one."""
        # The kernel drops a SIGTERM that a container's first process has no handler for, so that job goes on.
        if not IS_AVAILABLE or os.getpid() == 1:
            return
        self._save = save
        if self._task:
            return
        with contextlib.suppress(RuntimeError):  # without a thread, nothing would notice the signal
            self._saver = clock.repeat("save", self._save_and_die)  # now, since Python 3.12 starts no thread at exit
            self._task = clock.repeat("sigterm", self._poll)
            self._step_aside_for(_signal, "signal")  # which `signal.signal` calls, however it was imported
            self._step_aside_for(signal, "siginterrupt")
            self._step_aside_for(faulthandler, "register")
            for module, name in ((os, "kill"), (os, "killpg"), (signal, "raise_signal")):
                self._end_after(module, name)
            self._patches.when_imported("torch.utils.data", self._watch_data_loaders)
            self._install()

    def stop(self, save: Save) -> None:
        """Stop watching, unless another run has taken over."""
        if save == self._save:
            self._end_if_arrived()
            self.end_exit()

    def has_arrived(self) -> bool:
        """Say whether the process has been sent a SIGTERM that it is yet to die of."""
        return self._has_arrived or (self._task is not None and self._note(sigaction(SIGTERM)))

    def begin_exit(self) -> None:
        """Leave the saving to the caller, which is exiting. If the signal came first, this never returns."""
        if self._task and self._saving_thread != threading.get_ident():
            self._saving.acquire()
            self._saving_thread = threading.get_ident()

    def end_exit(self) -> None:
        """Give SIGTERM its default action back, and die of it if it has come."""
        with self._lock:
            if self._saver:
                self._saver.stop()
            if self._task:
                self._task.stop()
                self._remove()
                if self._has_arrived:
                    time.sleep(max(self._earliest_death - time.monotonic(), 0))
                    _die()
                self._reset()

    def after_fork(self) -> None:
        """Stop in a child, which has our handler but not our thread."""
        self._lock = threading.RLock()
        self.end_exit()

    def _reset(self) -> None:
        self._patches.undo()
        self._task = self._saver = self._save = self._saving_thread = None
        self._earliest_death, self._deadline = 0.0, math.inf
        self._has_arrived = False
        self._lock = threading.RLock()  # on the action; re-entrant, since the job's handlers may change it
        self._saving = threading.Lock()  # taken for good, by the exit or by the signal

    # The action

    def _install(self) -> bool:
        """Replace the default action, and say whether there was one."""
        with self._lock:
            if not (self._task and _is_replaceable(sigaction(SIGTERM))):
                return False
            previous = sigaction(SIGTERM, Action(address_of("siginterrupt"), flags=SA_SIGINFO | SA_RESTART))
            if not _is_replaceable(previous):  # native code has just installed a handler
                sigaction(SIGTERM, previous)
            return True

    def _remove(self) -> None:
        with self._lock:
            if sigaction(SIGTERM).handler == address_of("siginterrupt"):
                self._note(sigaction(SIGTERM, Action()))

    def _note(self, action: Action) -> bool:
        if action.flags & (SA_SIGINFO | SA_RESTART) == SA_SIGINFO and action.handler == address_of("siginterrupt"):
            self._has_arrived = True
        return self._has_arrived

    def _step_aside_for(self, module: ModuleType, name: str) -> None:
        """Let a function that changes a signal's action find the default one, as it would without us."""
        change = getattr(module, name)

        @self._patches.wrap(module, name)
        def change_without_us(*args: Any, **kwargs: Any) -> Any:
            if not self._task or (args[0] if args else kwargs.get("signum")) != SIGTERM:
                return change(*args, **kwargs)
            self._end_if_arrived()
            with self._lock:
                self._remove()
                try:
                    return change(*args, **kwargs)
                finally:
                    self._install()

        change_without_us.__module__ = module.__name__  # where pickle looks for it

    def _end_after(self, module: ModuleType, name: str) -> None:
        """A job that sends itself the signal, as many a handler does, counts on the call not to return."""
        send = getattr(module, name)

        @self._patches.wrap(module, name)
        def send_and_end(*args: Any) -> None:
            send(*args)
            if args[-1] == SIGTERM:
                self._end_if_arrived()

        send_and_end.__module__ = module.__name__

    def _watch_data_loaders(self, data: ModuleType) -> None:
        """Slurm signals a loader's workers too. They die at once, which the job must not take for a crash."""
        with Contained("hooking PyTorch's data loaders"):
            self._end_before_errors(data._utils.signal_handling, "_error_if_any_worker_fails")
            self._end_before_errors(data.dataloader._MultiProcessingDataLoaderIter, "_try_get_data")

    def _end_before_errors(self, owner: object, name: str) -> None:
        call = getattr(owner, name)

        @self._patches.wrap(owner, name)
        def call_or_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return call(*args, **kwargs)
            except Exception:
                self._end_if_arrived()
                raise

    # The ending

    def _poll(self) -> float:
        if self._note(action := sigaction(SIGTERM)):
            self._end_if_arrived()
        elif _is_replaceable(action):  # native code has had a handler for a while
            self._install()
        return _POLL_S

    def _end_if_arrived(self) -> None:
        """If the signal has come, have the run saved, and never return."""
        if not self.has_arrived():
            return
        try:
            if self._deadline == math.inf:
                self._deadline = time.monotonic() + _MOST_DELAY_S
                self._earliest_death = time.monotonic() + _LEAST_DELAY_UNDER_MPI_S if mpi_job(os.environ) else 0.0
            _silence_handlers()
            sys.setswitchinterval(_SWITCH_INTERVAL_S)
            if self._saving_thread == threading.get_ident():  # whose exit gets no further than here
                self._saving_thread = None
                self._saving.release()
            if self._saver:
                self._saver.wake()
            while (left_s := self._deadline - time.monotonic()) > 0:
                if threading.main_thread().ident not in (threading.get_ident(), self._saving_thread):
                    ctypes.pythonapi.Py_AddPendingCall(_PAUSE, None)
                time.sleep(min(_PAUSE_S + _BETWEEN_PAUSES_S, left_s))
        finally:
            _die()

    def _save_and_die(self) -> float:
        if self._save and self._deadline < math.inf:
            self.begin_exit()
            with Contained("saving the run after SIGTERM"):
                self._save(lambda: time.monotonic() > self._deadline - _REPORT_S)
            _die()
        return _IDLE_S


def _is_replaceable(action: Action) -> bool:
    """Native code that saves and restores a handler with `signal()` puts ours back without its flags."""
    return not action.handler or (action.handler == address_of("siginterrupt") and not action.flags & SA_SIGINFO)


def _silence_handlers() -> None:
    """Without us none of the job's would run from now on."""
    for number in signal.Signals:
        if callable(signal.getsignal(number)):
            sigaction(number, Action(address_of("getpid"), flags=SA_RESTART))  # SIG_IGN would also reap children


def _pause_main_thread(_: None) -> int:
    """Without us the job would have stopped. Nothing that it did from now on would be measured."""
    if not interrupts.are_held():
        with contextlib.suppress(BaseException):  # from a handler that was due already; ctypes would print it
            time.sleep(_PAUSE_S)
    return 0


_PAUSE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_pause_main_thread)


def _die() -> None:
    sigaction(SIGTERM, Action())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
    signal.pthread_kill(threading.get_ident(), SIGTERM)


sigterm = SigtermWatch()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=sigterm.after_fork)
