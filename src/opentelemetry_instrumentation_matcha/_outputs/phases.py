from .._semconv import MOST_PHASE_NAMES as MOST_PHASE_NAMES  # MOVED
from .._semconv import OTHER_PHASES as OTHER_PHASES  # MOVED
