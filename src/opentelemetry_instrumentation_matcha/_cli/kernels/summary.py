"""`matcha kernels summary`: where a trace's GPU time went, and with a run file, its energy."""

from __future__ import annotations

import argparse
import gc
import json
from pathlib import Path

from ..._kernels.traces import Kind, Trace, read_trace
from ..._kernels.traces.apportion import SHORTEST_WINDOW_S, Apportioned
from ..._kernels.traces.measured import NotMeasuredError, check_run, measured_energy
from ..._kernels.traces.summary import summarize
from ..._messages import CommandError, say
from ..._outputs.records import Fields
from ..._records.reader import RunFileError
from ..._runtime.settings import parse_setting
from ..._views.results import show
from .summary_tables import as_text
from .terminal import between


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, metavar="TRACE", help="a trace from torch.profiler, plain or gzipped")
    parser.add_argument(
        "--run", dest="run_file", type=Path, metavar="PATH", help="the job's run file or folder, to apportion energy"
    )
    parser.add_argument(
        "--gpus", type=_indices, metavar="LIST", help="which of the run's GPUs the trace is of, if it cannot tell"
    )
    parser.add_argument(
        "--top", type=between(1, 10**6), default=15, metavar="N", help="rows in each table (default: 15)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every row and whole names")


def run(arguments: argparse.Namespace) -> int:
    if arguments.gpus and not arguments.run_file:
        arguments.usage_error("--gpus needs --run")
    gc.disable()  # it would search millions of events again and again, and they hold no cycles
    try:
        summary = _summary(arguments)
    finally:
        gc.enable()
    show(json.dumps(summary, indent=2) if arguments.json else as_text(summary, arguments.top))
    return 0


def _summary(arguments: argparse.Namespace) -> Fields:
    trace = read_trace(arguments.trace)
    if trace.skipped_events:
        say(f"{arguments.trace}: skipped {trace.skipped_events:,} event(s) of the host that are not valid JSON")
    if not trace.activities:
        say(f"{arguments.trace}: the trace is empty: no GPU ran, or the profiler's activities left out CUDA")
    if not arguments.run_file:
        return summarize(trace)
    try:
        apportioned, energy = _apportion(trace, arguments.run_file, arguments.gpus)
    except (RunFileError, NotMeasuredError) as error:
        raise CommandError(str(error)) from error
    return summarize(trace, apportioned) | {"energy": energy}


def _apportion(trace: Trace, run_file: Path, gpus: tuple[int, ...] | None) -> tuple[Apportioned | None, Fields]:
    if not trace.activities:
        check_run(run_file, say)
        return None, {"withheld": "the trace has no GPU activity"}
    start_ns, end_ns = trace.window_ns
    window: Fields = {"window_us": (end_ns - start_ns) / 1000}
    if (seconds := (end_ns - start_ns) / 1e9) < SHORTEST_WINDOW_S:
        check_run(run_file, say)
        reason = f"the trace lasts {seconds:.3f} s, and a sensor needs {SHORTEST_WINDOW_S} s; profile more steps"
        return None, window | {"withheld": reason}
    measured = measured_energy(run_file, trace, gpus, say)
    shares = Apportioned(measured.energy_j, end_ns - start_ns, len(measured.gpus), trace.activities)
    return shares, window | {
        "attribution": "apportioned",
        "measured_j": measured.energy_j,
        "kernels_j": shares.joules(trace.kernels),
        "copies_j": shares.joules(activity for activity in trace.activities if activity.kind is Kind.COPY),
        "idle_j": shares.idle_j,
        "gpus": measured.gpus,
        "records": measured.records,
        "simulated": measured.is_simulated,
    }


def _indices(text: str) -> tuple[int, ...]:
    try:
        gpus = parse_setting("gpus", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not gpus or not all(isinstance(gpu, int) for gpu in gpus):
        raise argparse.ArgumentTypeError("expected indices such as 0 or 0-3")
    return tuple(gpus)
