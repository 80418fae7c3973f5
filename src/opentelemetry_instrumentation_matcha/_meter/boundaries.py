from .gpu_clock import NO_LAG as NO_LAG  # MOVED
from .gpu_clock import UNKNOWN_LAG as UNKNOWN_LAG  # MOVED
from .gpu_clock import Boundaries as Boundaries  # MOVED
from .gpu_clock import Lag as Lag  # MOVED
from .gpu_clock import SyncedBoundaries as SyncedBoundaries  # MOVED
