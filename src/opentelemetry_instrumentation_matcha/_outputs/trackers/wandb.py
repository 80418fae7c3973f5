"""Weights & Biases, whose history has one step counter that only rises.

Our figures come seconds after their step. Logged at that step they would be dropped, and committed they would advance
the counter, past steps at which the job may yet log. So they join the job's own rows, with an axis of their own.
"""

from __future__ import annotations

import csv
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._patches import Patches
from .figures import PREFIX, Point
from .job_run import Ending, JobRun, JobRuns

_AXIS = PREFIX + "step"
_MOST_ROWS = 500  # enough for a chart, and few enough to log while the job waits
_MOST_LAG_S = 30.0  # a point waits this long for a row to itself, and then shares one
_FRAMEWORK_STEPS = ("train/global_step", "trainer/global_step", "global_step")

_following = Contained("following W&B")


class _Run(JobRun):
    """A run, with the points that wait for a row of the job's."""

    def __init__(self, run: Any) -> None:
        self._run = run
        self._rows: list[_Row] = []
        self._points_per_row = 1
        self._defined: set[str] = set()
        self._gives_steps = self._commits = self._has_axis = self._has_open_row = False  # of the job's logs
        self._logged_at: float | None = None
        self._counter: int = run.step if run.resumed else 0  # as W&B has it, which takes a call to its service
        self._joined: int | None = None  # the last row that we joined
        self._last_joined = _Row()
        self._joining = threading.RLock()

    def job_will_log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> int:
        """Note how the job logs, on its thread, and return the step of the row."""
        could_join = self._may_join()
        self._has_open_row = step is not None if commit is None else not commit
        row = self._counter if step is None else step
        self._counter = max(self._counter, row) + (not self._has_open_row)
        self._gives_steps |= step is not None
        self._commits |= self._gives_steps and not self._has_open_row
        self._has_axis |= any(name in data for name in _FRAMEWORK_STEPS)
        self._logged_at = data.get("_timestamp", time.time())
        if could_join and not self._may_join() and self._joining.acquire(timeout=1):  # once, for a call under way
            self._joining.release()
        return row

    def write(self, points: Sequence[Point]) -> None:
        for point in points:
            if not self._rows or self._rows[-1].points >= self._points_per_row:
                self._start_row()
            self._rows[-1].add(_Row(point))
        overdue = sum(row.time_s < points[-1].time_s - _MOST_LAG_S for row in self._rows)
        self._join(max(overdue, 1))
        self._run.summary.update({**points[-1].values, _AXIS: points[-1].step})

    def end(self, totals: Point, ending: Ending) -> None:
        run, rows = self._run, [row.means() for row in self._rows]
        run.summary.update(dict(totals.values))
        if rows and self._may_add_rows(ending):
            if self._has_open_row or self._joined == self._counter:
                run.log({}, commit=True)
            for row in rows:
                self._log(row, commit=True)
        elif rows:
            if self._has_open_row and self._may_join():  # the last row stands for all the rest
                self._rows[:0] = [self._last_joined] if self._joined == self._counter else []
                self._joined = None
                self._join(len(self._rows))
            self._save(rows, f"matcha_steps_to_{totals.step}.csv")

    def _save(self, rows: Sequence[Mapping[str, float]], file_name: str) -> None:
        """Add a file to the run. For a `wandb.Table`, W&B would import pandas, which takes longer than we may wait."""
        path = Path(self._run.dir, file_name)
        with path.open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)))
            table.writeheader()
            table.writerows(rows)
        self._run.save(path, base_path=self._run.dir, policy="now")

    def _may_join(self) -> bool:
        """After `log(step=, commit=True)` we would open the next step's row, which a resumed job could not log to."""
        return self._logged_at is not None and not self._commits

    def _may_add_rows(self, ending: Ending) -> bool:
        """Rows of our own advance the counter, so the job must neither set it nor go on with it as its axis."""
        is_over = ending is Ending.FINISHED and self._run.settings.resume in (None, "never")
        return not self._gives_steps and (is_over or self._has_axis)

    def _join(self, count: int) -> None:
        """Add the mean of the oldest points to the job's open or next row, unless that has ours already."""
        with self._joining:
            if not self._may_join() or self._joined == self._counter:
                return
            joined = self._last_joined = _Row()
            for row in self._rows[:count]:
                joined.add(row)
            self._log(joined.means() | {"_timestamp": self._logged_at}, commit=False)  # the row keeps the job's time
            self._joined, self._points_per_row = self._counter, 1
            del self._rows[:count]

    def _log(self, row: Mapping[str, Any], *, commit: bool) -> None:
        for name in sorted(row.keys() - self._defined - {"_timestamp"}):  # by name, which wins over a framework's "*"
            self._run.define_metric(name, step_metric=None if name == _AXIS else _AXIS, hidden=name == _AXIS)
            self._defined.add(name)
        self._run.log(row, commit=commit)

    def _start_row(self) -> None:
        if len(self._rows) == _MOST_ROWS:
            for row, following in zip(self._rows[::2], self._rows[1::2], strict=True):
                row.add(following)
            self._rows, self._points_per_row = self._rows[::2], 2 * self._points_per_row
        self._rows.append(_Row())


class _Row:
    """Neighbouring points, of which a long run has several to a row."""

    def __init__(self, point: Point | None = None) -> None:
        self.step, self.time_s, self.points = (point.step, point.time_s, 1) if point else (0, 0.0, 0)
        self.sums = {name: (value, 1) for name, value in point.values.items()} if point else {}

    def add(self, later: _Row) -> None:
        self.step, self.time_s, self.points = later.step, later.time_s, self.points + later.points
        for name, (total, count) in later.sums.items():
            before, counted = self.sums.get(name, (0.0, 0))
            self.sums[name] = (max(before, total), 1) if name.endswith("peak_w") else (before + total, counted + count)

    def means(self) -> dict[str, float]:
        return {_AXIS: self.step} | {name: total / count for name, (total, count) in self.sums.items()}


def watch(runs: JobRuns, patches: Patches) -> None:
    """Follow each run from `wandb.init` until it is finished, by the job or by W&B's exit handler."""

    def hook_runs(module: ModuleType) -> None:
        with _following:
            _watch_runs(module.Run, runs, patches)
            run = getattr(sys.modules["wandb"], "run", None)
            if run and not run.disabled and run._init_pid == os.getpid():
                runs.opened(id(run), _Run(run))

    def hook_exit(module: ModuleType) -> None:
        with _following:
            teardown = module.ServiceConnection.teardown

            @patches.wrap(module.ServiceConnection, "teardown")
            def followed_teardown(connection: object, exit_code: int) -> object:
                with _following:
                    for key in runs.keys():  # noqa: SIM118
                        runs.closing(key, _ending(exit_code))
                return teardown(connection, exit_code)

    patches.when_imported("wandb.sdk.wandb_run", hook_runs)
    patches.when_imported("wandb.sdk.lib.service.service_connection", hook_exit)


def _watch_runs(run_class: Any, runs: JobRuns, patches: Patches) -> None:
    """These are private, but `wandb.log` is bound when the run starts, and a `with` block ends without `finish`."""
    ready, log, finish = run_class._on_ready, run_class._log, run_class._finish

    @patches.wrap(run_class, "_on_ready")
    def followed_ready(run: object) -> None:
        ready(run)
        with _following:
            runs.opened(id(run), _Run(run))

    @patches.wrap(run_class, "_log")
    def followed_log(run: object, data: Any, step: Any = None, commit: Any = None, *a: Any, **k: Any) -> None:
        with _following:
            if not runs.is_own_call() and isinstance(data, Mapping) and isinstance(ours := runs.find(id(run)), _Run):
                row = ours.job_will_log(data, step, commit)
                given = (data[name] for name in _FRAMEWORK_STEPS if name in data)
                runs.logged(id(run), [name for name in data if isinstance(name, str)], next(given, row))
        log(run, data, step, commit, *a, **k)

    @patches.wrap(run_class, "_finish")
    def followed_finish(run: object, exit_code: int | None = None, *args: object, **kwargs: object) -> None:
        with _following:
            runs.closing(id(run), _ending(exit_code))
        finish(run, exit_code, *args, **kwargs)


def _ending(exit_code: int | None) -> Ending:
    return Ending.INTERRUPTED if exit_code else Ending.FINISHED
