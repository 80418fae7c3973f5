"""From sensor readings to joules. Pure arithmetic: times are seconds on one monotonic clock, passed in."""

from .calibration import Fault as Fault  # MOVED
from .curve import GAP_S as BRIDGE_S  # MOVED
from .curve import Energy as Tally  # MOVED
from .model import SharedModels as Lessons  # MOVED
from .schedule import Activity as Activity  # MOVED
from .schedule import Schedule as Schedule  # MOVED
from .timeline import COUNTER_WAIT_S as PATIENCE_S  # MOVED
from .uncertainty import StepTimes as StepTimes  # MOVED

__all__ = ["BRIDGE_S", "PATIENCE_S", "Activity", "Fault", "Lessons", "Schedule", "StepTimes", "Tally"]
