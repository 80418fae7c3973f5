"""Starts and stops the profiler at the ends of steps, and sees to it that it never outlives its window."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator

from ..._log import Contained, report_bug, warn_once
from ..._meter.clock import Task
from ..._outputs import pipeline
from ..._outputs.pipeline import MeasuredSpan
from ..._patches import Patches
from ..._semconv import StepSource
from ..._steps.optimizer import Update
from ..run import Run
from .output import Output
from .process import call_on_main_thread, is_child_of_profiled
from .profiler import Profiler
from .recording import Recording, StepEnd
from .schedule import Schedule, Wanted
from .updates import LiveRounds

_GPU_WAIT_S, _GPU_WAIT_AT_EXIT_S = 10.0, 0.5
_EXIT_WAIT_S = 2.0
_EXIT_BUDGET_S = 2.8  # for that, and for stopping the profiler and settling before it
_MAIN_THREAD_WAIT_S = 0.5
_SETTLING_WAIT_S = 15.0
# A window is given up when no step has ended for this long, and for this many times as long as the last one took.
_LEAST_PATIENCE_S, _PATIENCE_IN_STEPS = 10.0, 3
_UNKNOWN_STEP_S = 20.0
_PASS_S = 0.5
_CUTS = {
    "profiler": "the job began a profiler of its own",
    "fork": "the job forked, and the child would have inherited the profiler",
    "pause": "steps stopped coming",
    "benchmark": "a benchmark began, whose figures the profiler would have changed",
}


class KernelCapture(pipeline.Output):
    """Profiles the steps that the KERNELS setting names. It raises nothing."""

    def __init__(self, run: Run) -> None:
        assert run.settings.kernels
        self._run = run
        self._output = Output(run)
        self._meter, self._clock, self._tracker = run.meter, run.meter.clock, run.tracker
        self._schedule = Schedule(run.settings.kernels)
        self._rounds = LiveRounds(run.tracker)
        self._rounds_lock = threading.RLock()  # optimizers can be updated from autograd's threads
        self._profiler = Profiler(self._clock, functools.partial(self._cut_from_anywhere, "profiler"))
        self._open: Recording | None = None
        self._unreported: list[Recording] = []  # with the open one
        self._task: Task | None = None
        self._last_end: float | None = None
        self._last_round: int | None = None
        self._ending_since = math.inf
        self._is_off = self._is_acting = self._closed = False
        run.tracker.on_step_end, run.optimizer_steps.on_update = self.step_ended, self.optimizer_noted
        self._meter.on_pass.append(self._follow)
        self._fork_hook = Patches()
        self._fork_hook.before_fork(functools.partial(self._cut, "fork"))

    def step_ended(self, time: float, number: int, count: int = 1) -> None:
        self._act(lambda: self._advance(time, number, count, goes_on=False))

    def optimizer_noted(self, entry: Update) -> None:
        if self._tracker.is_paused:  # as a benchmark begins, and as it ends
            self._schedule.note_benchmark(self._clock.now())
            self._cut_from_anywhere("benchmark")
        number = None
        with Contained("counting steps for KERNELS"), self._rounds_lock:
            number = self._rounds.ended_by(entry)
        if number is not None:
            goes_on, self._last_round = number == self._last_round, number
            self._act(lambda: self._advance(entry[0], number, 1, goes_on=goes_on))

    def add_span(self, span: MeasuredSpan) -> None:
        period = span
        with Contained("following steps for KERNELS"):
            if period.steps and period.steps.source is StepSource.LOG:
                warn_once("kernels", "KERNELS works inside the job; put opentelemetry-instrument before its command")
            self._schedule.note_steps(period)
            self._follow()
            for recording in self._unreported.copy():
                recording.add_period(period)

    def stop(self) -> None:
        """Before the last steps are settled. A profiler that is on when the interpreter ends crashes it."""
        self._is_off, self._ending_since = True, min(self._ending_since, self._clock.now())
        self._cut_from_anywhere("exit")

    def finish(self, run: pipeline.MeasuredRun | None) -> None:
        """After the last steps are settled: report what there is time for."""
        self._closed = True
        if not self._open:  # else it still has to be stopped before a fork
            self._fork_hook.undo()
        deadline = min(self._clock.now() + _EXIT_WAIT_S, self._ending_since + _EXIT_BUDGET_S)
        if not self._open:
            self._profiler.close()
        if self._task:
            self._task.wake()
        while any(recording is not self._open for recording in self._unreported.copy()):
            if self._clock.now() > deadline:
                warn_once("kernels at exit", "the job ended before its last kernels were read; profile earlier steps")
                self._output.abandon()
                return
            self._clock.sleep(0.002)
        if self._schedule.missed_all and self._is_wanted():
            warn_once("kernels", "none of the steps that KERNELS names was profiled; the first step never is")

    def _cut_from_anywhere(self, cause: str) -> None:
        if _is_main_thread():
            self._cut(cause)
        elif self._open:
            call_on_main_thread(functools.partial(self._cut, cause))
            deadline = self._clock.now() + _MAIN_THREAD_WAIT_S
            while self._open and self._clock.now() < deadline:
                self._clock.sleep(0.002)

    # On the training thread

    def _act(self, action: Callable[[], None]) -> None:
        try:
            if not (self._is_off or self._is_acting or self._meter.closed or self._tracker.is_paused):
                action()
        except Exception as error:  # noqa: BLE001
            report_bug("profiling kernels", error)
            self._is_off = True
            self._cut("error")

    def _advance(self, time: float, number: int, count: int, *, goes_on: bool) -> None:
        """With `goes_on`, it is the step that seemed to have ended already."""
        step_s, self._last_end = _UNKNOWN_STEP_S if self._last_end is None else time - self._last_end, time
        is_new = self._open is None
        if is_new and not goes_on and (wanted := self._schedule.due(number, count)) and self._may_profile():
            with self._acting():
                self._prepare(wanted)
        if not ((recording := self._open) and _is_main_thread()) or self._profiler.must_wait:
            return
        with self._acting():
            steps, ends = recording.wanted.steps, recording.ends
            if ends or not (is_new or goes_on) or (steps and number + count >= steps.start):
                if not ends:
                    self._profiler.start()
                mark = f"matcha step end {len(ends)} at {time:.6f}"
                end = StepEnd(time, number, count, mark, self._profiler.mark(mark))
                ends[len(ends) - goes_on :] = [end]
            overdue_at = self._clock.now() + max(_LEAST_PATIENCE_S, _PATIENCE_IN_STEPS * step_s)
            recording.overdue_at = max(overdue_at, recording.overdue_at) if goes_on else overdue_at
            if ends and recording.is_met:
                self._stop(recording, time, _GPU_WAIT_S)

    def _may_profile(self) -> bool:
        if not self._is_wanted():
            return False
        if not self._profiler.is_available:
            problem = "KERNELS needs PyTorch, which this job has not imported"
        elif not _is_main_thread():
            problem = "KERNELS profiles only steps that end on the main thread, and this job's do not"
        elif self._profiler.is_taken:
            problem = "the job's own profiler is on, so KERNELS stands aside"
        else:
            self._profiler.use_devices(self._meter.devices.torch.context_ordinals())
            return not self._profiler.must_wait
        warn_once("kernels", problem)
        return False

    def _is_wanted(self) -> bool:
        return self._run.makes_step_spans() and not is_child_of_profiled()

    def _prepare(self, wanted: Wanted) -> None:
        self._schedule.take(wanted)
        self._task = self._task or self._clock.repeat("kernels", self._work)
        self._open = Recording(wanted, lambda time: self._meter.boundaries.lag(time).seconds)
        self._unreported.append(self._open)
        atexit.register(self.stop)  # in case the run has been ended from another thread
        self._profiler.prepare()
        self._task.wake()

    def _cut(self, cause: str) -> None:
        """End the window now. Its whole steps are still reported."""
        if not ((recording := self._open) and _is_main_thread()) or self._is_acting or self._meter.is_abandoned:
            return
        with Contained("stopping the profiler"), self._acting():
            if cause == "pause" and (self._clock.now() < recording.overdue_at or self._profiler.must_wait):
                return
            recording.cut_by = cause
            self._stop(recording, self._clock.now(), _GPU_WAIT_S if cause in _CUTS else _GPU_WAIT_AT_EXIT_S)
            if cause in _CUTS:
                self._schedule.put_back(recording.wanted, has_steps=len(recording.ends) > 1)
                warn_once(f"kernels cut by {cause}", f"the kernel capture ended early, because {_CUTS[cause]}")

    def _stop(self, recording: Recording, until: float, gpu_wait_s: float) -> None:
        try:
            recording.until, recording.lacks_kernels = until, True
            with contextlib.suppress(RuntimeError):  # a fault of the job's kernels, which it will meet itself
                recording.lacks_kernels = not self._profiler.wait_for_gpus(gpu_wait_s)
        finally:
            try:
                recording.busy_until = self._clock.now()
                recording.export = self._profiler.stop()
            finally:
                self._open, recording.stopped_at = None, self._clock.now()
                atexit.unregister(self.stop)
                if self._closed:
                    self._profiler.close()

    @contextlib.contextmanager
    def _acting(self) -> Iterator[None]:
        """A call from `call_on_main_thread` can come between any two lines."""
        self._is_acting = True
        try:
            yield
        finally:
            self._is_acting = False

    # On other tasks

    def _follow(self, now: float = 0.0, flushing: bool = False) -> None:
        for recording in self._unreported.copy():
            measured = selection.measured if (selection := self._meter.devices.selection) else ()
            recording.follow(sensor for sensor in measured if sensor.identity.is_accelerator)

    def _work(self) -> float | None:
        closed, now = self._closed, self._clock.now()
        if (recording := self._open) and now > recording.overdue_at:  # it would fill memory through a long evaluation
            call_on_main_thread(functools.partial(self._cut, "pause"))
        # Reading a trace takes the GIL, which would slow a benchmark's calls.
        for recording in self._unreported.copy() if closed or not self._tracker.is_paused else ():
            if recording.stopped_at < math.inf and (
                closed or recording.is_settled or now > recording.stopped_at + _SETTLING_WAIT_S
            ):
                with Contained("reporting kernels"):
                    self._output.report(recording)
                self._unreported.remove(recording)
                if not self._unreported:
                    self._schedule.note_quiet(self._clock.now())
        return None if closed else _PASS_S if self._unreported else 60.0


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
