"""The Python API: sessions, their results, and `record`."""

from .api import Session, session
from .recording import record
from .results import GpuStats, SessionResult, StepResult

__all__ = ["GpuStats", "Session", "SessionResult", "StepResult", "record", "session"]
