"""Weights & Biases, whose history has one step counter that only rises.

Our figures come seconds after their step. Logged at that step they would be dropped, committed they would advance the
job's counter, and uncommitted they would join a later step's row. So while the job logs, only the summary is updated.
The history gets its rows afterwards, with an axis of their own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._patches import Patches
from .figures import PREFIX, Point
from .job_run import Ending, JobRun, JobRuns

_AXIS = PREFIX + "step"
_MOST_ROWS = 500  # enough for a chart, and few enough to log while the job waits
_FRAMEWORK_STEPS = ("train/global_step", "trainer/global_step", "global_step")

_following = Contained("following W&B")


class _Run(JobRun):
    """A run, with the rows that wait for its end."""

    def __init__(self, run: Any) -> None:
        self.job_gives_steps: bool | None = None  # None until it has logged
        self.has_open_row = False
        self._run = run
        self._rows: list[_Row] = []
        self._points_per_row = 1

    def write(self, points: Sequence[Point]) -> None:
        for point in points:
            if not self._rows or self._rows[-1].points >= self._points_per_row:
                self._start_row()
            self._rows[-1].add(_Row(point))
        self._run.summary.update({**points[-1].values, _AXIS: points[-1].step})

    def end(self, totals: Point, ending: Ending) -> None:
        run, rows = self._run, [row.means() for row in self._rows]
        run.summary.update(dict(totals.values))
        names = list(dict.fromkeys(name for row in rows for name in row))
        if rows and self._may_add_rows(ending):
            for name in names:  # each by name, which wins over a framework's "*"
                run.define_metric(name, step_metric=None if name == _AXIS else _AXIS, hidden=name == _AXIS)
            if self.has_open_row:
                run.log({}, commit=True)
            for row in rows:
                run.log(row)
        elif rows:
            table = sys.modules["wandb"].Table(names, [[row.get(name) for name in names] for row in rows])
            run.summary[f"{PREFIX}steps_to_{totals.step}"] = table

    def _may_add_rows(self, ending: Ending) -> bool:
        """A job that goes on with `log(step=)` would lose its values until it had caught up with our rows."""
        is_over = ending is Ending.FINISHED and self._run.settings.resume in (None, "never")
        return is_over or self.job_gives_steps is False

    def _start_row(self) -> None:
        if len(self._rows) == _MOST_ROWS:
            for row, following in zip(self._rows[::2], self._rows[1::2], strict=True):
                row.add(following)
            self._rows, self._points_per_row = self._rows[::2], 2 * self._points_per_row
        self._rows.append(_Row())


class _Row:
    """Neighbouring points, of which a long run has several to a row."""

    def __init__(self, point: Point | None = None) -> None:
        self.step, self.points = (point.step, 1) if point else (0, 0)
        self.sums = {name: (value, 1) for name, value in point.values.items()} if point else {}

    def add(self, later: _Row) -> None:
        self.step, self.points = later.step, self.points + later.points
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
        row = getattr(run, "_local_step", None) if step is None else step
        log(run, data, step, commit, *a, **k)
        with _following:
            if not runs.is_own_call() and isinstance(ours := runs.find(id(run)), _Run):
                ours.job_gives_steps = ours.job_gives_steps or step is not None
                ours.has_open_row = step is not None if commit is None else not commit
                given = (data[name] for name in _FRAMEWORK_STEPS if name in data)
                runs.logged(id(run), data, next(given, row))

    @patches.wrap(run_class, "_finish")
    def followed_finish(run: object, exit_code: int | None = None, *args: object, **kwargs: object) -> None:
        with _following:
            runs.closing(id(run), _ending(exit_code))
        finish(run, exit_code, *args, **kwargs)


def _ending(exit_code: int | None) -> Ending:
    return Ending.INTERRUPTED if exit_code else Ending.FINISHED
