"""Joins a window's kernels to its steps, and sums them up by name."""

from __future__ import annotations

from collections.abc import Sequence

from ..._kernels.traces import Activity, Kind, Totals, Trace
from ..._kernels.traces.apportion import SHORTEST_WINDOW_S, Apportioned
from ..._kernels.traces.busy import busy_ns
from ..._kernels.traces.totals import totals_by
from ..._outputs.records import Fields, known
from .recording import ROUNDING_S, Profiled, StepEnd

MOST_NAMES = 100
OTHERS = "(other kernels)"
_MOST_NAME_LENGTH = 2000


class TraceClock:
    """From the meter's time to the trace's. Kineto's own link to Unix time is off by dozens of launches."""

    def __init__(self, trace: Trace, ends: Sequence[StepEnd]) -> None:
        scopes = {scope.name: scope for thread in trace.scopes.values() for scope in thread}
        self._marks = {end: scopes[end.mark] for end in ends}
        end, mark = min(self._marks.items(), key=lambda item: item[1].end_ns - item[1].start_ns)
        self._offset_ns = (mark.start_ns + mark.end_ns) // 2 - round(end.marked_at * 1e9)

    def nanoseconds(self, time: float) -> int:
        return round(time * 1e9) + self._offset_ns

    def boundary_ns(self, time: float) -> int:
        """Exact for a step's end, since its thread launches nothing between that and its mark."""
        marks = (mark.start_ns for end, mark in self._marks.items() if abs(end.time - time) < ROUNDING_S)
        return next(marks, self.nanoseconds(time))


def aggregates(trace: Trace, clock: TraceClock, steps: Sequence[Profiled]) -> list[Fields]:
    """For each step, the fields of its record that tell of kernels."""
    if not trace.activities:
        return [{"kernels": []} for _ in steps]
    gpus = len({activity.device for activity in trace.activities})
    is_long_enough = sum(step.seconds for step in steps) >= SHORTEST_WINDOW_S
    records, unassigned = [], set(trace.kernels)
    for step in steps:
        start_ns, end_ns = clock.boundary_ns(step.start), clock.boundary_ns(step.end)
        own = [a for a in trace.activities if a.call and start_ns <= a.call.time_ns < end_ns]
        unassigned.difference_update(own)
        energy = None
        # A step that is measured on other GPUs too, as a callback's can be, has energy that is not of these kernels.
        if is_long_enough and step.energy_j and len(step.period.measurement.gpus) == gpus:
            energy = Apportioned(step.energy_j, round(step.seconds * 1e9), gpus, own)
        records.append(_aggregate(own, energy, trace.base_ns))
    if records and unassigned:
        records[0]["unassigned_us"] = Totals(list(unassigned)).total_us
    return records


def _aggregate(activities: Sequence[Activity], energy: Apportioned | None, base_ns: int) -> Fields:
    copies = [activity for activity in activities if activity.kind is Kind.COPY]
    kernels = [activity for activity in activities if activity.kind is not Kind.COPY]
    groups = list(totals_by(lambda kernel: kernel.name[:_MOST_NAME_LENGTH], kernels).items())
    if len(groups) > MOST_NAMES:
        rest = [kernel for _, totals in groups[MOST_NAMES - 1 :] for kernel in totals.activities]
        groups[MOST_NAMES - 1 :] = [(OTHERS, Totals(rest))]
    rows = [
        {
            "name": name,
            "count": totals.count,
            "total_us": totals.total_us,
            "apportioned_energy_j": energy and round(energy.joules(totals.activities), 9),
            "start_ns": base_ns + min(kernel.start_ns for kernel in totals.activities),
            "end_ns": base_ns + max(kernel.end_ns for kernel in totals.activities),
        }
        for name, totals in groups
    ]
    return {
        "busy_us": busy_ns(activities) / 1000,
        "copy_us": Totals(copies).total_us,
        "idle_energy_j": energy and round(energy.idle_j, 9),
        "copy_energy_j": energy and round(energy.joules(copies), 9),
        "kernels": [known(row) for row in rows],
    }
