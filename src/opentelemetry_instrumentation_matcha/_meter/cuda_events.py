"""Records and reads CUDA events through PyTorch, on NVIDIA and AMD, without harming the job.

`gpu_clock` decides when to. Here are the rules of the driver that it must keep: an event is never freed, none is read
while the job captures a graph, and no call that may block is made with the GIL held.
"""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
import weakref
from typing import Any

from .._patches import Patches

_DRIFT = 1e-4  # between the clocks; ordinary crystals are good to half of this each
_MOST_DRIFT_S = 1e-3  # allowed for between two events, so that a long step does not come out short
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED and hipStreamCaptureModeRelaxed
_READER_WAIT_S = 0.25  # the most that a reader which hangs in the driver may hold up the job's capture


class DeviceClock:
    """Turns one device's event times, which CUDA gives only as differences, into the host's time.

    An event was done after it was last known not to be, and before it was seen to be. The offset between the clocks
    is the least that agrees with this, which is exact once an event has met an idle stream.
    """

    def __init__(self, cuda: Any, ordinal: int) -> None:
        self.ordinal = ordinal
        self.behind_at = -math.inf
        """When it was last seen not to have reached its first unread event."""
        self._event_class = cuda.Event
        self._spare = _spare_events(cuda.Event, ordinal)
        self._last_event: Any = None
        self._last_time = -math.inf

    def record(self, stream: Any) -> Any:
        """Record an event on a stream, and return it."""
        try:
            event = self._spare.pop()
        except IndexError:
            event = self._event_class(enable_timing=True)
            # Never freed. PyTorch aborts the process if that fails, as it does in a forked child.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
        event.record(stream)
        return event

    def has_reached(self, event: Any, now: float) -> bool:
        """Whether the device has done an event."""
        if not (is_done := bool(event.query())):
            self.behind_at = now
        return is_done

    def read(self, event: Any, recorded_at: float, now: float) -> tuple[float, float]:
        """Return the host's time of a finished event, and how far the offset had to move to agree with it."""
        expected = after = max(recorded_at, self.behind_at)
        if self._last_event is not None:
            seconds = self._last_event.elapsed_time(event) / 1e3
            expected = self._last_time + seconds - min(_DRIFT * seconds, _MOST_DRIFT_S)
            self._spare.append(self._last_event)
        self._last_event, self._last_time = event, min(max(expected, after), now)
        return self._last_time, abs(self._last_time - expected)

    def release(self) -> None:
        """Return the event that is still held to the pool."""
        if self._last_event is not None:
            self._spare.append(self._last_event)
            self._last_event = None


@functools.cache
def _spare_events(event_class: type, ordinal: int) -> list[Any]:
    """Return a device's pool of events, which outlives a run."""
    return []


class CudaDriver:
    """Makes the two calls that the thread which reads events needs, and that PyTorch does not offer.

    They go to CUDA's driver or HIP's runtime, which PyTorch has already loaded.
    """

    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._exchange_mode = getattr(library, f"{prefix}ThreadExchangeStreamCaptureMode")
        self._elapsed_time = getattr(library, f"{prefix}EventElapsedTime")

    @classmethod
    def of_torch(cls) -> CudaDriver | None:
        """Return PyTorch's driver, or None for a build with none, which has no capture to spoil or lock to wait for."""
        torch = sys.modules["torch"]
        if torch.version.hip:  # looking a name up in torch's module also searches the libraries that it links
            return cls(ctypes.CDLL(torch._C.__file__), "hip")
        if torch.version.cuda:  # not the runtime, whose calls can create a context
            return cls(ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), "cu")
        return None

    def relax_capture_mode(self) -> None:
        """Keep the calling thread from spoiling captures that we cannot see. ROCm ignored this until 2026."""
        if code := self._exchange_mode(ctypes.byref(ctypes.c_int(_RELAXED))):
            raise RuntimeError(f"setting the thread's capture mode failed with error {code}")

    def wait_until_free(self, event: Any) -> None:
        """Wait until an event can be timed without blocking behind another thread's call.

        PyTorch would hold the GIL during that wait, and ctypes does not.
        """
        self._elapsed_time(ctypes.byref(ctypes.c_float()), event, event)


class GraphCaptures:
    """Keeps our reading of events from spoiling a graph that the job is capturing with PyTorch.

    While any thread captures, asking whether an event is done invalidates the capture, so we ask nothing meanwhile.
    """

    def __init__(self) -> None:
        self.under_way: set[weakref.ref[Any]] = set()
        """The graphs that are being captured, on any thread. Weak, since a job may drop one halfway."""
        self.reading = threading.Lock()
        """Held by whoever reads events, who stops as soon as a capture is under way."""
        self._patches = Patches()

    def watch(self, cuda: Any) -> None:
        """Wrap the methods that begin and end a capture."""
        self._watch_class(cuda.CUDAGraph)
        if graph_class := getattr(sys.modules.get("torch.accelerator"), "Graph", None):
            self._watch_class(graph_class)

    def stop_watching(self) -> None:
        """Put those methods back, once any reader has finished."""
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
