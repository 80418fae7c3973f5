from .._semconv import StepSource as StepSource  # MOVED
