from .devices import INDICES_PER_VENDOR as INDICES_PER_VENDOR  # MOVED
from .devices import Discovery as Discovery  # MOVED
