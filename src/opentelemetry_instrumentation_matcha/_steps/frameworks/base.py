"""What every framework shares: the hooks that find it, and the callback that follows its loop.

To add a framework, write a module here with a `watch(module, patches)` function, and list it in `_MODULES`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, ClassVar, TypeVar, cast

from ..._log import Contained, report_bug
from ..._outputs.work import Work
from ..._patches import Patches
from ..._semconv import StepSource
from ..loop import Loop
from ..tracker import StepTracker

_Hook = TypeVar("_Hook", bound=Callable[..., None])

# The framework's module to wait for, and ours that follows it.
_MODULES = {
    "transformers.trainer": "hugging_face",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "keras": "keras",
    "deepspeed": "deepspeed",
}


class FrameworkHooks:
    """Adds our callback to each framework that the job imports."""

    # On the class, because a callback that is pickled into another process has to find that process's tracker.
    installed: ClassVar[FrameworkHooks | None] = None

    def __init__(self, tracker: Callable[[], StepTracker]) -> None:
        self.tracker = tracker
        self._patches = Patches()

    def install(self) -> None:
        """Hook each framework now, or whenever the job imports it."""
        FrameworkHooks.installed = self
        for name in _MODULES:
            _watch_when_imported(name, self._patches)

    def remove(self) -> None:
        """Take the hooks out again."""
        if FrameworkHooks.installed is self:
            FrameworkHooks.installed = None
        self._patches.undo()


@functools.cache
def end_callbacks_on_errors(name: str) -> None:
    """Hook a framework that tells no callback of an exception, so that ours does not go on measuring until the exit."""
    _watch_when_imported(name, Patches())


def _watch_when_imported(name: str, patches: Patches) -> None:
    def watch(framework: ModuleType) -> None:
        with Contained(f"hooking {name}"):
            importlib.import_module(f".{_MODULES[name]}", __package__).watch(framework, patches)

    patches.when_imported(name, watch)


def guarded(hook: _Hook) -> _Hook:
    """Wrap a hook so that a failure warns once and turns the callback off, and training goes on."""

    @functools.wraps(hook)
    def call(self: LoopCallback, /, *args: object, **kwargs: object) -> None:
        if self._failed:
            return
        try:
            hook(self, *args, **kwargs)
        except Exception as error:  # noqa: BLE001
            report_bug(f"following {self._source.value}", error)
            self._fail()

    return cast(_Hook, call)


class LoopCallback:
    """Tells a `Loop` what a framework's hooks say. The public callbacks add a session to it."""

    _source: StepSource
    _loop: Loop | None = None
    _patches: Patches | None = None  # that last for one training run
    _failed = False

    def __getstate__(self) -> dict[str, Any]:
        """Trainers get pickled, into ranks and data loaders' workers. What is being measured stays here."""
        return {name: value for name, value in vars(self).items() if name not in self._unpicklable}

    @property
    def _unpicklable(self) -> tuple[str, ...]:
        return ("_loop", "_patches")

    def _begin(self, last: int, *, is_first_on_host: bool) -> None:
        self._end()  # of an earlier run that raised
        if hooks := FrameworkHooks.installed:
            self._loop = Loop(hooks.tracker(), self._source, last)

    def _end_step(self, number: int, count: int, values: Mapping[str, object], marked_at: float | None = None) -> None:
        if self._loop:
            self._loop.end_step(number, count, values, self._work_of_steps(self._loop.take_work()), marked_at)

    def _work_of_steps(self, loaded: Work) -> Work:
        """Return the work of the steps that are ending, given what was seen of their batches in the loaders."""
        return loaded

    def _restart(self) -> None:
        if self._loop:
            self._loop.restart()

    def _begin_pause(self, *, inside_step: bool = False) -> None:
        if self._loop:
            self._loop.begin_pause(inside_step=inside_step)

    def _end_pause(self, name: str, *, inside_step: bool = False) -> None:
        if self._loop:
            self._loop.end_pause(name)

    def _add_values(self, values: Mapping[str, object], *, to_last_step: bool) -> None:
        if self._loop:
            self._loop.add_values(values, to_last_step=to_last_step)

    def _log_values(self) -> dict[str, float]:
        """Return what to add to the framework's own logs."""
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


def needs_callback(callbacks: Iterable[object]) -> bool:
    """Say whether the instrumentor should add its callback to a framework's list."""
    return FrameworkHooks.installed is not None and not any(
        isinstance(callback, LoopCallback) for callback in callbacks
    )


def calling_list(kind: type) -> Any:
    """Find on the stack the list of callbacks that is calling the current hook, since no hook is given it."""
    frame = sys._getframe(1)
    while frame.f_back and not isinstance(frame.f_locals.get("self"), kind):
        frame = frame.f_back
    return owner if isinstance(owner := frame.f_locals.get("self"), kind) else None
