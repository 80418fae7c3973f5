from .clock import WallTime as WallTime  # MOVED
