"""`matcha kernels`. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

from __future__ import annotations

import argparse
import importlib
from typing import Any

from ..._kernels.errors import KernelFileError
from ..._messages import CommandError

_COMMANDS = {
    "summary": "Sum up a torch.profiler trace by kernel, operator, scope and call site",
    "counters": "Read hardware counters with Nsight Compute, in a pass of their own",
    "inspect": "Show the registers, spills and instructions of compiled kernels",
}


class _LazyParser(argparse.ArgumentParser):
    """Imports its command only once that has been chosen."""

    command: str | None = None

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        if self.command:
            module, self.command = importlib.import_module(f".{self.command}", __name__), None
            module.add_arguments(self)
            self.set_defaults(run_kernels=module.run, usage_error=self.error)
        return super().parse_known_args(*args, **kwargs)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_LazyParser)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary).command = name


def run(arguments: argparse.Namespace) -> int:
    try:
        return int(arguments.run_kernels(arguments))
    except KernelFileError as error:
        raise CommandError(str(error)) from error
