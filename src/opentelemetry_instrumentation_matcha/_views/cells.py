# ruff: noqa: F401
from .figures import AT_LEAST as AT_LEAST  # MOVED
from .figures import UNKNOWN as UNKNOWN  # MOVED
from .figures import fixed_energy as scaled_energy  # MOVED
from .figures import or_unknown as words  # MOVED
