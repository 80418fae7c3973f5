"""Finds a run id on which all the processes of a job agree, and which no other job has."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import PurePath

from . import launchers, proc, ray_train
from .commands import read_text

# Of the few variables that they pass on to other hosts, DeepSpeed's start with PYTHON and Open MPI's with OMPI_.
_PASSED_ON = ("PYTHON_MATCHA_RUN", "OMPI_MATCHA_RUN")
# What may differ between the nodes of one job: options that place a node, and the time at which it was started.
_NODE_OPTION = re.compile(
    r"-*([\w.]*\.)?((node|machine|local|global|group|master|dist)[-_]?)?(rank|node|host|hostname|addr|ip|url)([-_]id)?"
)
_DATE = re.compile(r"20[0-9]{2}[-_]?[01][0-9][-_]?[0-3][0-9][-_T:.0-9]*|[0-9]{10,}")


def derive_run_id(environ: Mapping[str, str], argv: Sequence[str]) -> str | None:
    """Return an id that every process of a job arrives at on its own, or None if nothing ties them together."""
    if worker := ray_train.current_worker():
        return ray_train.driver_run_id() or f"ray-{digest(worker.train_id)}"
    for passed in filter(None, map(environ.get, _PASSED_ON)):
        with contextlib.suppress(ValueError):
            return os.fsdecode(bytes.fromhex(passed))
    rendezvous = launchers.rendezvous(environ, argv)
    if job := launchers.scheduler_job(environ):
        # The nodes of one torchrun job may each have been started as a step of their own.
        step = None if rendezvous else launchers.slurm_step(environ)
        return f"slurm-{job}" if step is None else f"slurm-{job}.{step}"
    if mpi_job := launchers.mpi_job(environ):
        return f"mpi-{digest(mpi_job)}"
    if rendezvous:
        return _of_rendezvous(rendezvous)
    return _of_torchrun_folder(environ)


def is_provisional(run_id: str, environ: Mapping[str, str], argv: Sequence[str]) -> bool:
    """Whether a derived id says only where the launchers meet, and they can agree on a better one there."""
    rendezvous = launchers.rendezvous(environ, argv)
    return bool(rendezvous and rendezvous.can_agree and run_id == _of_rendezvous(rendezvous))


def pass_to_other_hosts(run_id: str | None, environ: MutableMapping[str, str]) -> None:
    """Have a launcher give a run id to what it starts. With None, pass such an id no further."""
    for name in _PASSED_ON:
        if run_id:
            environ[name] = os.fsencode(run_id).hex()  # which no shell on the way can misread
        else:
            environ.pop(name, None)


def launch_id(environ: Mapping[str, str]) -> str:
    """Return what the ranks of one launch share with no earlier launch, even of the same run."""
    if worker := ray_train.current_worker():
        return f"{worker.train_id} {environ.get('MASTER_PORT')}"
    step = launchers.slurm_step(environ)
    launch = launchers.mpi_job(environ) or (step is not None and f"{launchers.scheduler_job(environ)}.{step}")
    return f"{launch or _of_torchrun_folder(environ) or id_of_parent()} {launchers.attempt(environ)}"


def id_of_parent() -> str:
    """Return an id that the children of this process's parent share."""
    parent = os.getppid()
    return digest(f"{socket.gethostname()} {parent} {proc.start_time(parent)}")


def digest(text: str) -> str:
    """Shorten any text to twelve hexadecimal digits, the same in every process."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _of_rendezvous(rendezvous: launchers.Rendezvous) -> str:
    """One job after another meets at the same address, so what it runs counts too."""
    # A name is preferred to the host, which the first node often calls localhost.
    where = rendezvous.name or rendezvous.host
    script, *arguments = rendezvous.command or [""]
    source = read_text(script) if script.endswith(".py") else ""
    what = [PurePath(script).name, source, *_same_on_all_nodes(arguments)]
    return f"torchrun-{digest(repr([where, rendezvous.port, *what]))}"


def _same_on_all_nodes(arguments: Sequence[str]) -> Iterator[str]:
    is_value_of_node_option = False
    for argument in arguments:
        name, equals, _ = argument.partition("=")
        is_node_option = bool(equals or name.startswith("-")) and bool(_NODE_OPTION.fullmatch(name))
        if not is_node_option and not (is_value_of_node_option and not argument.startswith("-")):
            yield _DATE.sub("", argument)
        is_value_of_node_option = is_node_option and not equals


def _of_torchrun_folder(environ: Mapping[str, str]) -> str | None:
    error_file = environ.get("TORCHELASTIC_ERROR_FILE")  # <folder of this launch>/attempt_N/<rank>/error.json
    return f"torchrun-{digest(str(PurePath(error_file).parent.parent.parent))}" if error_file else None
