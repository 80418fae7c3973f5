"""This package reads what GPU tools record about kernels: traces, hardware counters and compiled binaries.

Each of the three has a subpackage, in which `model.py` holds the types and the other modules read a format into them.
"""
