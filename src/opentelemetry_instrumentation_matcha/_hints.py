"""Spells the commands that install what is missing, into this environment however it was made.

None names this project: it is not on PyPI, where the name could be a stranger's, and its clone may be gone.
"""

from __future__ import annotations

import shlex
import shutil
import sys
from importlib.util import find_spec

OURS = "opentelemetry-instrumentation-matcha"


def pip(verb: str, *arguments: str) -> str:
    """Give a pip command for this Python, named by its path, since under pipx the pip on PATH is the job's."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", verb, *arguments])
    if shutil.which("uv"):
        return shlex.join(["uv", "pip", verb, "--python", sys.executable, *arguments])
    return shlex.join(["pip", "--python", sys.executable, verb, *arguments])


def install_extra(extra: str) -> str:
    """Give the command that installs an extra's packages."""
    from importlib import metadata

    try:
        declared = [line.partition(";") for line in metadata.requires(OURS) or ()]
    except metadata.PackageNotFoundError:  # a clone on PYTHONPATH
        declared = []
    wanted = [requirement for requirement, _, marker in declared if f"extra == '{extra}'" in marker]
    if any(requirement.startswith("opentelemetry") for requirement in wanted):
        # They pin each other, and pip keeps in step only those that it is asked for.
        wanted += [name for name, _, marker in declared if name.startswith("opentelemetry") and not marker]
    return pip("install", *(wanted or [f".[{extra}]"]))
