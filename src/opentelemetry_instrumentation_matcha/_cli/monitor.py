"""`matcha monitor`: the host's devices, their processes and a run's progress, live."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

from .._devices import choose_backends
from .._hints import install_extra
from .._messages import CommandError, say
from .._meter.clock import SystemClock
from .._monitor import libtpu
from .._monitor.as_json import as_json
from .._monitor.devices import Devices
from .._monitor.events import Events, Interrupted
from .._monitor.frame import farewell, page
from .._monitor.host import HAS_PSUTIL
from .._monitor.output import Output
from .._monitor.snapshot import Snapshot
from .._monitor.text import HAS_RICH
from .._monitor.watch import Watch
from .._runtime.settings import read_settings
from .flag_values import milliseconds, parsed

_LEAST_INTERVAL_MS = 50
_PIPE_SIZE = (160, 0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="?", type=Path, metavar="PATH", help="a run file or folder to follow, for steps and their energy")
    add("--gpus", help="0,1 or 0-3 as nvidia-smi numbers them, or UUIDs (default: all on the host)")
    add("--interval", type=milliseconds, default=1000, metavar="MS", help="refresh this often (default: 1000)")
    add("--once", action="store_true", help="print one snapshot and exit")
    add("--json", action="store_true", help="print each snapshot as a line of JSON")
    add("--tensorcore", action="store_true", help="on TPUs, import libtpu to read TensorCore use")


def run(arguments: argparse.Namespace) -> int:
    output, events = Output(), Events()
    has_screen = output.is_screen and not (arguments.once or arguments.json)
    if has_screen and not HAS_RICH:
        raise CommandError(f"the live screen needs rich; run `{install_extra('monitor')}`, or use --once or --json")
    if not HAS_PSUTIL:
        say(f"the host's CPU and memory, and the names of processes, need psutil; run `{install_extra('monitor')}`")
    status, watch = 0, _start(arguments, events)
    with output.until_its_reader_leaves():
        try:
            with events.hearing_signals(has_screen=has_screen):
                if has_screen:
                    from .._monitor import dashboard

                    dashboard.show(events, output)
                else:
                    _print(arguments, events, output)
        except Interrupted as interruption:
            status = interruption.status
            output.abandon_if_stalled()
        if watch.latest and not (arguments.once or arguments.json):
            output.write_plain(farewell(watch.latest))
    return status


def _start(arguments: argparse.Namespace, events: Events) -> Watch:
    settings = read_settings({}, os.environ)
    wanted = parsed("gpus", arguments.gpus, "--gpus") if arguments.gpus else settings.gpus
    if arguments.tensorcore:
        libtpu.load()
    backends = choose_backends(settings.backend, [gpu for gpu in wanted or () if isinstance(gpu, int)])
    clock, interval_s = SystemClock(), max(arguments.interval, _LEAST_INTERVAL_MS) / 1e3
    return Watch(Devices(backends, wanted, interval_s, clock), arguments.path, interval_s, clock, events.deliver)


def _print(arguments: argparse.Namespace, events: Events, output: Output) -> None:
    for snapshot in events:
        if not (isinstance(snapshot, Snapshot) and snapshot.is_ready):
            continue
        if arguments.once:
            _check(snapshot, arguments.path)
        if arguments.json:
            output.write(f"{as_json(snapshot)}\n")
        else:
            lines = page(snapshot, shutil.get_terminal_size(_PIPE_SIZE).columns)
            output.write_plain(lines if arguments.once else [*lines, []])
        if arguments.once:
            return


def _check(snapshot: Snapshot, path: Path | None) -> None:
    """A single look cannot wait for what is not there yet."""
    if snapshot.run and snapshot.run.state == "waiting":
        raise CommandError(snapshot.run.problem or f"{path}: the file system does not answer")
    if not (snapshot.run or snapshot.gpus):
        raise CommandError(snapshot.problem)
