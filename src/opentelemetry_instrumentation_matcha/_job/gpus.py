"""Decides which GPUs are the job's, which of them this process computes on, and which it reports.

The answers change, because scripts choose their GPUs well after they start, so the caller asks again and again. Nothing
here reads a device or starts a thread.
"""

from __future__ import annotations

import errno
import math
import os
import socket
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._devices.backends import HOST_BACKEND
from .._devices.base import Backend, Identity, find_device
from .._log import warn_once
from . import launchers
from .framework import TorchView, initialized_cuda
from .process import REPLAYED_VARIABLE, JobProcess, Role
from .run_ids import digest

_CLAIM_DELAY_S = 3.0  # how long a GPU is left for the process that ought to report it
_START_UP_S = 10.0  # how long a script is given to set the variables that hide GPUs


class Listing(NamedTuple):
    """The devices that one back end has found so far."""

    backend: Backend
    devices: Sequence[Identity | None]  # None stands for one that has not yet answered, and keeps its place
    is_open: bool  # if not, even their number is unknown
    problem: Exception | None


class Choice(NamedTuple):
    """The devices that concern this process at one moment."""

    job: list[Identity]  # the job's accelerators on this host
    own: list[Identity]  # those of them that this process computes on
    host: list[Identity]  # CPU packages and DRAM
    reported: dict[Identity, float]  # whose run totals this process exports, each from a time
    unanswered: bool  # one of the job's GPUs has not yet said who it is
    provisional: bool  # the script may still narrow the job's GPUs


@dataclass
class _Inventory:
    """The host's devices across all vendors. None stands for one that has not yet answered."""

    accelerators: list[Identity | None] = field(default_factory=list)
    visible: list[Identity | None] = field(default_factory=list)  # to this process
    by_ordinal: list[Identity | None] = field(default_factory=list)  # the visible ones of the framework's vendor
    host: list[Identity] = field(default_factory=list)


class GpuChooser:
    """Chooses one process's devices, and holds its claims on those that it reports.

    Args:
        configured: The indices or UUIDs in the GPUS setting, which override what the process can see.
        began: When the run began.
        has_stepped: Tells whether the process has taken a step, after which its environment is not read again.
    """

    def __init__(
        self,
        process: JobProcess,
        torch: TorchView,
        claims: Claims,
        *,
        configured: Sequence[int | str] | None,
        began: float,
        has_stepped: Callable[[], bool],
    ) -> None:
        self._process = process
        self._torch = torch
        self._claims = claims
        self._configured = configured
        self._began = began
        self._has_stepped = has_stepped
        self._placement = launchers.placement(os.environ)
        self._visibility: dict[str, str] = {}
        self._visibility_is_fixed = False
        self._inventory = _Inventory()
        self._seen_in_use: set[Identity] = set()
        self._reported: dict[Identity, float] = {}
        self._claim_due: dict[Identity, float] = {}
        self._sharing: dict[Identity, tuple[frozenset[int], bool | None]] = {}

    @property
    def rank(self) -> int | None:
        """The process's rank according to its launcher, or else to PyTorch."""
        return self._placement.rank if self._placement and not self._process.is_launcher else self._torch.rank

    def is_starting_up(self, now: float) -> bool:
        """Whether the choice is still likely to change."""
        return not self._visibility_is_fixed or now - self._began <= _START_UP_S

    def read_environment(self, backends: Iterable[Backend]) -> None:
        """Note the variables that hide GPUs. CUDA reads them once, so later changes are meant for child processes."""
        if not self._visibility_is_fixed:
            self._visibility_is_fixed = self._has_stepped() or initialized_cuda() is not None
            names = (name for backend in backends for name in backend.visibility_variables)
            self._visibility = {name: value for name in names if (value := os.getenv(name)) is not None}
            self._placement = launchers.placement(os.environ) or self._placement

    def choose(self, listings: Sequence[Listing], pids: Mapping[Identity, frozenset[int]], now: float) -> Choice:
        """Choose among the devices found so far, given the processes that the driver sees on each."""
        found = self._inventory = self._take_inventory(listings)
        if self._configured is None:
            job = _distinct(found.visible)
            unanswered = not all(found.visible or found.accelerators)
        else:
            job = self.named(self._configured)
            unanswered = not all(found.accelerators) and len(job) < len(self._configured)
        if unanswered or not job:
            self._explain_absence(listings, unanswered=unanswered)
        own = self._own(job, pids)
        has_cpu_already = any(gpu.covers_cpu for gpu in job)
        host = [device for device in found.host if not (has_cpu_already and device.kind == "cpu")]
        self._claim(job + host, own if self._process.role is Role.DESCENDANT else own + host, now)
        may_narrow = self._configured is None and len(job) > 1 and not self._process.only_starts_the_job
        provisional = may_narrow and not self._visibility_is_fixed and now - self._began < _START_UP_S
        return Choice(job, own, host, self._reported.copy(), unanswered, provisional)

    def named(self, names: Iterable[int | str]) -> list[Identity]:
        """Return the GPUs with these indices or UUIDs, as of the latest choice, and warn of names that match none."""
        accelerators = self._inventory.accelerators
        matches = {name: find_device(name, _distinct(accelerators)) for name in names}
        missing = ", ".join(str(name) for name, gpu in matches.items() if gpu is None)
        if missing and accelerators and all(accelerators):
            self._warn(
                f"unknown GPUs {missing:.80}",
                f"the GPUS setting names {missing:.80}, which is not exactly one GPU of this host; it is left out",
            )
        return _distinct(matches.values())

    def is_shared(self, gpu: Identity, pids: frozenset[int]) -> bool | None:
        """Whether another job uses a GPU too, given the processes on it. None if that cannot be told."""
        if gpu.partitions:
            return True
        if gpu not in self._sharing or self._sharing[gpu][0] != pids:
            ours = [self._process.is_in_job(pid) for pid in pids]
            # Only finding one of the job's own processes shows that the driver's ids mean the same as ours.
            self._sharing[gpu] = pids, not all(ours) if any(ours) else None
        return self._sharing[gpu][1]

    def _take_inventory(self, listings: Sequence[Listing]) -> _Inventory:
        found, visible_by_backend = _Inventory(), {}
        for listing in listings:
            if listing.backend.name == HOST_BACKEND:
                if all(listing.devices):  # or the energy of some would pass for that of all
                    found.host += filter(None, listing.devices)
            elif listing.devices:
                visible = visible_by_backend[listing.backend.name] = self._visible(listing)
                found.accelerators += listing.devices
                found.visible += visible
        candidates = [visible_by_backend.get(self._torch.vendor_backend() or "", []), *visible_by_backend.values()]
        found.by_ordinal = next(filter(any, candidates), [])
        return found

    def _visible(self, listing: Listing) -> list[Identity | None]:
        """List a vendor's visible devices: those that PyTorch has from CUDA, or else as the environment implies."""
        if not listing.is_open:
            return [None]
        gpus = _distinct(listing.devices)
        from_torch = [
            find_device(f"GPU-{uuid}", gpus) or find_device(f"MIG-{uuid}", gpus) for uuid in self._torch.device_uuids()
        ]
        if from_torch and all(from_torch):
            return from_torch
        return listing.backend.visible(listing.devices, self._visibility)

    def _own(self, job: list[Identity], pids: Mapping[Identity, frozenset[int]]) -> list[Identity]:
        """List a rank's own devices. Any other process has those that it was ever seen on, and until then all."""
        by_ordinal = self._inventory.by_ordinal
        if self.rank is not None and by_ordinal:
            local_rank = self._placement.local_rank if self._placement else self.rank
            ordinals = [i for i in self._torch.rank_ordinals() if i < len(by_ordinal)] or [local_rank % len(by_ordinal)]
            return [gpu for gpu in job if gpu in [by_ordinal[i] for i in ordinals]]
        self._seen_in_use.update(gpu for gpu in job if os.getpid() in pids[gpu])
        self._seen_in_use.update(gpu for i in self._torch.context_ordinals() for gpu in by_ordinal[i : i + 1] if gpu)
        return [gpu for gpu in job if gpu in self._seen_in_use] or job

    def _claim(self, job: list[Identity], own: list[Identity], now: float) -> None:
        """Claim the devices that are this process's to report and, a little later, those that no other has claimed."""
        role = self._process.role
        shares_gpus = role is Role.SIBLING and not (self._placement and self._placement.has_own_gpus)
        at_once = [] if role is Role.DESCENDANT else own if shares_gpus else job
        for gpu in self._claim_due.keys() - set(job):
            self._claims.release(gpu.uuid)
            self._reported.pop(gpu, None)
            del self._claim_due[gpu]
        for gpu in own if role is Role.DESCENDANT else job:
            if gpu not in self._claim_due:
                self._claim_due[gpu] = now + _CLAIM_DELAY_S
                if gpu in at_once and self._claims.take(gpu.uuid) is not False:
                    self._reported[gpu] = self._began if self._process.starts_at_once else now
            elif gpu not in self._reported and now >= self._claim_due[gpu]:
                self._claim_due[gpu] = math.inf  # never later, when its holder may simply have finished first
                if self._claims.take(gpu.uuid):
                    self._reported[gpu] = now

    def _explain_absence(self, listings: Sequence[Listing], *, unanswered: bool) -> None:
        reason = describe_problems(listing.problem for listing in listings)
        if unanswered:
            self._warn("GPU unanswered", f"a GPU cannot be opened ({reason}); its energy is left out until it can")
        elif os.environ.get(REPLAYED_VARIABLE):
            self._warn("kernels replayed", "Nsight Compute is replaying kernels, so no energy is measured")
        elif not any(self._inventory.accelerators):
            self._warn("no GPU", f"no GPU was found ({reason}), so spans carry no energy")
        elif self._configured is None:
            variables = " ".join(f"{name}={value!r:.80}" for name, value in self._visibility.items())
            self._warn(f"GPUs hidden by {variables}", f"{variables} leaves no GPU visible, so spans carry no energy")

    def _warn(self, cause: str, message: str) -> None:
        """Only one of the job's processes on each host warns."""
        role = self._process.role
        is_later_sibling = role is Role.SIBLING and self._placement and self._placement.local_rank > 0
        if role is not Role.DESCENDANT and not is_later_sibling:
            warn_once(cause, message)


class Claims:
    """Locks that make each GPU count once in a run, however many of the run's processes could report it.

    Each lock is a name in Linux's abstract socket namespace: it needs no file, and goes when its process does. The
    sockets never listen, so nothing can connect to them.
    """

    def __init__(self, run: str) -> None:
        self._run = run
        self._held: dict[str, socket.socket] = {}

    def take(self, uuid: str) -> bool | None:
        """Try to claim a GPU, and say whether that worked. None if the system offers no such lock."""
        if sys.platform != "linux":
            return None
        try:
            lock = self._held[uuid] = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
            lock.bind(f"\0matcha/{digest(self._run)}/{digest(uuid)}")
        except OSError as error:
            self.release(uuid)
            return False if error.errno == errno.EADDRINUSE else None
        return True

    def release(self, uuid: str) -> None:
        """Give up the claim on a GPU, if there is one."""
        if lock := self._held.pop(uuid, None):
            lock.close()

    def release_all(self) -> None:
        """Give up every claim. After a fork this closes only the child's copies."""
        for uuid in list(self._held):
            self.release(uuid)


def describe_problems(problems: Iterable[Exception | None]) -> str:
    """Say why devices are missing, from the latest problem of each back end."""
    return "; ".join(str(problem) for problem in problems if problem) or "the driver does not answer"


def _distinct(devices: Iterable[Identity | None]) -> list[Identity]:
    return list(dict.fromkeys(filter(None, devices)))
