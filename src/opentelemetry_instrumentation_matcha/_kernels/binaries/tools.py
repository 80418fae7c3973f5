"""Finds and runs cuobjdump and nvdisasm."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from pathlib import Path

from ..._hints import install_extra
from ..errors import KernelFileError

_MOST_SECONDS = 300


class ToolError(Exception):
    """A tool refused its input. The message is its own."""


def remedy() -> str:
    return f"run `{install_extra('kernels')}`"


def copies(tool: str) -> list[str]:
    """The wheel's comes first. A toolkit's is older as a rule, but may know architectures that the wheel's dropped."""
    found = [_in_wheel(tool), shutil.which(tool), *(shutil.which(tool, path=folder) for folder in toolkit_folders())]
    return list(dict.fromkeys(str(Path(path).absolute()) for path in found if path))


def require(tool: str) -> str:
    if not (found := copies(tool)):
        raise KernelFileError(f"NVIDIA's {tool} was not found; {remedy()}")
    return found[0]


def toolkit_folders() -> list[str]:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    return [f"{home}/bin" for home in homes if home]


def run(program: str, *arguments: str, folder: Path | None = None) -> str:
    name = Path(program).name
    try:
        done = subprocess.run(
            [program, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ToolError(f"{name} took over {_MOST_SECONDS} s") from None
    except OSError as error:
        raise ToolError(f"{program} does not start: {error.strerror}") from error
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolError(" ".join(last_line.split()) or f"{name} ended with status {done.returncode}")
    return done.stdout.decode(errors="replace")


@functools.cache
def version(program: str) -> tuple[int, ...]:
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", run(program, "--version"))
    return tuple(map(int, found.groups())) if found else ()


def _in_wheel(tool: str) -> str | None:
    try:
        files = importlib.metadata.files(f"nvidia-cuda-{tool}") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((shutil.which(str(file.locate())) for file in files if file.stem == tool), None)
