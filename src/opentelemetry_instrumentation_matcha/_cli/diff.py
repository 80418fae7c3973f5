"""`matcha diff`: two runs side by side, or more as a sweep."""

from __future__ import annotations

import argparse
import collections
import math
from collections.abc import Sequence
from pathlib import Path

from .._analysis.comparison import gate_failure
from .._analysis.summary import RunSummary, summarize_runs
from .._messages import CommandError, say
from .._records.reader import RunFileError
from .._views.diff_json import as_json
from .._views.diff_tables import side_by_side, sweep
from .._views.results import show

_NAMING_LABELS = ("config", "name", "variant")


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    try:
        found = summarize_runs(arguments.paths, say)
    except RunFileError as error:
        raise CommandError(str(error)) from error
    if len(found) < 2:
        raise CommandError(_only_one(found[0], arguments.paths))
    runs = named(found)
    table = side_by_side if len(runs) == 2 else sweep
    show(as_json(runs) if arguments.json else "\n".join(table(runs)))
    return 0 if arguments.fail_above is None or _passes(runs, arguments.fail_above) else 1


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


def named(runs: Sequence[RunSummary]) -> dict[str, RunSummary]:
    """Runs that would have the same name get their position too."""
    runs_in = collections.Counter(run.path for run in runs)
    names = [_name(run, run.path if runs_in[run.path] == 1 else run.file) for run in runs]
    while repeated := {name for name, uses in collections.Counter(names).items() if uses > 1}:
        names = [f"{name}#{position}" if name in repeated else name for position, name in enumerate(names, 1)]
    return dict(zip(names, runs, strict=True))


def _name(run: RunSummary, source: Path) -> str:
    stem = source.name.removesuffix(".gz").removesuffix(".jsonl")
    if not stem or source.is_fifo() or stem.startswith(f"{run.run_id}."):  # the user did not choose it
        stem = run.run_id
    return next(filter(None, map(run.labels.get, _NAMING_LABELS)), stem)


def _passes(runs: dict[str, RunSummary], limit_pct: float) -> bool:
    (_, baseline), *others = runs.items()
    failures = [f"{name} {failure}" for name, run in others if (failure := gate_failure(baseline, run, limit_pct))]
    for failure in failures:
        say(failure)
    return not failures
