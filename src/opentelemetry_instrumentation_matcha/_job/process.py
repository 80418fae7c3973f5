"""Finds which run a process belongs to, and its role among the run's processes on this host.

`opentelemetry-instrument` reaches every Python process of a job, so each must find its own place. The first one on a
host owns the run there, and names itself in an environment variable that its descendants inherit.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import socket
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

from .._log import warn_once
from . import launchers, proc, ray_train, run_ids
from .commands import Program, script_within

OWNER_VARIABLE = "_MATCHA_OWNER"
"""Describes the run and its owner to the owner's descendants, as JSON."""

REPLAYED_VARIABLE = "_MATCHA_REPLAYED"
"""Set for a job whose kernels Nsight Compute replays, which makes its energy meaningless."""


class Role(enum.Enum):
    """What a process reports for its run."""

    OWNER = enum.auto()
    """The job's first process on this host. It reports the job's GPUs from the start."""
    SIBLING = enum.auto()
    """One of several first processes, as `srun` and `mpirun` start them. They divide the GPUs between them."""
    DESCENDANT = enum.auto()
    """A process under an owner. It does nothing until it takes a step or opens a span, and then reports those."""
    SERVER = enum.auto()
    """A process whose children are separate runs. It has a run itself only if it takes a step or opens a span."""


@dataclass(frozen=True)
class JobProcess:
    """One process of a job: its run, its role, and what it passes on to the processes that it starts."""

    run_id: str
    role: Role
    root_pid: int  # the job's processes on this host descend from it
    is_launcher: bool = False  # of ranks, so it has no rank itself
    is_wrapper: bool = False  # `matcha run` or `wrap`
    reaches_other_hosts: bool = False  # it starts processes there, which need to be told the run's id
    awaits_id: bool = False  # `run_id` is provisional, until the launchers of all nodes have agreed on one
    owner_pid: int = field(default_factory=os.getpid)
    # What descendants inherit:
    provisional_id: str | None = None  # that the run had before then
    traceparent: str | None = None  # of the owner's run span
    labels: Mapping[str, str] = field(default_factory=dict)
    output: str | None = None  # where the run file goes on this host

    @classmethod
    def find(cls, run_id: str | None, environ: Mapping[str, str], argv: Sequence[str]) -> JobProcess:
        """Describe the calling process. `run_id` is the configured one, if any."""
        process = cls._under_owner(environ)
        if not process or run_id not in (None, process.run_id):
            if launchers.is_server(argv) and not ray_train.current_worker():
                return cls(run_id or random_id(), Role.SERVER, os.getpid())
            process = cls._first_on_host(run_id or run_ids.derive_run_id(environ, argv), environ, argv)
            process = dataclasses.replace(process, awaits_id=run_ids.is_provisional(process.run_id, environ, argv))
        return dataclasses.replace(process, reaches_other_hosts=launchers.reaches_other_hosts([Program.of(argv).name]))

    @classmethod
    def for_wrapper(cls, run_id: str | None, environ: Mapping[str, str], command: Sequence[str]) -> JobProcess:
        """Describe a wrapper, which stands in for its command. Inside another run, it begins one of its own."""
        argv = launchers.launcher_within(command) or script_within(command)
        run_id = run_id or (random_id() if cls._under_owner(environ) else run_ids.derive_run_id(environ, argv))
        process = cls._first_on_host(run_id, environ, argv)
        return dataclasses.replace(process, is_wrapper=True, reaches_other_hosts=launchers.reaches_other_hosts(command))

    @classmethod
    def _first_on_host(cls, run_id: str | None, environ: Mapping[str, str], argv: Sequence[str]) -> JobProcess:
        is_launcher = launchers.is_launcher(argv)
        if is_launcher or not (place := launchers.placement(environ)):
            return cls(run_id or random_id(), Role.OWNER, os.getpid(), is_launcher)
        if not run_id and place.rank == 0 and launchers.spans_hosts(environ, argv):
            warn_once(
                "no job id",
                "the launcher gives this job no id, so each host is a run of its own; set OTEL_PYTHON_MATCHA_RUN_ID",
            )
        return cls(run_id or run_ids.id_of_parent(), Role.SIBLING, os.getppid())

    @classmethod
    def _under_owner(cls, environ: Mapping[str, str]) -> JobProcess | None:
        """Describe a descendant, if the environment names another process that still runs on this host.

        sbatch and ssh pass the variable on to other hosts and later times, and exec passes it to the owner itself.
        """
        try:
            run = json.loads(environ[OWNER_VARIABLE])
            pid = int(run["owner"][0])
            if pid > 0 and pid != os.getpid() and run["owner"] == _fingerprint(pid, environ):
                return cls(
                    str(run["run_id"]),
                    Role.DESCENDANT,
                    int(run["root_pid"]),
                    owner_pid=pid,
                    provisional_id=run.get("provisional_id"),
                    traceparent=run["traceparent"],
                    labels=dict(run["labels"]),
                    output=run["output"],
                )
        except (LookupError, ValueError, TypeError):
            pass
        return None

    @property
    def local_id(self) -> str:
        """Names the run's claims and notices on this host. It stays the same if the run takes another id."""
        return self.provisional_id or self.run_id

    @property
    def starts_at_once(self) -> bool:
        """Whether it measures from the start, without waiting for a step or a span."""
        return self.role in (Role.OWNER, Role.SIBLING)

    @property
    def only_starts_the_job(self) -> bool:
        """Whether its children do the computing, so that it has a run although it takes no step."""
        return self.is_launcher or self.is_wrapper

    def with_id(self, run_id: str) -> JobProcess:
        """Describe this launcher once it has the id that it awaited."""
        return dataclasses.replace(self, run_id=run_id, provisional_id=self.run_id, awaits_id=False)

    def forked(self, traceparent: str | None) -> JobProcess:
        """Describe the child of a fork. Call it in that child."""
        if self.role is Role.SERVER:
            return dataclasses.replace(self, run_id=random_id(), root_pid=os.getpid(), owner_pid=os.getpid())
        child = dataclasses.replace(self, role=Role.DESCENDANT, traceparent=traceparent or self.traceparent)
        return dataclasses.replace(child, is_launcher=False, is_wrapper=False, awaits_id=False)

    def add_to_environment(self, environ: MutableMapping[str, str], traceparent: str | None) -> None:
        """Let the processes that this one starts join its run."""
        run_ids.pass_to_other_hosts(self.run_id if self.reaches_other_hosts else None, environ)
        if self.starts_at_once:
            run = {
                "owner": _fingerprint(os.getpid(), environ),
                "run_id": self.run_id,
                "provisional_id": self.provisional_id,
                "root_pid": self.root_pid,
                "traceparent": traceparent,
                "labels": dict(self.labels),
                "output": self.output,
            }
            environ[OWNER_VARIABLE] = json.dumps(run)

    def remove_from_environment(self, environ: MutableMapping[str, str]) -> None:
        """Keep processes that start from now on out of this run."""
        if self.starts_at_once:
            environ.pop(OWNER_VARIABLE, None)

    def is_in_job(self, pid: int) -> bool:
        """Whether a process on this host is one of the job's. Without /proc, only the root is known to be."""
        return self.root_pid in proc.lineage(pid)


def random_id() -> str:
    """Make an id of twelve hexadecimal digits, without touching the state of the job's `random`."""
    return os.urandom(6).hex()


def _fingerprint(pid: int, environ: Mapping[str, str]) -> list[object]:
    """Return what tells a process from those with the same id on another host, in another job or at a later time."""
    return [pid, proc.start_time(pid), socket.gethostname(), launchers.scheduler_job(environ)]
