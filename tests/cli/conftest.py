"""Runs `matcha diff` on files that a test has made up."""

import json
import re
from types import SimpleNamespace

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.runfiles import write


@pytest.fixture
def files(tmp_path):
    def save(*runs):
        """Each under an id of its own. A run is one process, or a list of them."""
        paths = []
        for name, run in zip("abcd", runs, strict=False):
            processes = run if isinstance(run, list) else [run]
            for process in processes:
                process.records = [record | {"run_id": f"id-{name}"} for record in process.records]
            paths.append(write(tmp_path / f"{name}.jsonl", *processes))
        return paths

    return save


@pytest.fixture
def diff(capsys):
    def run(*arguments):
        status = main(["diff", *map(str, arguments)])
        out, err = capsys.readouterr()
        rows = {cells[0]: cells[1:] for cells in (re.split(r"  +", line.strip()) for line in out.splitlines())}
        runs = json.loads(out)["runs"] if out.startswith("{") else None
        return SimpleNamespace(status=status, out=out, err=err, rows=rows, runs=runs)

    return run
