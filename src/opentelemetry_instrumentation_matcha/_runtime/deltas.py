"""Keeps the last export of our delta metrics from overwriting the one before it.

Of a series' points in one second, Datadog keeps only the last. The export at the exit can follow a periodic one that
closely, and would replace a whole interval's energy with that of a moment.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from .. import _semconv as names

_SCOPES = (names.SCOPE, "matcha")  # the second has usematcha's names
_SECOND_NS = 10**9


class DeltaSpacing:
    """Follows the exports of one exporter of metrics."""

    def __init__(self) -> None:
        self._last_ns = 0

    def see(self, data: Any, *, is_exiting: bool) -> None:
        """Note when an export's deltas end. At the exit, move them to at least a second after the last ones."""
        last_ns = self._last_ns
        for points in _our_deltas(data):
            for place, point in enumerate(points):
                end_ns = point.time_unix_nano
                if is_exiting and end_ns < last_ns + _SECOND_NS:
                    start_ns, end_ns = max(point.start_time_unix_nano, last_ns), last_ns + _SECOND_NS
                    points[place] = dataclasses.replace(point, start_time_unix_nano=start_ns, time_unix_nano=end_ns)
                self._last_ns = max(self._last_ns, end_ns)


def _our_deltas(data: Any) -> Iterator[list[Any]]:
    for resource in data.resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics if scope.scope.name in _SCOPES else ():
                if getattr(getattr(metric.data, "aggregation_temporality", None), "name", None) == "DELTA":
                    yield metric.data.data_points
