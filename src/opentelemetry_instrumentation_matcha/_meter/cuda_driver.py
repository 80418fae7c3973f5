"""The two calls that the thread which reads CUDA events needs, and that PyTorch does not offer."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED and hipStreamCaptureModeRelaxed


class CudaDriver:
    """CUDA's driver or HIP's runtime, which torch has already loaded."""

    def __init__(self, library: ctypes.CDLL, prefix: str) -> None:
        self._exchange_mode = getattr(library, f"{prefix}ThreadExchangeStreamCaptureMode")
        self._elapsed_time = getattr(library, f"{prefix}EventElapsedTime")

    @classmethod
    def of_torch(cls) -> CudaDriver | None:
        """None for a build with neither, which has no capture to spoil and no lock to wait for."""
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
        """Timing an event can block behind another thread's call. PyTorch holds the GIL meanwhile, unlike ctypes."""
        self._elapsed_time(ctypes.byref(ctypes.c_float()), event, event)
