"""Runs all of the doctor's checks and gathers their results."""

from __future__ import annotations

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .._runtime.settings import read_settings
from . import devices, environment, exports
from .base import Finding


@dataclass(frozen=True)
class Checkup:
    """Everything that the doctor found out."""

    hardware: devices.Hardware
    versions: dict[str, str | None]  # by package; None if it is not installed
    launch_failure: str | None  # why the trial launch did not load matcha
    routes: list[exports.Route]  # of traces and metrics
    findings: list[Finding]  # problems first

    @property
    def ok(self) -> bool:
        return not any(finding.is_problem for finding in self.findings)


def examine() -> Checkup:
    """Check whether a job started from this environment would have its energy measured and delivered."""
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # its warnings quote malformed headers
    settings = read_settings({}, os.environ, quiet=True)
    with ThreadPoolExecutor() as pool:
        launch = pool.submit(environment.try_launch, dict(os.environ))
        hardware = devices.survey(settings)  # first, since importing the exporters holds the GIL and would skew it
        routes = exports.find_routes()
        tested = exports.send_tests(routes)
    launch_failure = launch.result()
    findings = [
        *devices.check(hardware, settings),
        *environment.check_startup(launch_failure),
        *exports.check_routes(routes, settings),
        *exports.check_deliveries(tested),
        *environment.check_settings(),
    ]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: not finding.is_problem)
    return Checkup(hardware, environment.versions(), launch_failure, tested, findings)
