"""Adds up the summaries of ranks that have no common launcher to do it, as under `mpirun` and `srun`.

No rank waits for another. Each leaves its figures in a temporary folder, and the one that finds all of its host's there
adds them up. It leaves that sum in the run folder, where the one that finds all of the job's does the same.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from .._files import replace_file
from .._job.launchers import Placement
from .._job.run_ids import digest
from .._records.model import LAUNCH_SPREAD_S
from .work import NO_WORK, WorkTotals


class GpuFigures(msgspec.Struct):
    """What one GPU used."""

    model: str
    energy_j: float
    avg_power_w: float
    peak_power_w: float


class Figures(msgspec.Struct):
    """What some ranks used."""

    ranks: int
    gpus: dict[str, GpuFigures]  # by an id that is unique across hosts
    duration_s: float
    readings: int
    end_s: float  # in Unix time
    is_incomplete: bool
    is_worth_reporting: bool
    work: WorkTotals = NO_WORK

    @classmethod
    def sum_of(cls, parts: Sequence[Figures]) -> Figures:
        """Add up ranks. Where the system has no way to claim a GPU, several may have it, and it counts once."""
        gpus = sorted((gpu for part in parts for gpu in part.gpus.items()), key=lambda gpu: gpu[1].energy_j)
        return cls(
            sum(part.ranks for part in parts),
            dict(gpus),
            max(part.duration_s for part in parts),
            max(part.readings for part in parts),
            max(part.end_s for part in parts),
            any(part.is_incomplete for part in parts),
            any(part.is_worth_reporting for part in parts),
            WorkTotals.of_ranks([part.work for part in parts]),
        )


def totals(own: Figures, place: Placement, launch: str, output: str | None) -> Iterator[Figures]:
    """Leave a rank's figures for the others, and yield the totals that they complete: the host's, and then the job's.

    Args:
        launch: What these ranks share with no others.
        output: The path of the run file or folder.
    """
    began_s = own.end_s - own.duration_s
    with contextlib.suppress(OSError, msgspec.DecodeError):  # then there is no total
        folder = Path(tempfile.gettempdir(), f"matcha-{digest(f'{launch} {socket.gethostname()}')}")
        if not (host := _add(own, folder, place.rank, place.local_size or place.size, began_s)):
            return
        yield host
        if host.ranks != place.size and output and output.endswith(os.sep):
            host.is_incomplete |= not host.gpus  # its driver may have failed
            if job := _add(host, Path(output, f".matcha-{digest(launch)}"), place.rank, place.size, began_s):
                yield job


def _add(part: Figures, folder: Path, rank: int, expected: int | None, began_s: float) -> Figures | None:
    """Leave a part in the folder. If that makes it whole, remove the folder and return the sum."""
    if expected is None:
        return None
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(own := folder / f"{rank}+{part.ranks}", msgspec.json.encode(part))
    # The names give the count, so that only the last of thousands reads the files.
    files = [file for file in folder.iterdir() if file.name.partition("+")[2].isdecimal()]
    if sum(int(file.name.partition("+")[2]) for file in files) != expected:
        return None
    if {file.lstat().st_uid for file in files} != {own.lstat().st_uid}:  # any user can make a folder in /tmp
        return None
    parts = [msgspec.json.decode(file.read_bytes(), type=Figures) for file in files]
    if any(each.end_s < began_s - LAUNCH_SPREAD_S for each in parts):  # it is left over from a launch that was killed
        return None
    shutil.rmtree(folder.rename(f"{folder}.{rank}"), ignore_errors=True)  # of two that end together, one can rename it
    return Figures.sum_of(parts)
