from .kineto import STEP_PREFIX as STEP_PREFIX  # MOVED
