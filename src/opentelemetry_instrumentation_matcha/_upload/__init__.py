"""Sends run files to an OTLP endpoint, as the telemetry that the live job would have exported.

`replay` is the way in. It reads each record, has `events` tie it to the process that wrote it, and offers it to a batch
of `spans` and a batch of `metrics`. Full batches go to an `endpoint`, and a `cursor` remembers what was acknowledged.
"""
