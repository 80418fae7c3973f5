"""This package reads traces, which record when each kernel ran and what launched it.

`model` and `timing` know of no file format. `kineto` reads torch.profiler's, on top of `chrome_json`.
"""

from .kineto import read_trace as read_trace  # MOVED
from .model import Activity as Activity  # MOVED
from .model import Kind as Kind  # MOVED
from .model import Trace as Trace  # MOVED
from .timing import Totals as Totals  # MOVED
