"""Finds training steps and their metrics in a job's output.

`stream` cuts bytes into segments and `sieve` picks the few worth reading. `lines` and `bars` say what one segment
shows, with no memory. `loops`, `counter` and `pauses` remember, and work out how many steps have passed since when.
"""

from .parser import LogParser, Report
from .stream import LogStream

__all__ = ["LogParser", "LogStream", "Report"]
