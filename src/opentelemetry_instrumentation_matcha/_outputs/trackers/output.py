"""Gives each step to the run that the job had open in a tracker, and each such run its totals.

The job's threads only say when a run opens, logs and closes. The settling task shares out the steps, and each
tracker's `Writer` makes the calls.
"""

from __future__ import annotations

import functools
import importlib
import math
import numbers
import os
import sys
import threading
from collections.abc import Callable, Collection, Hashable, Sequence

from ..._energy.tariff import Tariff
from ..._job.launchers import placement
from ..._job.process import JobProcess
from ..._log import warn_once
from ..._meter.meter import Meter
from ..._meter.window import Measurement, Window
from ..._patches import Patches
from ..pipeline import MeasuredRun, MeasuredSpan, Output, StepTotals
from . import figures
from .figures import PREFIX, Point
from .job_run import Activity, Choice, Ending, JobRun
from .numbering import Numbering
from .writer import Writer

_MOST_OPEN = 100  # runs, since a job may never close them
_SETTLING_WAIT_S = 1.0  # for the last readings when a run closes, which only a hung driver uses up


StepCount = Callable[[], int]
"""Gives our number for the step that the job would be logging now. It is called on the job's threads."""


class TrackersOutput(Output):
    """The trackers that the TRACKERS setting names. Each is hooked now, or whenever the job imports it.

    Args:
        waited_at_exit: Takes the seconds for which a tracker's own exit handler has waited for us.
    """

    def __init__(
        self,
        names: Sequence[str],
        process: JobProcess,
        meter: Meter,
        count: StepCount,
        tariff: Tariff,
        waited_at_exit: Callable[[float], None],
    ) -> None:
        self._meter = meter
        self._waited_at_exit = waited_at_exit
        self._patches = Patches()
        self._has_steps = False
        self._trackers = [_Tracker(name, process, meter, count, tariff, self._close) for name in names]
        for tracker in self._trackers:
            importlib.import_module(f".{tracker.name}", __package__).watch(tracker, self._patches)
            tracker.may_start_meter = True

    def abandon(self) -> None:
        """Take the hooks out again. A forked child leaves its parent's runs alone."""
        self._patches.undo()

    def add_span(self, span: MeasuredSpan) -> None:
        if span.steps and _is_first_rank(self._meter):
            self._has_steps = True
            for tracker in self._trackers:
                tracker.add_steps(span)

    def finish(self, run: MeasuredRun | None) -> None:
        ending = Ending.INTERRUPTED if run is None or run.ended_by else _ending_at_exit() or Ending.STILL_OPEN
        # A driver that has hung has used up the time that we may add to the exit.
        began = self._meter.clock.now() if run else self._meter.run.end
        for tracker in self._trackers:
            tracker.end_open_runs(ending)
        for tracker in self._trackers:
            tracker.writer.wait(since=began)
            tracker.writer.stop()
        self.abandon()
        if self._has_steps and (unused := [tracker.name for tracker in self._trackers if not tracker.has_logged]):
            warn_once(
                "no tracker run",
                f"TRACKERS logged no step to {' or '.join(unused)}, since this process had no run open there "
                "while it trained; matcha starts none",
            )

    def _close(self, tracker: _Tracker, key: Hashable, ending: Ending) -> None:
        """Close a run. At the exit, close all: each tracker has a handler, and their waits must not add up."""
        meter, began, at_exit = self._meter, self._meter.clock.now(), _ending_at_exit()
        runs = [(tracker, key, ending)]
        if at_exit:
            runs += [(each, other, at_exit) for each in self._trackers for other in each.keys()]  # noqa: SIM118
        meter.wait_for_gpu()  # the last steps may still be queued there
        end = meter.clock.now()
        meter.flush(_SETTLING_WAIT_S)  # first, so that the totals have every step
        for each, other, why in runs:
            each.close(other, end, why)
        meter.flush(max(end + _SETTLING_WAIT_S - meter.clock.now(), 0))
        since = meter.clock.now()
        for each in self._trackers if at_exit else [tracker]:
            each.writer.wait(since=since)
        if at_exit:
            self._waited_at_exit(meter.clock.now() - began)


class _Tracker:
    """The job's runs in one tracker. It is the `JobRuns` that the tracker's hooks tell."""

    def __init__(
        self,
        name: str,
        process: JobProcess,
        meter: Meter,
        count: StepCount,
        tariff: Tariff,
        close_and_wait: Callable[[_Tracker, Hashable, Ending], None],
    ) -> None:
        self.name = name
        self.choose: Choice = lambda runs, current: runs[-1]
        self.writer = Writer(name, meter)
        self.has_logged = False
        self.may_start_meter = False  # not for a run that is already open, since ours is still being wired then
        self._process = process
        self._meter = meter
        self._count = count
        self._tariff = tariff
        self._close_and_wait = close_and_wait
        self._open: dict[Hashable, _Followed] = {}  # until the job closes them
        self._measured: list[_Followed] = []  # until their totals are settled
        self._current: _Followed | None = None
        self._left_open: list[tuple[JobRun, Point]] = []  # with their totals, when our own run ended
        meter.on_pass.append(self._end_with_our_run)

    # On the job's threads

    def find(self, key: Hashable) -> JobRun | None:
        return followed.run if (followed := self._open.get(key)) else None

    def keys(self) -> list[Hashable]:
        return list(self._open)

    def is_own_call(self) -> bool:
        return self.writer.is_calling()

    def opened(self, key: Hashable, run: JobRun) -> None:
        if key in self._open or self._meter.closed or not _is_first_rank(self._meter):
            return
        if len(self._open) >= _MOST_OPEN:
            self.close(self.keys()[0], self._meter.clock.now(), Ending.STILL_OPEN)
        followed = _Followed(run, self._meter.clock.now(), self._count(), self._add_totals)
        followed.parent = self._open.get(run.parent)
        self._open[key] = followed
        self._measured.append(followed)
        if self.may_start_meter:
            self._meter.open(followed.window)
        else:
            self._meter.on_start.append(functools.partial(self._meter.open, followed.window))
        self.writer.start()

    def logged(self, key: Hashable, names: Collection[str], step: object) -> None:
        if followed := self._open.get(key):
            followed.used_at, followed.logs = self._meter.clock.now(), followed.logs + 1
            followed.logged_by_job.update(name[name.index(PREFIX) :] for name in names if PREFIX in name)
            if isinstance(step, numbers.Integral):
                followed.numbering.observe(next(iter(names), ""), int(step), self._count())

    def closing(self, key: Hashable, ending: Ending = Ending.FINISHED) -> None:
        if self.is_own_call() or not (followed := self._open.get(key)):
            return
        if _is_first_rank(self._meter) and followed.window.end == math.inf:
            self._close_and_wait(self, key, ending)
        else:
            self.close(key, self._meter.clock.now(), ending)

    def close(self, key: Hashable, time: float, ending: Ending) -> None:
        """Stop following a run, whose totals then end at `time`."""
        if followed := self._open.pop(key, None):
            self._end(followed, time, ending)

    def end_open_runs(self, ending: Ending) -> None:
        """Queue the totals of the runs that were still open when ours ended."""
        for run, totals in self._left_open:
            self.writer.add_totals(run, totals, ending)

    # On the settling task

    def add_steps(self, span: MeasuredSpan) -> None:
        """Log a span's steps to the run that was open when they ended."""
        used, steps = span.measurement, span.steps
        were_open = [each for each in self._measured.copy() if each.opened_at < used.end <= each.window.end]
        chosen = self.choose(were_open, self._current) if were_open else None
        for followed in were_open:
            followed.saw_steps = True
        if not (steps and isinstance(chosen, _Followed)):
            return
        if (earlier := self._current) and earlier not in chosen.lineage() and earlier.opened_at < chosen.opened_at:
            self._end(earlier, max(chosen.opened_at, used.start))  # the job has moved on without closing it
        if chosen is not earlier:
            chosen.used_at = max(chosen.used_at, used.end)
        self._current, self.has_logged = chosen, True
        number = chosen.numbering.of(steps)
        for followed in chosen.lineage():
            followed.steps.add(span)
        chosen.last_step = number
        if values := self._named(figures.of_steps(steps, used), chosen):
            self.writer.add(chosen.run, Point(number, span.end_ns / 1e9, values))

    def _add_totals(self, followed: _Followed, used: Measurement) -> None:
        self._measured.remove(followed)
        # A run that took none of the job's steps, such as a writer for validation, has no claim to their energy.
        # One that follows the training may be the same run again, opened for a test score, whose totals must stand.
        is_its_own = followed.steps.steps or (
            not (followed.saw_steps or self.has_logged) and self.choose([followed], None)
        )
        if is_its_own and _is_first_rank(self._meter):
            values = self._named(figures.of_run(followed.steps, used, self._tariff), followed)
            end_s = self._meter.wall.unix_ns(used.end) / 1e9
            totals = Point(followed.last_step, end_s, values)
            if followed.ending:
                self.writer.add_totals(followed.run, totals, followed.ending)
            else:
                self._left_open.append((followed.run, totals))

    def _end_with_our_run(self, now: float, flushing: bool) -> None:
        if flushing and (end := self._meter.run.end) < math.inf:
            for followed in self._measured.copy():
                self._end(followed, end, ending=None)

    def _end(self, followed: _Followed, time: float, ending: Ending | None = Ending.STILL_OPEN) -> None:
        if followed.once.acquire(blocking=False):
            followed.ending = ending
            self._meter.close(followed.window, time)

    def _named(self, values: dict[str, float], followed: _Followed) -> dict[str, float]:
        """Name the figures for what they cover, and leave out those that a callback logs to this run."""
        prefix = PREFIX + self._part_of_job()
        return {prefix + name: value for name, value in values.items() if prefix + name not in followed.logged_by_job}

    def _part_of_job(self) -> str:
        place = placement(os.environ)
        if place and self._process.is_launcher:  # a callback, which measures for all the ranks on its host
            return "" if place.size is not None and place.size == place.local_size else "host0/"
        return "" if self._meter.devices.rank is None or (place and place.size == 1) else "rank0/"


class _Followed(Activity):
    """One of the job's runs, and what has been measured of it."""

    def __init__(self, run: JobRun, now: float, number: int, settled: Callable[[_Followed, Measurement], None]) -> None:
        super().__init__(run, now)
        self.parent: _Followed | None = None
        self.window = _RunWindow(now, functools.partial(settled, self))
        self.once = threading.Lock()  # taken by whoever closes the window
        self.ending: Ending | None = None  # none if it ends with our run, whose `finish` knows why
        self.numbering = Numbering(number)
        self.logged_by_job: set[str] = set()
        self.steps = StepTotals()
        self.last_step = 0
        self.saw_steps = False

    def lineage(self) -> list[_Followed]:
        """List it and the runs that it is nested in."""
        return [self, *self.parent.lineage()] if self.parent else [self]


class _RunWindow(Window):
    """The time for which one of the job's runs is open."""

    is_warmup = True  # the job may open its run before the first reading

    def __init__(self, start: float, on_settled: Callable[[Measurement], None]) -> None:
        super().__init__(start)
        self._on_settled = on_settled

    def settled(self, measurement: Measurement) -> None:
        self._on_settled(measurement)


def _ending_at_exit() -> Ending | None:
    """Say how the job has ended, if this is its exit. Its other threads may train on after the main one."""
    main = threading.main_thread()
    if main.is_alive() or main is not threading.current_thread():
        return None
    return Ending.INTERRUPTED if hasattr(sys, "last_value") else Ending.FINISHED


def _is_first_rank(meter: Meter) -> bool:
    """It is asked each time, since PyTorch may give the rank late."""
    return not meter.devices.rank
