"""`benchmark`: the energy of one call, from many."""

from .api import benchmark
from .result import BenchmarkResult

__all__ = ["BenchmarkResult", "benchmark"]
