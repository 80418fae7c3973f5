from .sampler import FASTEST_POLL_S as FASTEST_POLL_S  # MOVED
from .sampler import SPARSE_SPACING_S as SPARSE_SPACING_S  # MOVED
