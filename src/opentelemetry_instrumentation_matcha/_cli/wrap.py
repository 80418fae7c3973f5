"""`matcha wrap`: `matcha run`, with steps and training metrics taken from the command's log lines."""

from __future__ import annotations

import argparse
import os

from .._messages import CommandError, say
from .._wrapper.logs.parser import LogParser
from .._wrapper.session import measure
from . import run as matcha_run

_SUFFIX_INTERVAL_MS = 100  # between power readings, so that the estimate on a line is fresh


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments."""
    parser.add_argument(
        "--step-pattern", metavar="REGEX", help="the lines that end a step, with a group for the step's number"
    )
    matcha_run.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Runs the job, and gives its exit status."""
    if arguments.json and not arguments.output:
        raise CommandError("`wrap --json` needs --output PATH, so that records do not mix with the job's output")
    try:
        parser = LogParser(arguments.step_pattern)
    except ValueError as error:
        raise CommandError(f"--step-pattern: {error}") from error
    if os.name != "posix":
        say("log lines cannot be read on this system, so only the total is measured")
        return matcha_run.run(arguments)
    return measure(matcha_run.read_options(arguments, _SUFFIX_INTERVAL_MS), parser)
