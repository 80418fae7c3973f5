"""usematcha's flags, as settings. A flag wins over its variable, and a bad one stops the command before it starts."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re

from .._cli import otlp_flags
from .._cli.flag_values import milliseconds, parsed
from .._messages import CommandError
from .._runtime.settings import LEAST_INTERVAL_MS, Settings, read_settings

_SUFFIX_INTERVAL_MS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--gpus", help="0,1 or 0-3 as nvidia-smi numbers them, or UUIDs (default: all that are visible)")
    add("--interval", type=milliseconds, metavar="MS", help="read power at least this often")
    add("--json", action="store_true", help="write the run's records to stderr, unless they have a file")
    add("--output", metavar="PATH", help="append the run's records to this file, or put them in this folder")
    add("--label", action="append", default=[], metavar="KEY=VALUE", help="label the run (repeatable)")
    add("--run-id", metavar="ID", help="default: MATCHA_RUN_ID, else the scheduler's job, else random")
    add("--prometheus", metavar="[HOST]:PORT", help="serve metrics for Prometheus, as on :9464")
    otlp_flags.add_arguments(parser)
    add("--otlp-interval", type=milliseconds, metavar="MS", help="export metrics this often (default: 10000)")
    add("command", nargs=argparse.REMAINDER, metavar="[--] COMMAND ...")


def command_of(arguments: argparse.Namespace) -> list[str]:
    command: list[str] = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        arguments.usage_error("name a command, such as: python train.py")
    return command


def settings_of(arguments: argparse.Namespace, *, adds_suffixes: bool) -> Settings:
    settings = read_settings({}, os.environ)
    given = {name: raw for name in ("gpus", "output", "run_id") if (raw := getattr(arguments, name))}
    values = {name: parsed(name, raw, f"--{name.replace('_', '-')}") for name, raw in given.items()}
    values["labels"] = parsed("labels", {**settings.labels, **dict(map(_label, arguments.label))}, "--label")
    if interval_ms := arguments.interval or (adds_suffixes and _SUFFIX_INTERVAL_MS):
        values["read_interval_s"] = max(interval_ms, LEAST_INTERVAL_MS) / 1e3
    return dataclasses.replace(settings, **values, summary=False, auto_steps=False)


def job_variables(arguments: argparse.Namespace, command: list[str]) -> dict[str, str]:
    """What an instrumented job needs in order to agree with the flags."""
    variables = {
        f"OTEL_PYTHON_MATCHA_{name.upper()}": raw for name in ("gpus", "run_id") if (raw := getattr(arguments, name))
    }
    if any(re.search(r"\bopentelemetry-instrument\b", argument) for argument in command):
        variables |= otlp_flags.as_variables(arguments)
    return variables


def prometheus_address(arguments: argparse.Namespace) -> tuple[str, int] | None:
    if arguments.prometheus is None:
        return None
    host, _, port = arguments.prometheus.strip().rpartition(":")
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > 65535:
        raise CommandError(f"--prometheus expects [HOST]:PORT, such as :9464, got: {arguments.prometheus!r}")
    return host.strip("[]") or "0.0.0.0", int(port)


def _label(pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not (equals and key.strip()):
        raise CommandError(f"--label expects KEY=VALUE, got: {pair!r}")
    return key.strip(), value
