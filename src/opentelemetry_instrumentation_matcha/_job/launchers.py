"""Reads what launchers and schedulers say about the job, in the environment and on the command line.

To support another launcher, add a row to `_LAUNCHERS`.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from . import proc, ray_train
from .commands import Program, read_text, split_options

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script, and salloc's shell
_SERVERS = re.compile(
    r"jupyter(hub|lab|_server|-(lab|notebook|server|labhub))?([-.].*)?|notebook|ray|clearml-agent"
    r"|matcha|opentelemetry_instrumentation_matcha"  # which begins its command's run by itself
)
_NOT_SERVERS = frozenset({"jupyter-nbconvert", "jupyter-execute"})
_REMOTE_LAUNCHERS = frozenset({"deepspeed", "deepspeed.launcher.runner", "mpirun", "mpiexec", "srun"})

_Ranks = Sequence[int | None]  # the rank and their number, in the job and then on this host


class Placement(NamedTuple):
    """A process's place in a distributed job."""

    rank: int
    size: int | None
    local_rank: int
    local_size: int | None
    has_own_gpus: bool = False  # no other process of the job is given the GPUs that it sees


class Rendezvous(NamedTuple):
    """Where the nodes of a job meet, and what they run."""

    name: str  # that the user gave the job, if any
    host: str
    port: str
    command: Sequence[str]
    can_agree: bool = False  # on an id for just this launch, through torchrun's store


@dataclass(frozen=True)
class _Launcher:
    """How one launcher shows itself: by its programs, and by the variables that it sets."""

    programs: Sequence[str] = ()  # the Python programs and modules that start its ranks
    ranks: tuple[str, str, str, str] | None = None  # the names of the `_Ranks`
    job_ids: Sequence[str] = ()  # each is the same throughout one of its jobs
    restarts: Sequence[str] = ()  # each counts how often it has restarted the job

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        """Return the place of a process, if this launcher started it as one of several."""
        rank, size, local_rank, local_size = self.read_ranks(environ)
        if rank is None or local_rank is None or size == 1:
            return None
        return Placement(rank, size, local_rank, local_size, local_size == 1)

    def spans_hosts(self, environ: Mapping[str, str]) -> bool:
        """Whether this launcher says that it started more ranks than those on this host."""
        rank, size, _, local_size = self.read_ranks(environ)
        return (size or (rank or 0) + 1) > (local_size or math.inf)

    def job_id(self, environ: Mapping[str, str]) -> str | None:
        """Return what all the processes of one of its launches have in common."""
        return next(filter(None, map(environ.get, self.job_ids)), None)

    def rendezvous(self, program: Program, environ: Mapping[str, str]) -> Rendezvous | None:
        """Read the command line of one of its programs, if one like it is started on each of several nodes."""
        return None

    def read_ranks(self, environ: Mapping[str, str]) -> _Ranks:
        """Return whichever of a process's ranks this launcher has given."""
        return [_number(environ, name) for name in self.ranks] if self.ranks else [None] * 4


class _RayTrain(_Launcher):
    """Ray Train, which sets torchrun's variables only for PyTorch."""

    def read_ranks(self, environ: Mapping[str, str]) -> _Ranks:
        return worker.ranks if (worker := ray_train.current_worker()) else [None] * 4


class _Torchrun(_Launcher):
    """torchrun, whose variables other launchers and job scripts set too, and often only some of them."""

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        rank, size, local_rank, local_size = self.read_ranks(environ)
        if rank is None or (local_rank is None and (size or 1) == 1):
            return None
        outer = _first_placement((row for row in _LAUNCHERS if row is not self), environ)
        if outer and local_rank is None:
            return outer._replace(rank=rank)
        on_host = local_size or (outer.local_size if outer and outer.size == size else None)
        return Placement(rank, size, rank if local_rank is None else local_rank, on_host, local_size == 1)

    def rendezvous(self, program: Program, environ: Mapping[str, str]) -> Rendezvous | None:
        given, command = split_options(program.arguments)
        options = {name[4:].lower(): value for name, value in environ.items() if name.startswith("PET_")} | given
        if options.get("nnodes", "").rpartition(":")[2] in ("", "1"):
            return None
        host, _, port = options.get("rdzv_endpoint", "").partition(":")
        host, port = host or options.get("master_addr", ""), port or options.get("master_port", "")
        name = _given_name(options.get("rdzv_id"))
        # Kubernetes operators use the variables. They name the address for the job, and relaunch a killed one.
        return Rendezvous(name, host, port, command, can_agree=not name and "nnodes" in given)

    def read_ranks(self, environ: Mapping[str, str]) -> _Ranks:
        *ranks, local_size = super().read_ranks(environ)
        return [*ranks, local_size or _number(environ, "LOCAL_SIZE")]  # DeepSpeed's name for it


class _Accelerate(_Launcher):
    """accelerate, which takes from its config file whatever its command line leaves out."""

    def rendezvous(self, program: Program, environ: Mapping[str, str]) -> Rendezvous | None:
        given, command = split_options(program.arguments[program.arguments[:1] == ["launch"] :])
        home = environ.get("HF_HOME", PurePath(environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
        config = read_text(given.get("config_file") or PurePath(home, "accelerate", "default_config.yaml"))
        # It is YAML or JSON, in both of which these settings are a name, a colon and one word.
        settings = re.findall(r"""(\w+)"? *: *["']?([\w.:-]+)""", re.sub(r"#.*", "", config))
        options = dict(settings) | given
        if options.get("num_machines", "1") == "1":
            return None
        calls_torchrun = options.get("distributed_type") in ("MULTI_GPU", "FSDP") or "multi_gpu" in given
        host, port = options.get("main_process_ip", ""), options.get("main_process_port", "")
        return Rendezvous("", host, port, command, can_agree=calls_torchrun)


class _DeepSpeed(_Launcher):
    """DeepSpeed, whose `deepspeed` command starts its `launch` module on each node, or with --no_ssh only on this."""

    def rendezvous(self, program: Program, environ: Mapping[str, str]) -> Rendezvous | None:
        options, command = split_options(program.arguments)
        nodes = 1
        with contextlib.suppress(KeyError, ValueError, TypeError):
            nodes = len(json.loads(base64.urlsafe_b64decode(options["world_info"])))
        if nodes == 1 and "no_ssh" not in options:
            return None
        return Rendezvous("", options.get("master_addr", ""), options.get("master_port", ""), command)


class _Hydra(_Launcher):
    """The mpiexec of MPICH and Intel MPI, which sets no job id. MPICH's proxy on each host has mpiexec's address."""

    def job_id(self, environ: Mapping[str, str]) -> str | None:
        for words in map(proc.command_line, proc.lineage(os.getppid())) if "MPI_LOCALRANKID" in environ else ():
            if words and PurePath(words[0]).name == "hydra_pmi_proxy":
                return split_options(words[1:])[0].get("control_port")
        return None


class _Slurm(_Launcher):
    """Slurm, which gives the number of tasks on each host as a list, and sets its variables outside `srun` too."""

    def placement(self, environ: Mapping[str, str]) -> Placement | None:
        rank = _number(environ, "SLURM_PROCID")
        tasks = _number(environ, "SLURM_STEP_NUM_TASKS") or _number(environ, "SLURM_NTASKS") or 1
        # A batch script is given the variables of task 0 although it is no task.
        if rank is None or tasks == 1 or (rank == 0 and slurm_step(environ) is None):
            return None
        on_host = self._tasks_on_host(environ)
        has_own_gpus = on_host == 1 or "SLURM_GPUS_PER_TASK" in environ
        return Placement(rank, tasks, _number(environ, "SLURM_LOCALID") or 0, on_host, has_own_gpus)

    def _tasks_on_host(self, environ: Mapping[str, str]) -> int | None:
        """A list such as `8(x3),4` stands for three nodes with eight tasks, and then one with four."""
        node = _number(environ, "SLURM_NODEID") or 0
        listing = environ.get("SLURM_STEP_TASKS_PER_NODE") or environ.get("SLURM_TASKS_PER_NODE", "")
        for tasks, nodes in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", listing):
            if (node := node - int(nodes or 1)) < 0:
                return int(tasks)
        return None


_TORCHRUN = _Torchrun(
    programs=["torchrun", "torch.distributed.run", "torch.distributed.launch"],
    ranks=("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    restarts=["TORCHELASTIC_RESTART_COUNT"],
)
_OPEN_MPI = _Launcher(
    ranks=("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # The first is a random key of version 4's, whose job ids have only 16 bits.
    job_ids=["OMPI_MCA_orte_precondition_transports", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
)
_HYDRA = _Hydra(ranks=("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"))
# Innermost first: torchrun's ranks also inherit the variables of the mpirun or srun that started it.
_LAUNCHERS: tuple[_Launcher, ...] = (
    _RayTrain(),
    _TORCHRUN,
    _Accelerate(programs=["accelerate", "accelerate-launch", "accelerate.commands.launch"]),
    _DeepSpeed(programs=["deepspeed", "deepspeed.launcher.runner", "deepspeed.launcher.launch"]),
    _OPEN_MPI,
    _HYDRA,
    _Slurm(restarts=["SLURM_RESTART_COUNT"]),
    # Cray's PALS, which often leaves the size out. It comes after Slurm, which sets its variables too on a Cray.
    _Launcher(ranks=("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"), job_ids=["PALS_APID"]),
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


def slurm_step(environ: Mapping[str, str]) -> int | None:
    """Return the number of the `srun` that started the job's processes, if one did.

    mpirun starts only its helpers with srun, and the ranks on its own host without.
    """
    if any(launcher.read_ranks(environ)[2] is not None for launcher in (_OPEN_MPI, _HYDRA)):
        return None
    step = _number(environ, "SLURM_STEP_ID" if "SLURM_STEP_ID" in environ else "SLURM_STEPID")
    return step if step is not None and step < _FIRST_SPECIAL_SLURM_STEP else None


def mpi_job(environ: Mapping[str, str]) -> str | None:
    """Return what all the processes of one call of mpirun have in common."""
    return next(filter(None, (launcher.job_id(environ) for launcher in _LAUNCHERS)), None)


def rendezvous(environ: Mapping[str, str], argv: Sequence[str]) -> Rendezvous | None:
    """Return what a launcher or a rank knows of the other nodes of its job, if there may be any."""
    program = Program.of(argv)
    if launcher := _launcher_of(program):
        return launcher.rendezvous(program, environ)
    is_one_node = any(_number(environ, name) == 1 for name in ("WORLD_SIZE", "GROUP_WORLD_SIZE", "CROSS_SIZE"))
    if is_one_node or "MASTER_ADDR" not in environ or not _TORCHRUN.placement(environ):
        return None
    name = _given_name(environ.get("TORCHELASTIC_RUN_ID"))
    # With a name the port is left out: an elastic restart picks a new one.
    port = "" if name else environ.get("MASTER_PORT", "")
    # Only torchrun and DeepSpeed are known to give all ranks the same arguments.
    arguments = program.arguments if environ.keys() & {"TORCHELASTIC_RUN_ID", "CROSS_SIZE"} else []
    return Rendezvous(name, environ["MASTER_ADDR"], port, [program.name or str(program.path), *arguments])


def spans_hosts(environ: Mapping[str, str], argv: Sequence[str]) -> bool:
    """Whether the job runs on more than one host, as far as it says."""
    if is_launcher(argv) and rendezvous(environ, argv):
        return True
    if any(launcher.spans_hosts(environ) for launcher in _LAUNCHERS):
        return True
    if nodes := _number(environ, "SLURM_JOB_NUM_NODES") or _number(environ, "SLURM_NNODES"):
        return nodes > 1
    # One rank to a pod, as Kubernetes operators start them.
    is_remote = environ.get("MASTER_ADDR", "localhost") not in ("localhost", "127.0.0.1", "::1")
    _, size, _, local_size = _TORCHRUN.read_ranks(environ)
    return is_remote and (size or 1) > 1 and local_size is None


def is_launcher(argv: Sequence[str]) -> bool:
    """Whether an interpreter's command line runs a program that starts ranks."""
    return _launcher_of(Program.of(argv)) is not None


def reaches_other_hosts(command: Sequence[str]) -> bool:
    """Whether a command runs a launcher that starts the job's processes on other hosts too."""
    words = itertools.takewhile(lambda word: not word.endswith(".py"), command)
    return any(PurePath(word).name in _REMOTE_LAUNCHERS for word in words)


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
    name, path, arguments = Program.of(argv)
    if name == "wandb":
        return arguments[:1] in (["agent"], ["launch-agent"])
    in_ray = "ray" in path.parts and not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_ray or name.startswith("ray.") or (bool(_SERVERS.fullmatch(name)) and name not in _NOT_SERVERS)


def _given_name(rendezvous_id: str | None) -> str:
    return "" if rendezvous_id in (None, "none") else str(rendezvous_id)


def _launcher_of(program: Program) -> _Launcher | None:
    return next((launcher for launcher in _LAUNCHERS if program.name in launcher.programs), None)


def _first_placement(launchers: Iterable[_Launcher], environ: Mapping[str, str]) -> Placement | None:
    return next(filter(None, (launcher.placement(environ) for launcher in launchers)), None)


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
