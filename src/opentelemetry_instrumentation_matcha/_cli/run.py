"""`matcha run`: the total energy of a program in any language."""

from __future__ import annotations

import argparse

from .._wrapper import add_arguments, measure

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> int:
    return measure(arguments, parser=None)
