"""This module runs ncu over a command, for a bounded number of launches and a bounded time. That is called a pass.

No option of the user's reaches ncu, so none can change the GPU's clocks.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..._files import FileError
from ..toolkit import ToolError
from . import ncu
from .metrics import BANK_CONFLICTS_METRIC
from .model import Profile
from .reader import read_report

_SECTIONS = (
    "SpeedOfLight",
    "LaunchStats",
    "Occupancy",
    "ComputeWorkloadAnalysis",
    "MemoryWorkloadAnalysis",
    "WarpStateStats",
    "SourceCounters",
)
# An ncu that is too old for one of these does not do what it turns off, either.
_NEWER_OPTIONS = {**ncu.NO_CONFIG_FILE, "--pipeline-boost-state": "dynamic"}
_PROFILERS = ("ncu", "nv-nsight-cu-cli", "nsys", "nvprof")
_SAVE_WAIT_S = 10.0  # for ncu to write its report after SIGINT
_EXIT_WAIT_S = 2.0  # for the command to end after SIGTERM
_MAX_LINE_BYTES = 4096  # kept of an unfinished line, since a progress bar may never finish one


@dataclass(frozen=True)
class Bounds:
    """Bounds say which launches a pass profiles, and when it gives up."""

    launches: int
    skip: int
    seconds: float
    kernel_pattern: str | None


@dataclass
class _Outcome:
    """An outcome says how a run of ncu ended."""

    status: int = 0
    timed_out: bool = False
    errors: list[str] = field(default_factory=list)


def profile_command(
    command: Sequence[str], environment: Mapping[str, str], bounds: Bounds, given_ncu: str | None, keep_as: Path | None
) -> tuple[Profile, str | None]:
    """Run a pass, and return its profile with a warning if it fell short. It raises ToolError or FileError.

    What ncu and the command print goes to stderr. The report is copied to `keep_as`, which must be a new file.
    """
    if os.name != "posix":
        raise ToolError("a pass runs on Linux only; run ncu yourself with --clock-control none, and name its report")
    program, command = ncu.find(given_ncu), _with_full_path(command)
    with tempfile.TemporaryDirectory(prefix="matcha-") as folder:
        stem = Path(folder, "pass")
        with _reserved(keep_as) if keep_as else contextlib.nullcontext():
            outcome = _run_ncu(program, [*_options(bounds, stem), *command], environment, bounds.seconds)
            if not (report := next(Path(folder).glob(f"{stem.name}.ncu-rep*"), None)):  # .ncu-repz if compressed
                raise ToolError(_failure(outcome, bounds) or _why_nothing_was_profiled(bounds))
            if keep_as:
                shutil.copyfile(report, keep_as)
        profile = read_report(report, program)
    # Once it has its launches ncu ends the command, and may call that a failure.
    if len(profile.launches) < bounds.launches and (failure := _failure(outcome, bounds)):
        return profile, f"only {len(profile.launches)} of {bounds.launches} launches were profiled: {failure}"
    return profile, None


def _with_full_path(command: Sequence[str]) -> list[str]:
    """Give the program by its full path, which ncu cannot take for an option or a file of options."""
    name = command[0]
    if not (program := shutil.which(name)):
        hint = "; no option is passed on to ncu" if name.startswith(("-", "@")) else ""
        raise ToolError(f"{name}: command not found, or not executable{hint}")
    if Path(name).name in _PROFILERS:
        raise ToolError(f"{name} cannot run inside ncu, which matcha starts itself; give the job's own command")
    return [str(Path(program).absolute()), *command[1:]]


@contextlib.contextmanager
def _reserved(path: Path) -> Iterator[None]:
    """Create the file now, so that a bad path is refused before the pass. Remove it if the pass fails."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise FileError(f"{path} exists already; give --output a new name") from None
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
    try:
        yield
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise FileError(f"cannot save the report: {error.strerror}") from error
        raise


def _options(bounds: Bounds, report_stem: Path) -> list[str]:
    options = {
        "--clock-control": "none",  # by default it locks them
        "--target-processes": "all",
        "--launch-count": str(bounds.launches),
        "--launch-skip": str(bounds.skip),
        "--kill": "yes",
        "--import-source": "yes",
        "--metrics": BANK_CONFLICTS_METRIC,
        "--export": str(report_stem).replace("%", "%%"),  # % begins a macro
    }
    if bounds.kernel_pattern:
        options |= {"--kernel-name-base": "demangled", "--kernel-name": f"regex:{bounds.kernel_pattern}"}
    return [*ncu.as_arguments(options), *(word for section in _SECTIONS for word in ("--section", section))]


def _failure(outcome: _Outcome, bounds: Bounds) -> str | None:
    if remedy := ncu.remedy(outcome.errors):
        return remedy
    if outcome.timed_out:
        return f"the pass was stopped after {bounds.seconds} s; raise --timeout, or lower --skip or --launches"
    if outcome.errors:
        return f"ncu failed: {ncu.explain(outcome.errors)}"
    if outcome.status < 0:
        return f"ncu was ended by signal {-outcome.status}"
    return f"ncu ended with status {outcome.status}" if outcome.status else None


def _why_nothing_was_profiled(bounds: Bounds) -> str:
    if bounds.kernel_pattern or bounds.skip:
        return "no kernel was profiled; check --kernel against the kernels' names, and --skip against their launches"
    return "no kernel was profiled, since the command launched none on an NVIDIA GPU"


# The process


def _run_ncu(program: str, arguments: Sequence[str], environment: Mapping[str, str], seconds: float) -> _Outcome:
    """Run ncu, and again without any of the newer options that it does not know."""
    options = dict(_NEWER_OPTIONS)
    while True:
        outcome = _run([program, *ncu.as_arguments(options), *arguments], environment, seconds)
        if not options.pop(ncu.unknown_option(outcome.errors) or "", None):
            return outcome


def _run(command: list[str], environment: Mapping[str, str], seconds: float) -> _Outcome:
    outcome = _Outcome()
    try:  # in a session of its own, so that the command's children can be ended with it
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        raise ToolError(f"{command[0]}: {error.strerror}") from error
    relay = threading.Thread(target=_relay, args=(process.stdout, outcome.errors), daemon=True)
    try:
        with _exiting_on_signals():
            relay.start()
            outcome.status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        outcome.timed_out = True
    finally:
        _end_group(process)
        relay.join(_EXIT_WAIT_S)
    return outcome


def _relay(output: IO[bytes], errors: list[str]) -> None:
    """Copy the output to our stderr, since stdout is for the result alone, and collect ncu's errors from it."""
    unfinished = b""
    with output:
        while chunk := os.read(output.fileno(), 1 << 16):
            *lines, unfinished = (unfinished[-_MAX_LINE_BYTES:] + chunk).split(b"\n")
            if len(errors) < ncu.MAX_ERRORS:
                errors += ncu.errors_in(line.decode(errors="replace") for line in lines)
            with contextlib.suppress(OSError):
                while chunk:
                    chunk = chunk[os.write(2, chunk) :]


def _end_group(process: subprocess.Popen[bytes]) -> None:
    """End ncu and all that it started.

    On SIGINT ncu saves what it has. A launcher passes SIGTERM on to workers that are not in its group.
    """
    interrupt = [(signal.SIGINT, _SAVE_WAIT_S)] if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
        try:
            for number, wait_s in (*interrupt, (signal.SIGTERM, _EXIT_WAIT_S)):
                os.killpg(process.pid, number)
                deadline = time.monotonic() + wait_s
                while time.monotonic() < deadline:
                    process.poll()
                    os.killpg(process.pid, 0)
                    time.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit. They do not reach ncu's session, so we must live to end it."""

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    numbers = [one for one in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
