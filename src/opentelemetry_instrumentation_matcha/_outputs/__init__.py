"""Where a measurement goes: spans, metrics, the run file and Python results."""
