"""A stand-in for the CUDA runtime under the real torch.cuda, whose streams run behind the host on a bench.

It keeps CUDA's rules for contexts and graph capture, and notes each breach in `harm`.
"""

import ctypes
import math
import threading
import types
from collections import defaultdict, deque

from .nvml import IDLE_W, uuid

_GLOBAL, _RELAXED = 0, 2
_INVALID_CONTEXT = 201


class Stream:
    def __init__(self, device=0):
        self.device = device
        self.free_at = -math.inf


class Cuda:
    def __init__(self, bench, monkeypatch, *, drift=0.0):
        import torch

        self.bench = bench
        self.contexts = {0}
        self.is_capturing = False  # on the current stream
        self.captures = 0  # anywhere in the process, in the default mode
        self.obeys_capture_mode = True
        self.calls = []
        self.harm = []
        self.events_made = 0
        self.recorded_on = set()
        self.kernels = []  # (name, start, end)
        self.default_streams = [Stream(device) for device in range(bench.host.state.count)]
        self.stream = None  # the current one, if it is not the default
        self._edges = defaultdict(deque)
        self._threads = defaultdict(lambda: types.SimpleNamespace(device=0, mode=_GLOBAL, has_context=False))
        bench.clock.watchers.append(self._draw)
        replacements = {
            "is_initialized": lambda: True,
            "current_device": lambda: self.thread.device,
            "set_device": lambda device: setattr(self.thread, "device", device),
            "device_count": lambda: len(self.default_streams),
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=uuid(device).removeprefix("GPU-")),
            "is_current_stream_capturing": self._is_capturing,
            "current_stream": lambda device=None: self.stream or self.default_streams[device or 0],
            "default_stream": self.default_streams.__getitem__,
            "synchronize": self._synchronize,
            "Event": self._event_class(drift),
            "CUDAGraph": self._graph_class(),
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda d: d in self.contexts, raising=False)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        self.driver = types.SimpleNamespace(
            cuThreadExchangeStreamCaptureMode=self._exchange_mode,
            cuEventElapsedTime=lambda *_: self._call("driver", self.thread.device, is_unsafe=True),
        )
        load = ctypes.CDLL
        monkeypatch.setattr(
            ctypes, "CDLL", lambda name, *a, **k: self.driver if name == "libcuda.so.1" else load(name, *a, **k)
        )

    @property
    def now(self):
        return self.bench.clock.now()

    def launch(self, *work, host_s=0.001, **options):
        """It returns after `host_s`, with the work queued."""
        self.queue(*work, **options)
        self.sleep(host_s)

    def queue(self, name, seconds, watts, *, device=0, spread=0.1):
        stream = self.stream or self.default_streams[device]
        start = max(self.now, stream.free_at)
        stream.free_at = start + seconds * self.bench.random.uniform(1 - spread, 1 + spread)
        if watts:
            self._edges[device] += [(start, watts), (stream.free_at, IDLE_W)]
        self.kernels.append((name, start, stream.free_at))

    def sleep(self, seconds):
        self.bench.work(seconds)

    def wait(self, leaving_s=0.0):
        """As `loss.item()` does, or with something left, a full launch queue."""
        self.sleep(max(0.0, max(stream.free_at for stream in self.default_streams) - leaving_s - self.now))

    def true_j(self, name, device=0):
        joules_at = self.bench.host.joules_at
        return [joules_at(b, device) - joules_at(a, device) for kernel, a, b in self.kernels if kernel == name]

    @property
    def thread(self):
        """A bench runs each task on the caller's thread, but CUDA would see a thread of its own."""
        task = next((task for task in self.bench.clock._tasks if task.is_current()), None)
        return self._threads[task or threading.get_ident()]

    def _draw(self):
        for device, edges in self._edges.items():
            while edges and edges[0][0] <= self.now:
                time, watts = edges.popleft()
                self.bench.host.draw(watts, device, time)

    def _call(self, name, device, *, is_unsafe=False):
        self.calls.append(name)
        self.thread.has_context = True
        if device not in self.contexts:
            self.harm.append(f"{name} created a context on device {device}")
        if is_unsafe and self.captures and not (self.thread.mode == _RELAXED and self.obeys_capture_mode):
            self.harm.append(f"{name} spoilt a capture")
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def _synchronize(self, device):
        self._call("synchronize", device, is_unsafe=True)
        self.wait()

    def _is_capturing(self):
        self.thread.has_context |= self.thread.device in self.contexts
        return self.is_capturing

    def _exchange_mode(self, pointer):
        if not self.thread.has_context:
            return _INVALID_CONTEXT
        self.thread.mode, pointer._obj.value = pointer._obj.value, self.thread.mode
        return 0

    def _event_class(cuda, drift):  # noqa: N805
        class Event:
            def __init__(self, enable_timing):
                assert enable_timing
                cuda.events_made += 1
                self.device = None

            def record(self, stream):
                cuda._call("record", stream.device)
                cuda.recorded_on.add(stream.device)
                assert self.device in (None, stream.device), "Event device does not match recording stream's device"
                if cuda.is_capturing:
                    cuda.harm.append("an event was captured")
                self.device, self.done_at = stream.device, max(cuda.now, stream.free_at)

            def query(self):
                cuda._call("query", cuda.thread.device, is_unsafe=True)
                return self.done_at <= cuda.now

            def elapsed_time(self, later):
                assert self.device == later.device, "CUDA error: invalid resource handle"
                assert self.query(), "Both events must be completed before calculating elapsed time."
                assert later.query(), "Both events must be completed before calculating elapsed time."
                return ctypes.c_float(1e3 * (later.done_at - self.done_at) * (1 + drift)).value

        return Event

    def _graph_class(cuda):  # noqa: N805
        class CUDAGraph:
            def capture_begin(self):
                cuda.captures += 1

            def capture_end(self):
                cuda.captures -= 1

        return CUDAGraph
