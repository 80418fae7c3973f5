from .details import GpuState as GpuState  # MOVED
from .details import SpanLog as SpanLog  # MOVED
from .process import Process as DetailedProcess  # noqa: F401  # MOVED
