from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from ..._outputs.gate import is_in_step_span
from ..settings import check_keywords
from .measuring import Measuring
from .recording import record_all
from .results import SessionResult, StepResult
from .step import MarkedStep

Gpus = str | int | Iterable[int | str] | None


class Session:
    """Measures a stretch of a program, and its steps if you mark them. Usually had from `session`.

    It shares the process's meter with the instrumentor, and exports through the installed providers. With no GPU its
    figures are None.

    Args:
        gpus: Indices or UUIDs. ``"all"`` is the visible GPUs, and in a distributed job the rank's own.
        interval_ms: Read power at least this often, which keeps estimates fresh.
        backend: As the setting of that name.
        **settings: Those of ``MatchaInstrumentor().instrument()``, such as ``output`` and ``price_per_kwh``.

    Raises:
        ValueError: For a bad argument.
    """

    _lock = threading.Lock()
    _active: ClassVar[dict[int, Session]] = {}  # by process id, so that a forked child may have its own

    def __init__(self, gpus: Gpus = "all", interval_ms: int = 100, backend: str | None = None, **settings: Any) -> None:
        self._keywords = session_keywords(gpus, interval_ms, {"backend": backend, **settings})
        self._interval_ms = interval_ms
        self._measuring: Measuring | None = None
        self._result: SessionResult | None = None
        self._step: MarkedStep | None = None
        self._has_steps = False

    def start(self) -> Session:
        """It waits for the driver's first readings, for at most 3 s."""
        if self._measuring:
            raise RuntimeError("matcha: session already started")
        with self._lock:
            if self._active.setdefault(os.getpid(), self) is not self:
                raise RuntimeError(
                    "matcha: another session is already active in this process. Call stop() on that one first."
                )
        try:
            self._measuring = Measuring(self._keywords, self._interval_ms)
        except BaseException:
            del self._active[os.getpid()]
            raise
        return self

    def stop(self) -> SessionResult:
        """Settle everything and give the totals. It may be called again. A step that is still open is dropped."""
        if not self._measuring:
            raise RuntimeError("matcha: stop() called before start()")
        if not self._result:
            self._leave_step(self._measuring)
            if self._has_steps:
                self._measuring.runtime.loops.updates.unmute()
            try:
                self._result = self._measuring.stop()
            finally:
                if self._active.get(os.getpid()) is self:
                    del self._active[os.getpid()]
        return self._result

    def step_begin(self) -> None:
        """From now until `stop`, only the session's steps count."""
        if not (measuring := self._measuring) or self._result:
            raise RuntimeError("matcha: session is not running")
        if self._step:
            raise RuntimeError("matcha: step_begin() called twice without a step_end() in between")
        if not self._has_steps:
            self._has_steps = True
            measuring.runtime.loops.updates.mute()
        self._step = measuring.begin_step(measuring.mark_step(), exported=not is_in_step_span())
        measuring.recorder.progress.begin_own_step(self._step.start)
        measuring.recorder.progress.in_session_step = True

    def step_end(self, step: int) -> StepResult:
        """Give the estimate at once. `StepResult.wait` gives the settled result."""
        return self._end_step(step).result()

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        """Mark a step, even one that raises. Its result is then `last_step`."""
        self.step_begin()
        try:
            yield
        finally:
            if self._step:
                self._end_step(step)

    def update_metrics(self, metrics: Mapping[str, float]) -> None:
        """`record`, from a mapping."""
        if not self._measuring:
            raise RuntimeError("matcha: update_metrics() called before start()")
        record_all(metrics)

    @property
    def is_running(self) -> bool:
        return bool(self._measuring and not self._result)

    @property
    def result(self) -> SessionResult | None:
        """None until it has stopped."""
        return self._result

    @property
    def last_step(self) -> StepResult | None:
        """Settled if it is by now, and otherwise the estimate."""
        return self._measuring.latest.result() if self._measuring and self._measuring.latest else None

    @property
    def steps_completed(self) -> int:
        return self._measuring.steps_completed if self._measuring else 0

    @property
    def energy_source(self) -> str:
        return self._measuring.energy_source if self._measuring else "unknown"

    @property
    def backend(self) -> str:
        return self._measuring.backend if self._measuring else "unknown"

    @property
    def gpu_name(self) -> str:
        return self._measuring.gpu_name if self._measuring else ""

    @property
    def gpu_names(self) -> list[str]:
        return [gpu.model for gpu in self._measuring.gpus] if self._measuring else []

    @property
    def gpu_indices(self) -> list[int]:
        return [gpu.index for gpu in self._measuring.gpus] if self._measuring else []

    @property
    def gpu_uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self._measuring.gpus] if self._measuring else []

    @property
    def driver_version(self) -> str:
        return next((gpu.driver_version or "" for gpu in self._measuring.gpus), "") if self._measuring else ""

    def __enter__(self) -> Session:
        return self if self._measuring else self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _repr_html_(self) -> str | None:
        return self._result._repr_html_() if self._result else None

    def _end_step(self, number: int) -> MarkedStep:
        if not ((measuring := self._measuring) and (step := self._step)):
            raise RuntimeError("matcha: step_end() called without a matching step_begin()")
        try:
            number = operator.index(number)
        except TypeError:  # usematcha took any label
            number = measuring.steps_completed + 1
        measuring.end_step(step, measuring.mark_step(), number)
        self._leave_step(measuring)
        return step

    def _leave_step(self, measuring: Measuring) -> None:
        step, self._step = self._step, None
        if step:
            measuring.recorder.progress.in_session_step = False
            measuring.recorder.progress.end_own_step(step.reached)
            if step.reached >= (torch := measuring.recorder.meter.roster.torch).thread_due:
                torch.look_at_thread(step.reached)


@contextlib.contextmanager
def session(
    gpus: Gpus = "all", interval_ms: int = 100, backend: str | None = None, **settings: Any
) -> Iterator[Session]:
    """A started `Session`, which stops when the block ends.

    Example::

        with matcha.session() as s:
            for i in range(100):
                with s.step(i):
                    train_one_batch()
        print(s.result.total_energy_j)
    """
    with Session(gpus, interval_ms, backend, **settings) as started:
        yield started


def session_keywords(gpus: Gpus, interval_ms: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    if not 0 < interval_ms < math.inf:
        raise ValueError(f"matcha: interval_ms must be above 0, not {interval_ms}")
    named = gpus if isinstance(gpus, str | None) else list(gpus) if isinstance(gpus, Iterable) else operator.index(gpus)
    keywords = {"gpus": None if named in ("all", -1) else named, **settings}
    keywords = {name: value for name, value in keywords.items() if value is not None}
    check_keywords({name: value for name, value in keywords.items() if not name.endswith("_provider")})
    return keywords
