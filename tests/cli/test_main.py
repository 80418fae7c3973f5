"""What the `matcha` command does for all of its subcommands."""

import os
import subprocess
import sys

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from support.reports import job
from support.runfiles import write

PACKAGE = "opentelemetry_instrumentation_matcha"


def test_without_a_subcommand_it_lists_them(capsys):
    assert main([]) == 1
    assert "Compare runs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["run", "true"], {"rich", "elftools", f"{PACKAGE}._views", f"{PACKAGE}._analysis"}),
        (["diff", "run.jsonl", "run.jsonl"], {"rich", "opentelemetry", f"{PACKAGE}._meter"}),
        (["report", "run.jsonl"], {"plotly", "numpy", "psutil"}),
    ],
    ids=["run", "diff", "report"],
)
def test_a_subcommand_does_not_import_what_it_does_not_use(tmp_path, arguments, unused):
    write(tmp_path / "run.jsonl", job(5).end())
    script = f"import sys; from {PACKAGE}._cli import main; assert main() == 0; print(*sys.modules)"
    environment = os.environ | {"OTEL_PYTHON_MATCHA_BACKEND": "simulated"}
    output = subprocess.check_output(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, env=environment, text=True
    )
    assert unused & set(output.splitlines()[-1].split()) == set()
