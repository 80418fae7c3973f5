"""`matcha kernels counters`: a pass of Nsight Compute over a command, or what an earlier pass saved."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._kernels.counters import ncu
from ..._kernels.counters.join import join
from ..._kernels.counters.model import Profile
from ..._kernels.counters.pages import add_page, is_same_pass, read_csv
from ..._kernels.counters.report import is_report, read_report
from ..._kernels.traces import read_trace
from ..._messages import CommandError, say
from ..._records.errors import RunFileError
from ..._records.lines import Lines
from ..._views.results import show
from . import counters_pass
from .counters_json import as_json
from .counters_text import as_text
from .terminal import pattern


class _FilesOrCommand(argparse.Action):
    """argparse drops the `--` that tells them apart, except from a remainder."""

    def __call__(self, parser: argparse.ArgumentParser, arguments: argparse.Namespace, words: Any, *_: Any) -> None:
        if words[:1] == ["--"]:
            arguments.command = words[1:]
        elif words:
            arguments.files = [*arguments.files, Path(words[0])]
            parser.parse_args(words[1:], arguments)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND...\n       %(prog)s [options] FILE..."
    parser.add_argument(
        "files",
        nargs=argparse.REMAINDER,
        action=_FilesOrCommand,
        metavar="FILE",
        help="a saved .ncu-rep, or the CSV of its raw, details or source pages",
    )
    parser.set_defaults(files=[], command=[])
    parser.add_argument("--kernel", type=pattern, metavar="REGEX", help="only kernels whose name has a match")
    parser.add_argument("--trace", type=Path, help="a torch.profiler trace, for each kernel's share of the real run")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")
    parser.add_argument("--ncu", metavar="PATH", help="Nsight Compute's program, if it is not found by itself")
    counters_pass.add_arguments(parser.add_argument_group("with a command"))


def run(arguments: argparse.Namespace) -> int:
    if bool(arguments.files) == bool(arguments.command):
        arguments.usage_error("give either saved files, or -- and then a command")
    if arguments.files and (flags := counters_pass.flags_given(arguments)):
        arguments.usage_error(f"{flags[0]} needs a command, after --")
    trace = read_trace(arguments.trace) if arguments.trace else None  # before the pass, which is costly
    profile, status = counters_pass.run(arguments) if arguments.command else (_read(arguments), 0)
    kernels = profile.kernels()
    if arguments.files and arguments.kernel:
        kernels = [kernel for kernel in kernels if arguments.kernel.search(kernel.name)]
        if not kernels:
            raise CommandError(f"no kernel's name matches '{arguments.kernel.pattern}'")
    if not any(kernel.figures or kernel.stall_cycles or kernel.listing or kernel.advice for kernel in kernels):
        raise CommandError("the kernels have none of the metrics that matcha reads; collect them with `ncu --set full`")
    joined = join([kernel.name for kernel in kernels], trace) if trace else None
    if joined and not joined.found:
        say(f"none of these kernels is in {arguments.trace}; is it a trace of the same program?")
    show(as_json(kernels, joined) if arguments.json else "\n".join(as_text(kernels, joined)))
    return status


def _read(arguments: argparse.Namespace) -> Profile:
    profile = Profile()
    for path in arguments.files:
        if not path.exists():
            raise CommandError(f"{path}: no such file; to profile a command, put -- before it")
        page = read_report(path, ncu.find(arguments.ncu)) if is_report(path) else read_csv(path, _lines(path))
        if not is_same_pass(profile, page):
            raise CommandError(f"{path} is of another pass than {arguments.files[0]}; read one pass at a time")
        add_page(profile, page)
    return profile


def _lines(path: Path) -> Iterator[str]:
    try:
        yield from (lines := Lines(path))
    except RunFileError as error:
        raise CommandError(str(error)) from error
    if lines.gzip_is_cut_off:
        raise CommandError(f"{path}: the gzip data is cut off")
