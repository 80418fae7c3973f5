"""Sends run files to an OTLP endpoint, as the telemetry that the live job would have exported.

`replay` is the way in. It reads each record, has `events` tie it to the process that wrote it, and offers it to a
`channel` for each signal. That fills a batch of `spans` or `metrics`, in OTLP's `encoding`, and sends it to an
`endpoint` over one of the `transports`. A `cursor` remembers what became of each record.
"""
