"""What the callbacks for every framework share. As it stands it is the one that the instrumentor adds."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from ..._log import report_bug
from ..._meter.progress import StepSource
from ..._patches import Patches
from ..loop import Loop
from . import FrameworkWatch

_Hook = TypeVar("_Hook", bound=Callable[..., None])


def guarded(hook: _Hook) -> _Hook:
    """A failure warns once and turns the callback off, and training goes on."""

    @functools.wraps(hook)
    def call(self: Tracker, /, *args: object, **kwargs: object) -> None:
        if self._failed:
            return
        try:
            hook(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001
            report_bug(f"following {self._source.value}", error)
            self._fail()

    return cast(_Hook, call)


class Tracker:
    _source: StepSource
    _loop: Loop | None = None
    _patches: Patches | None = None  # that last for one training run
    _failed = False

    def __getstate__(self) -> dict[str, Any]:
        """Trainers get pickled, into ranks and data loaders' workers. What is being measured stays here."""
        return {name: value for name, value in vars(self).items() if name not in self._live}

    @property
    def _live(self) -> tuple[str, ...]:
        return ("_loop", "_patches")

    def _begin(self, last: int, *, is_first_on_host: bool) -> None:
        self._end()  # of an earlier run that raised
        if watch := FrameworkWatch.installed:
            self._loop = Loop(watch.loops(), self._source, last)

    def _end_step(self, number: int, count: int, values: Mapping[str, object], marked_at: float | None = None) -> None:
        if self._loop:
            self._loop.end_step(number, count, values, marked_at)

    def _restart(self) -> None:
        if self._loop:
            self._loop.restart()

    def _begin_aside(self, *, inside_step: bool = False) -> None:
        if self._loop:
            self._loop.begin_aside(inside_step=inside_step)

    def _end_aside(self, kind: str, *, inside_step: bool = False) -> None:
        if self._loop:
            self._loop.end_aside(kind)

    def _add_values(self, values: Mapping[str, object], *, to_last_step: bool) -> None:
        if self._loop:
            self._loop.add_values(values, to_last_step=to_last_step)

    def _log_values(self) -> dict[str, float]:
        """What to add to the framework's own logs."""
        return {}

    def _end(self) -> None:
        patches, self._patches = self._patches, None
        if patches:
            patches.undo()
        loop, self._loop = self._loop, None
        if loop:
            loop.end()

    def _fail(self) -> None:
        self._failed = True
        try:
            self._end()
        except Exception as error:  # noqa: BLE001
            report_bug(f"following {self._source.value}", error)


def needs_tracker(callbacks: Iterable[object]) -> bool:
    return FrameworkWatch.installed is not None and not any(isinstance(callback, Tracker) for callback in callbacks)


def calling_list(kind: type) -> Any:
    """The framework's list of callbacks, from which the current hook is being called. No hook is given it."""
    frame = sys._getframe(1)
    while frame.f_back and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return owner if isinstance(owner := frame.f_locals.get("self"), kind) else None
