"""What the public callbacks share: a session behind it, and energy in the framework's logs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .._hints import install_extra
from .._outputs.results import SessionResult, StepResult
from .._outputs.summary import summary_line
from .._runtime.runtime import shared_runtime
from .._runtime.session import Gpus, Session, session_keywords
from .._runtime.session_run import SessionRun
from .._steps.frameworks.base import FrameworkHooks, LoopCallback, end_callbacks_on_errors
from .._steps.loop import Loop
from .._steps.session import SessionStep


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import of a framework into one that says how to install it."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f"matcha: this callback needs {extra} ({error}); run `{install_extra(extra)}`") from error


class EnergyCallback(LoopCallback):
    """Measures a training run as a session does. `StepEnergyCallback` documents its arguments."""

    _module_with_no_error_hook: str | None = None
    _run: SessionRun | None = None
    _step: SessionStep | None = None
    _is_measuring = False
    _earlier_j = 0.0  # of a session that was running before training began

    def __init__(
        self,
        gpus: Gpus = "all",
        interval_ms: int = 100,
        log_prefix: str = "matcha/",
        quiet: bool = False,
        session: Session | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._keywords = session_keywords(gpus, interval_ms, settings)
        self._interval_ms = interval_ms
        self._log_prefix = log_prefix
        self._quiet = quiet
        self._session = session
        if self._module_with_no_error_hook:
            end_callbacks_on_errors(self._module_with_no_error_hook)

    @property
    def last_step(self) -> StepResult | None:
        """The latest step: settled if it is by now, and otherwise the estimate."""
        return self._run.last_step if self._run else None

    @property
    def result(self) -> SessionResult | None:
        """Of the latest training run, once it has ended."""
        return self._run.result if self._run else None

    @property
    def cumulative_energy_j(self) -> float | None:
        """Since training began, evaluation and saving included. None if no energy is known."""
        if not self._run:
            return 0.0
        joules = self._run.energy_so_far_j()
        return None if joules is None else max(0.0, joules - self._earlier_j)

    @property
    def disabled(self) -> bool:
        """Whether a failure has turned it off."""
        return self._failed

    @property
    def _unpicklable(self) -> tuple[str, ...]:
        return (*super()._unpicklable, "_run", "_step", "_is_measuring", "_session")

    def _begin(self, last: int, *, is_first_on_host: bool) -> None:
        self._end()  # of an earlier run that raised
        if not is_first_on_host:
            super()._begin(last, is_first_on_host=False)
            return
        run = self._run = self._start_run()
        self._is_measuring = True
        # Unless each rank exports its own steps, these stand for the whole host.
        scope = None if FrameworkHooks.installed and shared_runtime.current() is run.runtime else run.scope
        self._loop = Loop(run.tracker, self._source, last, scope)
        self._begin_step()
        if run.gpus:
            source = run.energy_source
            self._say(f"matcha: metering {run.gpu_name} (source={source}, interval={self._interval_ms}ms)")

    def _start_run(self) -> SessionRun:
        if not (session := getattr(self, "_session", None)):
            return SessionRun(self._keywords, self._interval_ms, whole_job=True)
        was_running = session.is_running
        run: SessionRun = (session if was_running else session.start())._run
        self._earlier_j = (was_running and run.energy_so_far_j()) or 0.0
        return run

    def _end_step(self, number: int, count: int, values: Mapping[str, object], marked_at: float | None = None) -> None:
        super()._end_step(number, count, values, marked_at)
        if self._run and self._step and self._loop:
            self._run.end_step(self._step, number, count, self._loop.last_step_end)
            self._begin_step(self._loop.last_step_end)

    def _restart(self) -> None:
        super()._restart()
        self._begin_step()

    def _end_pause(self, name: str, *, inside_step: bool = False) -> None:
        super()._end_pause(name)
        if not inside_step:
            self._begin_step()

    def _begin_step(self, start: float | None = None) -> None:
        run = self._run if self._is_measuring else None
        self._step = run.begin_loop_step(start) if run else None

    def _log_values(self) -> dict[str, float]:
        step = self.last_step if self._is_measuring else None
        if not step:
            return {}
        values = {
            "energy_j": self.cumulative_energy_j,
            "energy_step_j": step.energy_j,
            "power_avg_w": step.avg_power_w,
            "power_peak_w": step.peak_power_w,
        }
        return {self._log_prefix + key: round(v, 3 if key.endswith("_j") else 1) for key, v in values.items() if v}

    def _end(self) -> None:
        super()._end()
        was_measuring, self._is_measuring, self._step = self._is_measuring, False, None
        if was_measuring and (run := self._run) and not getattr(self, "_session", None):
            run.stop()
            if run.totals and (line := summary_line(run.totals, run.work)):
                self._say(line)

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(line, file=sys.stderr, flush=True)
