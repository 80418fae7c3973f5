"""One measured run of a command, from its flags to its exit status."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .. import _semconv as names
from .._job.notices import Notices
from .._job.process import OWNER_VARIABLE
from .._job.process import JobProcess as Lineage
from .._log import Contained
from .._messages import printable, say
from .._meter.accounts import RunAccount, RunTotals
from .._meter.devices import Scope
from .._meter.window import Measurement
from .._outputs.summary import summary_line
from .._records.destination import Stream, write_fully
from .._runtime.exit import last_exports
from .._runtime.runtime import Runtime
from .._runtime.settings import Settings
from .._steps.tracker import StepWindow
from .._upload import exporters
from . import child, flags
from .signals import Signals, die_of_ctrl_c
from .telemetry import Telemetry

if TYPE_CHECKING:
    from .._outputs.usematcha import UsematchaOutput
    from .logs.parser import LogParser
    from .passage import Passage
    from .suffix import StepLines

_LAST_LINES_WAIT_S = 0.1
_SHORTEST_TRAINING_S = 5.0  # a briefer command is not expected to have steps


def measure(arguments: argparse.Namespace, parser: LogParser | None) -> int:
    """Run the command and give its status. With a parser, its output passes through us."""
    command = flags.command_of(arguments)
    settings = flags.settings_of(arguments, adds_suffixes=parser is not None)
    environment = child.original_environment() | flags.job_variables(arguments, command)
    try:
        child.check_exists(command[0])
    except child.StartError as error:
        say(str(error))
        return error.status
    session = _Session(arguments, settings, command, parser)
    status = session.run(environment | ({"PYTHONUNBUFFERED": "1"} if parser else {}))
    has_ended = session.close()
    if session.was_interrupted:
        die_of_ctrl_c()
    if not has_ended:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)  # the interpreter's own exit can wait for a call that is stuck
    return status


class _Session:
    def __init__(
        self, arguments: argparse.Namespace, settings: Settings, command: list[str], parser: LogParser | None
    ) -> None:
        self.was_interrupted = False
        self._command = command
        self._totals: RunTotals | None = None
        self._series: UsematchaOutput | None = None
        self._listeners: list[StepLines] = []
        self._has_steps: Callable[[], bool] = lambda: False
        self._expects_steps = False
        lineage = Lineage.wrapping(settings.run_id, os.environ, command)
        readers = _prometheus_readers(arguments, settings)
        self._telemetry = _telemetry(arguments, settings, lineage, readers)
        self._signals = Signals(command)
        self._runtime = Runtime(settings, lineage, command, stream=Stream(2) if arguments.json and sys.stderr else None)
        if (output := self._runtime.run.process.output) and settings.output not in (output, output.rstrip(os.sep)):
            say(f"the job runs on several hosts, so this one's records go to {output}")
        meter, scope = self._runtime.run.meter, Scope()
        self._own = RunAccount(meter.devices.began, settings.tariff, scope)
        meter.devices.scopes.append(scope)
        meter.open_account(self._own)
        if readers or arguments.otlp:
            self._add_usematcha_series(counts_steps=parser is not None)
        self._passage = parser and self._listen(parser, settings)

    def run(self, environment: Mapping[str, str]) -> int:
        passage = self._passage
        with Contained("starting"):
            self._runtime.start(self._telemetry.tracer_provider, self._telemetry.meter_provider)
        environment = {**environment, OWNER_VARIABLE: os.environ.get(OWNER_VARIABLE, "")}
        self._signals.expect_child()
        try:
            process = child.start(self._command, environment, *(passage.inlet(n) if passage else None for n in (1, 2)))
        except child.StartError as error:
            say(str(error))
            self._passage = None
            self._runtime.run.finish(error.status)
            return error.status
        if passage:
            passage.start()
        status = child.status_of(self._signals.relay_until_exit(process, passage.resize if passage else bool))
        self.was_interrupted = process.returncode == -signal.SIGINT and self._signals.saw_ctrl_c
        last_exports.begin()
        if passage:
            passage.child_has_exited()
            passage.wait(_LAST_LINES_WAIT_S)
        if totals := self._runtime.run.finish(status):
            self._totals = _widened(totals, self._own.totals or totals)
            is_long = totals.measurement.end - totals.measurement.start >= _SHORTEST_TRAINING_S
            self._expects_steps = bool(passage) and is_long and (status == 0 or self.was_interrupted)
        return status

    def close(self) -> bool:
        """Says whether every export has ended."""
        is_told_to_stop = self._signals.listen_for_stop()
        # Side by side, so that a slow collector does not hold up the summary, nor a slow reader the exports.
        summary = threading.Thread(target=self._summarize, name="matcha-summary", daemon=True)
        with contextlib.suppress(RuntimeError):
            summary.start()
        has_ended = last_exports.send("shutdown", is_told_to_stop)
        self._signals.release()
        self.was_interrupted |= self._signals.saw_late_ctrl_c
        if summary.ident:
            summary.join()
        else:
            summary.run()
        return has_ended

    def _summarize(self) -> None:
        if self._passage:
            self._passage.wait(None)  # as the job itself would wait for a slow reader
        if self._totals and (line := summary_line(self._totals)):
            is_mid_line = self._listeners[-1].is_mid_line if self._listeners else _file_ends_mid_line(1)
            on_its_own = "\n" if is_mid_line else ""
            with contextlib.suppress(OSError, AttributeError):  # there may be no stdout any more
                sys.stdout.flush()
                write_fully(1, f"{on_its_own}{printable(line)}\n".encode(errors="replace"))
            if self._expects_steps and not self._has_steps():
                say("no steps were found, so there is only a total; print lines like `step 20`, or see --step-pattern")

    def _add_usematcha_series(self, *, counts_steps: bool) -> None:
        from .._outputs.usematcha import UsematchaOutput

        run, provider = self._runtime.run, self._telemetry.meter_provider
        series = self._series = UsematchaOutput(
            provider, run.process, run.meter, run.pipeline, counts_steps=counts_steps
        )
        devices = run.meter.devices
        self._telemetry.late_attributes = lambda: (
            {names.ENERGY_SOURCE: source, names.BACKEND: devices.backend or ""}
            if (source := series.energy_source())
            else {}
        )
        run.pipeline.outputs.append(series)

    def _listen(self, parser: LogParser, settings: Settings) -> Passage:
        from .._steps.log_lines import LoggedSteps
        from .passage import Passage
        from .suffix import StepLines, Suffixes

        tracker, notices = self._runtime.run.tracker, Notices(self._runtime.run.process, "steps")

        def record(steps: StepWindow, measurement: Measurement) -> None:
            if notices.has_one():  # an instrumented process of the job records its steps, and knows them better
                tracker.publish_values(steps.values, steps.last, measurement.end)
            else:
                tracker.publish_steps(steps, measurement)
            if self._series:
                self._series.add_steps(steps.steps(), measurement)

        steps = LoggedSteps(tracker, record)
        suffixes = Suffixes(tracker.meter)
        self._has_steps = lambda: suffixes.has_seen_a_step or notices.has_one()
        if self._series:
            suffixes.on_estimate = self._series.add_estimate

        def new_listener() -> StepLines:
            self._listeners.append(StepLines(parser, suffixes, steps.see))
            return self._listeners[-1]

        return Passage(new_listener)


def _file_ends_mid_line(descriptor: int) -> bool:
    """Only a file can be asked. What went to a terminal or a pipe is gone."""
    with contextlib.suppress(OSError):
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_size:
            with Path(f"/dev/fd/{descriptor}").open("rb", buffering=0) as file:  # anew, as ours is only for writing
                return os.pread(file.fileno(), 1, status.st_size - 1) != b"\n"
    return False


def _widened(totals: RunTotals, own: RunTotals) -> RunTotals:
    """The summary is of the command's GPUs, even when it ran beside another that had the same run id."""
    if len(own.measurement.gpus) <= len(totals.measurement.gpus):
        return totals
    say("another process of the run reports some of these GPUs, so only the summary has them; see --run-id")
    return own


def _prometheus_readers(arguments: argparse.Namespace, settings: Settings) -> list[object]:
    if not (address := flags.prometheus_address(arguments)):
        return []
    from . import prometheus

    if readers := prometheus.serve(*address):
        prometheus.warn_of_merged_labels(settings.labels)
    return readers


def _telemetry(arguments: argparse.Namespace, settings: Settings, lineage: Lineage, readers: list[object]) -> Telemetry:
    os.environ.update(exporters.variables_for(arguments))
    attributes = {}
    if arguments.otlp:
        say(f"otlp exporter pushing to {exporters.without_credentials(exporters.endpoint('metrics'))}")
        attributes = {names.RUN_ID: lineage.run_id} | {names.LABEL_PREFIX + k: v for k, v in settings.labels.items()}
    return Telemetry(attributes, readers, arguments.otlp_interval)
