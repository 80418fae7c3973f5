"""The report for people."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from .._messages import printable
from .checkup import Checkup
from .deadline import describe
from .delivery import TEST_NAME, Delivery
from .devices import Found, Hardware
from .sensors import Reading, Sensor

_WIDTH = 100
_MARGIN = 13
_PACKAGE_MARGIN = 40


def as_text(checkup: Checkup) -> str:
    sections = [
        _backends(checkup.hardware),
        *map(_device, checkup.hardware.devices),
        _opentelemetry(checkup),
        _exports(checkup.deliveries),
        *_findings(checkup),
        [_conclusion(checkup)],
    ]
    return "\n\n".join("\n".join(section) for section in sections)


def _row(label: str, text: str, margin: int = _MARGIN) -> str:
    """Everything that others wrote passes through here."""
    return _hanging(f"  {label}".ljust(margin), text)


def _hanging(lead: str, text: str) -> str:
    hang = " " * len(lead)
    return textwrap.fill(printable(text), _WIDTH, initial_indent=lead, subsequent_indent=hang, break_on_hyphens=False)


def _backends(hardware: Hardware) -> Iterator[str]:
    yield "Back ends"
    for name, error in hardware.backends.items():
        count = sum(found.backend == name for found in hardware.devices)
        yield _row(name, describe(error) if error else f"{count} found")
    for name, value in hardware.visibility.items():
        yield _row("visible", f"{name}={value}")


def _device(found: Found) -> Iterator[str]:
    identity = found.identity
    title = f"{identity.model if identity else found.backend}; a job here would {'' if found.used else 'not '}use it"
    yield _hanging(f"{found.name}: ", title)
    if identity:
        yield _row("id", identity.uuid + (f", driver {identity.driver_version}" if identity.driver_version else ""))
    if identity and identity.covers_cpu:
        yield _row("covers", "the CPU as well as the GPU")
    if found.error:
        yield _row("error", describe(found.error))
    if sensor := found.sensor:
        yield _row("energy", _energy(found, sensor))
        for name, reading in (("counter", sensor.counter), ("samples", sensor.samples), ("power", sensor.power)):
            yield _reading(name, reading)
    if found.hlo_ops is not None or found.hlo_error:
        yield _row("HLO ops", found.hlo_error or ", ".join(found.hlo_ops or ["none is running"]))


def _energy(found: Found, sensor: Sensor) -> str:
    if not found.energy_source:
        return "none"
    source = {"counter": "from the counter", "polled": "from power"}.get(found.energy_source, found.energy_source)
    parts = [source, f"shortest span resolved: {_duration(sensor.shortest_span_s)}"]
    if sensor.verdict == "frozen":
        parts.append("the counter is frozen")
    elif sensor.verdict:
        parts.append(f"counter {sensor.verdict} with power ({sensor.counter_to_power:.0%})")
    return "; ".join(parts)


def _reading(name: str, reading: Reading) -> str:
    if reading.error is not None:
        return _row(name, f"unavailable: {reading.error}")
    period = f"{'<= ' if reading.may_be_faster else ''}{_duration(reading.update_period_s)}"
    figures = f"  {name}".ljust(_MARGIN) + f"period {period:<11} read {_duration(reading.read_cost_s):<10}"
    return _hanging(figures, reading.remark) or figures.rstrip()


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.2g} ms"


def _opentelemetry(checkup: Checkup) -> Iterator[str]:
    yield "OpenTelemetry"
    for name, version in checkup.versions.items():
        yield _row(name, version or "not installed", _PACKAGE_MARGIN)
    failure = checkup.launch.failure
    yield _row("trial launch, without exporters", f"failed: {failure}" if failure else "matcha loads", _PACKAGE_MARGIN)


def _exports(deliveries: list[Delivery]) -> Iterator[str]:
    yield "Export" if deliveries else "Export: none"
    for route, accepted, reason in deliveries:
        endpoint = route.endpoint or (route.default_endpoint and f"{route.default_endpoint} (the default)")
        yield _row(route.signal, f"{route.exporter} to {endpoint}" if endpoint else route.exporter or "''")
        refusal = f"not tested: {reason}" if accepted is None else f"not accepted: {reason}"
        yield _row("", f"accepted {TEST_NAME}" if accepted else refusal)


def _findings(checkup: Checkup) -> Iterator[list[str]]:
    for finding in checkup.findings:
        label = "Problem" if finding.is_problem else "Advice"
        yield [_hanging(label.ljust(_MARGIN), finding.message), _row("remedy", finding.remedy)]


def _conclusion(checkup: Checkup) -> str:
    if count := sum(finding.is_problem for finding in checkup.findings):
        return f"{count} problem{'s' if count > 1 else ''} would stop energy from being measured or delivered."
    return "No problems found."
