"""Which run a process belongs to, and whether it owns that run on this host."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import socket
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

from . import launchers as job
from . import processes

OWNER_VARIABLE = "_MATCHA_OWNER"


class Role(enum.Enum):
    OWNER = enum.auto()
    """The job's first process here. It reports the job's GPUs from the start."""
    SIBLING = enum.auto()
    """One of several first processes, which share the GPUs out."""
    DESCENDANT = enum.auto()
    """It does nothing until it takes a step or opens a span, and then reports those."""
    SERVER = enum.auto()
    """Its children's runs are their own. It has one itself only if it takes a step or opens a span."""


@dataclass(frozen=True)
class Lineage:
    run_id: str
    role: Role
    root_pid: int  # the job's processes on this host descend from it
    is_launcher: bool = False  # of ranks, so it has no rank itself
    is_wrapper: bool = False  # `matcha run` or `wrap`
    owner_pid: int = field(default_factory=os.getpid)
    # What descendants inherit:
    traceparent: str | None = None  # of the owner's run span
    labels: Mapping[str, str] = field(default_factory=dict)
    output: str | None = None  # where the run file goes on this host

    @classmethod
    def find(cls, run_id: str | None, environ: Mapping[str, str], argv: Sequence[str]) -> Lineage:
        """Place this process. `run_id` is the configured one, if any."""
        inherited = _living_owner(environ)
        if inherited and run_id in (None, inherited.run_id):
            return inherited
        if job.is_server(argv):
            return cls(run_id or random_id(), Role.SERVER, os.getpid())
        return cls._first(run_id or job.derive_run_id(environ, argv), environ, argv)

    @classmethod
    def wrapping(cls, run_id: str | None, environ: Mapping[str, str], command: Sequence[str]) -> Lineage:
        """Place a wrapper, which stands in for its command. Inside another run, it begins one of its own."""
        argv = job.launcher_within(command)
        run_id = run_id or (random_id() if _living_owner(environ) else job.derive_run_id(environ, argv))
        return dataclasses.replace(cls._first(run_id, environ, argv), is_wrapper=True)

    @classmethod
    def _first(cls, run_id: str | None, environ: Mapping[str, str], argv: Sequence[str]) -> Lineage:
        if job.is_launcher(argv) or not job.placement(environ):
            return cls(run_id or random_id(), Role.OWNER, os.getpid(), job.is_launcher(argv))
        parent = os.getppid()
        run_id = run_id or job.digest(f"{socket.gethostname()} {parent} {processes.birth(parent)}")
        return cls(run_id, Role.SIBLING, parent)

    @property
    def starts_at_once(self) -> bool:
        return self.role in (Role.OWNER, Role.SIBLING)

    @property
    def only_starts_the_job(self) -> bool:
        """Whether its children do the computing, so that it has a run although it takes no step."""
        return self.is_launcher or self.is_wrapper

    def forked(self, traceparent: str | None) -> Lineage:
        if self.role is Role.SERVER:
            return dataclasses.replace(self, run_id=random_id(), root_pid=os.getpid(), owner_pid=os.getpid())
        return dataclasses.replace(
            self, role=Role.DESCENDANT, is_launcher=False, is_wrapper=False, traceparent=traceparent or self.traceparent
        )

    def bequeath(self, environ: MutableMapping[str, str], traceparent: str | None) -> None:
        """Let the processes that this one starts join its run."""
        if self.starts_at_once:
            bequest = {
                "owner": _whereabouts(os.getpid(), environ),
                "run_id": self.run_id,
                "root_pid": self.root_pid,
                "traceparent": traceparent,
                "labels": dict(self.labels),
                "output": self.output,
            }
            environ[OWNER_VARIABLE] = json.dumps(bequest)

    def retract(self, environ: MutableMapping[str, str]) -> None:
        if self.starts_at_once:
            environ.pop(OWNER_VARIABLE, None)


def random_id() -> str:
    return os.urandom(6).hex()


def _living_owner(environ: Mapping[str, str]) -> Lineage | None:
    """sbatch and ssh pass the variable on, to other hosts and later times, and exec passes it to the owner itself."""
    try:
        bequest = json.loads(environ[OWNER_VARIABLE])
        pid = int(bequest["owner"][0])
        if pid > 0 and pid != os.getpid() and bequest["owner"] == _whereabouts(pid, environ):
            return Lineage(
                str(bequest["run_id"]),
                Role.DESCENDANT,
                int(bequest["root_pid"]),
                owner_pid=pid,
                traceparent=bequest["traceparent"],
                labels=dict(bequest["labels"]),
                output=bequest["output"],
            )
    except (LookupError, ValueError, TypeError):
        pass
    return None


def _whereabouts(pid: int, environ: Mapping[str, str]) -> list[object]:
    return [pid, processes.birth(pid), socket.gethostname(), job.scheduler_job(environ)]
