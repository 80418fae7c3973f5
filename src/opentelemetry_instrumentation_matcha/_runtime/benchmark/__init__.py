"""This package is `benchmark()`, which finds the energy of one call by making many.

`measuring` makes the calls and measures them in rounds, and `figures` works the result out from those.
"""

from .figures import BenchmarkResult
from .measuring import benchmark

__all__ = ["BenchmarkResult", "benchmark"]
