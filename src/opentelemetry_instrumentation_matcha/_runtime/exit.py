"""Keeps a dead collector from holding up the exit, and says in one line what it did not get.

The SDK retries each last batch for 10 s, one signal after another, and its timeouts do not reach an export. We wait
for as long as a collector takes deliveries, and give up soon after it stops. Only the waiting is ours: the SDK's
threads do the sending, which also suits Python 3.12, where no thread can be started at exit.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal

from .. import _sdk_internals
from .._job.notices import Notices, send_notice
from .._job.process import JobProcess
from .._log import Contained, warn_once
from .._meter.clock import SystemClock
from . import interrupts
from .exporter_watch import ExporterWatch
from .sigterm import sigterm

_BUDGET_S = 2.2  # for our own settling and all fruitless waiting together; the graces bring it to under 3 s
_MOST_FOR_SETTLING_S = 1.7  # so that a hung driver leaves a working collector some time
_GRACE_S = 0.3  # what an export gets when the budget is spent
_SLOWNESS = 1.5  # an export may take this many times as long as the last one did
_SDK_WAIT_S = 30.0
_OVERFLOW_WAIT_S = 60.0  # on top of that, for more than the queue holds
_NOTICE_LIFE_S = 10.0
_POLL_S = 0.01
_NO_ANSWER = "no answer in time"
_ITEMS = {"traces": "span", "logs": "log record"}

_pauses = SystemClock().pauses
_exiting = Contained("waiting for the last exports")


class LastExports:
    """Bounds the wait for the exporters. There is one for the process, since an ended session's spans may be queued."""

    def __init__(self) -> None:
        self.run_file: str | None = None
        """Where the run's records are safe."""
        self._providers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._watches: list[ExporterWatch] = []
        self._process: JobProcess | None = None
        self._notices: Notices | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the exit, as a forked child must."""
        if self._notices:
            self._notices.close()
        self.run_file = self._notices = None
        self._began = math.inf
        self._spent_s = self._earlier_s = 0.0
        self._has_ended = False
        self._is_told_to_stop: Callable[[], bool] = bool
        self._known_dead: set[str] = set()
        self._missing: list[tuple[ExporterWatch, int, str]] = []  # how many, and why
        for watch in self._watches:
            watch.reset()

    def serve(self, process: JobProcess) -> None:
        """Take the place in its job of the process whose run has begun."""
        if self._notices:
            self._notices.close()
        self._process, self.run_file, self._notices = process, None, None

    def watch(self, provider: Any, signal: str) -> None:
        """Follow a provider's OTLP exporters from now on. Call it again when it has more."""
        self._providers[provider] = signal
        self._watches = [watch for watch in self._watches if watch.parts.thread()]
        for processor in _sdk_internals.processors_of(provider, signal):
            if not self._watch_of(processor) and (parts := _sdk_internals.OtlpParts.of(processor, signal)):
                self._watches.append(ExporterWatch(parts))
        if self._watches and not self._notices and self._process and self._process.starts_at_once:
            self._notices = Notices(self._process, "collectors")

    def remove(self) -> None:
        """Stop following every exporter."""
        atexit.unregister(self.limit_shutdowns)
        self._providers.clear()
        while self._watches:
            self._watches.pop().remove()
        self.reset()

    def begin(self) -> None:
        """Note that the exit begins, and with it the budget."""
        sigterm.begin_exit()
        if self._began < math.inf:
            return
        self._began = now = time.monotonic()
        with _exiting:
            for provider, signal in list(self._providers.items()):
                self.watch(provider, signal)
            for watch in self._watches:
                watch.begin_exit()
            for notice in self._notices.take() if self._notices else ():
                sent_at, *routes = notice.split("\n")
                with contextlib.suppress(ValueError):
                    if now - float(sent_at) < _NOTICE_LIFE_S:
                        self._known_dead.update(routes)

    def count_wait(self, seconds: float) -> None:
        """Take from the budget a wait of ours in an exit handler that ran before it began."""
        self._earlier_s += seconds

    def needing_room(self, processors: Sequence[object]) -> Sequence[object]:
        """Return the processors that drop what finds their queue full. At the exit, those that we watch keep it."""
        return processors if self._began == math.inf else [each for each in processors if not self._watch_of(each)]

    def limit_shutdowns(self) -> None:
        """Bound the waiting of the providers' own exit handlers, which still run in their turn after this one."""
        with interrupts.ignored(), _exiting:
            self.begin()
            if self._has_ended:
                return
            self._spent_s = min(self._earlier_s + _ran_s(self._began), _MOST_FOR_SETTLING_S)
            self._last_call = _LastCall(self._end)
            for watch in self._watches:
                if thread := watch.parts.thread():
                    vars(thread)["join"] = functools.partial(self._join, watch, thread)

    def send(self, how: Literal["force_flush", "shutdown"], is_told_to_stop: Callable[[], bool] = bool) -> bool:
        """Stand in for the providers' exit handlers where those do not run. Say whether every export has ended."""
        self.begin()
        self._is_told_to_stop = is_told_to_stop
        self._has_ended, began, calls = True, time.monotonic(), []
        with interrupts.ignored(), _exiting:
            self._spent_s = min(self._earlier_s + _ran_s(self._began), _MOST_FOR_SETTLING_S)
            for provider, signal in list(self._providers.items()):
                for processor in _sdk_internals.processors_of(provider, signal) or [provider]:
                    if watch := self._watch_of(processor):  # which may be stuck on a lock that it inherited
                        watch.unanswered_since = watch.unanswered_since or began
                    if method := getattr(processor, how, None):
                        calls.append((processor, watch, _call_on_thread(method)))
            for processor, watch, thread in calls:
                if watch:
                    # A flush is a forked child's. Its job is waiting to join it, and the SDK would not wait at all.
                    self._wait(watch, thread, _SDK_WAIT_S, heeds_timeouts=how == "shutdown")
                    continue
                if thread.is_alive():
                    thread.join(max(began + _BUDGET_S + _GRACE_S - time.monotonic(), 0))
                if thread.is_alive():
                    warn_once(
                        "last export", f"{type(processor).__name__} did not finish in time, and may have lost data"
                    )
            self._end()
        return not any(thread.is_alive() for *_, thread in calls)

    def _watch_of(self, processor: object) -> ExporterWatch | None:
        return next((watch for watch in self._watches if watch.parts.processor is processor), None)

    def _join(self, watch: ExporterWatch, thread: threading.Thread, timeout: float | None = None) -> None:
        with _exiting:
            *_, (handler, _) = traceback.walk_stack(sys._getframe())
            if handler.f_globals.get("__name__", "").startswith("opentelemetry.sdk."):
                for other in self._watches:  # so that a dead collector uses up no time of theirs
                    other.parts.hurry()
                with interrupts.ignored():
                    self._wait(watch, thread, math.inf if timeout is None else timeout)
                return
        watch.is_quiet = False  # a handler of the job's own has asked for this shutdown
        threading.Thread.join(thread, timeout)

    def _wait(
        self, watch: ExporterWatch, thread: threading.Thread, most_s: float, *, heeds_timeouts: bool = True
    ) -> None:
        watch.is_closing, began = True, time.monotonic()
        most_s += _OVERFLOW_WAIT_S if watch.overflow else 0
        is_limited = not (heeds_timeouts and watch.was_asked_to_wait(longer_than_s=_BUDGET_S))
        # Time in which the process was suspended is not the collector's fault.
        while thread.is_alive() and _pauses.ago(most_s, now := time.monotonic()) < began:
            paused_s = _pauses.within(watch.unanswered_since or now, now)
            if is_limited and now - paused_s > self._deadline(watch, began):
                break
            # Not at once: the signal that ended the job can reach us late, and must not cost it its last data.
            if now > self._began + _BUDGET_S and self._is_told_to_stop():
                break
            threading.Thread.join(thread, _POLL_S)
            _pauses.note(now + _POLL_S)
        if since := watch.unanswered_since:
            self._spent_s += _ran_s(max(began, since))
        if watch.parts.batch:
            count = max(watch.undelivered, 0)
        else:  # a reader's shutdown returns at its own timeout, and leaves the export under way
            count = int(thread.is_alive() or watch.parts.is_exporting() or (bool(since) and watch.latency_s == 0))
        if count:
            usual = _NO_ANSWER if since or thread.is_alive() else "dropped earlier"
            self._missing.append((watch, count, watch.cause or usual))  # now, before the shutdown cancels it

    def _deadline(self, watch: ExporterWatch, waiting_since: float) -> float:
        if (since := watch.unanswered_since) is None:  # the time goes on the job's own callbacks
            return math.inf
        latency_s = watch.latency_s
        if latency_s is None:
            latency_s = max(other.latency_s or 0 for other in self._watches if other.collector == watch.collector)
        is_working = watch.succeeded_at > self._began
        allowed_s = max(_BUDGET_S if is_working else _GRACE_S, _SLOWNESS * latency_s)
        left_s = 0 if watch.route in self._known_dead else _BUDGET_S - self._spent_s
        return max(since + allowed_s, max(since, waiting_since) + left_s)

    def _end(self) -> None:
        try:
            self._report()
        finally:
            sigterm.end_exit()

    def _report(self) -> None:
        missing, self._missing = self._missing, []
        if not missing:
            return
        routes = [watch.route for watch, *_ in missing if watch.unanswered_since]
        if routes and self._process and not self._process.starts_at_once:  # in one notice, as only ten may queue
            send_notice(self._process, "collectors", "\n".join([str(time.monotonic()), *routes]))
        counts: Counter[str] = Counter()
        for watch, count, _ in missing:
            counts[watch.parts.signal] = max(counts[watch.parts.signal], count)
        what = [f"{n:,} {item}{'s' * (n > 1)}" for signal, item in _ITEMS.items() if (n := counts[signal])]
        what += ["the last metrics"] * counts["metrics"]
        collectors = sorted({watch.collector for watch, *_ in missing})
        why = "; ".join(sorted({cause for *_, cause in missing}))
        verb = "was" if counts.total() == 1 and not counts["metrics"] else "were"
        line = f"matcha: {_listed(what)} {verb} not delivered to {_listed(collectors)} ({why})"
        if self.run_file:
            line += f"; the run's energy is in {self.run_file}, which `matcha upload` can send later"
        # Not through logging, whose only handler may be the one that sends to this collector.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()


class _LastCall(logging.Handler):
    """Runs after every provider's exit handler: logging closes its handlers at exit, and registered that first."""

    def __init__(self, call: Callable[[], None]) -> None:
        super().__init__()
        self._call = call

    def close(self) -> None:
        with _exiting:
            self._call()
        super().close()


def _ran_s(since: float) -> float:
    now = time.monotonic()
    return now - since - _pauses.within(since, now)


def _call_on_thread(method: Callable[[], object]) -> threading.Thread:
    def call() -> None:
        with _exiting:
            method()

    thread = threading.Thread(target=call, name="matcha-export", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 starts none at the exit
        if not sigterm.has_arrived():  # which has a deadline of its own
            raise
        call()
    return thread


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


last_exports = LastExports()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=last_exports.reset)
