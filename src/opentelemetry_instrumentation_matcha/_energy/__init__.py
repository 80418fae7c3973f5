"""From sensor readings to joules. Pure arithmetic: times are seconds on one monotonic clock, passed in.

Begin with `timeline`, which turns one device's readings into settled figures with the help of `curve` and
`calibration`. `attribution` shares that energy out among short spans, by fitting `model` to the `readings` and the
`schedule` of spans. `uncertainty` gives each figure its stated error, and `tariff` its cost.
"""
