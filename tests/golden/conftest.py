"""Compares output with the files in expected/. `UPDATE_GOLDENS=1 pytest tests/golden` rewrites them."""

import difflib
import os
from pathlib import Path

import pytest

EXPECTED = Path(__file__).parent / "expected"


@pytest.fixture
def golden():
    def compare(name, text):
        path = EXPECTED / name
        if os.environ.get("UPDATE_GOLDENS") == "1":
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        expected = path.read_bytes().decode()
        if text != expected:
            changes = difflib.unified_diff(expected.split("\n"), text.split("\n"), name, "now", n=1, lineterm="")
            pytest.fail("\n".join([*changes, "If this change is meant, run again with UPDATE_GOLDENS=1."]), False)

    return compare
