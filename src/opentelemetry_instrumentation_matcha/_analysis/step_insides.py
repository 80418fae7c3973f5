from .details import Capture as Capture  # MOVED
from .details import KernelSums as KernelSums  # MOVED
from .details import known_sum as known_sum  # MOVED
