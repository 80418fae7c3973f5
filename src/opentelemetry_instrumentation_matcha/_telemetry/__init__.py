"""Measurements as OpenTelemetry spans and metrics."""

from .gate import Gate, is_in_step_span
from .instruments import Instruments
from .last_exports import last_exports
from .providers import Providers
from .recorder import Recorder
from .summary import summary_line

__all__ = ["Gate", "Instruments", "Providers", "Recorder", "is_in_step_span", "last_exports", "summary_line"]
