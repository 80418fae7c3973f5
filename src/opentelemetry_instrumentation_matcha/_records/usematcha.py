"""Works out what usematcha's records leave unsaid: which process wrote each, and how many steps it really holds.

The reader applies this to every file, so that all commands count the same steps.
"""

from __future__ import annotations

import collections
import math

from .model import LAUNCH_SPREAD_S, Record, SessionEndRecord, StartRecord, StepRecord

_STAMP_ERROR_S = 0.002  # `ts` is in whole milliseconds, and two of them are compared
_LAG_STEPS = 8  # how far one rank's log lines may trail another's
_MOST_RUNNING = 1024  # in one file; earlier ones were killed, and to search them all would take ever longer
_INSTANT = 0.1  # of a step: a line that follows this soon closed no step


class Sessions:
    """The usematcha processes that have written to one file."""

    def __init__(self) -> None:
        self._latest_first: dict[str | None, list[_Session]] = {}  # by run id
        self._opened = 0
        self.undecided: set[_Session] = set()
        """Those whose first step record may yet turn out to be a repeat, and so should not be handed on."""

    def complete(self, record: Record) -> None:
        """Set the `process` and the `step_gap` of a record that names no process. Raises RecordError."""
        if isinstance(record, StartRecord):
            self._open(record)
        elif isinstance(record, StepRecord | SessionEndRecord) and (sessions := self._latest_first.get(record.run_id)):
            session = sessions[0] if len(sessions) == 1 else _likeliest_writer(sessions, record)
            record.process = session.id
            if isinstance(record, StepRecord):
                session.add_step(record)
            else:
                session.finished = True
            if session.first_step and not session.finished:
                self.undecided.add(session)
            elif self.undecided:
                self.undecided.discard(session)

    def _open(self, start: StartRecord) -> None:
        if not start.is_usematcha:
            return
        running = [session for session in self._latest_first.get(start.run_id, ()) if not session.finished]
        self._opened += 1
        # A process that has its run id to itself needs no id of its own.
        start.process = f"{start.hostname} {start.time_s} {self._opened}" if running else None
        self._latest_first[start.run_id] = [_Session(start), *running[:_MOST_RUNNING]]


class _Session:
    """One usematcha process, which takes every rank's copy of a log line for a step."""

    def __init__(self, start: StartRecord) -> None:
        self.id = start.process
        self.start = start.time_s
        self.gpus = {gpu.idx for gpu in start.gpus}
        self.finished = False
        self.first_step: StepRecord | None = None  # until it is known whether that is a repeat
        self._last_step: StepRecord | None = None
        self._recent: collections.deque[int] = collections.deque(maxlen=_LAG_STEPS)  # step numbers
        self._step_s = 0.0

    @property
    def stepped_until(self) -> float:
        return self._last_step.time_s if self._last_step else -math.inf

    def add_step(self, record: StepRecord) -> None:
        """Correct the record's `step_gap`. The record of a repeated line keeps its energy, and holds 0 steps."""
        self._last_step = record
        number, count, recent = record.step, record.step_count, self._recent
        if number is None or not count:
            return
        if not recent:
            self.first_step = record
        elif number > recent[-1]:
            record.step_gap = count = min(count, number - recent[-1])  # its gap may start at a trailing rank's number
        elif number == recent[-1] or (number in recent and self._is_instant(record)):
            record.step_gap = 0
            # The line that opened the first window left no record, so its copy shows only once ranks are seen to echo.
            if self.first_step and len(recent) == 2 and self._is_instant(self.first_step):
                self.first_step.step_gap = 0
            return
        recent.append(number)
        self._step_s = (record.duration_s or 0.0) / count
        if len(recent) > 2:
            self.first_step = None

    def _is_instant(self, record: StepRecord) -> bool:
        return (record.duration_s or 0.0) < _INSTANT * self._step_s


def _likeliest_writer(latest_first: list[_Session], record: StepRecord | SessionEndRecord) -> _Session:
    """Tell apart, by their GPUs and times, the records of ranks that share a file and a run id."""
    gpus = {gpu.idx for gpu in record.gpus}
    running = [session for session in latest_first if not session.finished and gpus <= session.gpus] or latest_first
    end, duration_s = record.time_s, record.duration_s or 0.0
    if isinstance(record, SessionEndRecord):
        return min(running, key=lambda session: abs(end - duration_s - session.start))
    # One session's windows never overlap. A session that has long been silent was killed.
    middle = end - duration_s / 2 + _STAMP_ERROR_S
    alive = (one for one in running if max(one.start, one.stepped_until) > running[0].start - LAUNCH_SPREAD_S)
    return next((session for session in alive if session.stepped_until <= middle), running[0])
