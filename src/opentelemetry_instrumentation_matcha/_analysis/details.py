from .process import Capture as Capture  # MOVED
from .process import GpuState as GpuState  # MOVED
from .process import KernelSums as KernelSums  # MOVED
from .process import SpanLog as SpanLog  # MOVED
from .process import known_sum as known_sum  # MOVED
