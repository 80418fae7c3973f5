"""Keeps our reading of CUDA events from spoiling a graph that the job is capturing.

While any thread captures, asking whether an event is done invalidates the capture. Two things prevent that. We read
nothing while PyTorch captures. For other libraries' captures, which we cannot see, the reading thread takes CUDA's
relaxed capture mode. That alone is not enough, since ROCm ignored the mode until 2026.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .._patches import Patches

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED and hipStreamCaptureModeRelaxed
_READER_WAIT_S = 0.25


class GraphCaptures:
    def __init__(self) -> None:
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.under_way = False
        """Whether PyTorch is capturing on any thread."""
        self._reading = threading.Lock()
        self._patches = Patches()
        self._exchange_mode: Callable[[Any], int] | None = None

    def watch(self, cuda: Any) -> None:
        self._exchange_mode = _mode_exchanger()
        begin, end = cuda.CUDAGraph.capture_begin, cuda.CUDAGraph.capture_end

        @functools.wraps(begin)
        def capture_begin(graph: object, *args: object, **kwargs: object) -> object:
            self._note_begun(graph)
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                self._note_ended(graph)
                raise

        @functools.wraps(end)
        def capture_end(graph: object, *args: object, **kwargs: object) -> object:
            try:
                return end(graph, *args, **kwargs)
            finally:
                self._note_ended(graph)

        self._patches.replace(cuda.CUDAGraph, "capture_begin", capture_begin)
        self._patches.replace(cuda.CUDAGraph, "capture_end", capture_end)

    def stop_watching(self) -> None:
        self._patches.undo()
        self._let_reader_finish()

    @contextlib.contextmanager
    def reading(self) -> Iterator[bool]:
        """Whether the caller may read events, which it then does alone and only while no capture is `under_way`."""
        if not self._reading.acquire(blocking=False):
            yield False
            return
        try:
            mode = ctypes.c_int(_RELAXED)
            self._exchange(mode)
            try:
                yield True
            finally:
                self._exchange(mode)
        finally:
            self._reading.release()

    def _exchange(self, mode: ctypes.c_int) -> None:
        if self._exchange_mode and (code := self._exchange_mode(ctypes.byref(mode))):
            raise RuntimeError(f"setting the thread's capture mode failed with error {code}")

    def _note_begun(self, graph: object) -> None:
        self._graphs.add(graph)
        self.under_way = True
        self._let_reader_finish()

    def _note_ended(self, graph: object) -> None:
        self._graphs.discard(graph)
        self.under_way = bool(self._graphs)

    def _let_reader_finish(self) -> None:
        if self._reading.acquire(timeout=_READER_WAIT_S):
            self._reading.release()


def _mode_exchanger() -> Callable[[Any], int] | None:
    """From the library that torch has already loaded. A build for neither vendor has no such mode, nor need of it."""
    torch = sys.modules["torch"]
    if torch.version.hip:  # looking a name up in torch's module also searches the libraries that it links
        return ctypes.PyDLL(torch._C.__file__).hipThreadExchangeStreamCaptureMode
    if torch.version.cuda:  # the driver's call, since the runtime's can create a context
        driver = ctypes.PyDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return driver.cuThreadExchangeStreamCaptureMode
    return None
