"""Writes one process's records, on a task of its own so that a slow disk holds up nothing else."""

from __future__ import annotations

import json
import math
import time
from collections import deque
from collections.abc import Callable, Mapping

from .._devices import Identity
from .._job.lineage import random_id
from .._log import warn_once
from .._meter.clock import Task
from .._meter.meter import Meter
from .._meter.period import Period, PhaseUse
from .._meter.reports import Books
from .._meter.sensor import drain, weakest_source
from .._records.destination import Destination, destination_at
from . import records
from .records import Fields, Process

_MOST_WAITING = 100_000
_LINES_PER_WRITE = 200
_PHASES_INTERVAL_NS = 2 * 10**9
_ENERGY_INTERVAL_S = 1.0
_RETRY_S = 5.0
_HEADER_PATIENCE_S = 3.5  # for the job's GPUs to be known
_CLOSE_STALL_S = 1.0
_LINES_BEFORE_COLUMNS = 1000

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


class RunFile:
    """An observer of the recorder.

    Args:
        output: A path on this host, or a destination.
        describe: Called for the first record, by when the job has installed its providers and chosen its GPUs.
        is_descendant: Whether another process speaks for the run, so that this one writes only if it has to.
    """

    def __init__(
        self,
        output: str | Destination,
        run_id: str,
        meter: Meter,
        books: Books,
        describe: Callable[[], Process],
        *,
        is_descendant: bool = False,
    ) -> None:
        self._process = random_id()
        self._destination = destination_at(output, run_id, self._process) if isinstance(output, str) else output
        self._path = output if isinstance(output, str) else None
        self._run_id = run_id
        self._books = books
        self._is_descendant = is_descendant
        self._meter = meter
        self._describe = describe
        self._task: Task | None = None
        self._steps = records.StepTotals()
        self._phases: dict[str, PhaseUse] = {}
        self._phases_until_ns = self._phases_written_ns = 0
        self._spare_run_ids = records.new_ids()
        self._waiting: deque[Period | tuple[str, int, Fields]] = deque()
        self._closing = self._closed = False
        # The rest belongs to the writing task.
        self._lines: deque[bytes] = deque()
        self._written = 0
        self._start: Fields | None = None
        self._gpus: set[Identity] = set()
        self._header_due = self._retry_due = self._energy_until = -math.inf

    @property
    def saved_to(self) -> str | None:
        """The file or folder, once all the records are in it."""
        is_whole = self._closed and self._written and not (self._lines or self._waiting)
        return self._path if is_whole and self._path and not self._path.startswith("/dev/") else None

    def start(self) -> None:
        self._header_due = self._meter.clock.now() + _HEADER_PATIENCE_S
        try:
            self._task = self._meter.clock.repeat("run-file", self._write)
        except RuntimeError as error:
            warn_once("run file", f"no thread can be started ({error}), so no run file is written")

    def add_period(self, period: Period) -> None:
        self._steps.add(period)
        self._add(period)
        for use in period.phases:
            self._phases[use.name] = self._phases[use.name].plus(use) if use.name in self._phases else use
            self._phases_until_ns = period.end_ns
        if self._phases_until_ns - self._phases_written_ns >= _PHASES_INTERVAL_NS:
            self._add_phases()

    def add_values(self, values: Mapping[str, float], step: int | None, time_ns: int) -> None:
        for name, value in values.items():
            self._add(("metric", time_ns, {"name": name, "value": value, "step": step}))

    def add_record(self, kind: str, time_ns: int, fields: Fields) -> None:
        self._add((kind, time_ns, fields))

    def close(self, run: Period | None, exit_code: int | None = None) -> None:
        """Write what is left. It gives up soon after the writes stop."""
        if not self._task:
            return
        if self._phases_until_ns != self._phases_written_ns:
            self._add_phases()
        if run and (totals := self._books.totals) and (run.measurement.gpus or not self._is_descendant):
            run = run._replace(ids=run.ids or self._spare_run_ids)
            self._waiting.append(("session_end", run.end_ns, records.end(run, totals, self._steps, exit_code)))
        self._closing = True
        self._task.wake()
        clock = self._meter.clock
        written, moved_at = self._written, clock.now()
        while not self._closed:
            clock.sleep(0.002)
            if written != self._written:
                written, moved_at = self._written, clock.now()
            elif clock.now() - moved_at > _CLOSE_STALL_S:
                warn_once("run file", f"writing to {self._destination} takes too long, so its end may be missing")
                return

    def _add_phases(self) -> None:
        self._phases_written_ns = self._phases_until_ns
        self._add(("phases", self._phases_until_ns, records.phases(self._phases.copy().values())))

    def _add(self, item: Period | tuple[str, int, Fields]) -> None:
        if self._task is None or len(self._waiting) + len(self._lines) >= _MOST_WAITING:
            self._meter.dropped["record"] += 1
            return
        self._waiting.append(item)
        if len(self._waiting) == 1:
            self._task.wake()

    def _write(self) -> float | None:
        now, closing = self._meter.clock.now(), self._closing
        if self._start is None and not self._begin(now, closing=closing):
            self._closed = closing
            return None if closing else 0.1 if now < self._header_due else _ENERGY_INTERVAL_S
        self._note_gpus()
        if self._books.end == math.inf:
            self._note_energy()
        while self._waiting or self._lines:
            while self._waiting and len(self._lines) < _LINES_PER_WRITE:
                self._lines.append(self._line_of(self._waiting.popleft()))
            if not ((closing or now >= self._retry_due) and self._flush(now)):
                break
        if closing:
            self._destination.close()
            self._closed = True
            return None
        return _ENERGY_INTERVAL_S / 2

    def _begin(self, now: float, *, closing: bool) -> bool:
        """Settle the first record, unless it is worth waiting or there is nothing to record."""
        selection = self._meter.roster.selection
        sensors = selection.accelerators if selection else ()
        if self._is_descendant and not (self._waiting or self._books.reports):
            return False
        is_known = selection and not selection.provisional and all(s.sampler.passed_at > -math.inf for s in sensors)
        if not (is_known or closing or now >= self._header_due):
            return False
        process = self._describe()
        process = process._replace(run_ids=process.run_ids or self._spare_run_ids)
        source = weakest_source(sensor.expected_source() for sensor in sensors if sensor.sampler.supported)
        self._gpus = {sensor.identity for sensor in sensors}
        self._start = records.start(process, [sensor.identity for sensor in sensors], source)
        self._lines.append(b"")  # so that it is written now
        return True

    def _header(self, part: int | None) -> bytes:
        assert self._start
        kind = "process_start" if self._is_descendant else "session_start"
        gpus = records.gpu_list(sorted(self._gpus, key=lambda gpu: gpu.index))
        return self._line(kind, self._start["start_ns"], self._start | {"gpus": gpus, "part": part})

    def _note_gpus(self) -> None:
        selection = self._meter.roster.selection
        if selection and (gpus := {sensor.identity for sensor in selection.accelerators}) != self._gpus:
            self._gpus = gpus
            fields = {
                "gpus": records.gpu_list(sorted(gpus, key=lambda gpu: gpu.index)),
                "backend": self._meter.roster.backend,
            }
            self._lines.append(self._line("gpus", self._meter.clock.time_ns(), fields))

    def _note_energy(self) -> None:
        reports = [report for report in self._books.reports if report.identity in self._gpus]
        until = max(
            (report.energy_until for report in reports if report.energy_j or report.identity.kind == "tpu"),
            default=-math.inf,
        )
        if until - self._energy_until >= 0.7 * _ENERGY_INTERVAL_S:
            self._energy_until = until
            fields = records.energy(reports, until - self._books.began)
            self._add(("energy", self._meter.wall.unix_ns(until), fields))

    def _flush(self, now: float) -> bool:
        crosses = self._written <= _LINES_BEFORE_COLUMNS < self._written + len(self._lines)
        columns = self._line("columns", self._meter.clock.time_ns(), records.columns()) if crosses else b""
        try:
            self._destination.append(b"".join([columns, *self._lines]), self._header)
        except OSError as error:
            reason = error.strerror or error
            warn_once("run file", f"the run file cannot be written to {self._destination} ({reason}); the job goes on")
            self._retry_due = now + _RETRY_S
            return False
        self._written += sum(1 for _ in drain(self._lines))
        return True

    def _line_of(self, item: Period | tuple[str, int, Fields]) -> bytes:
        if isinstance(item, Period):
            return self._line(
                "step" if item.steps else "span", item.end_ns, records.period(item, self._meter.roster.rank)
            )
        return self._line(*item)

    def _line(self, kind: str, time_ns: int, fields: Fields) -> bytes:
        seconds, rest_ns = divmod(time_ns, 10**9)
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{rest_ns // 10**6:03}Z"
        record = {"type": kind, "ts": stamp, "run_id": self._run_id} | records.known(fields)
        if kind == "session_end":
            record.setdefault("energy_per_step_j", None)  # as usematcha has it
        return _encode(record | {"process": self._process}).encode(errors="replace") + b"\n"
