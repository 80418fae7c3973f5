"""This package reads hardware counters, as NVIDIA's Nsight Compute (`ncu`) collects them. They never include energy.

`profiling` runs ncu over a command, which saves a report. `reader` has a report exported as pages of CSV, and `pages`
reads those, taking the figures that `metrics` names.
"""
