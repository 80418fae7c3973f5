"""`matcha kernels counters -- COMMAND`: runs the pass, and tells how it went."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..._kernels.counters import ncu
from ..._kernels.counters.collection import Bounds, Outcome, collect
from ..._kernels.counters.model import Profile
from ..._kernels.counters.report import read_report
from ..._messages import CommandError, say
from ..._wrapper.child import original_environment, status_of
from .terminal import between

_LAUNCHES, _MOST_LAUNCHES = 20, 1000
_SECONDS, _MOST_SECONDS = 600, 86_400
_PROFILERS = ("ncu", "nv-nsight-cu-cli", "nsys", "nvprof")


def add_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--launches",
        type=between(1, _MOST_LAUNCHES),
        metavar="N",
        help=f"profile N launches, then end the command (default: {_LAUNCHES})",
    )
    group.add_argument("--skip", type=between(0, 10**9), metavar="N", help="let N matching launches go by first")
    group.add_argument(
        "--timeout",
        type=between(1, _MOST_SECONDS),
        metavar="SECONDS",
        help=f"end the command after this long in any case (default: {_SECONDS})",
    )
    group.add_argument("--output", type=Path, metavar="REPORT", help="keep the report, as this new .ncu-rep file")


def flags_given(arguments: argparse.Namespace) -> list[str]:
    return [f"--{name}" for name in ("launches", "skip", "timeout", "output") if getattr(arguments, name) is not None]


def run(arguments: argparse.Namespace) -> tuple[Profile, int]:
    """With the status to exit with."""
    if os.name != "posix":
        raise CommandError("a pass runs on Linux only; run ncu yourself with --clock-control none, and name its report")
    program, command = ncu.find(arguments.ncu), _resolved(arguments.command)
    pattern = arguments.kernel.pattern if arguments.kernel else None
    bounds = Bounds(arguments.launches or _LAUNCHES, arguments.skip or 0, arguments.timeout or _SECONDS, pattern)
    with tempfile.TemporaryDirectory(prefix="matcha-") as folder:
        with _reserved(arguments.output):
            outcome = collect(program, command, original_environment(), bounds, Path(folder), _to_stderr)
            if not outcome.report:
                raise CommandError(_trouble(outcome, bounds) or _nothing_profiled(bounds))
            if arguments.output:
                shutil.copyfile(outcome.report, arguments.output)
        profile = read_report(outcome.report, program)
    # Once it has its launches ncu ends the command, and may call that a failure.
    trouble = _trouble(outcome, bounds) if len(profile.launches) < bounds.launches else None
    if trouble:
        say(f"only {len(profile.launches)} of {bounds.launches} launches were profiled: {trouble}")
    return profile, 1 if trouble else 0


def _resolved(command: list[str]) -> list[str]:
    """With its program's full path, which ncu cannot take for an option or a file of options."""
    name = command[0]
    if not (program := shutil.which(name)):
        hint = "; no option is passed on to ncu" if name.startswith(("-", "@")) else ""
        raise CommandError(f"{name}: command not found, or not executable{hint}")
    if Path(name).name in _PROFILERS:
        raise CommandError(f"{name} cannot run inside ncu, which matcha starts itself; give the job's own command")
    return [str(Path(program).absolute()), *command[1:]]


@contextlib.contextmanager
def _reserved(path: Path | None) -> Iterator[None]:
    """So that a path which will not do is refused before the pass, and no file is overwritten."""
    try:
        if path:
            path.touch(exist_ok=False)
    except FileExistsError:
        raise CommandError(f"{path} exists already; give --output a new name") from None
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from error
    try:
        yield
    except BaseException as error:
        if path:
            path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise CommandError(f"cannot save the report: {error.strerror}") from error
        raise


def _to_stderr(output: bytes) -> None:
    """Our stdout is for the result alone."""
    with contextlib.suppress(OSError):
        while output:
            output = output[os.write(2, output) :]


def _trouble(outcome: Outcome, bounds: Bounds) -> str | None:
    if remedy := ncu.remedy(outcome.errors):
        return remedy
    if outcome.timed_out:
        return f"the pass was stopped after {bounds.seconds} s; raise --timeout, or lower --skip or --launches"
    if outcome.errors:
        return f"ncu failed: {ncu.explain(outcome.errors)}"
    return f"ncu ended with status {status_of(outcome.status)}" if outcome.status else None


def _nothing_profiled(bounds: Bounds) -> str:
    if bounds.kernel_pattern or bounds.skip:
        return "no kernel was profiled; check --kernel against the kernels' names, and --skip against their launches"
    return "no kernel was profiled, since the command launched none on an NVIDIA GPU"
