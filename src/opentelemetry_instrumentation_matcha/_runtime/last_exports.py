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
from collections.abc import Callable
from typing import Any, Literal

from .._job.lineage import Lineage
from .._job.notices import Notices, send_notice
from .._log import Contained, warn_once
from .._outputs import sdk_internals
from .pipeline import Pipeline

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

_exiting = Contained("waiting for the last exports")


class LastExports:
    """One for the process, because the spans of a session that has ended are still queued at the exit."""

    def __init__(self) -> None:
        self.run_file: str | None = None
        """Where the run's records are safe."""
        self._providers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._pipelines: list[Pipeline] = []
        self._lineage: Lineage | None = None
        self._notices: Notices | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        """At first, and in a forked child."""
        if self._notices:
            self._notices.close()
        self.run_file = self._notices = None
        self._began = math.inf
        self._spent_s = 0.0
        self._has_ended = False
        self._is_told_to_stop: Callable[[], bool] = bool
        self._known_dead: set[str] = set()
        self._missing: list[tuple[Pipeline, int, str]] = []  # how many, and why
        for pipeline in self._pipelines:
            pipeline.start_afresh()

    def serve(self, lineage: Lineage) -> None:
        if self._notices:
            self._notices.close()
        self._lineage, self.run_file, self._notices = lineage, None, None

    def watch(self, provider: Any, signal: str) -> None:
        """Follow its OTLP exporters from now on. Call it again when it has more."""
        self._providers[provider] = signal
        self._pipelines = [pipeline for pipeline in self._pipelines if pipeline.parts.thread()]
        for processor in sdk_internals.processors_of(provider, signal):
            if not self._pipeline_of(processor) and (parts := sdk_internals.OtlpParts.of(processor, signal)):
                self._pipelines.append(Pipeline(parts))
        if self._pipelines and not self._notices and self._lineage and self._lineage.starts_at_once:
            self._notices = Notices(self._lineage, "collectors")

    def remove(self) -> None:
        atexit.unregister(self.limit_shutdowns)
        self._providers.clear()
        while self._pipelines:
            self._pipelines.pop().remove()
        self.start_afresh()

    def begin(self) -> None:
        """The exit begins, and with it the budget."""
        if self._began < math.inf:
            return
        self._began = now = time.monotonic()
        with _exiting:
            for provider, signal in list(self._providers.items()):
                self.watch(provider, signal)
            for pipeline in self._pipelines:
                pipeline.begin_exit()
            for notice in self._notices.take() if self._notices else ():
                sent_at, *routes = notice.split("\n")
                with contextlib.suppress(ValueError):
                    if now - float(sent_at) < _NOTICE_LIFE_S:
                        self._known_dead.update(routes)

    def takes_everything(self, processor: object) -> bool:
        """At exit no span waits for room in a queue, as a dead collector would never make any."""
        return self._began < math.inf and self._pipeline_of(processor) is not None

    def limit_shutdowns(self) -> None:
        """At exit, before the providers' own handlers. They run in their turn, and only their waiting changes."""
        self.begin()
        if self._has_ended or not self._pipelines:
            return
        with _exiting:
            self._spent_s = min(time.monotonic() - self._began, _MOST_FOR_SETTLING_S)
            self._last_call = _LastCall(self._report)
            for pipeline in self._pipelines:
                if thread := pipeline.parts.thread():
                    vars(thread)["join"] = functools.partial(self._join, pipeline, thread)

    def send(self, how: Literal["force_flush", "shutdown"], is_told_to_stop: Callable[[], bool] = bool) -> bool:
        """In place of the providers' handlers, where those do not run. Says whether every export has ended."""
        self.begin()
        self._is_told_to_stop = is_told_to_stop
        self._has_ended, began, calls = True, time.monotonic(), []
        with _exiting:
            self._spent_s = min(began - self._began, _MOST_FOR_SETTLING_S)
            for provider, signal in list(self._providers.items()):
                for processor in sdk_internals.processors_of(provider, signal) or [provider]:
                    if pipeline := self._pipeline_of(processor):  # which may be stuck on a lock that it inherited
                        pipeline.unanswered_since = pipeline.unanswered_since or began
                    if method := getattr(processor, how, None):
                        thread = threading.Thread(target=_call, args=[method], name="matcha-export", daemon=True)
                        thread.start()
                        calls.append((processor, pipeline, thread))
            for processor, pipeline, thread in calls:
                if pipeline:
                    # A flush is a forked child's. Its job is waiting to join it, and the SDK would not wait at all.
                    self._wait(pipeline, thread, _SDK_WAIT_S, heeds_timeouts=how == "shutdown")
                    continue
                thread.join(max(began + _BUDGET_S + _GRACE_S - time.monotonic(), 0))
                if thread.is_alive():
                    warn_once("export", f"{type(processor).__name__} did not finish in time, and may have lost data")
            self._report()
        return not any(thread.is_alive() for *_, thread in calls)

    def _pipeline_of(self, processor: object) -> Pipeline | None:
        return next((pipeline for pipeline in self._pipelines if pipeline.parts.processor is processor), None)

    def _join(self, pipeline: Pipeline, thread: threading.Thread, timeout: float | None = None) -> None:
        with _exiting:
            *_, (handler, _) = traceback.walk_stack(sys._getframe())
            if handler.f_globals.get("__name__", "").startswith("opentelemetry.sdk."):
                for other in self._pipelines:  # so that a dead collector uses up no time of theirs
                    other.parts.hurry()
                self._wait(pipeline, thread, math.inf if timeout is None else timeout)
                return
        pipeline.is_quiet = False  # a handler of the job's own has asked for this shutdown
        threading.Thread.join(thread, timeout)

    def _wait(
        self, pipeline: Pipeline, thread: threading.Thread, most_s: float, *, heeds_timeouts: bool = True
    ) -> None:
        pipeline.is_closing, began = True, time.monotonic()
        most_s += _OVERFLOW_WAIT_S if pipeline.overflow else 0
        is_limited = not (heeds_timeouts and pipeline.was_asked_to_wait(longer_than_s=_BUDGET_S))
        while thread.is_alive() and (now := time.monotonic()) < began + most_s:
            if is_limited and now > self._deadline(pipeline, began):
                break
            # Not at once: the signal that ended the job can reach us late, and must not cost it its last data.
            if now > self._began + _BUDGET_S and self._is_told_to_stop():
                break
            threading.Thread.join(thread, _POLL_S)
        if since := pipeline.unanswered_since:
            self._spent_s += time.monotonic() - max(began, since)
        if pipeline.parts.batch:
            count = max(pipeline.owed, 0)
        else:  # a reader's shutdown returns at its own timeout, and leaves the export under way
            count = int(thread.is_alive() or pipeline.parts.is_exporting() or (bool(since) and pipeline.latency_s == 0))
        if count:
            usual = _NO_ANSWER if since or thread.is_alive() else "dropped earlier"
            self._missing.append((pipeline, count, pipeline.cause or usual))  # now, before the shutdown cancels it

    def _deadline(self, pipeline: Pipeline, waiting_since: float) -> float:
        if (since := pipeline.unanswered_since) is None:  # the time goes on the job's own callbacks
            return math.inf
        latency_s = pipeline.latency_s
        if latency_s is None:
            latency_s = max(other.latency_s or 0 for other in self._pipelines if other.collector == pipeline.collector)
        is_working = pipeline.succeeded_at > self._began
        patience_s = max(_BUDGET_S if is_working else _GRACE_S, _SLOWNESS * latency_s)
        left_s = 0 if pipeline.route in self._known_dead else _BUDGET_S - self._spent_s
        return max(since + patience_s, max(since, waiting_since) + left_s)

    def _report(self) -> None:
        missing, self._missing = self._missing, []
        if not missing:
            return
        routes = [pipeline.route for pipeline, *_ in missing if pipeline.unanswered_since]
        if routes and self._lineage and not self._lineage.starts_at_once:  # in one notice, as only ten may queue
            send_notice(self._lineage, "collectors", "\n".join([str(time.monotonic()), *routes]))
        counts: Counter[str] = Counter()
        for pipeline, count, _ in missing:
            counts[pipeline.parts.signal] = max(counts[pipeline.parts.signal], count)
        what = [f"{n:,} {item}{'s' * (n > 1)}" for signal, item in _ITEMS.items() if (n := counts[signal])]
        what += ["the last metrics"] * counts["metrics"]
        collectors = sorted({pipeline.collector for pipeline, *_ in missing})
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


def _call(method: Callable[[], object]) -> None:
    with _exiting:
        method()


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


last_exports = LastExports()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=last_exports.start_afresh)
