"""`matcha doctor`: says whether energy would be measured and delivered here, and what to do if not.

Nothing in this package imports OpenTelemetry until it has to, since that may be the very thing that is broken.
"""

from __future__ import annotations

import argparse
import io
import json
import sys

from .._doctor.as_json import as_json
from .._doctor.as_text import as_text
from .._doctor.checkup import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(arguments: argparse.Namespace) -> int:
    checkup = examine()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a device's name need not fit the locale
    print(json.dumps(as_json(checkup), indent=2) if arguments.json else as_text(checkup))
    return 0 if checkup.ok else 1
