"""Runs the `matcha` command as `python -m opentelemetry_instrumentation_matcha`."""

import sys

from ._cli import main

if __name__ == "__main__":
    sys.exit(main())
