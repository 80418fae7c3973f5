"""`matcha report` shows what a run used, where that went and what is worth a look."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from .._analysis.report.model import build_reports
from .._analysis.runs import read_runs
from .._energy.tariff import Tariff
from .._messages import CommandError, say
from .._records.reader import RunFileError
from .._runtime.settings import read_settings
from .._views.report.as_json import report_json
from .._views.report.layout import ReportDocument
from .._views.report.page import check_page, write_page
from .._views.stdout import print_document, print_json
from .flag_values import add_factors

_DEFAULT_PAGE = Path("matcha-report.html")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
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
    add_factors(parser, *Tariff._fields)


def run(arguments: argparse.Namespace) -> int:
    """Prints the report, and with `--html` writes it as a page too."""
    if arguments.html:
        check_page(arguments.html)  # before reading, which can take a while
    try:
        runs = read_runs(arguments.paths, say)
    except RunFileError as error:
        raise CommandError(str(error)) from error
    given = Tariff(**{name: getattr(arguments, name) for name in Tariff._fields})
    reports = build_reports(runs, given, default=read_settings({}, os.environ).tariff)
    if arguments.html:
        write_page(arguments.html, reports)
    if arguments.json:
        print_json(report_json(reports))
    else:
        print_document(ReportDocument(reports))
    if arguments.html:
        say(f"wrote {arguments.html}")
    return 0
