# ruff: noqa: F401
from .stdout import print_text as show  # MOVED
