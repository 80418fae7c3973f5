"""This module reads the saved files of a pass: CSV, or a report, which ncu exports for us without needing a GPU."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..._files import MAX_LINE_LENGTH, FileError, open_text
from ..toolkit import ToolError
from . import ncu
from .model import Profile
from .pages import NoCountersError, read_pages

MAX_REPORT_BYTES = 2 * 10**9  # its pages pass through a temporary file and then memory
_EXPORT_TIMEOUT_S = 600  # only to end an ncu that hangs
_REPORT_MAGIC = b"NVR\0"
_LAUNCH_PAGES = ({"--page": "raw", "--print-units": "base"}, {"--page": "details", "--print-units": "base"})
_SOURCE_PAGES = ({"--page": "source", "--print-source": "sass"}, {"--page": "source", "--print-source": "cuda,sass"})


def read_profile(paths: Sequence[Path], given_ncu: str | None) -> Profile:
    """Put the files of one pass together, or raise FileError or ToolError. Only a report needs ncu."""
    profile = Profile()
    for path in paths:
        if not path.exists():
            raise FileError(f"{path}: no such file; to profile a command, put -- before it")
        part = read_report(path, ncu.find(given_ncu)) if _is_report(path) else _read_csv(path)
        if not profile.is_same_pass(part):
            raise FileError(f"{path} is of another pass than {paths[0]}; read one pass at a time")
        profile.merge(part)
    return profile


def read_report(path: Path, program: str) -> Profile:
    """Have the ncu at `program` export each page of a report, and read them."""
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise FileError(f"{path}: over {MAX_REPORT_BYTES // 10**9} GB; profile fewer launches")
    profile = Profile()
    for page in _LAUNCH_PAGES:
        profile.merge(_export(path, program, page | ncu.NO_CONFIG_FILE))
    for page in _SOURCE_PAGES:
        with contextlib.suppress(NoCountersError):  # a report may have no instructions, or no source lines
            profile.merge(_export(path, program, page | ncu.NO_CONFIG_FILE))
    return profile


def _is_report(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # looking into a pipe would take from it
            with path.open("rb") as file:
                return file.read(len(_REPORT_MAGIC)) == _REPORT_MAGIC or path.suffix == ".ncu-repz"
    return False


def _read_csv(path: Path) -> Profile:
    with open_text(path) as text:
        return read_pages(path, iter(lambda: text.readline(MAX_LINE_LENGTH), ""))


def _export(path: Path, program: str, options: Mapping[str, str]) -> Profile:
    # ncu spells C++ names in its own way, so we ask for symbols and demangle them as a trace does.
    command = [program, "--import", str(path.absolute()), "--csv", "--print-kernel-base", "mangled"]
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            status = subprocess.run(
                command + ncu.as_arguments(options),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=_EXPORT_TIMEOUT_S,
            ).returncode
        except subprocess.TimeoutExpired:
            raise ToolError(f"{path}: ncu took over {_EXPORT_TIMEOUT_S} s to read it") from None
        except OSError as error:
            raise ToolError(f"{program}: {error.strerror}") from error
        output.seek(0)
        if not status:
            return read_pages(f"{path}, {options['--page']} page", output)
        errors = ncu.errors_in(output)
    if (unknown := ncu.unknown_option(errors)) in options.keys() & ncu.NO_CONFIG_FILE.keys():
        return _export(path, program, {name: value for name, value in options.items() if name != unknown})
    raise NoCountersError(f"{path}: {ncu.explain(errors) or f'ncu ended with status {status}'}")
