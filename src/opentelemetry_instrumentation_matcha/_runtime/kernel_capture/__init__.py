"""The KERNELS setting: profiles a few steps of a live job, and reports their kernels. Imported only if it is set."""

from .capture import KernelCapture
from .output import Output

__all__ = ["KernelCapture", "Output"]
