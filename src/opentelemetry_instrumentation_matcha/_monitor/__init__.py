"""Gathers what `matcha monitor` shows.

A `monitor.Monitor` makes a `snapshot.Snapshot` at each interval from three sources: the `devices`, the `host`, and the
`progress` of the run whose files the `follower` reads. Each source has tasks of its own, so one that hangs stops no
other.
"""
