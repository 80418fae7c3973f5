"""One time series each, between two of its points. The SDK's own would stamp a point with the present time."""

from __future__ import annotations

import abc
import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.metrics.export import AggregationTemporality, HistogramDataPoint, NumberDataPoint

from .._outputs.attributes import Attributes
from .process import Process


class Instrument(NamedTuple):
    name: str
    kind: str  # a DeviceMetric's, or "histogram"
    unit: str
    description: str
    is_delta: bool = False
    bounds: tuple[float, ...] = ()

    def metric(self, points: Sequence[Any]) -> export.Metric:
        temporality = AggregationTemporality.DELTA if self.is_delta else AggregationTemporality.CUMULATIVE
        data: export.DataT
        if self.kind == "gauge":
            data = export.Gauge(points)
        elif self.kind == "histogram":
            data = export.Histogram(points, temporality)
        else:
            data = export.Sum(points, temporality, is_monotonic=self.kind == "counter")
        return export.Metric(self.name, self.description, self.unit, data)


class Series(abc.ABC):
    def __init__(self, instrument: Instrument, process: Process, attributes: Attributes, start_ns: int) -> None:
        self.instrument = instrument
        self.process = process
        self.attributes = attributes
        self.length = len(ascii((instrument, attributes))) + process.resource_length
        self.start_ns = self.time_ns = start_ns
        self.has_points = False

    def take_point(self) -> NumberDataPoint | HistogramDataPoint:
        point = self._point()
        self.has_points = True
        if self.instrument.is_delta:
            self.start_ns = self.time_ns
        return point

    @abc.abstractmethod
    def _point(self) -> NumberDataPoint | HistogramDataPoint: ...


class Level(Series):
    value: float = 0

    def _point(self) -> NumberDataPoint:
        start_ns = 0 if self.instrument.kind == "gauge" else self.start_ns  # 0 is OTLP's "none"
        return NumberDataPoint(self.attributes, start_ns, self.time_ns, self.value)


class Total(Series):
    _value = _taken = 0.0

    def rise_to(self, value: float) -> None:
        self._value = max(self._value, value)

    def end_at(self, value: float) -> None:
        """The settled figure may be below the last estimate, but no point may be below an earlier one."""
        self._value = max(self._taken, value)

    def _point(self) -> NumberDataPoint:
        before, self._taken = self._taken if self.instrument.is_delta else 0.0, self._value
        return NumberDataPoint(self.attributes, self.start_ns, self.time_ns, self._value - before)


class Distribution(Series):
    _least: float
    _most: float

    def __init__(self, instrument: Instrument, process: Process, attributes: Attributes, start_ns: int) -> None:
        super().__init__(instrument, process, attributes, start_ns)
        self._reset()

    def record(self, total: float, count: int) -> None:
        mean = total / count
        self._counts[bisect.bisect_left(self.instrument.bounds, mean)] += count
        self._sum += total
        self._least, self._most = min(self._least, mean), max(self._most, mean)

    def _reset(self) -> None:
        self._counts = [0] * (len(self.instrument.bounds) + 1)
        self._sum, self._least, self._most = 0.0, math.inf, -math.inf

    def _point(self) -> HistogramDataPoint:
        point = HistogramDataPoint(
            self.attributes,
            self.start_ns,
            self.time_ns,
            count=sum(self._counts),
            sum=self._sum,
            bucket_counts=tuple(self._counts),
            explicit_bounds=self.instrument.bounds,
            min=self._least,
            max=self._most,
        )
        if self.instrument.is_delta:
            self._reset()
        return point
