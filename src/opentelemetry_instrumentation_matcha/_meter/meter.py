"""The meter: windows go in on the job's threads, and come out measured on a task that never calls a driver."""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .._energy import PATIENCE_S, Lessons
from .._energy.tariff import Tariff
from .._log import Contained, warn_once
from .boundaries import Boundaries
from .clock import Clock, Task
from .intake import Intake
from .outbox import Outbox
from .reports import Books, RunTotals
from .roster import Roster, Selection
from .sensor import drain
from .wall_time import WallTime
from .window import Measurement, Timing, Window

MOST_PENDING = 50_000
"""Windows beyond this many are refused."""

_TICK_S, _SHORTEST_TICK_S = 0.5, 0.1  # each pass takes the GIL from the job
_QUICK_TICK_S = 0.01
_LEAST_AGE_S = 0.5  # time for the roster to notice a change of GPU
_MOST_AGE_S = PATIENCE_S + 0.2
_HISTORY_S, _CARRY_LAG_S, _CARRY_INTERVAL_S = 30.0, 10.0, 5.0
_READINGS_WAIT_S = 0.3
_DRIVER_WAIT_S = 2.0
_GPU_WAIT_S = 1.5  # for work that is still queued when a run or session ends
_EXIT_STALL_S = 2.5
_ROUNDING_S = 1e-6
_ESTIMATE_WAIT_S = 0.05

_measuring = Contained("measuring a span")
_settling = Contained("settling a GPU's readings")


@dataclass
class _Flush:
    asked_at: float  # once the GPU had caught up, or had had long enough to
    give_up_until: float  # on the boundaries that it had still not reached
    closing: bool
    books: tuple[Books, ...]  # to be closed
    ready_at: float = math.inf  # when the roster was up to date
    last_delivery: int | None = None  # the outbox's count once this flush's windows have all gone
    done: bool = False


class Meter:
    """`open` and `close` take no lock, do no I/O and never wait."""

    def __init__(
        self, roster: Roster, clock: Clock, boundaries: Boundaries, tariff: Tariff, has_room: Callable[[], bool]
    ) -> None:
        self.roster = roster
        self.clock = clock
        self.boundaries = boundaries
        self.wall = WallTime(clock)
        self.feeders: list[Callable[[float, bool], None]] = []
        """Called on each pass, with the time and whether it is a flush, to open and close windows."""
        self.on_start: list[Callable[[], None]] = []
        self.run = Books(roster.began, tariff)
        self.books = [self.run]
        self.reports_are_provisional = False
        """Whether the run's may include GPUs that the script has yet to rule out."""
        self.dropped = {"span_energy": 0, "step_timing": 0, "reading": 0, "record": 0, "phase": 0}
        self.started = self.closed = self.is_abandoned = False
        self._starting = threading.Lock()
        self._started_at = math.inf
        self._task: Task | None = None
        self._opened: deque[weakref.ref[Window]] = deque(maxlen=2 * MOST_PENDING)
        self._ended: deque[Window] = deque()
        self._flushes: deque[_Flush] = deque()
        self._held = 0
        # Over the timelines and boundaries, which an estimate reads from another thread.
        self._books_lock = threading.RLock()
        # The rest belongs to the settling task.
        self._unmeasured: list[weakref.ref[Window]] = []
        self._waiting: list[tuple[float, int, Window]] = []  # a heap
        self._order = itertools.count()
        self._outbox = Outbox(clock, has_room)
        self._carry_due = -math.inf
        self._intake = Intake(boundaries)
        self._lessons: dict[str, Lessons] = {}  # by the model of GPU

    @property
    def known_until(self) -> float:
        """For feeders: the host time up to which the GPU's lag is known."""
        return self._intake.known_until

    def start(self) -> None:
        if self.closed or not self._starting.acquire(blocking=False):
            return
        self.started, self._started_at = True, self.clock.now()
        try:
            self._task = self.clock.repeat("settle", self._settle)
            self.roster.start()
        except RuntimeError as error:
            warn_once("threads", f"no thread can be started ({error}), so spans carry no energy")
            self.closed = self._task is None
        for notify in self.on_start:
            notify()

    def open(self, window: Window) -> None:
        if not self.started:
            self.start()
        self._opened.append(weakref.ref(window))  # weak, so that a span which never ends is not kept

    def close(self, window: Window, end: float) -> None:
        window.end = end
        if not self.closed and len(self._ended) + self._held < MOST_PENDING:
            self._ended.append(window)
            return
        if not self.closed:
            self.dropped["span_energy"] += 1
            warn_once("backlog", f"{MOST_PENDING} spans are waiting for their energy, so more go on without it")
        window.settled(Measurement(window.start, end))

    def estimate(self, window: Window, end: float) -> Measurement:
        """What an open window has used until `end`, by the readings so far."""
        selection = None if self.is_abandoned else self.roster.selection
        if selection and window.timing is Timing.MARKED:
            self.boundaries.catch_up()
        if selection and self._books_lock.acquire(timeout=_ESTIMATE_WAIT_S):
            try:
                for sensor in selection.of(window.scope):
                    sensor.take_readings()
                return window.measure(selection, self._intake.step_times, (end, self._intake.lag_so_far(window, end)))
            finally:
                self._books_lock.release()
        return Measurement(window.start, end)

    def wait_for_gpu(self) -> bool:
        """Whether the work that has been queued so far was done in time. It polls, and never synchronises."""
        if self.closed or (self._task and self._task.is_current()):
            return True
        self.boundaries.mark(is_step=False)
        return self.boundaries.catch_up(_GPU_WAIT_S)

    def flush(self, timeout_s: float) -> bool:
        """Settle every window closed so far from the readings to hand, and say whether that was done in time."""
        return self.closed or self._ask((), timeout_s=timeout_s, stall_s=timeout_s)

    def open_books(self, books: Books) -> None:
        self.books.append(books)
        if self._task:
            self._task.wake()

    def close_books(self, books: Books) -> None:
        """Flush, and give a session's books their totals."""
        if not self.closed:
            self._ask((books,), timeout_s=60.0, stall_s=_EXIT_STALL_S)
        self.books.remove(books)

    def finish(self) -> RunTotals | None:
        """Flush and stop for good. It gives up soon after deliveries stop, however long they take while they go on."""
        if not self.closed:
            self._ask(tuple(self.books), timeout_s=60.0, stall_s=_EXIT_STALL_S)
            self.closed = True
            self.roster.stop()
        if not self.is_abandoned:
            self.boundaries.stop()
        return self.run.totals

    def abandon(self) -> None:
        """In a forked child, where the tasks are gone and what was pending is the parent's to deliver."""
        self.closed = self.is_abandoned = True
        self.roster.release_claims()

    def _ask(self, books: tuple[Books, ...], *, timeout_s: float, stall_s: float) -> bool:
        if self._task is None:
            return True
        began = self.clock.now()
        is_done = self.wait_for_gpu() if books else self._task.is_current() or self.boundaries.catch_up(timeout_s / 2)
        flush = _Flush(self.clock.now(), began + _ROUNDING_S, self.run in books, books)
        for closed in books:
            closed.end, closed.is_cut_short = min(closed.end, flush.asked_at), not is_done
        self._flushes.append(flush)
        self.roster.hurry()
        self._task.wake()
        if self._task.is_current():  # a span processor that flushes; it cannot wait for itself
            return True
        progress, moved_at = (self._outbox.delivered, len(self._outbox)), began
        while not flush.done:
            self.clock.sleep(0.002)
            now = self.clock.now()
            if progress != (latest := (self._outbox.delivered, len(self._outbox))):  # measuring a backlog counts too
                progress, moved_at = latest, now
            if now - began > timeout_s or now - moved_at > stall_s:
                break
        return flush.done

    def _settle(self) -> float | None:
        now = self.clock.now()
        flush = self._flushes[0] if self._flushes else None
        selection = self.roster.selection
        with self._books_lock:
            is_closing = self.closed or (flush and flush.closing)
            self._intake.update(math.inf if is_closing else flush.give_up_until if flush else -math.inf)
            for feed in self.feeders:
                with _measuring:
                    feed(now, flush is not None)
            self._take_windows(now)
            self._held = len(self._intake) + len(self._waiting) + len(self._outbox)
            with _settling:
                self._update_books(selection or Selection(), now)
            if flush and flush.last_delivery is None and self._can_flush(flush, now):
                self._flush(flush)
            self._measure_due(selection, now)
            if now >= self._carry_due:
                self._carry(selection or Selection(), now)
        if selection is None and (self.closed or now - self._started_at > _MOST_AGE_S):
            warn_once("driver", "the GPU driver does not answer, so spans carry no energy until it does")
        self._outbox.deliver()
        self._held = len(self._intake) + len(self._waiting) + len(self._outbox)
        if flush and flush.last_delivery is not None and self._outbox.delivered >= flush.last_delivery:
            self._flushes.popleft().done = True
        if self._flushes or self._outbox:
            return _QUICK_TICK_S
        if self.closed and not (self._waiting or self._ended):
            return None
        overdue_in_s = self._waiting[0][0] + _MOST_AGE_S - now if self._waiting else math.inf
        return min(_TICK_S, max(overdue_in_s, _SHORTEST_TICK_S))

    def _take_windows(self, now: float) -> None:
        for opened in drain(self._opened):
            self._unmeasured.append(opened)
            if window := opened():
                self._intake.note_open(window)
        for window in self._intake.place(drain(self._ended), now):
            end = window.gpu_end
            due = end if end <= now + _TICK_S else -math.inf  # the future cannot be waited for
            heapq.heappush(self._waiting, (due, next(self._order), window))

    def _update_books(self, selection: Selection, now: float) -> None:
        for sensor in selection.measured.difference(selection.host):
            sensor.timeline.attribution.join(self._intake.schedule, self._lessons.setdefault(sensor.identity.model, {}))
        for sensor in selection.sampled:
            sensor.take_readings()
            if self._held > MOST_PENDING / 4:  # better a rougher figure than none
                sensor.timeline.settle_now(alive_at=-math.inf)
            else:
                sensor.timeline.settle(now)
            if not self.closed:
                sensor.check(now)
        self.dropped["reading"] = max(self.dropped["reading"], sum(s.sampler.dropped for s in selection.sampled))
        self._report(selection, now)

    def _report(self, selection: Selection, now: float) -> None:
        self.reports_are_provisional |= selection.provisional and not self.closed  # set first, and cleared last
        for books in self.books.copy():
            books.update(selection, now)
        self.reports_are_provisional = selection.provisional and not self.closed

    def _can_flush(self, flush: _Flush, now: float) -> bool:
        """Whether the readings have caught up with the flush, or had long enough to."""
        selection = self.roster.selection
        if not flush.books and not (self._waiting and self._waiting[0][0] <= flush.asked_at):
            return True
        deadline = max(flush.asked_at + _READINGS_WAIT_S, self._started_at + _DRIVER_WAIT_S)
        if selection is None or self.roster.surveyed_at < flush.asked_at:
            if now < deadline:
                return False
            selection = selection or Selection()
        flush.ready_at = min(flush.ready_at, now)
        until = flush.asked_at if flush.books else min(flush.asked_at, max(self._waiting)[0])
        sensors = selection.sampled if flush.books else selection.measured
        behind = [sensor for sensor in sensors if not sensor.has_caught_up(until, flush.asked_at)]
        for sensor in behind:
            sensor.sampler.hurry(closing=bool(flush.books))
        return not behind or now > flush.ready_at + _READINGS_WAIT_S

    def _flush(self, flush: _Flush) -> None:
        selection = self.roster.selection or Selection(unanswered=True)
        self.closed |= flush.closing
        with _settling:
            for sensor in selection.sampled if flush.books else selection.measured if self._waiting else ():
                sensor.take_readings()
                sensor.timeline.settle_now(sensor.sampler.alive_at)
            self._report(selection, flush.asked_at)
            for books in flush.books:
                books.close(selection)
        while self._waiting and (flush.closing or self._waiting[0][0] <= flush.asked_at):
            self._measure_next(selection)
        flush.last_delivery = self._outbox.delivered + len(self._outbox)

    def _measure_due(self, selection: Selection | None, now: float) -> None:
        settled = min((s.timeline.settled_until for s in selection.measured), default=now) if selection else -math.inf
        if selection and selection.unanswered and not selection.own:
            settled = -math.inf
        until = math.inf if self.closed else max(min(settled, now - _LEAST_AGE_S), now - _MOST_AGE_S)
        while self._waiting and self._waiting[0][0] <= until:
            self._measure_next(selection or Selection())

    def _measure_next(self, selection: Selection) -> None:
        window = heapq.heappop(self._waiting)[2]
        measurement = None
        with _measuring:
            measurement = window.measure(selection, self._intake.step_times)
        self._outbox.add(window, measurement or Measurement(window.start, window.end))

    def _carry(self, selection: Selection, now: float) -> None:
        """Bring long windows forward, so that the timelines can forget their past."""
        self._carry_due = now + _CARRY_INTERVAL_S
        horizon = now - _CARRY_LAG_S
        windows = [window for ref in self._unmeasured if (window := ref()) and window.gpu_end > horizon]
        self._unmeasured = [weakref.ref(window) for window in windows]
        with _settling:
            for window in windows:
                is_old = window.start < horizon - _CARRY_INTERVAL_S
                if is_old and self._intake.place_start(window) and window.gpu_start < horizon:
                    window.carry(selection.sampled, horizon)
            for sensor in selection.sampled:
                sensor.timeline.forget(now - _HISTORY_S)
