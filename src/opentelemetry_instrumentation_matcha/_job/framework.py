"""Asks the job's framework, mostly PyTorch, where this process computes. Nothing here imports one or starts CUDA."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

_LOOK_INTERVAL_S = 0.25  # as often as the GPUs are chosen again, at most
_QUEUEING_MODULES = {"mlx.core", "tensorflow", "cupy", "paddle"}


class TorchView:
    """What PyTorch says about this process's rank and devices.

    The current device belongs to a thread, so the training thread notes it now and then for the others to read.
    """

    def __init__(self) -> None:
        self.thread_due = -math.inf
        """When the training thread should next look."""
        self.rank: int | None = None
        self.world_size: int | None = None
        self._current_device: int | None = None
        self._parameter_devices: frozenset[int] = frozenset()
        self._uuids: list[str] | None = None

    def look_at_thread(self, now: float) -> None:
        """Note the calling thread's current device, and the rank."""
        self.thread_due = now + _LOOK_INTERVAL_S
        # Another thread may be halfway through importing torch, or taking its process group down.
        with contextlib.suppress(Exception):
            if cuda := initialized_cuda():
                self._current_device = cuda.current_device()
        with contextlib.suppress(Exception):
            distributed = sys.modules.get("torch.distributed")
            if self.rank is None and distributed and distributed.is_initialized() and distributed.get_world_size() > 1:
                self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()

    def look_at_optimizer(self, optimizer: Any, now: float) -> None:
        """Do as `look_at_thread` does, and note the devices of the optimizer's parameters too."""
        self.look_at_thread(now)
        if self._current_device is None:
            return
        with contextlib.suppress(Exception):  # optimizers hold all sorts of things
            groups = optimizer.param_groups
            devices = (groups[0]["params"][0].device, groups[-1]["params"][-1].device)
            self._parameter_devices |= {device.index for device in devices if device.type == "cuda"}

    def vendor_backend(self) -> str | None:
        """Name the back end for the GPUs that this build of torch computes on, unless they are NVIDIA's."""
        version = sys.modules.get("torch.version")
        return "rocm" if getattr(version, "hip", None) else "intel" if getattr(version, "xpu", None) else None

    @property
    def trains_on_cuda(self) -> bool:
        """Whether an optimizer has been seen with parameters on a CUDA device."""
        return bool(self._parameter_devices)

    def rank_ordinals(self) -> frozenset[int]:
        """List a rank's devices. Its parameters say more than its current device, which is 0 until someone sets it."""
        if self._parameter_devices or self._current_device is None:
            return self._parameter_devices
        return frozenset({self._current_device})

    def context_ordinals(self) -> frozenset[int]:
        """Return the devices on which the process has a CUDA context. Calls the driver."""
        return _known_context_ordinals()

    def working_ordinals(self) -> frozenset[int]:
        """Return the devices that the process has a context on and trains on. Calls the driver.

        Using a stray context would interrupt the process that does work there.
        """
        contexts = _context_ordinals()
        return contexts & (self._parameter_devices if self.rank is None else self.rank_ordinals()) or contexts

    def device_uuids(self) -> list[str]:
        """Return the UUID of each CUDA ordinal, without its prefix, or none if torch cannot say. Calls the driver."""
        if self._uuids is None and (cuda := initialized_cuda()):
            self._uuids = []
            with contextlib.suppress(Exception):
                self._uuids = [str(cuda.get_device_properties(i).uuid) for i in range(cuda.device_count())]
        return self._uuids or []


def may_queue_work() -> bool:
    """Whether a framework in this process may run ahead of a GPU. It calls no driver."""
    is_xpu_initialized = getattr(sys.modules.get("torch.xpu"), "is_initialized", bool)
    may_use_mps = sys.platform == "darwin" and "torch" in sys.modules
    return bool(initialized_cuda() or is_xpu_initialized() or may_use_mps or has_other_framework())


def has_other_framework() -> bool:
    """Whether a framework other than PyTorch queues work, on streams of its own."""
    # Many libraries import JAX and never start it.
    has_started_jax = "jax" in sys.modules and getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", True)
    return bool(has_started_jax or sys.modules.keys() & _QUEUEING_MODULES)


def is_data_loader_worker() -> bool:
    """Whether this process is a worker of a PyTorch DataLoader."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def is_in_backward() -> bool:
    """Whether the calling thread is running PyTorch's backward pass."""
    task_id = getattr(sys.modules.get("torch._C"), "_current_graph_task_id", None)
    return task_id is not None and task_id() != -1


def wait_for_torch() -> None:
    """Wait for the work queued on the devices that the job uses. Waiting for any other would create its context."""
    torch = sys.modules.get("torch")
    if cuda := initialized_cuda():  # ROCm's too
        ordinals = _known_context_ordinals()
        if not (cuda.current_device() in ordinals and cuda.is_current_stream_capturing()):
            for ordinal in ordinals:
                cuda.synchronize(ordinal)
    if (xpu := getattr(torch, "xpu", None)) and xpu.is_initialized():
        for ordinal in range(xpu.device_count()):
            xpu.synchronize(ordinal)
    if (
        torch
        and (mps := getattr(torch, "mps", None))
        and torch.backends.mps.is_available()
        and mps.current_allocated_memory()
    ):
        mps.synchronize()


def _known_context_ordinals() -> frozenset[int]:
    with contextlib.suppress(Exception):  # it takes a private function of PyTorch's
        return _context_ordinals()
    return frozenset()


def _context_ordinals() -> frozenset[int]:
    cuda = initialized_cuda()
    count = cuda.device_count() if cuda else 0
    return frozenset(ordinal for ordinal in range(count) if sys.modules["torch"]._C._cuda_hasPrimaryContext(ordinal))


def initialized_cuda() -> Any:
    """Return `torch.cuda`, once the job has started CUDA or ROCm. In a child forked after that, it has not."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized and is_initialized() else None
