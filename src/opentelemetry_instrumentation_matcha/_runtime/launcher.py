"""Keeps a launcher's parser away from the flags of the command that it launches.

The argparse of older Pythons looks for abbreviations in the whole command line, and stops at one that is ambiguous: a
script's ``--bs`` would be, because of ``--bsp_*``. It looks no further than a ``--``. ``opentelemetry-instrument``
imports this module, through an entry point, before it parses its own flags.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path


def with_command_apart(argv: Sequence[str], switches: Sequence[str] = ()) -> list[str]:
    """Put ``--`` before the command. The first word names the launcher, whose flags but `switches` take one value."""
    words, at = list(argv), 1
    while at < len(words) and (word := words[at]).startswith("--") and word != "--":
        at += 1 if "=" in word or any(switch.startswith(word) for switch in switches) else 2
    if at < len(words) and not words[at].startswith("-"):
        words.insert(at, "--")
    return words


if sys.argv and Path(sys.argv[0]).stem == "opentelemetry-instrument":
    sys.argv[:] = with_command_apart(sys.argv)
