"""Gathers what `matcha monitor` shows.

A `monitor.Monitor` makes a `snapshot.Snapshot` at each interval from three sources: the `devices`, the `host`, and the
`follower` of a run's files. Each source has tasks of its own, so one that hangs stops no other.
"""
