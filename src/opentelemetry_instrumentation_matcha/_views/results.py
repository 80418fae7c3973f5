"""Prints a command's result, whatever has become of its standard output."""

from __future__ import annotations

import os
import sys

from .._messages import CommandError
from .cells import AT_LEAST, UNKNOWN

_PLAIN_SIGNS = {UNKNOWN: "-", AT_LEAST: ">", "±": "+/-"} | dict(zip("▁▂▃▄▅▆▇█·…°", "_.:-=+*#|~ ", strict=True))


def show(text: str) -> None:
    if sys.stdout is None:  # closed by the caller, who wants only the status
        return
    encoding = sys.stdout.encoding or "utf-8"
    for sign, plain in _PLAIN_SIGNS.items():
        if not sign.encode(encoding, "ignore"):
            text = text.replace(sign, plain)
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except OSError as error:
        # Python flushes again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` has seen enough, and the gate still decides the status
            raise CommandError(f"cannot write the result: {error.strerror}") from error
