"""Reads what launchers and schedulers say about the job, in the environment and on the command line.

To support another launcher, add a row to `_LAUNCHERS`.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script, and salloc's shell
_SERVERS = re.compile(
    r"jupyter(hub|lab|_server|-(lab|notebook|server|labhub))?([-.].*)?|notebook|ray|clearml-agent"
    r"|matcha|opentelemetry_instrumentation_matcha"  # which begins its command's run by itself
)
_NOT_SERVERS = frozenset({"jupyter-nbconvert", "jupyter-execute"})


class Placement(NamedTuple):
    """A process's place in a distributed job."""

    rank: int
    local_rank: int
    has_own_gpus: bool = False  # no other process of the job is given the GPUs that it sees


@dataclass(frozen=True)
class _Launcher:
    """How one launcher shows itself: by its programs, and by the variables that it sets."""

    programs: Sequence[str] = ()  # the Python programs and modules that start its ranks
    ranks: tuple[str, str, str, str] | None = None  # the rank and their number, in the job and then on this host
    job_ids: Sequence[str] = ()  # each is the same throughout one of its jobs
    restarts: Sequence[str] = ()  # each counts how often it has restarted the job

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        """Return the place of a process, if this launcher started it as one of several."""
        rank, size, local_rank, local_size = self._read_ranks(environ)
        if rank is None or local_rank is None or (size or 1) == 1:
            return None
        return Placement(rank, local_rank, local_size == 1)

    def spans_hosts(self, environ: Mapping[str, str]) -> bool:
        """Whether this launcher says that it started more ranks than those on this host."""
        _, size, _, local_size = self._read_ranks(environ)
        return (size or 1) > (local_size or math.inf)

    def _read_ranks(self, environ: Mapping[str, str]) -> list[int | None]:
        return [_number(environ, name) for name in self.ranks] if self.ranks else [None] * 4


class _Torchrun(_Launcher):
    """torchrun, whose variables other launchers and job scripts set too, and often only some of them."""

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        rank, size, local_rank, local_size = self._read_ranks(environ)
        if rank is None or (local_rank is None and (size or 1) == 1):
            return None
        if local_rank is None and (outer := _first_placement((row for row in _LAUNCHERS if row is not self), environ)):
            return outer._replace(rank=rank)
        return Placement(rank, rank if local_rank is None else local_rank, local_size == 1)


class _Slurm(_Launcher):
    """Slurm, which gives the number of tasks on each host as a list, and sets its variables outside `srun` too."""

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        rank = _number(environ, "SLURM_PROCID")
        tasks = _number(environ, "SLURM_STEP_NUM_TASKS") or _number(environ, "SLURM_NTASKS") or 1
        # A batch script is given the variables of task 0 although it is no task.
        if rank is None or tasks == 1 or (rank == 0 and _slurm_step(environ) is None):
            return None
        is_alone = re.fullmatch(r"1(\(x[0-9]+\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        has_own_gpus = bool(is_alone) or "SLURM_GPUS_PER_TASK" in environ
        return Placement(rank, _number(environ, "SLURM_LOCALID") or 0, has_own_gpus)


_TORCHRUN = _Torchrun(
    programs=["torchrun", "torch.distributed.run", "torch.distributed.launch"],
    ranks=("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    restarts=["TORCHELASTIC_RESTART_COUNT"],
)
# Innermost first: torchrun's ranks also inherit the variables of the mpirun or srun that started it.
_LAUNCHERS: tuple[_Launcher, ...] = (
    _TORCHRUN,
    _Launcher(programs=["accelerate"]),
    _Launcher(programs=["deepspeed"]),
    _Launcher(  # Open MPI
        ranks=(
            "OMPI_COMM_WORLD_RANK",
            "OMPI_COMM_WORLD_SIZE",
            "OMPI_COMM_WORLD_LOCAL_RANK",
            "OMPI_COMM_WORLD_LOCAL_SIZE",
        ),
        job_ids=["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    ),
    _Launcher(ranks=("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")),  # MPICH and Intel MPI
    _Launcher(job_ids=["PALS_APID"]),  # Cray's PALS
    _Slurm(restarts=["SLURM_RESTART_COUNT"]),
)


def placement(environ: Mapping[str, str]) -> Placement | None:
    """Return this process's place according to its innermost launcher, or None if it is not one of several ranks."""
    return _first_placement(_LAUNCHERS, environ)


def attempt(environ: Mapping[str, str]) -> int | None:
    """Count how often the job has been restarted, if its launcher or scheduler says."""
    counts = [_number(environ, name) for launcher in _LAUNCHERS for name in launcher.restarts]
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def scheduler_job(environ: Mapping[str, str]) -> str:
    """Return the id of the Slurm job, which is empty outside one."""
    return environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID") or ""


def derive_run_id(environ: Mapping[str, str], argv: Sequence[str]) -> str | None:
    """Return an id that every process of a job arrives at on its own, or None if nothing ties them together."""
    rendezvous = _launcher_rendezvous(environ, argv) if is_launcher(argv) else _worker_rendezvous(environ)
    if job := scheduler_job(environ):
        # The nodes of one torchrun job may each have been started as a step of their own.
        step = None if rendezvous else _slurm_step(environ)
        return f"slurm-{job}" if step is None else f"slurm-{job}.{step}"
    for launcher in _LAUNCHERS:
        for name in launcher.job_ids:
            if mpi_job := environ.get(name):
                return f"mpi-{digest(mpi_job)}"
    if rendezvous:
        return f"torchrun-{digest(rendezvous)}"
    if error_file := environ.get("TORCHELASTIC_ERROR_FILE"):  # <folder of this launch>/attempt_N/<rank>/error.json
        return f"torchrun-{digest(str(PurePath(error_file).parent.parent.parent))}"
    return None


def spans_hosts(environ: Mapping[str, str], argv: Sequence[str]) -> bool:
    """Whether the job runs on more than one host, as far as it says."""
    if is_launcher(argv) and _launcher_rendezvous(environ, argv):
        return True
    if any(launcher.spans_hosts(environ) for launcher in _LAUNCHERS):
        return True
    if nodes := _number(environ, "SLURM_JOB_NUM_NODES") or _number(environ, "SLURM_NNODES"):
        return nodes > 1
    # One rank to a pod, as Kubernetes operators start them.
    is_remote = environ.get("MASTER_ADDR", "localhost") not in ("localhost", "127.0.0.1", "::1")
    return is_remote and (_number(environ, "WORLD_SIZE") or 1) > 1 and "LOCAL_WORLD_SIZE" not in environ


def is_launcher(argv: Sequence[str]) -> bool:
    """Whether an interpreter's command line runs a program that starts ranks."""
    name = _program(argv).name
    return any(name in launcher.programs for launcher in _LAUNCHERS)


def launcher_within(command: Sequence[str]) -> list[str]:
    """Return the command line of the launcher that a command runs, as its interpreter will see it, or an empty one."""
    for position, word in enumerate(command):
        if is_launcher(["python", word]):
            return ["python", *command[position:]]
        if word.endswith(".py"):
            break
    return []


def is_server(argv: Sequence[str]) -> bool:
    """Whether the process starts many jobs as its children: a notebook server, Ray or a sweep agent."""
    name, path, arguments = _program(argv)
    if name == "wandb":
        return arguments[:1] in (["agent"], ["launch-agent"])
    in_ray = "ray" in path.parts and not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_ray or name.startswith("ray.") or (bool(_SERVERS.fullmatch(name)) and name not in _NOT_SERVERS)


def digest(text: str) -> str:
    """Shorten any text to twelve hexadecimal digits, the same in every process."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _first_placement(launchers: Iterable[_Launcher], environ: Mapping[str, str]) -> Placement | None:
    return next(filter(None, (launcher.placement(environ) for launcher in launchers)), None)


def _slurm_step(environ: Mapping[str, str]) -> int | None:
    step = _number(environ, "SLURM_STEP_ID" if "SLURM_STEP_ID" in environ else "SLURM_STEPID")
    return step if step is not None and step < _FIRST_SPECIAL_SLURM_STEP else None


def _launcher_rendezvous(environ: Mapping[str, str], argv: Sequence[str]) -> str | None:
    """Return what the launchers of a multi-node job have in common."""
    arguments = _program(argv).arguments

    def option(*names: str) -> str:
        """Read an option, which torchrun takes with dashes or underscores, and from a PET_ variable."""
        for position, argument in enumerate(arguments):
            flag, equals, value = argument.partition("=")
            if flag.startswith("--") and flag[2:].replace("-", "_") in names:
                return value if equals else "".join(arguments[position + 1 : position + 2])
            if argument.endswith(".py"):  # the rest belongs to the script
                break
        return environ.get(f"PET_{names[0].upper()}", "")

    if option("nnodes", "num_machines").rpartition(":")[2] in ("", "1"):
        return None
    host, _, port = option("rdzv_endpoint").partition(":")
    host, port = host or option("master_addr", "main_process_ip"), port or option("master_port", "main_process_port")
    return _rendezvous(option("rdzv_id"), host, port)


def _worker_rendezvous(environ: Mapping[str, str]) -> str | None:
    """Return what the ranks of a multi-node job have in common."""
    if not _TORCHRUN.placement(environ) or _number(environ, "GROUP_WORLD_SIZE") == 1 or "MASTER_ADDR" not in environ:
        return None
    job = environ.get("TORCHELASTIC_RUN_ID", "none")
    # With a job id the port is left out: an elastic restart picks a new one.
    return _rendezvous(job, environ["MASTER_ADDR"], environ.get("MASTER_PORT", "") if job == "none" else "")


def _rendezvous(job: str, host: str, port: str) -> str:
    """A job id is preferred to the host, which the first node often calls localhost."""
    return f"{host if job in ('', 'none') else job}:{port}"


class _Program(NamedTuple):
    """The module or script that an interpreter runs."""

    name: str  # of a module or an installed command, and empty for a script
    path: PurePath
    arguments: list[str]


def _program(argv: Sequence[str]) -> _Program:
    """Read an interpreter's command line."""
    arguments = list(argv[1:])
    while arguments and (argument := arguments.pop(0)) != "-c":
        if argument == "-m":
            return _Program("".join(arguments[:1]), PurePath(), arguments[1:])
        if argument in ("-W", "-X"):
            del arguments[:1]
        elif not argument.startswith("-"):
            path = PurePath(argument)
            return _Program("" if path.suffix == ".py" else path.name.removesuffix(".exe"), path, arguments)
    return _Program("", PurePath(), [])


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
