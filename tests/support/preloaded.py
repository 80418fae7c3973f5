"""A `python` command for jobs whose libraries are imported already. Importing is most of what a short job costs.

No module of ours is among those, nor one of a framework's that we hook, other than PyTorch. So each job still starts
the product, and imports its framework after that.
"""

import contextlib
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from .jobs import INSTRUMENT, MATCHA
from .nvml import build

SDK = (
    "opentelemetry.instrumentation.auto_instrumentation",
    "opentelemetry.sdk._configuration",
    *(f"opentelemetry.exporter.otlp.proto.{p}.{s}_exporter" for p in ("grpc", "http") for s in ("trace", "metric")),
    "pynvml",
)
FRAMEWORKS = (
    *SDK,
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.modeling_utils",
    "accelerate",
    "pandas",
    "jax",
    "scipy.signal",  # most of what importing Lightning or Keras costs
    "scipy.ndimage",
)
_SERVER = Path(__file__).with_name("fork_server.py")


@contextlib.contextmanager
def preloaded_python(modules, environment):
    """Give the path of the command. `environment` is for whatever is read as those modules are imported."""
    with tempfile.TemporaryDirectory() as name:  # not under pytest's, which can be too long for a socket
        folder = Path(name)
        address, python = folder / "socket", folder / "python"
        python.write_text(
            f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(_SERVER), "run", str(address)])} "$@"'
        )
        python.chmod(0o700)
        for program in INSTRUMENT, MATCHA:  # beside it, as in a venv
            (folder / program.name).symlink_to(program)
        environment = environment | {"LD_LIBRARY_PATH": str(build().parent), "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-u", _SERVER, "serve", address, *modules]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as server:
            try:
                assert b"ready\n" in server.stdout
                yield python
            finally:
                server.kill()
