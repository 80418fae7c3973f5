"""Gives the run's owner the work of its whole job on this host, since a launcher takes no steps itself.

Each descendant that has stepped sends its totals when it ends. If a rank's are missing, the job's are unknown.
"""

from __future__ import annotations

import contextlib
import math
import os

import msgspec

from .._job.launchers import placement
from .._job.notices import Notices, send_notice
from .._job.process import JobProcess, Role
from .._meter.meter import Meter
from .pipeline import RunAttributes, StepTotals
from .work import NO_WORK, WorkTotals

_NOTICE_WAIT_S = 0.7  # for the owner's next pass, if more ranks end at once than its queue holds


class _Part(msgspec.Struct):
    """The work of one process."""

    work: WorkTotals
    attempt: int | None
    rank: int | None
    ranks: int  # on this host
    began: float  # on the meter's clock, which all of a host's processes share
    ended: float


class JobWork:
    """Adds up the work of a run's processes."""

    def __init__(self, process: JobProcess, meter: Meter, attributes: RunAttributes) -> None:
        self._process = process
        self._meter = meter
        self._attributes = attributes
        self._notices: Notices | None = None
        self._whole = NO_WORK
        self._ranks: dict[int, _Part] = {}  # of a launch that has yet to end
        self._is_unknown = False
        self._last_ended = -math.inf
        if process.role is not Role.DESCENDANT:
            meter.on_start.append(self._listen)

    def finish(self, own: StepTotals) -> WorkTotals:
        """Take the process's own steps, and return the work that its run is to report."""
        if self._process.role is Role.DESCENDANT and own.steps:
            send_notice(self._process, "work", msgspec.json.encode(self._part(own)).decode(), _NOTICE_WAIT_S)
        if not self._notices:
            return own.work
        self._take_notices()
        self._notices.close()
        if own.steps:
            self._add(msgspec.structs.replace(self._part(own), began=math.inf))  # it has outlived the others
        return NO_WORK if self._is_unknown or self._ranks else self._whole

    def abandon(self) -> None:
        """Stop listening in a forked child."""
        if self._notices:
            self._notices.close()

    def _listen(self) -> None:
        self._notices = Notices(self._process, "work")
        self._meter.on_pass.append(self._take_notices)

    def _part(self, own: StepTotals) -> _Part:
        """A sibling has a run of its own. An owner that is a rank has started the others, as Lightning's first does."""
        devices, place = self._meter.devices, placement(os.environ)
        ranks = (place and place.local_size) or devices.torch.world_size or (place and place.size) or 1
        is_alone = self._process.role is Role.SIBLING or self._process.is_launcher or devices.rank is None
        attempt, now = self._attributes.attempt, self._meter.clock.now()
        return _Part(own.work, attempt, devices.rank, 1 if is_alone else ranks, devices.began, now)

    def _take_notices(self, now: float = 0.0, flushing: bool = False) -> None:
        for notice in self._notices.take() if self._notices else ():
            with contextlib.suppress(msgspec.DecodeError):  # the job may have another release installed
                self._add(msgspec.json.decode(notice, type=_Part))

    def _add(self, part: _Part) -> None:
        if part.rank is None or part.ranks == 1:
            self._add_launch([part])
            return
        ranks = self._ranks
        self._is_unknown |= part.rank in ranks or any(other.attempt != part.attempt for other in ranks.values())
        ranks[part.rank] = part
        if len(ranks) == part.ranks:
            self._add_launch(list(ranks.values()))
            ranks.clear()

    def _add_launch(self, ranks: list[_Part]) -> None:
        """Launches that overlap, as in a sweep, may each have the same GPU's energy."""
        self._is_unknown |= min(rank.began for rank in ranks) < self._last_ended
        self._last_ended = max(rank.ended for rank in ranks)
        self._whole = self._whole.followed_by(WorkTotals.of_ranks([rank.work for rank in ranks]))
