"""Keeps ``opentelemetry-instrument`` from taking the job's flags for its own. It imports this before it parses them.

The argparse of older Pythons looks for abbreviations in the whole command line, and stops at one that is ambiguous:
a script's ``--bs`` because of ``--bsp_*``, and its ``--match`` because of our ``--matcha_*``. It looks no further
than a ``--``.
"""

from __future__ import annotations

import sys
from pathlib import Path


def _separate_command(argv: list[str]) -> None:
    at = 1
    while at < len(argv) and argv[at].startswith("--") and argv[at] != "--":
        at += 1 if "=" in argv[at] else 2  # each flag of a setting takes one value
    if at < len(argv) and not argv[at].startswith("-"):
        argv.insert(at, "--")


if sys.argv and Path(sys.argv[0]).stem == "opentelemetry-instrument":
    _separate_command(sys.argv)
