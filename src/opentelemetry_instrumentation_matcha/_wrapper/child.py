"""Starts the command as a shell would, and gives its status as a shell does."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path


class StartError(Exception):
    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
        absent = "its interpreter was not found" if os.path.isfile(program) else "command not found"  # noqa: PTH113
        super().__init__(f"{program}: {absent if missing else error.strerror}")
        self.status = 127 if missing else 126


def original_environment() -> dict[str, str]:
    """Without the LC_CTYPE that Python gives itself in the C locale."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        if not any(entry.startswith(b"LC_CTYPE=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")):
            environment.pop("LC_CTYPE", None)
    return environment


def check_exists(program: str) -> None:
    """So that a mistyped command leaves no run behind."""
    if not (shutil.which(program) or shutil.which(program, os.F_OK) or os.path.lexists(program)):
        raise StartError(program, OSError(errno.ENOENT, ""))


def start(
    command: Sequence[str], environment: Mapping[str, str], stdout: int | None, stderr: int | None
) -> subprocess.Popen[bytes]:
    def spawn(*prefix: str) -> subprocess.Popen[bytes]:
        # Inherited descriptors stay open: MPI and make talk to their children through them.
        return subprocess.Popen([*prefix, *command], env=environment, stdout=stdout, stderr=stderr, close_fds=False)

    try:
        try:
            return spawn()
        except OSError as error:
            if error.errno != errno.ENOEXEC or os.name != "posix":
                raise
            return spawn("/bin/sh", "-c", 'exec "$0" "$@"')  # a script with no #! line
    except OSError as error:
        raise StartError(command[0], error) from error


def status_of(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode
