"""`matcha upload`: replays run files to an OTLP endpoint, with their original ids and times."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._messages import printable
from .._upload.replay import upload
from . import otlp_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a run file, or a folder of them")
    otlp_flags.add_arguments(parser)
    parser.add_argument("--retry", action="store_true", help="also send what the endpoint refused before")
    parser.add_argument("--force", action="store_true", help="send everything, even what was sent before")


def run(arguments: argparse.Namespace) -> int:
    """Uploads the files, and gives the exit status."""
    os.environ.update(otlp_flags.as_variables(arguments))
    print(printable(upload(arguments.paths, force=arguments.force, retry=arguments.retry)))
    return 0
