"""`matcha doctor` says whether energy would be measured and delivered here, and what to do if not."""

from __future__ import annotations

import argparse

from .._doctor.checkup import examine
from .._views.doctor import WIDTH, checkup_document, checkup_json
from .._views.stdout import print_document, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Print the checkup, and return 1 if it found a problem."""
    checkup = examine()
    if arguments.json:
        print_json(checkup_json(checkup))
    else:
        print_document(checkup_document(checkup), WIDTH)
    return 0 if checkup.ok else 1
