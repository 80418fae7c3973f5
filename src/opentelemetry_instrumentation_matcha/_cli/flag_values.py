"""Parses the values of flags that several commands have."""

from __future__ import annotations

import argparse
import re
from typing import Any

from .._messages import CommandError
from .._runtime.settings import parse_setting


def parsed(name: str, raw: object, flag: str) -> Any:
    """Parses a flag's value as that of the setting `name`, or raises a `CommandError` that names the flag."""
    try:
        return parse_setting(name, raw)
    except ValueError as error:
        raise CommandError(f"{flag} is not valid: {error}") from error


def milliseconds(text: str) -> int:
    """Parses a whole number of milliseconds above 0, as an argparse type."""
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of milliseconds above 0, got: {text!r}")
    return int(text)
