"""Collects the steps that a job's instrumented processes count themselves, and takes each once across ranks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence

from .._job.notices import Notices
from .._job.process import JobProcess
from .._log import Contained
from .._outputs.step_progress import Progress, Step, in_turn
from .._records.model import LAUNCH_SPREAD_S

_MOST_LAG_S = 10.0  # a rank whose latest step is older than the leader's by this, and a step, has stopped
_MOST_PROCESSES = 1024  # keeps memory flat under a sweep; a host never has so many ranks at once


class OwnSteps:
    """The progress of the job's processes, from their notices. Any thread may ask.

    Args:
        on_progress: Given the whole job's progress, as if it were one process, whenever there is news.
    """

    def __init__(self, process: JobProcess, on_progress: Callable[[Progress], object] | None = None) -> None:
        self._notices = Notices(process, "steps")
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._exist = False
        self._processes: dict[str, Progress] = {}
        self._forgotten = Progress()  # the sum of those that had to make room

    def listen(self) -> None:
        """Take notices as they come, since their queue is too short for all ranks."""

        def take_all() -> None:
            while self._notices.wait():
                self.catch_up()

        with contextlib.suppress(RuntimeError):  # with no thread to be had, they are taken when someone asks
            threading.Thread(target=take_all, name="matcha-steps", daemon=True).start()

    def exist(self) -> bool:
        """Whether a process of the job has taken a step."""
        self.catch_up()
        return self._exist

    def catch_up(self) -> None:
        """Takes the notices that are waiting."""
        with self._lock, Contained("taking the job's steps"):
            notices = self._notices.take()
            self._exist |= bool(notices)
            if notices and self._on_progress:
                for notice in notices:
                    with contextlib.suppress(TypeError, ValueError):  # the job may have another release installed
                        self._keep(Progress.parse(notice))
                stretches = _stretches(self._processes.values())
                self._on_progress(in_turn([self._forgotten, *map(_side_by_side, stretches)]))

    def _keep(self, progress: Progress) -> None:
        self._processes[progress.process] = progress
        if len(self._processes) > _MOST_PROCESSES:
            oldest = _stretches(self._processes.values())[0]
            self._forgotten = in_turn([self._forgotten, _side_by_side(oldest)])
            for rank in oldest:
                del self._processes[rank.process]


def _stretches(processes: Iterable[Progress]) -> list[list[Progress]]:
    """Groups the processes that stepped side by side, by the rule of `matcha report`, so that the two totals agree."""
    stretches: list[list[Progress]] = []
    for process in sorted(processes, key=lambda one: one.start):
        if stretches and _steps_beside(process, stretches[-1]):
            stretches[-1].append(process)
        else:
            stretches.append([process])
    return stretches


def _steps_beside(new: Progress, others: Sequence[Progress]) -> bool:
    if new.attempt != others[0].attempt:
        return False
    is_peer = new.rank is not None and all(other.rank not in (None, new.rank) for other in others)
    return any(new.start < other.end for other in others) or (is_peer and new.start - others[0].start < LAUNCH_SPREAD_S)


def _side_by_side(ranks: Sequence[Progress]) -> Progress:
    """Merges ranks that took the same steps. A GPU that several of them measured counts once."""
    energy_j: dict[str, float] = {}
    values: dict[str, float] = {}
    for rank in sorted(ranks, key=lambda one: one.rank or 0, reverse=True):  # so that the lowest rank's values stand
        energy_j |= {uuid: max(joules, energy_j.get(uuid, 0.0)) for uuid, joules in rank.energy_j.items()}
        values |= rank.values
    return Progress(steps=max(rank.steps for rank in ranks), energy_j=energy_j, latest=_latest(ranks), values=values)


def _latest(ranks: Sequence[Progress]) -> Step | None:
    """Joins each working rank's latest step. There is none until all have one, as it would lack their GPUs."""
    lead = max(ranks, key=lambda rank: (rank.steps, rank.end))
    if not lead.latest:
        return None
    gpus = lead.latest.gpus
    for rank in ranks:
        if lead.end - rank.end < _MOST_LAG_S + lead.latest.duration_s:
            if not rank.latest:
                return None
            gpus = {**rank.latest.gpus, **gpus}
    return lead.latest._replace(gpus=gpus)
