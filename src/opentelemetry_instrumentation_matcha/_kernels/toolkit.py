"""This module finds and runs the programs of NVIDIA's CUDA toolkit, such as cuobjdump and nvdisasm."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from .._hints import install_extra

_TIMEOUT_S = 300  # only to end a tool that hangs: a cubin takes about a second


class ToolError(Exception):
    """One of NVIDIA's tools is missing or has failed. The message gives the cause and any remedy."""


def install_hint() -> str:
    """Say how to install current copies of cuobjdump and nvdisasm."""
    return f"run `{install_extra('kernels')}`"


def toolkit_folders() -> list[str]:
    """List the folders in which a CUDA toolkit may keep its programs."""
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return [f"{home}/bin" for home in homes if home]


def find_all(tool: str) -> list[str]:
    """List every copy of a tool, with that of the `kernels` extra first.

    A toolkit's copy is older as a rule, but may know architectures that the extra's has dropped.
    """
    found = [_in_wheel(tool), *(shutil.which(tool, path=folder) for folder in (None, *toolkit_folders()))]
    return list(dict.fromkeys(str(Path(path).absolute()) for path in found if path))


def _in_wheel(tool: str) -> str | None:
    try:
        files = importlib.metadata.files(f"nvidia-cuda-{tool}") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((shutil.which(str(file.locate())) for file in files if file.stem == tool), None)


def run(program: str, *arguments: str, folder: Path | None = None) -> str:
    """Run a tool in a folder and return what it prints, or raise ToolError."""
    name = Path(program).name
    try:
        done = subprocess.run(
            [program, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name} took over {_TIMEOUT_S} s") from None
    except OSError as error:
        raise ToolError(f"{program} does not start: {error.strerror}") from error
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(" ".join(last_line.split()) or f"{name} ended with status {done.returncode}")
    return done.stdout.decode(errors="replace")


@functools.cache
def version(program: str) -> tuple[int, ...]:
    """Return a tool's version, such as (13, 4, 92), or an empty tuple if it gives none."""
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run(program, "--version"))
    return tuple(map(int, found.groups())) if found else ()
