"""This package reads traces, which record when each kernel ran and what launched it.

`model` and `timing` know of no file format. `kineto` reads torch.profiler's, on top of `chrome_json`.
"""
