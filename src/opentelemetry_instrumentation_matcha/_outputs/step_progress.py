"""Tells `matcha run` or `wrap` how far a process of its job has got, so that it can serve the job's steps as series."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._job.notices import send_notice
from .._job.process import JobProcess, random_id
from .._meter.meter import Meter
from .._meter.window import Measurement
from .pipeline import MeasuredRun, MeasuredSpan, Output, Pipeline, RunAttributes, Steps

_LAST_NOTICE_WAIT_S = 0.2  # all ranks end at once, and the last notice has no later one to make up for it


class GpuStep(NamedTuple):
    """One GPU's part of a step."""

    gpu_index: int
    energy_j: float
    avg_power_w: float
    peak_power_w: float


class Step(NamedTuple):
    """A measured step, or the mean of several that share a span."""

    number: int
    duration_s: float
    gpus: Mapping[str, GpuStep]  # by UUID

    @classmethod
    def of(cls, steps: Steps, used: Measurement) -> Step:
        """Describe one of the steps that a measurement covers."""
        gpus = {
            gpu.identity.uuid: GpuStep(
                gpu.identity.index, gpu.energy_j / steps.count, gpu.avg_power_w, gpu.peak_power_w
            )
            for gpu in used.gpus
        }
        return cls(steps.last, used.duration_s / steps.count, gpus)


class Progress(NamedTuple):
    """The steps of one process so far. Each notice holds it all, so the next makes up for one that is lost."""

    process: str = ""  # a random id, since a long job may use a process id twice
    rank: int | None = None
    attempt: int | None = None
    steps: int = 0  # with warm-ups, as in a run file
    start: float = math.inf  # on the meter's clock, which all of a host's processes share
    end: float = -math.inf
    energy_j: Mapping[str, float] = {}  # of the steps but for warm-ups, by GPU's UUID
    latest: Step | None = None
    values: Mapping[str, float] = {}

    def plus(self, steps: Steps, used: Measurement) -> Progress:
        """Add settled steps."""
        more = self._replace(steps=self.steps + steps.count, start=min(self.start, used.start), end=used.end)
        if steps.is_warmup or not steps.count:
            return more
        energy_j = _add(self.energy_j, {gpu.identity.uuid: gpu.energy_j for gpu in used.gpus})
        return more._replace(energy_j=energy_j, latest=Step.of(steps, used))

    @classmethod
    def parse(cls, notice: str) -> Progress:
        """Read a notice.

        Raises:
            TypeError, ValueError: If it comes from a release that words it differently.
        """
        progress = cls(*json.loads(notice))
        if not progress.latest:
            return progress
        step = Step(*progress.latest)
        gpus = {uuid: GpuStep(*gpu) for uuid, gpu in step.gpus.items()}
        return progress._replace(latest=step._replace(gpus=gpus))


def in_turn(parts: Iterable[Progress]) -> Progress:
    """Add up parts of a job that stepped one after another."""
    whole = Progress()
    for part in parts:
        whole = Progress(
            steps=whole.steps + part.steps,
            energy_j=_add(whole.energy_j, part.energy_j),
            latest=part.latest or whole.latest,
            values={**whole.values, **part.values},
        )
    return whole


def _add(some_j: Mapping[str, float], more_j: Mapping[str, float]) -> dict[str, float]:
    return {**some_j, **{uuid: some_j.get(uuid, 0.0) + joules for uuid, joules in more_j.items()}}


class ProgressOutput(Output):
    """Keeps a descendant's progress, for `send` to give to the run's owner."""

    def __init__(self, process: JobProcess, meter: Meter, pipeline: Pipeline, attributes: RunAttributes) -> None:
        self._process = process
        self._meter = meter
        self._pipeline = pipeline
        self._progress = Progress(random_id(), attempt=attributes.attempt)
        self._sent: Progress | None = None

    def add_span(self, span: MeasuredSpan) -> None:
        if span.steps:
            self._progress = self._progress.plus(span.steps, span.measurement)

    def finish(self, run: MeasuredRun | None) -> None:
        if self._progress.steps:
            self.send(_LAST_NOTICE_WAIT_S)

    def send(self, wait_s: float = 0.0) -> None:
        """Tell the owner, unless it knows already. Even with no step settled, that says that the job counts its own."""
        if self._progress.start == math.inf:
            now = self._meter.clock.now()
            self._progress = self._progress._replace(start=now, end=now)
        progress = self._progress._replace(rank=self._meter.devices.rank, values=self._pipeline.latest_values.copy())
        if progress != self._sent and send_notice(self._process, "steps", json.dumps(progress), wait_s):
            self._sent = progress
