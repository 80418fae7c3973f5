"""Which processes make up one run. A run id does not settle it, since ids are reused."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping

from .process import Process

LAUNCH_SPREAD_S = 60.0  # between the starts of one launch's processes, by clocks that need not agree


def group_into_runs(positions: Mapping[Process, int]) -> list[list[Process]]:
    """In the order of the paths that the processes came from, and within one path in order of their start."""
    lanes = _lanes(positions)
    namesakes: dict[tuple[str, int, int], list[Process]] = collections.defaultdict(list)
    sightings: dict[Hashable, list[int]] = collections.defaultdict(list)
    for process in sorted(positions, key=positions.__getitem__):
        # A process that another path has already given is part of a copy of its run.
        seen_in = sightings[process.run_id, process.id or (process.hostname, process.start, *process.gpus.values())]
        if positions[process] not in seen_in:
            seen_in.append(positions[process])
        namesakes[process.run_id, len(seen_in), lanes.get(process.owner_span_id, 0)].append(process)
    runs = [run for processes in namesakes.values() for run in _split_reuses(processes)]
    return sorted(runs, key=lambda run: (min(positions[process] for process in run), run[0].start))


def _lanes(positions: Mapping[Process, int]) -> dict[str | None, int]:
    """Tells apart, by their run spans, jobs that ran side by side under one id, as in a Slurm script.

    A host's part of a run has one owner without a rank, so two that are in different paths own different runs.
    """
    paths: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
    lanes: dict[str | None, int] = {}
    for process, position in positions.items():
        if process.is_owner and process.rank is None and process.owner_span_id and process.owner_span_id not in lanes:
            seen = paths[process.run_id, process.hostname, process.attempt]
            lanes[process.owner_span_id] = seen.setdefault(position, len(seen))
    return lanes


def _split_reuses(processes: Iterable[Process]) -> list[list[Process]]:
    runs: list[_Run] = []
    by_owner: dict[str, _Run] = {}
    for process in sorted(processes, key=lambda process: (process.start, not process.is_owner)):
        run = None if process.is_owner else by_owner.get(process.owner_span_id or "")
        if run is None:
            if not runs or not runs[-1].takes(process):
                runs.append(_Run())
            run = runs[-1]
        run.add(process)
        if process.owner_span_id:
            by_owner[process.owner_span_id] = run
    return [run.processes for run in runs]


class _Run:
    def __init__(self) -> None:
        self.processes: list[Process] = []
        self._by_host: dict[str, list[Process]] = collections.defaultdict(list)
        self._attempt = 0

    def add(self, process: Process) -> None:
        self.processes.append(process)
        self._by_host[process.hostname].append(process)
        self._attempt = max(self._attempt, process.attempt)

    def takes(self, new: Process) -> bool:
        """`new` starts no earlier than any process so far."""
        neighbours = self._by_host[new.hostname]
        if new.attempt > self._attempt or any(_overlap(other, new) for other in neighbours):
            return True
        # Its host is done with this run, even if a slower one is not.
        if any(other.attempt >= new.attempt and not in_other_seats(other, new) for other in neighbours):
            return False
        return any(_overlap(other, new) or new.start - other.start < LAUNCH_SPREAD_S for other in self.processes)


def in_other_seats(one: Process, other: Process) -> bool:
    """Whether they are on different hosts or have different ranks, and so could belong to one launch."""
    return one.hostname != other.hostname or (None not in (one.rank, other.rank) and one.rank != other.rank)


def _overlap(earlier: Process, later: Process) -> bool:
    return later.start < earlier.end or later.start == earlier.start
