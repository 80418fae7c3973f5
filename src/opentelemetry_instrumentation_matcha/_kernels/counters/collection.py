"""A bounded pass of ncu over a command. No option of the user's reaches ncu, so none can change the clocks."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..._job.lineage import OWNER_VARIABLE
from ..._runtime.settings import REPLAYED_VARIABLE
from ..errors import KernelFileError
from . import ncu
from .metrics import BANK_CONFLICTS_METRIC
from .report import SUFFIXES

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
_WHERE_KNOWN = {**ncu.NO_CONFIG_FILE, "--pipeline-boost-state": "dynamic"}
_DISABLED = "OTEL_PYTHON_DISABLED_INSTRUMENTATIONS"
_WITHHELD = (OWNER_VARIABLE, "OTEL_PYTHON_MATCHA_KERNELS", "OTEL_PYTHON_MATCHA_OUTPUT")
_SAVING_S = 10.0
_LEAVING_S = 2.0
_MOST_ERRORS = 20
_MOST_LINE_BYTES = 4096


@dataclass(frozen=True)
class Bounds:
    launches: int
    skip: int
    seconds: float
    kernel_pattern: str | None


@dataclass
class Outcome:
    report: Path | None = None
    status: int = 0
    timed_out: bool = False
    errors: list[str] = field(default_factory=list)


def collect(
    program: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    bounds: Bounds,
    folder: Path,
    show: Callable[[bytes], None],
) -> Outcome:
    """Saves a report in `folder`. What ncu and the command print goes to `show`."""
    report, optional = folder / "pass", dict(_WHERE_KNOWN)
    while True:
        arguments = [program, *ncu.flatten(optional), *_options(bounds, report), *command]
        outcome = _run(arguments, _unmeasured(environment), bounds.seconds, show)
        if not optional.pop(ncu.unknown_option(outcome.errors) or "", None):
            outcome.report = next(filter(Path.is_file, map(report.with_suffix, SUFFIXES)), None)
            return outcome


def _options(bounds: Bounds, report: Path) -> list[str]:
    options = {
        "--clock-control": "none",  # by default it locks them
        "--target-processes": "all",
        "--launch-count": str(bounds.launches),
        "--launch-skip": str(bounds.skip),
        "--kill": "yes",
        "--import-source": "yes",
        "--metrics": BANK_CONFLICTS_METRIC,
        "--export": str(report).replace("%", "%%"),  # it has macros
    }
    if bounds.kernel_pattern:
        options |= {"--kernel-name-base": "demangled", "--kernel-name": f"regex:{bounds.kernel_pattern}"}
    return [*ncu.flatten(options), *(word for section in _SECTIONS for word in ("--section", section))]


def _unmeasured(environment: Mapping[str, str]) -> dict[str, str]:
    """ncu replays each kernel many times, so the energy would be wrong, and a second profiler would clash with it."""
    kept = {name: value for name, value in environment.items() if name not in _WITHHELD}
    return kept | {REPLAYED_VARIABLE: "1", _DISABLED: ",".join(filter(None, [kept.get(_DISABLED), "matcha"]))}


def _run(
    arguments: list[str], environment: Mapping[str, str], seconds: float, show: Callable[[bytes], None]
) -> Outcome:
    outcome = Outcome()
    try:  # in a session of its own, so that the command's children can be ended with it
        process = subprocess.Popen(
            arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        )
    except OSError as error:
        raise KernelFileError(f"{arguments[0]}: {error.strerror}") from error
    relay = threading.Thread(target=_relay, args=(process.stdout, show, outcome.errors), daemon=True)
    try:
        with _ended_by_signals():
            relay.start()
            outcome.status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        outcome.timed_out = True
    finally:
        _end(process)
        relay.join(_LEAVING_S)
    return outcome


def _relay(output: IO[bytes], show: Callable[[bytes], None], errors: list[str]) -> None:
    unfinished = b""
    with output:
        while chunk := os.read(output.fileno(), 1 << 16):
            show(chunk)
            *lines, unfinished = (unfinished[-_MOST_LINE_BYTES:] + chunk).split(b"\n")
            if len(errors) < _MOST_ERRORS:
                errors += ncu.errors_in(line.decode(errors="replace") for line in lines)


def _end(process: subprocess.Popen[bytes]) -> None:
    """On SIGINT ncu saves what it has. A launcher passes SIGTERM on to workers that are not in its group."""
    steps = [(signal.SIGINT, _SAVING_S)] if process.poll() is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
        try:
            for ending, patience in (*steps, (signal.SIGTERM, _LEAVING_S)):
                os.killpg(process.pid, ending)
                deadline = time.monotonic() + patience
                while time.monotonic() < deadline:
                    process.poll()
                    os.killpg(process.pid, 0)
                    time.sleep(0.02)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def _ended_by_signals() -> Iterator[None]:
    """They do not reach ncu's session, so we must live long enough to end it."""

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
