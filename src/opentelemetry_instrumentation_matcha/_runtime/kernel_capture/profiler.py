"""torch.profiler, of which a process has only one. It is the job's whenever the job wants it."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from ..._log import Contained
from ..._meter.clock import Clock
from ..._patches import Patches
from .process import let_children_exit

_POLL_S = 0.002


class Profiler:
    """All but `close` belongs to the main thread, since torch keeps a profiler's state with the thread that began it.

    Args:
        make_way: Called just before the job starts a profiler of its own.
    """

    def __init__(self, clock: Clock, make_way: Callable[[], None]) -> None:
        import wrapt

        self._clock = clock
        self._make_way = make_way
        self._patches = Patches()
        self._torch: Any = None
        self._profile: Any = None
        self._devices: Collection[int] = ()
        self._has_started = self._is_ours_calling = self._job_has_one = self._closed = False
        wrapt.register_post_import_hook(self._watch, "torch")

    @property
    def is_available(self) -> bool:
        return self._torch is not None

    @property
    def is_taken(self) -> bool:
        """By the job's own, on any thread. Torch does not tell of one that is warming up, but we saw it begin."""
        autograd = self._torch.autograd
        is_enabled = autograd._profiler_enabled() or getattr(autograd.profiler, "_is_profiler_enabled", False)
        return bool(is_enabled or self._job_has_one)

    @property
    def must_wait(self) -> bool:
        """While a CUDA graph is captured, any call of ours to the driver could spoil it."""
        return bool(self._devices and self._torch.cuda.is_current_stream_capturing())

    def use_devices(self, ordinals: Collection[int]) -> None:
        """Those that have a context. Without any, only the host is profiled."""
        self._devices = ordinals

    def prepare(self) -> None:
        """The slow part of starting."""
        profiler = self._torch.profiler
        activities = [profiler.ProfilerActivity.CPU, *([profiler.ProfilerActivity.CUDA] if self._devices else [])]
        let_children_exit()
        with self._calling():
            profile = profiler.profile(activities=activities)
            profile.prepare_trace()
            self._profile, self._has_started = profile, False

    def start(self) -> None:
        with self._calling():
            self._has_started = True
            self._profile.start_trace()

    def mark(self, name: str) -> float:
        """Leave a scope in the trace, and give a time inside it."""
        with self._torch.profiler.record_function(name):
            return self._clock.now()

    def wait_for_gpus(self, timeout_s: float) -> bool:
        """Kernels that have not run when the profiler stops are missing from its trace."""
        if self.must_wait:
            return False
        deadline, cuda = self._clock.now() + timeout_s, self._torch.cuda
        streams = [cuda.current_stream(device) for device in self._devices]
        while streams := [stream for stream in streams if not stream.query()]:
            if self._clock.now() > deadline:
                return False
            self._clock.sleep(_POLL_S)
        return True

    def stop(self) -> Callable[[str], None] | None:
        """Returns what writes the trace to a path, on any thread."""
        profile, self._profile = self._profile, None
        if profile is None:
            return None
        with self._calling():
            if not self._has_started:  # there is no other way to let go of it
                profile.start_trace()
            # Or torch would wait without limit for the current device, and create a context on it.
            profile.profiler.use_device = None
            if getattr(profile.profiler, "use_cuda", False):
                profile.profiler.use_cuda = False
            profile.stop_trace()
        export: Callable[[str], None] = profile.export_chrome_trace
        return export

    def close(self) -> None:
        self._closed = True
        self._patches.undo()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._is_ours_calling = True
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # advice for whoever wrote the call, which the job may make fatal
                yield
        finally:
            self._is_ours_calling = False

    def _watch(self, torch: ModuleType) -> None:
        """Every kind of torch's profilers goes through these. A second one would raise, or silently empty the first."""
        if self._closed:
            return
        with Contained("watching for the job's own profiler"):
            module = sys.modules["torch.autograd.profiler"]
            for name, begins in (("_prepare_profiler", True), ("_enable_profiler", True), ("_disable_profiler", False)):
                self._patches.replace(module, name, self._watched(getattr(module, name), begins=begins))
            self._torch = torch

    def _watched(self, function: Callable[..., object], *, begins: bool) -> Callable[..., object]:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            if not (self._is_ours_calling or self._closed):
                self._job_has_one = begins
                if begins:
                    self._make_way()
            return function(*args, **kwargs)

        return call
