"""Decides which GPUs are the job's, which of them this process computes on, and which it reports.

It keeps deciding, on a task of its own, because scripts choose their GPUs well after they start.
"""

from __future__ import annotations

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .._devices import Backend, find_by_uuid
from .._job import launchers as job
from .._job import processes
from .._job.claims import Claims
from .._job.framework import TorchView
from .._job.inventory import Found, Inventory
from .._job.lineage import Lineage, Role
from .._log import warn_once
from .._runtime.settings import REPLAYED_VARIABLE, Settings
from .clock import Clock, Task
from .progress import Progress
from .sensor import Sensor

_FIRST_REFUSAL_S = 3.0  # how long a GPU is left for the process that ought to report it
_START_UP_S = 10.0
_POLLING_CPU_SHARE = 0.015


@dataclass(frozen=True, eq=False)
class Scope:
    """The GPUs of a session: those that it names, else all of the job's or just the process's own."""

    gpus: tuple[int | str, ...] | None = None
    whole_job: bool = False
    read_interval_s: float = math.inf


@dataclass(frozen=True)
class Selection:
    sampled: tuple[Sensor, ...] = ()
    own: tuple[Sensor, ...] = ()  # whose energy goes on this process's spans
    host: tuple[Sensor, ...] = ()  # CPU packages and DRAM, whose energy goes beside it
    reported: tuple[tuple[Sensor, float], ...] = ()  # whose run totals it exports, each from a time
    shared: Mapping[Sensor, bool | None] = field(default_factory=dict)
    unanswered: bool = False  # one of the job's GPUs has not yet said who it is
    provisional: bool = False  # the script may still narrow the job's GPUs
    scopes: Mapping[Scope, tuple[Sensor, ...]] = field(default_factory=dict)

    def of(self, scope: Scope | None) -> tuple[Sensor, ...]:
        return self.own if scope is None else self.scopes.get(scope, ())

    @property
    def accelerators(self) -> list[Sensor]:
        return [sensor for sensor in self.sampled if sensor.identity.is_accelerator]

    @property
    def measured(self) -> set[Sensor]:
        """Those that some window may want."""
        return {*self.own, *self.host, *(sensor for sensors in self.scopes.values() for sensor in sensors)}

    def is_shared(self, sensors: Iterable[Sensor]) -> bool | None:
        answers = {self.shared.get(sensor) for sensor in sensors}
        return True if True in answers else False if answers == {False} else None


class Roster:
    def __init__(
        self,
        settings: Settings,
        lineage: Lineage,
        backends: Callable[[], Sequence[Backend]],
        clock: Clock,
        progress: Progress,
    ) -> None:
        self._backends = backends
        self.torch = TorchView()
        self.began = clock.now()
        self.selection: Selection | None = None
        self.surveyed_at = -math.inf
        self.scopes: list[Scope] = []
        self._configured = settings.gpus
        self._read_interval_s = settings.read_interval_s
        self._lineage = lineage
        self._clock = clock
        self._progress = progress
        self._claims = Claims(f"{clock.world} {lineage.run_id}")
        self._placement = job.placement(os.environ)
        self._inventory: Inventory | None = None
        self._task: Task | None = None
        self._visibility: dict[str, str] = {}
        self._visibility_is_fixed = False
        self._seen_in_use: set[Sensor] = set()
        self._reported: dict[Sensor, float] = {}
        self._claim_due: dict[Sensor, float] = {}
        self._sharing: dict[Sensor, tuple[frozenset[int], bool | None]] = {}

    @property
    def rank(self) -> int | None:
        return self._placement.rank if self._placement and not self._lineage.is_launcher else self.torch.rank

    @property
    def backend(self) -> str | None:
        """Of the process's first accelerator."""
        return next((sensor.identity.backend for sensor in (self.selection or Selection()).accelerators), None)

    def start(self) -> None:
        self._inventory = Inventory(
            self._backends(), self._clock, self.torch, reads_counter=not _is_data_loader_worker()
        )
        self._task = self._clock.repeat("roster", self._survey)

    def hurry(self) -> None:
        if self._task:
            self._task.wake()

    def stop(self) -> None:
        if self._task and self._inventory:
            self._task.stop()
            self._inventory.stop()
        for sensor in self.selection.sampled if self.selection else ():
            sensor.sampler.stop()
        self.release_claims()

    def release_claims(self) -> None:
        self._claims.release_all()

    def _survey(self) -> float:
        assert self._inventory
        now = self._clock.now()
        if not self._visibility_is_fixed:  # CUDA reads these once, so later changes are meant for child processes
            self._visibility_is_fixed = self._progress.has_stepped or self.torch.cuda_is_initialized()
            self._visibility = self._inventory.visibility()
            self._placement = job.placement(os.environ) or self._placement
        if (found := self._inventory.look(self._visibility)) is None:
            return 0.005
        self._publish(self._select(found, now))
        self.surveyed_at = now
        return 1.0 if self._visibility_is_fixed and now - self.began > _START_UP_S else 0.25

    def _select(self, found: Found, now: float) -> Selection:
        if self._configured is None:
            jobs = list(dict.fromkeys(sensor for sensor in found.visible if sensor))
            unanswered = not all(found.visible or found.accelerators)
        else:
            jobs = self._find(self._configured, found)
            unanswered = not all(found.accelerators) and len(jobs) < len(self._configured)
        if unanswered or not jobs:
            self._explain_absence(has_gpus=any(found.accelerators), unanswered=unanswered)
        own = self._own(found.by_ordinal, jobs)
        has_cpu_already = any(sensor.identity.covers_cpu for sensor in jobs)
        host = [sensor for sensor in found.host if not (has_cpu_already and sensor.identity.kind == "cpu")]
        self._claim(jobs + host, own if self._lineage.role is Role.DESCENDANT else own + host, now)
        scopes = {
            scope: self._find(scope.gpus, found) if scope.gpus else jobs if scope.whole_job else own
            for scope in self.scopes.copy()
        }
        sampled = tuple(dict.fromkeys(itertools.chain(self._reported, own, *scopes.values(), host)))
        undecided = self._configured is None and len(jobs) > 1 and not self._lineage.only_starts_the_job
        return Selection(
            sampled,
            own=_with_energy(own),
            host=tuple(host),
            scopes={scope: _with_energy(sensors) for scope, sensors in scopes.items()},
            reported=tuple(self._reported.items()),
            shared={sensor: self._is_shared(sensor) for sensor in sampled},
            unanswered=unanswered,
            provisional=undecided and not self._visibility_is_fixed and now - self.began < _START_UP_S,
        )

    def _publish(self, selection: Selection) -> None:
        for sensor in set(self.selection.sampled if self.selection else ()) - set(selection.sampled):
            sensor.sampler.stop()
        interval_s = min([self._read_interval_s, *(scope.read_interval_s for scope in selection.scopes)])
        for sensor in selection.sampled:
            sensor.sampler.power.cpu_share = _POLLING_CPU_SHARE / len(selection.sampled)
            sensor.sampler.power.interval_s = interval_s
            sensor.sampler.start(f"{sensor.identity.kind}{sensor.identity.index}")
        self.selection = selection

    def _find(self, names: Iterable[int | str], found: Found) -> list[Sensor]:
        sensors = {sensor.identity: sensor for sensor in found.accelerators if sensor}
        by_index, gpus = {gpu.index: gpu for gpu in sensors}, list(sensors)
        matches = {name: by_index.get(name) if isinstance(name, int) else find_by_uuid(name, gpus) for name in names}
        missing = ", ".join(str(name) for name, gpu in matches.items() if gpu is None)
        if missing and gpus and all(found.accelerators):
            self._warn(
                f"the GPUS setting names {missing:.80}, which is not exactly one GPU of this host; it is left out"
            )
        return list(dict.fromkeys(sensors[gpu] for gpu in matches.values() if gpu))

    def _own(self, visible: list[Sensor | None], jobs: list[Sensor]) -> list[Sensor]:
        if self.rank is not None and visible:
            local_rank = self._placement.local_rank if self._placement else self.rank
            ordinals = [i for i in self.torch.rank_ordinals() if i < len(visible)] or [local_rank % len(visible)]
            return [sensor for sensor in jobs if sensor in [visible[i] for i in ordinals]]
        pid = os.getpid()
        self._seen_in_use.update(s for s in jobs if s.sampler.status and pid in (s.sampler.status.pids or ()))
        self._seen_in_use.update(s for i in self.torch.context_ordinals() for s in visible[i : i + 1] if s)
        return [sensor for sensor in jobs if sensor in self._seen_in_use] or jobs

    def _claim(self, jobs: list[Sensor], own: list[Sensor], now: float) -> None:
        """Report the GPUs that are this process's to report and, a little later, those that nobody else has taken."""
        role, alone = self._lineage.role, self._placement and self._placement.has_own_gpus
        mine = [] if role is Role.DESCENDANT else own if role is Role.SIBLING and not alone else jobs
        spare = own if role is Role.DESCENDANT else jobs
        for sensor in self._claim_due.keys() - set(jobs):
            self._claims.release(sensor.identity.uuid)
            self._reported.pop(sensor, None)
            del self._claim_due[sensor]
        for sensor in spare:
            if sensor not in self._claim_due:
                self._claim_due[sensor] = now + _FIRST_REFUSAL_S
                if sensor in mine and self._claims.take(sensor.identity.uuid) is not False:
                    self._reported[sensor] = self.began if self._lineage.starts_at_once else now
            elif sensor not in self._reported and now >= self._claim_due[sensor]:
                self._claim_due[sensor] = math.inf  # never later, when its holder may simply have finished first
                if self._claims.take(sensor.identity.uuid):
                    self._reported[sensor] = now

    def _is_shared(self, sensor: Sensor) -> bool | None:
        if sensor.identity.partitions:
            return True
        pids = (sensor.sampler.status and sensor.sampler.status.pids) or frozenset()
        if sensor not in self._sharing or self._sharing[sensor][0] != pids:
            ours = [processes.descends_from(pid, self._lineage.root_pid) for pid in pids]
            # Only finding one of the job's own processes shows that the driver's ids mean the same as ours.
            self._sharing[sensor] = pids, not all(ours) if any(ours) else None
        return self._sharing[sensor][1]

    def _explain_absence(self, *, has_gpus: bool, unanswered: bool) -> None:
        reason = self._inventory and self._inventory.problems
        if unanswered:
            self._warn(f"a GPU cannot be opened ({reason}); its energy is left out until it can")
        elif os.environ.get(REPLAYED_VARIABLE):
            self._warn("Nsight Compute is replaying kernels, so no energy is measured")
        elif not has_gpus:
            self._warn(f"no GPU was found ({reason}), so spans carry no energy")
        elif self._configured is None:
            settings = " ".join(f"{name}={value!r:.80}" for name, value in self._visibility.items())
            self._warn(f"{settings} leaves no GPU visible, so spans carry no energy")

    def _warn(self, message: str) -> None:
        """One process speaks for the job on each host."""
        role = self._lineage.role
        if role is not Role.DESCENDANT and not (
            role is Role.SIBLING and self._placement and self._placement.local_rank
        ):
            warn_once(message.partition("(")[0], message)


def _with_energy(sensors: Iterable[Sensor]) -> tuple[Sensor, ...]:
    return tuple(sensor for sensor in sensors if sensor.sampler.supported)


def _is_data_loader_worker() -> bool:
    """There can be dozens, and on some cards each reader of the counter makes it lose energy."""
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None
