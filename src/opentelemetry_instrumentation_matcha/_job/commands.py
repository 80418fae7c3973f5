"""Reads a Python command line: which program it runs, with which options, and which script that program starts."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

_MOST_CHARACTERS = 2**20  # of a script or a config file; it is read while the job starts
# The launchers' options that take no value, and so may stand just before a module's name.
_SWITCHES = re.compile(r"m|module|standalone|run_path|force_multi|multi_gpu|cpu|same_network|(no|use)_\w+")


class Program(NamedTuple):
    """The module or script that an interpreter runs."""

    name: str  # of a module or an installed command, and empty for a script
    path: PurePath
    arguments: list[str]

    @classmethod
    def of(cls, argv: Sequence[str]) -> Program:
        """Read an interpreter's command line."""
        arguments = list(argv[1:])
        while arguments and (argument := arguments.pop(0)) != "-c":
            if argument == "-m":
                return cls("".join(arguments[:1]), PurePath(), arguments[1:])
            if argument in ("-W", "-X"):
                del arguments[:1]
            elif not argument.startswith("-"):
                path = PurePath(argument)
                return cls("" if path.suffix == ".py" else path.name.removesuffix(".exe"), path, arguments)
        return cls("", PurePath(), [])


def script_within(command: Sequence[str]) -> list[str]:
    """Return the command line of the Python script that a command runs, as its interpreter will see it, if any."""
    return next((["python", *command[at:]] for at, word in enumerate(command) if word.endswith(".py")), [])


def split_options(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Divide a launcher's arguments into its own options, named with underscores, and the command that it starts."""
    options, words = {}, list(arguments)
    while words and words[0].startswith("-"):
        flag, equals, value = words.pop(0).partition("=")
        name = flag.lstrip("-").replace("-", "_")
        takes_value = name and not equals and not _SWITCHES.fullmatch(name)
        if takes_value and words and not (words[0].startswith("-") or words[0].endswith(".py")):
            value = words.pop(0)
        options[name] = value
    return options, words


def read_text(path: str | PurePath) -> str:
    """Return the start of a file that a command names, or nothing. A pipe is left for the command to read."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if (file := Path(path).expanduser()).is_file():
            with file.open(encoding="utf-8", errors="replace") as text:
                return text.read(_MOST_CHARACTERS)
    return ""
