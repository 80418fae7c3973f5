"""What makes a tracker a user's callback: a session behind it, and energy in the framework's logs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .._hints import install_extra
from .._outputs.summary import summary_line
from .._runtime import holds as _holds
from .._runtime.session.api import Gpus, Session, session_keywords
from .._runtime.session.measuring import Measuring
from .._runtime.session.results import SessionResult, StepResult
from .._runtime.session.step import MarkedStep
from .._steps.frameworks import FrameworkWatch, end_callbacks_on_errors
from .._steps.frameworks.tracker import Tracker
from .._steps.loop import Loop


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ImportError(f"matcha: this callback needs {extra} ({error}); run `{install_extra(extra)}`") from error


class EnergyCallback(Tracker):
    _module_with_no_error_hook: str | None = None
    _measuring: Measuring | None = None
    _step: MarkedStep | None = None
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
        return self._measuring.latest.result() if self._measuring and self._measuring.latest else None

    @property
    def result(self) -> SessionResult | None:
        """Of the latest training run, once it has ended."""
        return self._measuring.result if self._measuring else None

    @property
    def cumulative_energy_j(self) -> float | None:
        """Since training began, evaluation and saving included. None if no energy is known."""
        if not self._measuring:
            return 0.0
        joules = self._measuring.energy_so_far_j()
        return None if joules is None else max(0.0, joules - self._earlier_j)

    @property
    def disabled(self) -> bool:
        """Whether a failure has turned it off."""
        return self._failed

    @property
    def _live(self) -> tuple[str, ...]:
        return (*super()._live, "_measuring", "_step", "_is_measuring", "_session")

    def _begin(self, last: int, *, is_first_on_host: bool) -> None:
        self._end()  # of an earlier run that raised
        if not is_first_on_host:
            super()._begin(last, is_first_on_host=False)
            return
        measuring = self._measuring = self._start_measuring()
        self._is_measuring = True
        # Unless each rank exports its own steps, these stand for the whole host.
        scope = None if FrameworkWatch.installed and _holds.current() is measuring.runtime else measuring.scope
        self._loop = Loop(measuring.runtime.loops, self._source, last, scope)
        self._begin_step()
        if measuring.gpus:
            source = measuring.energy_source
            self._say(f"matcha: metering {measuring.gpu_name} (source={source}, interval={self._interval_ms}ms)")

    def _start_measuring(self) -> Measuring:
        if not (session := getattr(self, "_session", None)):
            return Measuring(self._keywords, self._interval_ms, whole_job=True)
        was_running = session.is_running
        measuring: Measuring = (session if was_running else session.start())._measuring
        self._earlier_j = (was_running and measuring.energy_so_far_j()) or 0.0
        return measuring

    def _end_step(self, number: int, count: int, values: Mapping[str, object], marked_at: float | None = None) -> None:
        super()._end_step(number, count, values, marked_at)
        if self._measuring and self._step and self._loop:
            self._measuring.end_step(self._step, self._loop.ended_at, number, count)
            self._begin_step(self._loop.ended_at)

    def _restart(self) -> None:
        super()._restart()
        self._begin_step()

    def _end_aside(self, kind: str, *, inside_step: bool = False) -> None:
        super()._end_aside(kind)
        if not inside_step:
            self._begin_step()

    def _begin_step(self, start: float | None = None) -> None:
        measuring = self._measuring if self._is_measuring else None
        self._step = measuring.begin_step(start or measuring.mark_step(), exported=False) if measuring else None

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
        if was_measuring and (measuring := self._measuring) and not getattr(self, "_session", None):
            measuring.stop()
            if measuring.totals and (line := summary_line(measuring.totals)):
                self._say(line)

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(line, file=sys.stderr, flush=True)
