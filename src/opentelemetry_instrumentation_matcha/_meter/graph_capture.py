"""Keeps our reading of CUDA events from spoiling a graph that the job is capturing with PyTorch.

While any thread captures, asking whether an event is done invalidates the capture, so we ask nothing meanwhile.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from typing import Any

from .._patches import Patches

_READER_WAIT_S = 0.25


class GraphCaptures:
    def __init__(self) -> None:
        self.under_way: set[weakref.ref[Any]] = set()
        """The graphs that are being captured, on any thread. Weak, since a job may drop one halfway."""
        self.reading = threading.Lock()
        """Held by whoever reads events, who stops as soon as a capture is under way."""
        self._patches = Patches()

    def watch(self, cuda: Any) -> None:
        self._watch_class(cuda.CUDAGraph)
        if graph_class := getattr(sys.modules.get("torch.accelerator"), "Graph", None):
            self._watch_class(graph_class)

    def stop_watching(self) -> None:
        self._patches.undo()
        self._let_reader_finish()

    def _watch_class(self, graph_class: Any) -> None:
        begin, end = graph_class.capture_begin, graph_class.capture_end

        @functools.wraps(begin)
        def capture_begin(graph: object, *args: object, **kwargs: object) -> object:
            self.under_way.add(weakref.ref(graph, self.under_way.discard))
            try:
                self._let_reader_finish()
                return begin(graph, *args, **kwargs)
            except BaseException:
                self.under_way.discard(weakref.ref(graph))
                raise

        @functools.wraps(end)
        def capture_end(graph: object, *args: object, **kwargs: object) -> object:
            try:
                return end(graph, *args, **kwargs)
            finally:
                self.under_way.discard(weakref.ref(graph))

        self._patches.replace(graph_class, "capture_begin", capture_begin)
        self._patches.replace(graph_class, "capture_end", capture_end)

    def _let_reader_finish(self) -> None:
        if self.reading.acquire(timeout=_READER_WAIT_S):
            self.reading.release()
