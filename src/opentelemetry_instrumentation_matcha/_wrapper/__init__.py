"""Runs a job as a child process and measures it without its noticing, for `matcha run` and `matcha wrap`.

`session` is the way in. `child` starts the job and passes signals on, and `telemetry` sets up the exporters. Under
`wrap`, `output` copies what the job prints, and `step_lines` finds the steps in it with the parser in `logs`.
"""
