"""Saves Kineto's trace with the steps and a power track added, for Perfetto and for `matcha kernels summary`."""

from __future__ import annotations

import gzip
import json
import os
import re
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._kernels.traces.reader import STEP_PREFIX
from ..._log import warn_once
from ..._outputs.records import Fields
from ..._records.destination import file_safe
from .aggregates import TraceClock
from .recording import Profiled, Recording

MOST_SAVED_BYTES = 500_000_000

_FOLDER = "matcha-traces"
_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')
_HEAD_BYTES = 1 << 24
_STEPS_THREAD = 1 << 30  # above any real thread's id


class Archive:
    """Beside the run file, or without one, in the directory that the job began in."""

    def __init__(self, output: str | None, run_id: str) -> None:
        has_folder = output and not output.startswith(("/dev/", "/proc/"))
        self._folder = Path(os.path.dirname(output) if output and has_folder else os.getcwd(), _FOLDER)  # noqa: PTH109, PTH120
        self._name = f"{file_safe(run_id)}.{file_safe(socket.gethostname())}.{os.getpid()}"
        self._saved_bytes = 0

    def save(self, raw: Path, clock: TraceClock, recording: Recording, steps: Sequence[Profiled]) -> str | None:
        """Returns its path. `raw` is in a temporary folder."""
        packed = raw.with_suffix(".gz")
        events = [*_steps(clock, steps), *_power(clock, recording, steps)]
        try:
            _splice(raw, packed, "".join(f"\n{json.dumps(event)}," for event in events).encode())
            if self._saved_bytes + (size := packed.stat().st_size) > MOST_SAVED_BYTES:
                warn_once("kernel traces", f"this process has saved its {MOST_SAVED_BYTES // 10**6} MB of traces")
                return None
            self._saved_bytes += size
            return str(self._keep(packed, f"{self._name}.step{steps[0].number - steps[0].held + 1}"))
        except OSError as error:
            warn_once(
                "kernel traces", f"the kernel trace cannot be saved in {self._folder} ({error.strerror or error})"
            )
            return None

    def _keep(self, packed: Path, name: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        path, copy = self._folder / f"{name}.json.gz", 1
        while path.exists():  # a container's next run has the same process id
            path = self._folder / f"{name}.{(copy := copy + 1)}.json.gz"
        partial = path.with_suffix(".part")
        try:
            shutil.copyfile(packed, partial)
            return partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)


def _splice(raw: Path, packed: Path, events: bytes) -> None:
    """As bytes, which takes the GIL for far less than encoding it all again would."""
    with raw.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
        target.write(_EVENTS.sub(lambda opening: opening[0] + events, source.read(_HEAD_BYTES), count=1))
        shutil.copyfileobj(source, target, 1 << 20)


def _steps(clock: TraceClock, steps: Sequence[Profiled]) -> Iterator[Fields]:
    track = {"pid": os.getpid(), "tid": _STEPS_THREAD}
    yield {"ph": "M", "name": "thread_name", **track, "args": {"name": "steps"}}
    for step in steps:
        start_ns, end_ns = clock.boundary_ns(step.start), clock.boundary_ns(step.end)
        times = {
            "ts": start_ns / 1000,
            "dur": max(0, end_ns - start_ns - 2) / 1000,
        }  # never into the next, once rounded
        args = {"steps": step.held} | ({"energy_j": step.energy_j} if step.energy_j else {})
        yield {
            "ph": "X",
            "cat": "user_annotation",
            "name": f"{STEP_PREFIX}{step.number}",
            **track,
            **times,
            "args": args,
        }


def _power(clock: TraceClock, recording: Recording, steps: Sequence[Profiled]) -> Iterator[Fields]:
    gpus = {gpu.identity for step in steps for gpu in step.period.measurement.gpus}
    for gpu in sorted(gpus, key=lambda gpu: gpu.index):
        name = f"GPU {gpu.index} {'simulated ' if gpu.backend == 'simulated' else ''}power"
        for time, watts in recording.power.get(gpu, ()):
            ts = clock.nanoseconds(time) / 1000
            yield {"ph": "C", "name": name, "pid": os.getpid(), "ts": ts, "args": {"W": round(watts, 1)}}
