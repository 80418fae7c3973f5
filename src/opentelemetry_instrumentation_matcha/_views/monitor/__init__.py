"""The views of `matcha monitor`.

`loop` waits for snapshots and shows each. `layout` arranges a snapshot from the tables and graphs of `panels`, and
`terminal` draws the result.
"""
