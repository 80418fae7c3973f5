"""Runs every check, and holds the results."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass

from .._runtime.settings import read_settings
from . import delivery, device_findings, devices, installation, launch, routes, variables
from .deadline import Call
from .findings import Finding


@dataclass(frozen=True)
class Checkup:
    hardware: devices.Hardware
    versions: dict[str, str | None]
    launch: launch.Launch
    deliveries: list[delivery.Delivery]
    findings: list[Finding]  # problems first

    @property
    def ok(self) -> bool:
        return not any(finding.is_problem for finding in self.findings)


def examine() -> Checkup:
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)  # its warnings quote malformed headers
    environ = dict(os.environ)
    settings = read_settings({}, environ, quiet=True)
    launching = Call(launch.attempt, environ)
    hardware = devices.survey(settings, environ)  # before the imports below, whose hold on the GIL would skew it
    ways = routes.in_force(environ)
    deliveries = delivery.attempt(ways, environ)
    launched = launching.result()
    causes = [*installation.check(environ), *variables.check_switches(environ)]
    findings = [
        *device_findings.check(hardware, settings),
        *causes,
        *(() if any(cause.is_problem for cause in causes) else launch.check(launched)),
        *routes.check(ways, settings, environ),
        *delivery.check(deliveries),
        *variables.check_settings(environ),
    ]
    findings = sorted(dict.fromkeys(findings), key=lambda finding: not finding.is_problem)
    return Checkup(hardware, installation.versions(), launched, deliveries, findings)
