"""`matcha upload`: replays run files to an OTLP endpoint, with their original ids and times."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
from pathlib import Path

from .._messages import CommandError, printable, say
from .._records.reader import RunFileError
from .._upload import exporters
from .._upload.cursor import CursorError
from .._upload.endpoint import Endpoint
from .._upload.exporters import Signal
from .._upload.files import count_lines_of_files
from .._upload.replay import Replay, counted
from . import otlp_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a run file, or a folder of them")
    otlp_flags.add_arguments(parser)
    parser.add_argument("--force", action="store_true", help="send everything, even what was sent before")


def run(arguments: argparse.Namespace) -> int:
    os.environ.update(otlp_flags.as_variables(arguments))
    logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)  # we report a failure ourselves, once
    wanted = _wanted_exporters()
    with contextlib.ExitStack() as stack:
        endpoints = {signal: stack.enter_context(contextlib.closing(Endpoint(signal, name))) for signal, name in wanted}
        try:
            line_counts = count_lines_of_files(arguments.paths)
            replay = Replay(line_counts, endpoints)
        except (RunFileError, CursorError) as error:
            raise CommandError(str(error)) from error
        resume = f"run it again{' without --force' if arguments.force else ''} to resume"
        try:
            replay.run(force=arguments.force)
        except CursorError as error:
            raise CommandError(f"{error}. Sent {replay.tally()}; {resume}") from error
        except KeyboardInterrupt:
            say(f"interrupted. Sent {replay.tally()}; {resume}")
            raise
    if problems := _problems(replay):
        raise CommandError(f"{'; '.join(problems)}. Sent {replay.tally()}; {resume}")
    for run_id in sorted(replay.unended_runs()):
        say(f"run {run_id} was killed or is still going, so it has no train.run span; hw.energy has its energy so far")
    print(printable(_result(replay, len(line_counts))))
    return 0


def _wanted_exporters() -> list[tuple[Signal, str]]:
    if not any(map(exporters.endpoint, exporters.SIGNALS)):
        raise CommandError("no endpoint to upload to; give --otlp URL, or set OTEL_EXPORTER_OTLP_ENDPOINT")
    wanted = [(signal, name) for signal in exporters.SIGNALS if (name := exporters.otlp_name(signal))]
    if not wanted:
        raise CommandError("nothing to send; unset OTEL_SDK_DISABLED, OTEL_TRACES_EXPORTER and OTEL_METRICS_EXPORTER")
    return wanted


def _problems(replay: Replay) -> list[str]:
    failed: dict[tuple[str, str], list[str]] = {}
    for channel in replay.channels:
        if channel.failure:
            failed.setdefault((channel.endpoint.name, channel.failure), []).append(f"{channel.noun}s")
    problems = [f"could not send {' or '.join(nouns)} to {name} ({cause})" for (name, cause), nouns in failed.items()]
    problems += [
        f"{channel.endpoint.name} rejected {counted(channel.rejected, channel.noun)}, whose batches stay unsent"
        for channel in replay.channels
        if channel.rejected
    ]
    if replay.bad_files:
        problems.append(f"{counted(replay.bad_files, 'file')} could not be read to the end")
    return problems


def _result(replay: Replay, file_count: int) -> str:
    files = counted(file_count, "file")
    where = " and ".join(dict.fromkeys(channel.endpoint.name for channel in replay.channels))
    found_sent = any(channel.found_sent_records for channel in replay.channels)
    if found_sent and not any(channel.sent for channel in replay.channels):
        return f"Nothing new in {files} for {where}; --force sends everything again"
    return f"Sent {replay.tally()} from {files} to {where}{'; the rest was sent before' if found_sent else ''}"
