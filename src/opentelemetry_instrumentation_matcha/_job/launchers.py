"""What schedulers and launchers say about the job, through the environment and the command line."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # the batch script, and salloc's shell
_LAUNCHERS = frozenset({"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed"})
_SERVERS = re.compile(
    r"jupyter(hub|lab|_server|-(lab|notebook|server|labhub))?([-.].*)?|notebook|ray|clearml-agent"
    r"|matcha|opentelemetry_instrumentation_matcha"  # which begins its command's run by itself
)
_NOT_SERVERS = frozenset({"jupyter-nbconvert", "jupyter-execute"})
# rank, size, local rank, local size
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


class Placement(NamedTuple):
    """A process's place in a distributed job."""

    rank: int
    local_rank: int
    has_own_gpus: bool = False  # no other process of the job is given the GPUs that it sees


def placement(environ: Mapping[str, str]) -> Placement | None:
    """The innermost launcher wins: torchrun's ranks also inherit the variables of the srun that started it."""
    for find in (_torch_placement, _mpi_placement, _slurm_placement):
        if found := find(environ):
            return found
    return None


def attempt(environ: Mapping[str, str]) -> int | None:
    """How often the job has been restarted, if its launcher or scheduler says."""
    counts = [_number(environ, name) for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")]
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def scheduler_job(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID") or ""


def derive_run_id(environ: Mapping[str, str], argv: Sequence[str]) -> str | None:
    """An id that every process of a job arrives at on its own, or None if nothing ties them together."""
    rendezvous = _launcher_rendezvous(environ, argv) if is_launcher(argv) else _worker_rendezvous(environ)
    if job := scheduler_job(environ):
        # The nodes of one torchrun job may each have been started as a step of their own.
        step = None if rendezvous else _slurm_step(environ)
        return f"slurm-{job}" if step is None else f"slurm-{job}.{step}"
    for name in ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID"):
        if mpi_job := environ.get(name):
            return f"mpi-{digest(mpi_job)}"
    if rendezvous:
        return f"torchrun-{digest(rendezvous)}"
    if error_file := environ.get("TORCHELASTIC_ERROR_FILE"):  # <folder of this launch>/attempt_N/<rank>/error.json
        return f"torchrun-{digest(str(PurePath(error_file).parent.parent.parent))}"
    return None


def is_launcher(argv: Sequence[str]) -> bool:
    return _program(argv)[0] in _LAUNCHERS


def launcher_within(command: Sequence[str]) -> list[str]:
    """The command line of the launcher that a command runs, as its interpreter will see it, or an empty one."""
    for position in range(len(command)):
        if is_launcher(["python", command[position]]):
            return ["python", *command[position:]]
        if command[position].endswith(".py"):
            break
    return []


def spans_hosts(environ: Mapping[str, str], argv: Sequence[str]) -> bool:
    """Whether the job runs on more than one host, as far as it says."""
    if is_launcher(argv) and _launcher_rendezvous(environ, argv):
        return True
    sizes = [("WORLD_SIZE", "LOCAL_WORLD_SIZE"), *((names[1], names[3]) for names in _MPI_VARIABLES)]
    if any((_number(environ, size) or 1) > (_number(environ, local) or math.inf) for size, local in sizes):
        return True
    if nodes := _number(environ, "SLURM_JOB_NUM_NODES") or _number(environ, "SLURM_NNODES"):
        return nodes > 1
    # One rank to a pod, as Kubernetes operators start them.
    is_remote = environ.get("MASTER_ADDR", "localhost") not in ("localhost", "127.0.0.1", "::1")
    return is_remote and (_number(environ, "WORLD_SIZE") or 1) > 1 and "LOCAL_WORLD_SIZE" not in environ


def is_server(argv: Sequence[str]) -> bool:
    """Whether the process starts many jobs as its children: a notebook server, Ray or a sweep agent."""
    program, path, arguments = _program(argv)
    if program == "wandb":
        return arguments[:1] in (["agent"], ["launch-agent"])
    in_ray = "ray" in path.parts and not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_ray or program.startswith("ray.") or (bool(_SERVERS.fullmatch(program)) and program not in _NOT_SERVERS)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _torch_placement(environ: Mapping[str, str]) -> Placement | None:
    rank, local_rank = _number(environ, "RANK"), _number(environ, "LOCAL_RANK")
    if rank is None or (local_rank is None and (_number(environ, "WORLD_SIZE") or 1) == 1):
        return None
    if local_rank is None and (outer := _mpi_placement(environ) or _slurm_placement(environ)):
        return outer._replace(rank=rank)
    return Placement(rank, rank if local_rank is None else local_rank, _number(environ, "LOCAL_WORLD_SIZE") == 1)


def _mpi_placement(environ: Mapping[str, str]) -> Placement | None:
    for names in _MPI_VARIABLES:
        rank, size, local_rank, local_size = (_number(environ, name) for name in names)
        if rank is not None and local_rank is not None and (size or 1) > 1:
            return Placement(rank, local_rank, local_size == 1)
    return None


def _slurm_placement(environ: Mapping[str, str]) -> Placement | None:
    rank = _number(environ, "SLURM_PROCID")
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS") or _number(environ, "SLURM_NTASKS") or 1
    # A batch script is given the variables of task 0 although it is no task.
    if rank is None or tasks == 1 or (rank == 0 and _slurm_step(environ) is None):
        return None
    alone = re.fullmatch(r"1(\(x[0-9]+\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return Placement(rank, _number(environ, "SLURM_LOCALID") or 0, bool(alone) or "SLURM_GPUS_PER_TASK" in environ)


def _slurm_step(environ: Mapping[str, str]) -> int | None:
    step = _number(environ, "SLURM_STEP_ID" if "SLURM_STEP_ID" in environ else "SLURM_STEPID")
    return step if step is not None and step < _FIRST_SPECIAL_SLURM_STEP else None


def _launcher_rendezvous(environ: Mapping[str, str], argv: Sequence[str]) -> str | None:
    """What the launchers of a multi-node job have in common."""
    arguments = _program(argv)[2]

    def option(*names: str) -> str:
        """torchrun takes each option with dashes or underscores, and from a PET_ variable."""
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
    if not _torch_placement(environ) or _number(environ, "GROUP_WORLD_SIZE") == 1 or "MASTER_ADDR" not in environ:
        return None
    job = environ.get("TORCHELASTIC_RUN_ID", "none")
    # With a job id the port is left out: an elastic restart picks a new one.
    return _rendezvous(job, environ["MASTER_ADDR"], environ.get("MASTER_PORT", "") if job == "none" else "")


def _rendezvous(job: str, host: str, port: str) -> str:
    """A job id is preferred to the host, which the first node often calls localhost."""
    return f"{host if job in ('', 'none') else job}:{port}"


def _program(argv: Sequence[str]) -> tuple[str, PurePath, list[str]]:
    """The module or script that an interpreter's command line runs: its name, its path and its arguments."""
    arguments = list(argv[1:])
    while arguments and (argument := arguments.pop(0)) != "-c":
        if argument == "-m":
            return "".join(arguments[:1]), PurePath(), arguments[1:]
        if argument in ("-W", "-X"):
            del arguments[:1]
        elif not argument.startswith("-"):
            path = PurePath(argument)
            return "" if path.suffix == ".py" else path.name.removesuffix(".exe"), path, arguments
    return "", PurePath(), []


def _number(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None
