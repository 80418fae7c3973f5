"""`matcha report`: what a run used, where it went and what is worth a look, for a terminal, a browser or a program."""

from __future__ import annotations

import argparse
import functools
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .._analysis.detail import DetailedProcess
from .._analysis.report.model import Report, build
from .._analysis.summary import read_runs, summarize
from .._energy.tariff import Tariff
from .._messages import CommandError, say
from .._records.reader import RunFileError
from .._runtime.settings import parse_setting, read_settings
from .._views.report.as_html import MOST_RUNS, as_html, charting_library
from .._views.report.as_json import as_json
from .._views.report.as_text import Screen
from .._views.report.target import check_target, write_page
from .._views.results import show
from .diff import named

_DEFAULT_PAGE = Path("matcha-report.html")
_LEAST_WIDTH, _MOST_WIDTH = 60, 110
_FACTORS = {
    "price_per_kwh": ("PRICE", "the price of a kWh, in any currency"),
    "co2_g_per_kwh": ("GRAMS", "the grams of CO2 in a kWh"),
    "pue": ("FACTOR", "the facility's overhead, as a factor on cost and carbon"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="run files or folders; several runs are overlaid")
    add(
        "--html",
        nargs="?",
        const=_DEFAULT_PAGE,
        type=Path,
        metavar="FILE",
        help="also write a self-contained page (default: %(const)s)",
    )
    add("--json", action="store_true", help="print JSON in place of the text")
    for name, (metavar, meaning) in _FACTORS.items():
        add(f"--{name.replace('_', '-')}", type=functools.partial(_factor, name), metavar=metavar, help=meaning)


def run(arguments: argparse.Namespace) -> int:
    if arguments.html:  # before reading, which can take a while
        check_target(arguments.html)
        library = charting_library()
    reports = _read(arguments.paths, Tariff(*(getattr(arguments, name) for name in Tariff._fields)))
    if arguments.html:
        if len(reports) > MOST_RUNS:
            raise CommandError(f"a page holds at most {MOST_RUNS} runs, and these are {len(reports)}; name fewer files")
        write_page(arguments.html, as_html(reports, library))
    show(as_json(reports) if arguments.json else _as_text(reports))
    if arguments.html:
        say(f"wrote {arguments.html}")
    return 0


def _factor(name: str, text: str) -> float:
    try:
        return float(parse_setting(name, text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, got: {text!r}") from None


def _read(paths: Sequence[Path], given: Tariff) -> list[Report]:
    try:
        found = read_runs(paths, say, DetailedProcess)
    except RunFileError as error:
        raise CommandError(str(error)) from error
    runs = named([summarize(processes, path) for processes, path in found])
    default = read_settings({}, os.environ).tariff
    return [
        build(name, run, processes, given, default)
        for (name, run), (processes, _) in zip(runs.items(), found, strict=True)
    ]


def _as_text(reports: Sequence[Report]) -> str:
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(max(shutil.get_terminal_size((100, 24)).columns, _LEAST_WIDTH), _MOST_WIDTH)
    return Screen(width, colour=colour).render(reports)
