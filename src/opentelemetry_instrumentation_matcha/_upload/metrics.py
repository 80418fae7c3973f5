"""Batches of metric points: each series' first value, and its last in every interval.

A batch ends with the latest value of every series, so it accounts for exactly the records that it was made from. That
keeps cumulative values and deltas right wherever an upload stops, and however the file grows before the next one.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from .. import _semconv as names
from .._meter.values import MOST_VALUES
from .._outputs.attributes import Attributes
from .._outputs.device_metrics import DEVICE_METRICS
from .._outputs.instruments import LOGGED_VALUE, STEP_METRICS
from .._outputs.phases import MOST_PHASE_NAMES
from .events import Event, Reading, Steps
from .process import ProcessKey
from .series import Distribution, Instrument, Level, Series, Total

_S = TypeVar("_S", bound=Series)
_INTERVAL_NS = 10 * 10**9
_MAX_POINTS = 2000


@dataclass
class _Books:
    """One process's series, which carry on from one part of its file to the next."""

    is_whole: bool
    tokens: int = 0
    series: dict[Hashable, Series] = field(default_factory=dict)
    logged_names: set[str] = field(default_factory=set)
    phase_names: set[str] = field(default_factory=set)
    throttle_reasons: dict[object, dict[str, None]] = field(default_factory=dict)  # seen so far, by GPU


class MetricBatch:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self.length = 0
        self._warn = warn
        self._instruments = _instruments()
        self._books: dict[ProcessKey, _Books] = {}
        self._points: list[tuple[Series, Any]] = []
        self._pending: dict[Series, None] = {}  # with a value that no point holds yet

    @property
    def is_full(self) -> bool:
        return len(self._points) + len(self._pending) >= _MAX_POINTS

    def add(self, event: Event) -> None:
        if event.is_first and event.process.part > 1 and not event.process.follows_its_last_part:
            self._warn(
                f"run {event.process.key[0]} lacks the part before part {event.process.part}, "
                "so its step histograms and any deltas start there"
            )
        self._fold(event)

    def skip(self, event: Event) -> None:
        self._fold(event)
        self._points.clear()

    def take(self) -> tuple[MetricsData, int]:
        for series in list(self._pending):
            self._emit(series)
        points, self._points, self.length = self._points, [], 0
        return _metrics_data(points), len(points)

    def _fold(self, event: Event) -> None:
        process = event.process
        if event.is_first and not process.follows_its_last_part:
            self._books[process.key] = _Books(is_whole=process.part == 1)
        books = self._books[process.key]
        if event.steps:
            self._count_steps(books, event, event.steps)
        if event.tokens is not None:
            total = self._step_series(Total, books, event, names.TRAIN_TOKENS, process.start_ns)
            self._advance(total, event)
            books.tokens += event.tokens
            total.rise_to(books.tokens)
        for name, value in event.logged.items():
            if name in books.logged_names or len(books.logged_names) < MOST_VALUES:
                books.logged_names.add(name)
                self._set(self._step_series(Level, books, event, name, process.start_ns), event, value)
        for phase, joules in event.phases.items():
            if phase in books.phase_names or len(books.phase_names) <= MOST_PHASE_NAMES:
                books.phase_names.add(phase)
                series = self._step_series(Total, books, event, names.PHASE_ENERGY, process.start_ns, phase)
                self._total(books, series, event, joules)
        for reading in event.readings:
            self._read_device(books, event, reading)

    def _count_steps(self, books: _Books, event: Event, steps: Steps) -> None:
        start_ns = event.process.start_ns if books.is_whole else steps.start_ns
        for name, total in ((names.STEP_DURATION, steps.duration_s), (names.STEP_ENERGY, steps.energy_j)):
            if total is not None:
                series = self._step_series(Distribution, books, event, name, start_ns)
                self._advance(series, event)
                series.record(total, steps.number)

    def _read_device(self, books: _Books, event: Event, reading: Reading) -> None:
        for name, value in reading.values.items():
            if name == names.HW_ENERGY:
                self._total(books, self._device_series(Total, books, event, name, reading.device), event, value)
            else:
                task: Attributes = {names.HW_GPU_TASK: "general"} if name == names.GPU_UTILIZATION else {}
                self._set(self._device_series(Level, books, event, name, reading.device | task), event, value)
        reasons = books.throttle_reasons.setdefault(reading.device[names.HW_ID], {})
        reasons.update(dict.fromkeys(reading.throttled or ()))
        for reason in reasons if reading.throttled is not None else ():
            attributes = reading.device | {names.REASON: reason}
            series = self._device_series(Level, books, event, names.GPU_THROTTLED, attributes)
            self._set(series, event, int(reason in (reading.throttled or ())))

    def _set(self, series: Level, event: Event, value: float) -> None:
        self._advance(series, event)
        series.value = value

    def _total(self, books: _Books, series: Total, event: Event, joules: float) -> None:
        if series.instrument.is_delta and not (books.is_whole or series.has_points):
            series.time_ns = event.time_ns
            series.rise_to(joules)
            series.take_point()  # and drop it: an upload of the earlier parts accounts for that energy
        elif event.is_last:
            self._advance(series, event, keep_pending=False)
            series.end_at(joules)
        else:
            self._advance(series, event)
            series.rise_to(joules)

    def _advance(self, series: Series, event: Event, *, keep_pending: bool = True) -> None:
        """Makes way for a new value, by turning the old one into a point if that is one to keep."""
        time_ns = max(event.time_ns, series.time_ns + 1)  # back ends refuse a series that goes back in time
        ends_interval = time_ns // _INTERVAL_NS > series.time_ns // _INTERVAL_NS
        if keep_pending and series in self._pending and (ends_interval or not series.has_points):
            self._emit(series)
        if series not in self._pending:
            self._pending[series] = None
            self.length += series.length
        series.time_ns = time_ns

    def _emit(self, series: Series) -> None:
        del self._pending[series]
        self._points.append((series, series.take_point()))

    def _step_series(
        self, kind: type[_S], books: _Books, event: Event, name: str, start_ns: int, phase: str | None = None
    ) -> _S:
        process = event.process
        if (key := (name, process.rank, phase)) not in books.series:
            attributes = process.identity() | process.host
            if phase is not None:
                attributes[names.PHASE] = phase
            if process.backend == "simulated" and (kind is Distribution or phase is not None):
                attributes[names.BACKEND] = "simulated"
            instrument = self._instruments.get(name) or Instrument(name, "gauge", "", LOGGED_VALUE)
            books.series[key] = kind(instrument, process, attributes, start_ns)
        return cast(_S, books.series[key])

    def _device_series(self, kind: type[_S], books: _Books, event: Event, name: str, attributes: Attributes) -> _S:
        process = event.process
        if (key := (name, *attributes.values())) not in books.series:
            attributes = process.run_attributes | process.host | attributes
            books.series[key] = kind(self._instruments[name], process, attributes, process.start_ns)
        return cast(_S, books.series[key])


def _instruments() -> dict[str, Instrument]:
    preference = os.environ.get("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "").strip().lower()
    delta_totals, delta_steps = preference == "delta", preference in ("delta", "lowmemory")
    instruments = [
        *(
            Instrument(m.name, m.kind, m.unit, m.description, delta_totals and m.kind == "counter")
            for m in DEVICE_METRICS
        ),
        *(
            Instrument(m.name, "histogram" if m.buckets else "counter", m.unit, m.description, delta_steps, m.buckets)
            for m in STEP_METRICS
        ),
    ]
    return {instrument.name: instrument for instrument in instruments}


def _metrics_data(points: list[tuple[Series, Any]]) -> MetricsData:
    """One entry for each resource and scope: of equal ones, the exporter silently keeps only the last."""
    grouped: dict[Resource, dict[InstrumentationScope, dict[Instrument, list[Any]]]] = {}
    for series, point in points:
        scopes = grouped.setdefault(series.process.resource, {})
        scopes.setdefault(series.process.scope, {}).setdefault(series.instrument, []).append(point)
    return MetricsData(
        [
            ResourceMetrics(resource, [_scope_metrics(*entry) for entry in scopes.items()], schema_url="")
            for resource, scopes in grouped.items()
        ]
    )


def _scope_metrics(scope: InstrumentationScope, points: dict[Instrument, list[Any]]) -> ScopeMetrics:
    return ScopeMetrics(scope, [instrument.metric(points[instrument]) for instrument in points], schema_url="")
