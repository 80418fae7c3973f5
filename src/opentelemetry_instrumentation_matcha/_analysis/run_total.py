from .summary import Interval as Interval  # MOVED
from .summary import RunTotal as RunTotal  # MOVED
