"""Our instruments on one MeterProvider. Their callbacks read the meter's snapshots, and never call a driver."""

from __future__ import annotations

import functools
import os
import socket
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from .. import _semconv as names
from .._meter.period import PhaseUse
from .._version import __version__
from . import sdk_internals
from .attributes import Attributes
from .device_metrics import DEVICE_METRICS, HOST_METRICS, DeviceMetric, device_attributes
from .recorder import Recorder

_SNAPSHOT_LIFE_S = 30.0  # the provider's last collection comes after the meter has stopped
_NO_SPAN = Context()


def _buckets(least_exponent: int, most_exponent: int) -> tuple[float, ...]:
    exponents = range(least_exponent, most_exponent)
    return tuple(float(f"{digits}e{e}") for e in exponents for digits in (1, 1.5, 2, 3, 5, 7))


class StepMetric(NamedTuple):
    name: str
    unit: str
    description: str
    buckets: tuple[float, ...] = ()  # of a histogram; the others are counters


STEP_ENERGY = StepMetric(names.STEP_ENERGY, "J", "GPU energy of a step", _buckets(-1, 6))
STEP_DURATION = StepMetric(names.STEP_DURATION, "s", "Duration of a step", _buckets(-3, 3))
TOKENS = StepMetric(names.TRAIN_TOKENS, "{token}", "Tokens that the job has recorded")
PHASE_ENERGY = StepMetric(names.PHASE_ENERGY, "J", "GPU energy of the steps, by phase")
STEP_METRICS = (STEP_ENERGY, STEP_DURATION, TOKENS, PHASE_ENERGY)
LOGGED_VALUE = "As the job last logged it"


class Instruments:
    def __init__(self, provider: MeterProvider) -> None:
        self._recorder: Recorder | None = None
        self._gauges: set[str] = set()
        self._forks_look_alike = not sdk_internals.renews_resource_after_fork(provider)
        # On every point, because Prometheus keeps a resource's attributes apart from its series.
        host = sdk_internals.resource_attributes(provider).get(names.HOST_NAME) or socket.gethostname()
        self._host: Attributes = {names.HOST_NAME: host}
        self._origin = self._host
        meter = self._meter = provider.get_meter(names.SCOPE, __version__)
        self._step_energy, self._step_duration = (
            meter.create_histogram(*described[:3], explicit_bucket_boundaries_advisory=described.buckets)
            for described in (STEP_ENERGY, STEP_DURATION)
        )
        self._tokens = meter.create_counter(*TOKENS[:3])
        # Observable, because the SDK takes as long to count a phase as we do to measure it.
        self._phases_j: dict[tuple[tuple[str, Any], ...], dict[str, float]] = {}
        meter.create_observable_counter(PHASE_ENERGY.name, [self._observe_phases], *PHASE_ENERGY[1:3])
        for metric in DEVICE_METRICS:
            create = getattr(meter, f"create_observable_{metric.kind}")
            create(metric.name, [functools.partial(self._observe_devices, metric)], metric.unit, metric.description)
        meter.create_observable_counter(names.DROPPED, [self._observe_dropped], "{item}", "Items left out under load")

    @classmethod
    def of(cls, provider: MeterProvider) -> Instruments:
        """A provider keeps the first callbacks that it is given, so a later run must take those over."""
        if (instruments := _by_provider.get(provider, lambda: None)()) is None:
            instruments = cls(provider)
            _by_provider[provider] = weakref.ref(instruments)  # the provider keeps it alive, through the callbacks
        return instruments

    def serve(self, recorder: Recorder) -> None:
        self._recorder, recorder.metrics = recorder, self

    def forget_parent(self) -> None:
        sdk_internals.forget_recorded([self._step_energy, self._step_duration, self._tokens])
        self._phases_j = {}
        if self._forks_look_alike:
            self._origin = self._host | {names.PROCESS_PID: os.getpid()}

    def record_step(self, seconds: float, joules: float | None, attributes: Attributes) -> None:
        attributes = attributes | self._origin
        self._step_duration.record(seconds, attributes, _NO_SPAN)
        if joules is not None:
            self._step_energy.record(joules, attributes, _NO_SPAN)

    def add_tokens(self, tokens: int, attributes: Attributes) -> None:
        self._tokens.add(tokens, attributes | self._origin, _NO_SPAN)

    def add_phases(self, uses: Iterable[PhaseUse], attributes: Attributes) -> None:
        totals_j = self._phases_j.setdefault(tuple(attributes.items()), {})
        for use in uses:
            totals_j[use.name] = totals_j.get(use.name, 0.0) + use.energy_j

    def add_gauge(self, key: str) -> None:
        """Observable, because the SDK exports a value that is set only once."""
        if key not in self._gauges:
            self._gauges.add(key)
            observe = functools.partial(self._observe_value, key)
            self._meter.create_observable_gauge(names.TRAIN_METRIC_PREFIX + key, [observe], "", LOGGED_VALUE)

    def _observe_phases(self, options: CallbackOptions) -> Iterator[Observation]:
        for attributes, totals_j in self._phases_j.copy().items():
            for name, joules in totals_j.copy().items():
                yield Observation(joules, dict(attributes) | self._origin | {names.PHASE: name})

    def _observe_value(self, key: str, options: CallbackOptions) -> Iterator[Observation]:
        if (recorder := self._recorder) and key in recorder.values:
            yield Observation(recorder.values[key], recorder.identity() | self._origin)

    def _observe_devices(self, metric: DeviceMetric, options: CallbackOptions) -> Iterator[Observation]:
        if not (recorder := self._recorder) or recorder.meter.reports_are_provisional:
            return
        reports, now = recorder.meter.run.reports, recorder.meter.clock.now()
        for report in reports + recorder.meter.run.host_reports if metric.name in HOST_METRICS else reports:
            if metric.kind == "counter" or now - report.time < _SNAPSHOT_LIFE_S:
                shared = recorder.run_attributes | self._host | device_attributes(report)
                for value, attributes in metric.points(report, reports):
                    if value is not None:
                        yield Observation(value, shared | attributes)

    def _observe_dropped(self, options: CallbackOptions) -> Iterator[Observation]:
        if (recorder := self._recorder) and recorder.meter.started:
            dropped = recorder.meter.dropped | {"value": recorder.value_log.dropped}
            dropped["phase"] += recorder.phase_shares.dropped + recorder.automatic_phases.dropped
            for reason, count in dropped.items():
                yield Observation(count, recorder.run_attributes | self._host | {names.REASON: reason})


_by_provider: weakref.WeakKeyDictionary[MeterProvider, weakref.ref[Instruments]] = weakref.WeakKeyDictionary()
