from .timing import MIN_APPORTIONED_S as SHORTEST_WINDOW_S  # noqa: F401  # MOVED
from .timing import ApportionedEnergy as Apportioned  # noqa: F401  # MOVED
