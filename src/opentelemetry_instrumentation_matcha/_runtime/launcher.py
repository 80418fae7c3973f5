"""Keeps ``opentelemetry-instrument`` from taking the job's flags for its own. It imports this before it parses them.

A script's ``--bs`` would be ambiguous because of ``--bsp_*``, and its ``--match`` because of our ``--matcha_*``.
"""

from __future__ import annotations

import sys
from pathlib import Path

from .arguments import with_command_apart

if sys.argv and Path(sys.argv[0]).stem == "opentelemetry-instrument":
    sys.argv[:] = with_command_apart(sys.argv)
