"""The checks behind `matcha doctor`. `checkup.examine` runs them all.

Nothing here imports OpenTelemetry until it has to, since that may be the very thing that is broken.
"""
