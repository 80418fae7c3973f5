"""Loads libtpu's SDK, which alone knows how busy the TensorCores are. The TPU back end then finds it."""

from __future__ import annotations

import importlib
import subprocess
import sys

from .._messages import CommandError

_MODULE = "libtpu.sdk"
_PATIENCE_S = 30


def is_loaded() -> bool:
    return _MODULE in sys.modules


def load() -> None:
    """It is tried in a child first, since importing it can crash."""
    # A script's folder is on its path, but the child must not import from the current one.
    trial = [sys.executable, "-c", f"import sys; sys.path[:] = sys.argv[1:]; import {_MODULE}", *sys.path]
    try:
        subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE_S, check=True)
    except subprocess.TimeoutExpired:
        raise CommandError(f"importing libtpu takes over {_PATIENCE_S} s; leave out --tensorcore") from None
    except subprocess.CalledProcessError as error:
        last_words = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = "it crashes" if error.returncode < 0 else last_words
        raise CommandError(f"--tensorcore cannot import libtpu ({reason}); use the job's own environment") from None
    importlib.import_module(_MODULE)
