"""From sensor readings to joules. Pure arithmetic: times are seconds on one monotonic clock, passed in."""

from .attribution import Lessons
from .calibration import Fault
from .schedule import Activity, Schedule
from .step_times import StepTimes
from .tally import Tally
from .timeline import BRIDGE_S, PATIENCE_S, Timeline

__all__ = ["BRIDGE_S", "PATIENCE_S", "Activity", "Fault", "Lessons", "Schedule", "StepTimes", "Tally", "Timeline"]
