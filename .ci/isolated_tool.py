"""Checks a `matcha` that pipx or `uv tool` installed, on a job that is frozen on protobuf 4.

python .ci/isolated_tool.py FOLDER_OF_THE_COMMAND JOB_VENV
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.otlp import Receiver

JOB = """
import importlib.util, json, os, sys, time
import google.protobuf

visible = [name for name in ("opentelemetry", "sitecustomize") if importlib.util.find_spec(name)]
with open("seen.json", "w") as file:
    json.dump([dict(os.environ), sys.executable, sys.path, visible, google.protobuf.__version__], file)
for step in range(1, 6):
    time.sleep(0.05)
    print(f"step {step} loss 0.5")
"""


def run(*command):
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def seen_by_job(*prefix):
    run(*prefix, "python", "-c", JOB)
    return json.loads(Path("seen.json").read_text())


tool_bin, job_venv = sys.argv[1:]
receiver = Receiver()
env = os.environ | {
    "PATH": os.pathsep.join([f"{job_venv}/bin", tool_bin, os.environ["PATH"]]),
    "OTEL_PYTHON_MATCHA_BACKEND": "simulated",
    "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.endpoint,
    "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
}
assert [path.name for path in Path(tool_bin).iterdir()] == ["matcha"]

alone, wrapped = seen_by_job(), seen_by_job("matcha", "wrap")
assert wrapped[1:] == alone[1:]
assert wrapped[1] == f"{job_venv}/bin/python"
assert wrapped[-1].startswith("4.")
changed = {name for name, _ in wrapped[0].items() ^ alone[0].items()}
assert changed <= {"PYTHONUNBUFFERED", "_MATCHA_OWNER"}, changed

steps = receiver.spans("train.step")
assert max(step.attributes["matcha.step"] for step in steps) == 5
assert all(step.attributes["matcha.energy_j"] >= 0 for step in steps)
assert receiver.last_points("hw.energy")[0].value > 0

# The hint for an extra must install it beside the tool, although the job's environment comes first on PATH.
serving = ("matcha", "run", "--prometheus", "127.0.0.1:0", "true")
run("sh", "-c", re.search("`(.*)`", run(*serving))[1])
assert "prometheus endpoint at" in run(*serving)
assert seen_by_job() == alone
print(f"Steps arrived from a job on protobuf {wrapped[-1]}, and the hint for an extra worked.")
