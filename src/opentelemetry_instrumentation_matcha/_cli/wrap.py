"""`matcha wrap`: `matcha run`, with steps and training metrics taken from the command's log lines."""

from __future__ import annotations

import argparse
import os

from .. import _wrapper as wrapper
from .._messages import CommandError, say
from .._wrapper.logs.parser import LogParser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--step-pattern", metavar="REGEX", help="the lines that end a step, with a group for the step's number"
    )
    wrapper.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.json and not arguments.output:
        raise CommandError("`wrap --json` needs --output PATH, so that records do not mix with the job's output")
    try:
        parser = LogParser(arguments.step_pattern)
    except ValueError as error:
        raise CommandError(f"--step-pattern: {error}") from error
    if os.name != "posix":
        say("log lines cannot be read on this system, so only the total is measured")
        return wrapper.measure(arguments, parser=None)
    return wrapper.measure(arguments, parser)
