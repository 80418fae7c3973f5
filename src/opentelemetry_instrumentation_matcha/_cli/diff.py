"""`matcha diff` compares two runs side by side, or more as a sweep."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from .._analysis.comparison import gate_failures, named
from .._analysis.summary import RunSummary, summarize_runs
from .._messages import CommandError, say
from .._records.reader import RunFileError
from .._views.diff import diff_document, diff_json
from .._views.stdout import print_document, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="run files or folders; the first run is the baseline"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PCT",
        help="exit with 1 if a run's energy per step (or its total, without steps) is over PCT%% above the baseline's",
    )


def run(arguments: argparse.Namespace) -> int:
    """Prints the comparison, and returns 1 if a run fails the gate."""
    try:
        found = summarize_runs(arguments.paths, say)
    except RunFileError as error:
        raise CommandError(str(error)) from error
    if len(found) < 2:
        raise CommandError(_only_one(found[0], arguments.paths))
    runs = named(found)
    if arguments.json:
        print_json(diff_json(runs))
    else:
        print_document(diff_document(runs))
    failures = [] if arguments.fail_above is None else gate_failures(runs, arguments.fail_above)
    for failure in failures:
        say(failure)
    return 1 if failures else 0


def _percentage(text: str) -> float:
    try:
        if math.isfinite(value := float(text.strip().removesuffix("%"))):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 5 or 2.5%")


def _only_one(run: RunSummary, paths: Sequence[Path]) -> str:
    if len(paths) == 1:
        return f"diff needs at least 2 runs, and {paths[0]} holds only one; name another file or folder"
    return f"diff needs at least 2 runs, and these files are all of one: they share a launch and the id {run.run_id}"
