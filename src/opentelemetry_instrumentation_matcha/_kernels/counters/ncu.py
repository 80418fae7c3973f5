"""This module finds Nsight Compute's program, and says what to do about the errors that it prints."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..toolkit import ToolError, toolkit_folders

NO_CONFIG_FILE = {"--config-file": "off"}  # otherwise one in the working folder could set any option
MAX_ERRORS = 20  # to keep in memory; it may print one for every launch

_STANDALONE_FOLDER = "/opt/nvidia/nsight-compute"
_ERROR = "==ERROR== "
_REMEDIES = {
    "ERR_NVGPUCTRPERM": (
        "the driver lets only administrators read the GPU's counters (ERR_NVGPUCTRPERM). Run this with sudo, or in a "
        "container with --cap-add SYS_ADMIN; or have `options nvidia NVreg_RestrictProfilingToAdminUsers=0` put in a "
        "file of /etc/modprobe.d, and the host restarted. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
    ),
    "failed to connect to the CUDA driver": (
        "ncu cannot reach NVIDIA's driver. Run this where `nvidia-smi` works (a container needs --gpus), with no "
        "`stubs` folder on LD_LIBRARY_PATH. Saved reports can be read with no GPU"
    ),
    "driver is not compatible": "this ncu does not suit the driver; install that of the driver's CUDA version",
    "driver resource was unavailable": (
        "another tool holds the GPU's counters; turn off torch.profiler in the command, and pause DCGM "
        "(`dcgmi profile --pause`)"
    ),
    "Failed to load report": (
        "ncu cannot load the report; it is cut off or damaged, or needs a newer Nsight Compute than this one"
    ),
}


def find(given: str | None) -> str:
    """Return the full path of the ncu that the user has named, or else of the first that is installed."""
    if given:
        if not (program := shutil.which(given)):
            raise ToolError(f"{given}: no such program; --ncu takes the path of Nsight Compute's `ncu`")
        return str(Path(program).absolute())
    newest_first = sorted(map(str, Path(_STANDALONE_FOLDER).glob("2*")), reverse=True)
    for folder in (None, *toolkit_folders(), *newest_first):
        # The command of npm-check-updates has the same name, and would edit a package.json.
        if (program := shutil.which("ncu", path=folder)) and "node_modules" not in Path(program).resolve().parts:
            return str(Path(program).absolute())
    raise ToolError(
        "Nsight Compute (ncu) was not found. Install it with the CUDA toolkit, with `conda install -c conda-forge "
        "nsight-compute` or from https://developer.nvidia.com/nsight-compute, or give its path with --ncu"
    )


def as_arguments(options: Mapping[str, str]) -> list[str]:
    """Turn options and their values into the words of a command line."""
    return [word for option in options.items() for word in option]


def errors_in(lines: Iterable[str]) -> list[str]:
    """Pick ncu's errors out of what it and the job have printed."""
    return [line.partition(_ERROR)[2].strip() for line in lines if _ERROR in line]


def unknown_option(errors: Sequence[str]) -> str | None:
    """Return the option that this version is too old for, if any. It says so before it starts anything."""
    found = re.match(r"unrecognised option '(--[a-z-]+)'", errors[0]) if errors else None
    return found[1] if found else None


def remedy(errors: Sequence[str]) -> str | None:
    """Return the cause and the remedy of an error that we know."""
    return next((remedy for sign, remedy in _REMEDIES.items() if any(sign in error for error in errors)), None)


def explain(errors: Sequence[str]) -> str:
    """Return the remedy if there is one, and otherwise ncu's own first words."""
    return remedy(errors) or " ".join(errors[:2])
