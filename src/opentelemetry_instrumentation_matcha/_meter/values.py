from .._semconv import MOST_VALUES as MOST_VALUES  # MOVED
