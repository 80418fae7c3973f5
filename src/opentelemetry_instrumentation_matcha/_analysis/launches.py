"""Decides which of the processes that share a run id are one job, and where each of its attempts begins.

A *launch* is what a scheduler starts at once: an owner or several on each host, and their descendants. A job has
another launch each time that it is requeued. A launch has several *attempts* if a launcher restarts its ranks.
docs/run-file.md gives the rules.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._records.model import LAUNCH_SPREAD_S
from .process import Process

_LONGEST_WAIT_S = 24 * 3600.0  # before a restart that has no number; after that, the id has more likely been reused


class Launch:
    """Processes that were started together, in order of their start."""

    def __init__(self, first: Process) -> None:
        self.first = first
        self.processes: list[Process] = []
        self._by_host: dict[str, list[Process]] = collections.defaultdict(list)
        self.ranks: set[int] = set()
        self.add(first)

    def add(self, process: Process) -> None:
        """Add the next process."""
        self.processes.append(process)
        self._by_host[process.hostname].append(process)
        if process.rank is not None:
            self.ranks.add(process.rank)

    @property
    def start(self) -> float:
        return self.first.start

    @property
    def end(self) -> float:
        return max(process.end for process in self.processes)

    @property
    def reporters(self) -> list[Process]:
        """Those that give its total. Descendants report only steps, which stand in if their owner's file is missing."""
        hosts_with_owner = {process.hostname for process in self.processes if process.is_owner}
        return [one for one in self.processes if one.is_owner or one.hostname not in hosts_with_owner]

    @property
    def number(self) -> int:
        """How often the job had been restarted when this began. Only the nodes whose ranks failed count a restart."""
        return max(on_host[0].attempt for on_host in self._by_host.values() if on_host)

    @property
    def was_cut_short(self) -> bool:
        return any(not one.finished or one.ended_by or one.exit_code for one in self.reporters)

    def takes(self, new: Process) -> bool:
        """Say whether the next process belongs to this launch."""
        on_its_host = self._by_host[new.hostname]
        if new.attempt != self.first.attempt:
            is_inside = any(one.rank is None and one.is_owner and _overlap(one, new) for one in on_its_host)
            if new.rank is None or not (is_inside or (self.ranks and new.rank not in self.ranks)):
                return False
        if any(_overlap(other, new) for other in on_its_host):
            return True
        # Its host is done with this launch, even if a slower one is not.
        if any(not other.is_peer_of(new) for other in on_its_host):
            return False
        if any(_overlap(other, new) for other in self.processes):
            return True
        takes_over = (new.rank is None or new.rank in self.ranks) and is_evident_restart(self, Launch(new))
        return not takes_over and new.start - self.processes[-1].start < LAUNCH_SPREAD_S

    def move_to(self, start: float) -> None:
        """Shift all of its times."""
        if seconds := start - self.start:
            for process in self.processes:
                process.retime(process.start + seconds, lambda time, _: time + seconds)


def _overlap(earlier: Process, later: Process) -> bool:
    return later.start < earlier.end or later.start == earlier.start


def launches_of(processes: Iterable[Process]) -> list[Launch]:
    """Sort the processes of one run id into launches, in the order in which those ran."""
    launches: list[Launch] = []
    by_owner: dict[str, Launch] = {}
    by_number: dict[int, Launch] = {}
    for process in sorted(processes, key=lambda process: (process.start, not process.is_owner)):
        launch = None if process.is_owner else by_owner.get(process.owner_span_id or "")
        candidates = filter(None, [by_number.get(process.attempt), *launches[-1:]])
        if launch := launch or next((one for one in candidates if one.takes(process)), None):
            launch.add(process)
        else:
            launches.append(launch := Launch(process))
            by_number[process.attempt] = launch
        if process.owner_span_id:
            by_owner[process.owner_span_id] = launch
    return _in_order(list(_joined_across_clocks(launches)))


def _joined_across_clocks(launches: Sequence[Launch]) -> Iterator[Launch]:
    """Join the halves of a launch whose hosts' clocks are far apart. A rerun would have had the same ranks again."""
    latest: dict[int, Launch] = {}  # by number
    for launch in launches:
        whole = latest.get(launch.number)
        has_other_ranks = whole and whole.ranks and launch.ranks and whole.ranks.isdisjoint(launch.ranks)
        if whole and has_other_ranks and abs(launch.end - launch.start - (whole.end - whole.start)) < LAUNCH_SPREAD_S:
            launch.move_to(whole.start)
            for process in launch.processes:
                whole.add(process)
        else:
            latest[launch.number] = launch
            yield launch


def _in_order(launches: list[Launch]) -> list[Launch]:
    """Go by their numbers where those are surely of one job, since a clock may have been set back between them."""
    by_number = sorted(launches, key=lambda launch: launch.number)
    is_one_job = all(
        one.number < later.number
        and (
            later.end > one.start
            or one.first.run_id.startswith("slurm-")
            or (one.first.file == later.first.file and one.first.line < later.first.line)
        )
        for one, later in itertools.pairwise(by_number)
    )
    return by_number if is_one_job else launches


# Restarts


def is_numbered_restart(earlier: Launch, later: Launch) -> bool:
    """Say whether a launch's number shows that it carries on from another."""
    if later.number > earlier.number:
        return True
    # The number is a sum, in which torchrun's part starts again from 0 when Slurm requeues the job.
    is_same_command = later.first.command == earlier.first.command
    return later.number > 0 and is_same_command and (later.number < earlier.number or earlier.was_cut_short)


def is_evident_restart(earlier: Launch, later: Launch) -> bool:
    """Say whether a launch carries on from another, though nothing counts restarts, as for a Kubernetes pod."""
    one, other = earlier.first, later.first
    if one.is_usematcha or other.is_usematcha or one.labels != other.labels:
        return False
    if not -LAUNCH_SPREAD_S < later.start - earlier.end < _LONGEST_WAIT_S:
        return False
    if _resumes(earlier, later):
        return True
    if one.command != other.command or one.output != other.output:
        return False
    in_pods = one.is_in_kubernetes and other.is_in_kubernetes
    return any(owner.was_terminated for owner in earlier.reporters) or (in_pods and earlier.was_cut_short)


def _resumes(earlier: Launch, later: Launch) -> bool:
    """Say whether the later one's steps are numbered on from a checkpoint that the earlier one may have saved."""
    logs = [max((one.steps for one in launch.processes), key=lambda log: log.total) for launch in (earlier, later)]
    if not all(log.counts and not log.is_numbered_by_us for log in logs):
        return False
    first, last, resumed_at = logs[0].numbers[0], logs[0].numbers[-1], logs[1].first_number
    if earlier.was_cut_short:  # its last steps may not have been written, and its last checkpoint may be old
        return first + logs[0].counts[0] < resumed_at <= 2 * last - first + 1
    return (first + last) / 2 < resumed_at <= last + logs[1].counts[0]


# Attempts


class Attempt(NamedTuple):
    """A stretch of a launch, from its start or a restart of its ranks until the next. Times are steady."""

    launch: Launch
    processes: list[Process]  # those whose steps, or else whose lives, began in it
    start: float
    end: float
    is_last_of_launch: bool


def attempts_of(launches: Sequence[Launch]) -> list[Attempt]:
    """Lay a job's launches end to end, so that no figure can take in the wait between them, and list its attempts."""
    for earlier, later in itertools.pairwise(launches):
        later.move_to(earlier.end)
    attempts = []
    for launch in launches:
        restarts = _restarts(launch)
        members: list[list[Process]] = [[] for _ in range(len(restarts) + 1)]
        for process in launch.processes:
            began = process.steps.ends[0] if process.steps.ends else process.start
            members[bisect.bisect(restarts, began)].append(process)
        for own, (start, end) in zip(members, itertools.pairwise([launch.start, *restarts, launch.end]), strict=True):
            attempts.append(Attempt(launch, own, start, end, is_last_of_launch=own is members[-1]))
    return attempts


def _restarts(launch: Launch) -> list[float]:
    """Return when its ranks were restarted. Each node's launcher counts for itself, and may not count at all."""
    first_steps = sorted(process.steps.ends[0] for process in launch.processes if process.steps.ends)
    numbers: dict[str, int] = {}  # the latest on each host
    restarts: list[float] = []
    restarted: set[str] = set()  # the hosts that have counted the latest restart
    for process in launch.processes:
        if process.attempt > numbers.setdefault(host := process.hostname, process.attempt):
            numbers[host] = process.attempt
            since = restarts[-1] if restarts else -math.inf
            has_stepped = bisect.bisect(first_steps, since) < bisect.bisect(first_steps, process.start)
            if not restarts or host in restarted or has_stepped:
                restarts.append(process.start)
                restarted.clear()
            restarted.add(host)
    return restarts
