"""Parses the values of flags that several commands have."""

from __future__ import annotations

import argparse
import functools
import re
from typing import Any

from .._messages import CommandError
from .._runtime.settings import parse_setting

_FACTORS = {
    "price_per_kwh": ("PRICE", "the price of a kWh, in any currency"),
    "co2_g_per_kwh": ("GRAMS", "the grams of CO2 in a kWh"),
    "pue": ("FACTOR", "the facility's overhead, as a factor on cost and carbon"),
}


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


def add_factors(parser: argparse.ArgumentParser, *names: str) -> None:
    """Declares a flag for each of these factors of cost and carbon."""
    for name in names:
        metavar, meaning = _FACTORS[name]
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=functools.partial(_factor, name), metavar=metavar, help=meaning)


def _factor(name: str, text: str) -> float:
    try:
        return float(parse_setting(name, text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}, got: {text!r}") from None
