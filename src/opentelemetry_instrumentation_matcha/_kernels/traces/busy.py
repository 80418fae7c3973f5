from .timing import busy_ns as busy_ns  # MOVED
