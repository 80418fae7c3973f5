"""`matcha skills install` copies the packaged skill to where coding agents look for one."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._messages import CommandError
from .._skill import FOLDERS, install_skill


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    summary = f"Put the skill in {' and '.join(map(str, FOLDERS))}, overwriting no edited file"
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    install = actions.add_parser("install", help=summary, description=summary)
    install.add_argument(
        "project",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="the project (default: the current folder), or your home folder for all projects",
    )


def run(arguments: argparse.Namespace) -> int:
    """Installs a copy for each kind of agent, and returns 1 if one could not be written."""
    project = os.path.expanduser(arguments.project)  # noqa: PTH111  Path's raises for an unknown user
    if not os.path.isdir(project):  # noqa: PTH112
        raise CommandError(f"{project} is not a folder")
    return 0 if install_skill(Path(project)) else 1
