"""Finds training steps and their metrics in a job's output.

`parser` is the way in: it cuts bytes into lines and picks those worth reading. `classify` says what one line shows,
from the counts and metrics that `fields` extracts. `counting` remembers earlier lines, and works out how many steps
each new one stands for.
"""
