"""`matcha kernels inspect`: what the compiler made of each kernel in a cubin or library."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from ..._kernels.binaries import Selection, read_binary
from ..._messages import say
from ..._views.results import show
from .inspect_json import as_json
from .inspect_text import as_text
from .terminal import pattern


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a cubin, fatbin, library, program or object file")
    parser.add_argument("--kernel", type=pattern, metavar="REGEX", help="only kernels whose name or symbol has a match")
    parser.add_argument("--arch", type=_architecture, metavar="SM", help="only this architecture, such as sm_90")
    parser.add_argument("--sass", action="store_true", help="add each kernel's instructions, with their source lines")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    kernels = read_binary(arguments.file, Selection(arguments.kernel, arguments.arch), say, listing=arguments.sass)
    listed = [instruction for kernel in kernels if kernel.code for instruction in kernel.code.listing]
    if listed and not any(instruction.place for instruction in listed):
        say("there are no source lines; compile with -lineinfo to get them")
    show(as_json(kernels) if arguments.json else "\n".join(as_text(kernels)))
    return 0


def _architecture(text: str) -> str:
    if not (found := re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d[a-z]?)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_90, 90 or 9.0")
    return f"sm_{found[1]}{found[2]}"
