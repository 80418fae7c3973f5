"""What one process wrote of the inside of its steps: their phases, and the kernels of those that were profiled."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from .._records import fields
from .._records.fields import Fields


class PhaseLog:
    """The latest running totals, which hold every step. The phases' spans may not."""

    def __init__(self) -> None:
        self.energy_j: dict[str, float] = {}
        self.relative_errors: dict[str, float] = {}
        self.until = -math.inf  # the end of the last step that they hold

    def add_totals(self, record: Fields) -> None:
        self.until, self.energy_j, self.relative_errors = fields.moment(record, "end_ns"), {}, {}
        for phase in fields.objects(record, "phases"):
            if joules := fields.amount(phase, "energy_j"):
                self.energy_j[name := fields.text(phase, "name") or "unnamed"] = joules
                if (error_j := fields.amount(phase, "energy_error_j")) is not None:
                    self.relative_errors[name] = error_j / joules


@dataclass
class KernelSums:
    """A sum to which no record gave a figure is None."""

    count: float | None = None
    total_us: float | None = None
    apportioned_energy_j: float | None = None

    def add(self, count: float | None, total_us: float | None, joules: float | None) -> None:
        self.count = known_sum((self.count, count))
        self.total_us = known_sum((self.total_us, total_us))
        self.apportioned_energy_j = known_sum((self.apportioned_energy_j, joules))


@dataclass(frozen=True)
class Capture:
    """One `kernels` record: a profiled step, or several that share a span."""

    steps: int
    has_kernels: bool
    is_cut: bool  # short, so that its kernels are unknown
    is_incomplete: bool
    duration_s: float | None
    busy_us: float | None
    idle_energy_j: float | None
    copy_energy_j: float | None
    trace: str | None


class KernelLog:
    def __init__(self) -> None:
        self.captures: list[Capture] = []
        self.by_name: dict[str, KernelSums] = collections.defaultdict(KernelSums)

    def add(self, record: Fields) -> None:
        kernels = fields.objects(record, "kernels")
        capture = Capture(
            steps=fields.count(record, "step_gap") or 1,
            has_kernels=bool(kernels),
            is_cut=bool(fields.text(record, "cut_by")),
            is_incomplete=fields.flag(record, "incomplete"),
            duration_s=fields.amount(record, "duration_s"),
            busy_us=fields.amount(record, "busy_us"),
            idle_energy_j=fields.amount(record, "idle_energy_j"),
            copy_energy_j=fields.amount(record, "copy_energy_j"),
            trace=fields.text(record, "trace"),
        )
        self.captures.append(capture)
        for kernel in kernels:
            self.by_name[fields.text(kernel, "name") or "unnamed"].add(
                fields.count(kernel, "count"),
                fields.amount(kernel, "total_us"),
                fields.amount(kernel, "apportioned_energy_j"),
            )


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
