"""Finds the records that a run once had and that are not among those read, as when some of its files are deleted."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .launches import Attempt, Launch
from .process import Process

_LATEST_FIRST_TOTAL_S = 10.0  # running totals begin within 4 s of a process's start
_RANK_SPREAD_S = 6.0  # between the last steps that the ranks of a killed job have written
_OVERLAPPING_STEPS = 100  # threads can end their step spans out of order


class Missing(NamedTuple):
    """Some records that are missing."""

    kind: Literal["start", "middle", "end", "ranks", "owner", "attempts"]
    numbers: Sequence[range] = ()  # of the parts, ranks or attempts, where they are known
    process: Process | None = None  # that wrote them, or whose owner did
    lowers_total: bool = False


def missing_from(attempts: Sequence[Attempt]) -> list[Missing]:
    """List what is missing from the attempts of one run."""
    launches = list(dict.fromkeys(attempt.launch for attempt in attempts))
    found = list(_attempts(launches))
    for launch in launches:
        owners = {process.owner_span_id: process for process in launch.processes if process.is_owner}
        furthest = {one.attempt: one for one in sorted(launch.processes, key=lambda one: one.steps.end)}
        for process in launch.processes:
            found += _of_process(process, owners.get(process.owner_span_id), furthest[process.attempt])
        orphans = {process.hostname: process for process in launch.reporters if not process.is_owner}
        found += (Missing("owner", (), process, lowers_total=True) for process in orphans.values())
    return [*found, *_ranks(attempts)]


def _attempts(launches: Sequence[Launch]) -> Iterator[Missing]:
    spans = [(launch.number, max(process.attempt for process in launch.processes)) for launch in launches]
    gaps = [range(last + 1, first) for (_, last), (first, _) in itertools.pairwise([(0, -1), *spans])]
    if gaps := list(filter(None, gaps)):
        yield Missing("attempts", gaps, lowers_total=True)


def _of_process(process: Process, owner: Process | None, furthest: Process) -> Iterator[Missing]:
    """`furthest` is the process of its attempt whose steps end last."""
    first, *later = _gaps(process.parts, first=1)
    later = list(filter(None, later))
    lacks_start = first or _begins_late(process, owner)
    if lacks_start:
        yield Missing("start", [first] if first else [], process)
    if later or (not lacks_start and process.steps.total < _steps_taken(process)):
        yield Missing("middle", later, process)
    # A part is gzipped only when it is full or its process exits. A descendant's last record does not say which.
    if process.last_part_is_closed and not process.finished:
        is_behind = furthest.parts[-1] > process.parts[-1] and furthest.steps.end > process.steps.end + _RANK_SPREAD_S
        if process.is_owner or process.last_part_is_full or is_behind:
            yield Missing("end", (), process, lowers_total=process.is_owner)


def _begins_late(process: Process, owner: Process | None) -> bool:
    """Say whether its file was emptied or deleted while it ran, after which it writes its first record again."""
    log = process.steps
    if (
        not log.counts
        or log.start < log.measured_from
        or not min([log.first_number, *log.numbers[1:_OVERLAPPING_STEPS]]) > 1
    ):
        return False
    if log.is_numbered_by_us and not process.is_owner:  # an owner may be a session, which begins at any step
        return True
    if not owner or owner.file != process.file:
        return False
    return len(owner.running_s) > 1 and owner.running_s[0] > _LATEST_FIRST_TOTAL_S


def _steps_taken(process: Process) -> float:
    is_counted = process.steps.is_numbered_by_us and not process.is_owner
    return process.stated_steps or (process.steps.numbers[-1] if is_counted else 0)


def _ranks(attempts: Sequence[Attempt]) -> Iterator[Missing]:
    for attempt in attempts:
        ranked = {process: process.rank for process in attempt.processes if process.rank is not None}
        size = min((process.world_size or 0 for process in ranked), default=0)
        if not (gaps := list(filter(None, _gaps(sorted({*ranked.values(), size}), first=0)))):
            continue
        # A rank that is no owner writes nothing until it has steps, so one that was killed early may have no records.
        has_ended = attempt.is_last_of_launch and not attempt.launch.was_cut_short
        if has_ended or any(one.is_owner or one.steps.end - one.steps.start > _RANK_SPREAD_S for one in ranked):
            yield Missing("ranks", gaps, lowers_total=_spare_gpus(attempt.launch, ranked) < sum(map(len, gaps)))


def _spare_gpus(launch: Launch, ranks: Iterable[Process]) -> int:
    """Count the GPUs that launchers measured and the ranks in hand did not use, which may be the missing ranks'."""
    measured = {gpu.key for owner in launch.reporters for gpu in owner.gpus.values()}
    return len(measured - {gpu.key for rank in ranks for gpu in rank.gpus.values()})


def _gaps(numbers: Sequence[int], first: int) -> list[range]:
    """Return what is skipped before each of some rising numbers."""
    return [range(before + 1, number) for before, number in itertools.pairwise([first - 1, *numbers])]
