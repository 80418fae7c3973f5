from .devices import JobDevices as Roster  # noqa: F401  # MOVED
from .devices import Scope as Scope  # MOVED
from .devices import Selection as Selection  # MOVED
