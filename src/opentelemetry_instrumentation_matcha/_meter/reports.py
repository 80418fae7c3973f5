"""A run's or a session's account of each of its GPUs: snapshots while it runs, and totals at its end."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from .._devices import Identity, Status
from .._energy.tariff import Tariff
from .roster import Scope, Selection
from .sensor import Account, Sensor, weakest_source
from .window import GpuUse, Measurement, host_energy_j

# Readings arrive in batches. A running total that always trails by this much has a steady rate.
_TRAIL_S = 0.9
_STATUS_LIFE_S = 15.0
_START_UP_S = 5.0  # the driver may take this long to open before the run counts as incomplete
_BUSY_UTILIZATION = 0.05
_BUSY_POWER_RISE = 1.5


class Health(enum.Enum):
    OK = "ok"
    DEGRADED = "degraded"
    FAILED = "failed"


@dataclass(frozen=True)
class DeviceReport:
    identity: Identity
    time: float
    energy_j: float | None  # since the run began
    energy_until: float
    energy_source: str
    peak_power_w: float | None  # of the run so far
    power_w: float | None  # over the last second
    sustained_power_w: float | None  # over the last ten
    status: Status
    health: Health
    errors: Mapping[str, int]  # since the run began
    failed_reads: int


@dataclass(frozen=True)
class RunTotals:
    measurement: Measurement
    readings: int
    saw_activity: bool
    tariff: Tariff


class _GpuAccount(Account):
    def __init__(self, sensor: Sensor, start: float) -> None:
        super().__init__(sensor, start)
        self.saw_activity = False
        self.earlier_readings = sensor.sampler.readings if start > sensor.sampler.started_at > -math.inf else 0
        self._energy_j = 0.0
        self._least_w = float("inf")
        self._errors: dict[str, int] = {}
        self._driver_errors: dict[str, int] = {}

    def report(self, now: float) -> DeviceReport:
        sensor, timeline = self.sensor, self.sensor.timeline
        self.advance(now)
        until = max(self.until, now - _TRAIL_S)
        self._energy_j = max(self._energy_j, self.tally.joules + timeline.estimate_j(self.until, until))
        failed = sensor.is_lost() or (sensor.sampler.supported and sensor.is_silent(now))
        fresh = not failed and now - sensor.sampler.status_at < _STATUS_LIFE_S
        status = (fresh and sensor.sampler.status) or Status()
        power_w = None if failed else timeline.recent_power_w(1.0)
        self._count_errors(status)
        self._notice_activity(status, power_w)
        source = sensor.source_of(self.tally) if self.tally.known_s else sensor.expected_source()
        return DeviceReport(
            sensor.identity,
            now,
            energy_j=self._energy_j or None,
            energy_until=until,
            energy_source=source,
            peak_power_w=max(self.tally.peak_w, power_w or 0.0) or None,
            power_w=power_w,
            sustained_power_w=None if failed else timeline.recent_power_w(10.0),
            status=status,
            health=Health.FAILED if failed else Health.DEGRADED if status.degraded else Health.OK,
            errors=dict(self._errors),
            failed_reads=sensor.sampler.errors,
        )

    def _count_errors(self, status: Status) -> None:
        for kind, count in status.errors.items():
            before, self._driver_errors[kind] = self._driver_errors.get(kind, count), count
            self._errors[kind] = self._errors.get(kind, 0) + max(0, count - before)

    def _notice_activity(self, status: Status, power_w: float | None) -> None:
        if power_w is not None:
            self._least_w = min(self._least_w, power_w)
            self.saw_activity |= max(power_w, self.tally.peak_w) > _BUSY_POWER_RISE * self._least_w
        self.saw_activity |= (status.utilization or 0) >= _BUSY_UTILIZATION


class Books:
    """Of a scope's GPUs, or with no scope, of those that this process reports for the run."""

    def __init__(self, began: float, tariff: Tariff, scope: Scope | None = None) -> None:
        self.began = began
        self.end = math.inf
        self.is_cut_short = False
        """Whether they were closed with work still queued."""
        self.reports: tuple[DeviceReport, ...] = ()
        self.host_reports: tuple[DeviceReport, ...] = ()
        """Of CPU packages and DRAM."""
        self.totals: RunTotals | None = None
        self._tariff = tariff
        self._scope = scope
        self._accounts: list[_GpuAccount] = []

    def update(self, selection: Selection, now: float) -> None:
        if self.totals:
            return
        scope, entries = self._scope, selection.reported
        if scope:
            entries = tuple((sensor, self.began) for sensor in (*selection.of(scope), *selection.host))
        existing = {(account.sensor, account.start): account for account in self._accounts}
        self._accounts = [existing.get(entry) or _GpuAccount(*entry) for entry in entries]
        reports = [account.report(min(now, self.end)) for account in self._accounts]
        self.reports = tuple(report for report in reports if report.identity.is_accelerator)
        self.host_reports = tuple(report for report in reports if not report.identity.is_accelerator)

    def close(self, selection: Selection) -> None:
        self.totals = self.totals or self._totals(selection, self.end)

    def _totals(self, selection: Selection, end: float) -> RunTotals:
        """Unlike a window's, this total is given with whatever gaps it has, and marked."""
        accelerators = [account for account in self._accounts if account.sensor.identity.is_accelerator]
        expected = [account for account in accelerators if account.sensor.sampler.supported]
        known = [account for account in expected if account.tally.known_s > 0]
        incomplete = selection.unanswered or self.is_cut_short or any(_has_gap(account, end) for account in expected)
        measurement = Measurement(self.began, end, incomplete=incomplete)
        if known:
            measurement = Measurement(
                self.began,
                end,
                energy_j=sum(account.tally.joules for account in known),
                avg_power_w=sum(account.tally.joules / account.tally.known_s for account in known),
                peak_power_w=sum(account.tally.peak_w for account in known),
                gpus=tuple(GpuUse.of(account.sensor, account.tally) for account in known),
                source=weakest_source(account.sensor.source_of(account.tally) for account in known),
                incomplete=incomplete,
                error_j=sum(a.sensor.timeline.error_j(a.tally, a.start, a.until) for a in known),
                attribution="integrated",
                shared=selection.is_shared(account.sensor for account in known),
            )
        whole = {account.sensor: account.tally for account in self._accounts if not _has_gap(account, end)}
        cpu_j, dram_j = (host_energy_j(kind, selection.host, whole) for kind in ("cpu", "dram"))
        return RunTotals(
            dataclasses.replace(measurement, cpu_energy_j=cpu_j, dram_energy_j=dram_j),
            readings=max((account.sensor.sampler.readings - account.earlier_readings for account in known), default=0),
            saw_activity=any(account.saw_activity for account in accelerators),
            tariff=self._tariff,
        )


def _has_gap(account: Account, end: float) -> bool:
    start = min(max(account.start, account.sensor.timeline.began), account.start + _START_UP_S)
    return not account.tally.known_s or account.tally.known_s < end - start - 1e-3
