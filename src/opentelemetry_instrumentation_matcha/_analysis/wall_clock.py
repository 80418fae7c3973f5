"""Takes the jumps of a host's wall clock out of its processes' times.

A record's time is the wall clock's, which can be set at any moment, while its durations are monotonic. A running total
has both, so those show when the clock jumped and how far. A time from which the jumps are taken out is *steady*.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Sequence

from .._records.model import LAUNCH_SPREAD_S
from .process import Jump, Process

_LAG_S = 10.0  # some records are stamped only as they are written, a few seconds after their moment
_SHORTEST_JUMP_BETWEEN_STEPS_S = 60.0  # usematcha's steps follow each other at once, and a minute is beyond any delay


def remove_jumps(processes: Iterable[Process]) -> None:
    """Make the times of each host's processes steady, so that they keep to the clock as it stood at first."""
    hosts: dict[tuple[str, str], list[Process]] = collections.defaultdict(list)
    for process in processes:
        if process.is_usematcha and (jumps := _jumps_between_steps(process)):
            process.jumps = jumps
        hosts[process.run_id, process.hostname].append(process)
    for on_host in hosts.values():
        if any(process.jumps for process in on_host):
            _remove_on_host(on_host)


def _remove_on_host(processes: Sequence[Process]) -> None:
    descendants: dict[str | None, list[Process]] = collections.defaultdict(list)
    for process in sorted(processes, key=lambda one: (one.attempt, one.start)):
        if not process.is_owner:
            descendants[process.owner_span_id].append(process)
    witnesses: list[Process] = []  # the owners so far that saw a jump
    owners = (process for process in processes if process.is_owner)
    for owner in sorted(owners, key=lambda one: (one.attempt, not one.jumps, one.start)):
        earlier = next((one for one in reversed(witnesses) if _follows(owner, one)), None)
        inherited_s = earlier.stamped_start - earlier.start + earlier.jumps[-1].offset_s if earlier else 0.0
        clock = _Clock(owner.start - inherited_s, inherited_s, owner.jumps)
        owner.retime(owner.start - inherited_s, clock.steady)
        restarted_at = owner.start
        for _, attempt in itertools.groupby(descendants.pop(owner.owner_span_id, ()), lambda one: one.attempt):
            for process in (ranks := list(attempt)):
                process.retime(clock.steady(process.start, restarted_at), clock.steady)
            restarted_at = max(process.end for process in ranks)
        if owner.jumps:
            witnesses.append(owner)


def _follows(owner: Process, witness: Process) -> bool:
    """Say whether an owner began after a witness of a jump had ended, though a clock set back may show it before."""
    wait_s = owner.stamped_start - (witness.stamped_start + witness.running_for_s + witness.jumps[-1].offset_s)
    if wait_s < -_LAG_S:
        return False
    if owner.attempt != witness.attempt:
        return True
    ahead_s = witness.stamped_start - owner.stamped_start
    return abs(ahead_s) > LAUNCH_SPREAD_S and not 0 <= ahead_s - owner.running_for_s < wait_s


def _jumps_between_steps(process: Process) -> list[Jump]:
    """Find the jumps in a file of usematcha's, which has no running totals."""
    jumps, offset_s, log = [], 0.0, process.steps
    for before, end, seconds in zip(log.ends, log.ends[1:], log.seconds[1:], strict=False):
        if abs(gap_s := end - seconds - before) > _SHORTEST_JUMP_BETWEEN_STEPS_S:
            elapsed_s = before - offset_s - process.start
            jumps.append(Jump(elapsed_s, elapsed_s + seconds, offset_s := offset_s + gap_s))
    return jumps


class _Clock:
    """The settings that a wall clock had in an owner's life, each with the steady times at which it may have held."""

    def __init__(self, start: float, first_offset_s: float, jumps: Sequence[Jump]) -> None:
        self._settings = list(
            zip(
                [first_offset_s, *(first_offset_s + jump.offset_s for jump in jumps)],
                [start - _LAG_S, *(start + jump.after_s - _LAG_S for jump in jumps)],
                [*(start + jump.before_s + _LAG_S for jump in jumps), math.inf],
                strict=True,
            )
        )

    def steady(self, stamp: float, expected: float) -> float:
        """Return a stamp's steady time. A clock that is set back shows some times twice, so `expected` decides."""
        readings = ((stamp - offset_s, since, until) for offset_s, since, until in self._settings)
        return min(
            (max(0.0, since - time, time - until), time < expected - _LAG_S, abs(time - expected), time)
            for time, since, until in readings
        )[-1]
