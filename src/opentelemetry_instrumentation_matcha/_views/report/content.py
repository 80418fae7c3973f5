"""The wording and the tables that the terminal and the page share. Users' text in them is printable, and bounded."""

from __future__ import annotations

import collections
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from ..._analysis.comparison import Change
from ..._analysis.report.findings import Finding
from ..._analysis.report.gpus import Gpu
from ..._analysis.report.kernels import Kernels
from ..._analysis.report.model import Report
from ..._analysis.report.parts import Part
from .. import figures
from ..diff_tables import caveats
from ..figures import AT_LEAST, UNKNOWN

_MARKS = {"idle_gpu": "idle", "straggler": "straggler", "throttling": "throttled", "sensor_lost": "lost"}
_QUALIFIER = re.compile(r"^void |(\b\w+|\(anonymous namespace\))::")
_MOST_LABELS = 12
_TOTAL_DIGITS = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_LAST_DATE_S = 2.5e11


class Total(NamedTuple):
    label: str
    value: str
    aside: str = ""


class Row(NamedTuple):
    cells: Sequence[str]
    bar: float | None = None  # from 0 to 1
    mark: str = ""
    full_name: str = ""  # of its first cell, where that may be clipped


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Row]
    left_out: int = 0

    def without(self, *headings: str) -> Table:
        """And without the columns in which nothing is known."""
        kept = [
            column
            for column, heading in enumerate(self.headings)
            if heading not in headings and any(row.cells[column] != UNKNOWN for row in self.rows)
        ]
        rows = [row._replace(cells=[row.cells[column] for column in kept]) for row in self.rows]
        return Table([self.headings[column] for column in kept], rows, self.left_out)


class PartRow(NamedTuple):
    part: Part
    depth: int
    energy: str
    percent: str
    error: str


def facts(report: Report) -> list[str]:
    run = report.run
    models = collections.Counter(run.gpu_names)
    begun = _EPOCH + timedelta(seconds=min(max(report.span[0], 0), _LAST_DATE_S))
    found = [
        figures.listed([f"{count} x {figures.clip(name, 48)}" for name, count in models.items()]),
        figures.listed([figures.clip(hostname, 40) for hostname in run.hostnames], 2),
        figures.counted(len(report.ranks), "rank") if len(report.ranks) > 1 else "",
        f"{begun:%Y-%m-%d %H:%M} UTC",
        f"run {figures.clip(run.run_id, 40)}" if run.run_id and run.run_id != report.name else "",
        f"exit status {report.exit_code}" if report.exit_code else "",
    ]
    return list(filter(None, found))


def labels(report: Report) -> list[str]:
    pairs = list(report.run.labels.items())
    shown = [f"{figures.clip(key, 100)}={figures.clip(value, 256)}" for key, value in pairs[:_MOST_LABELS]]
    return [*shown, f"and {len(pairs) - len(shown)} more"] if len(pairs) > len(shown) else shown


def command(report: Report) -> str:
    return figures.clip(shlex.join(report.command), 400)


def totals(report: Report) -> list[Total]:
    run, tariff = report.run, report.tariff
    bound = AT_LEAST * run.total_is_lower_bound
    joules, pue = run.total_energy_j, f", PUE {tariff.pue:g}" if tariff.pue else ""
    found = [
        Total(
            "Energy",
            bound + figures.energy(joules, _TOTAL_DIGITS),
            bound + figures.watt_hours(joules) if joules else "not measured",
        ),
        Total("Duration", AT_LEAST * bool(run.duration_s and not run.finished) + figures.duration(run.duration_s)),
        Total(
            "Mean power",
            figures.power(run.avg_power_w),
            f"peak {figures.power(run.peak_power_w)}" if run.peak_power_w else "",
        ),
    ]
    if run.steps.total_steps:
        pace = f" of {figures.duration(report.steps.seconds_per_step)}" if report.steps.seconds_per_step else ""
        found.append(
            Total(
                "Per step", figures.energy(run.energy_per_step_j), figures.counted(run.steps.total_steps, "step") + pace
            )
        )
    if report.cost is not None:
        found.append(Total("Cost", bound + figures.money(report.cost), f"at {tariff.price_per_kwh:g} per kWh{pue}"))
    if report.co2_g is not None:
        found.append(
            Total("Carbon", f"{bound}{figures.carbon(report.co2_g)} CO2", f"at {tariff.co2_g_per_kwh:g} g/kWh{pue}")
        )
    return found


def all_clear(report: Report) -> str:
    """It claims no more than the file could show."""
    return "Nothing stands out." if report.run.total_energy_j else "No energy was measured, so there is little to tell."


def notes(report: Report) -> Iterator[str]:
    run = report.run
    for caveat in caveats(run):
        yield f"{caveat[0].upper()}{caveat[1:]}."
    if report.is_shared:
        yield "Other jobs used these GPUs too, and a sensor covers the whole card."
    if not run.steps.total_steps:
        yield "It has no steps. To record them, use matcha wrap or opentelemetry-instrument."
    elif run.total_energy_j and run.steps.total_j and not run.split and not run.total_is_from_steps:
        yield "Its steps add up to more than its total, so the total is not split."
    if run.total_energy_j and report.cost is None and report.co2_g is None:
        yield "For cost and carbon, give --price-per-kwh and --co2-g-per-kwh."


def part_rows(report: Report) -> list[PartRow]:
    """Rounded so that what is shown adds up too."""
    total_j = sum(part.energy_j for part in report.parts)
    unit, size = figures.energy_unit(total_j)
    places = figures.significant_decimals(total_j / size, _TOTAL_DIGITS)

    def rows(parts: Sequence[Part], depth: int, units: int, tenths: int) -> Iterator[PartRow]:
        joules = [part.energy_j for part in parts]
        rounded = zip(parts, figures.rounded_to_sum(joules, units), figures.rounded_to_sum(joules, tenths), strict=True)
        for part, own_units, own_tenths in rounded:
            least = "<" * (not own_units)  # unknown is absent, and little is not 0
            amount = f"{least}{max(1, own_units) / 10**places:,.{places}f} {unit}"
            percent = f"{'<' * (not own_tenths)}{max(1, own_tenths) / 10:.1f}%"
            error = "" if part.relative_error is None else f"±{figures.percent(max(part.relative_error, 0.01))}"
            yield PartRow(part, depth, amount, percent, error)
            yield from rows(part.parts, depth + 1, own_units, own_tenths)

    return list(rows(report.parts, 0, round(total_j / size * 10**places), 1000))


def parts_caption(rows: Sequence[PartRow]) -> str:
    return "± is how far a phase's own energy may be off." * any(row.error for row in rows)


def marks(findings: Sequence[Finding]) -> dict[str, str]:
    """A word or two for each GPU that a finding names, by its key."""
    found: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for finding in findings:
        for gpu in finding.gpus:
            found[gpu.key][_MARKS[finding.kind]] = None
    return {key: ", ".join(kinds) for key, kinds in found.items()}


def notable_gpus(report: Report, marked: Mapping[str, str], most: int) -> list[Gpu]:
    """All, or those with a finding and then those furthest from the median, in their usual order."""
    ranked = sorted(report.gpus, key=lambda gpu: (gpu.key not in marked, -abs(gpu.deviation or 0)))
    kept = {gpu.key for gpu in ranked[:most]}
    return [gpu for gpu in report.gpus if gpu.key in kept]


def gpu_table(report: Report, marked: Mapping[str, str], most: int) -> Table:
    ranks = {rank.rank: rank for rank in report.ranks}
    highest_w = max((gpu.power_w or 0.0 for gpu in report.gpus), default=0.0)
    shown, rows = notable_gpus(report, marked, most), []
    for gpu, energy in zip(shown, figures.energies([gpu.energy_j for gpu in shown]), strict=True):
        rank = ranks[gpu.ranks[0]] if gpu.ranks else None
        cells = [
            figures.clip(gpu.label, 28),
            figures.clip(",".join(map(str, gpu.ranks)), 9) or UNKNOWN,
            energy,
            figures.power(gpu.power_w),
            figures.percent(gpu.deviation, "+"),
            figures.power(gpu.peak_power_w),
            figures.percent(gpu.utilization),
            UNKNOWN if gpu.max_temperature_c is None else f"{gpu.max_temperature_c:.0f} °C",
            figures.energy(rank.energy_per_step_j if rank else None),
            figures.duration(rank.seconds_per_step if rank else None),
        ]
        rows.append(Row(cells, gpu.power_w and gpu.power_w / highest_w, marked.get(gpu.key, "")))
    headings = ["", "rank", "energy", "power", "vs median", "peak", "util", "max temp", "per step", "step time"]
    return Table(headings, rows, len(report.gpus) - len(rows)).without()


def gpu_caption(report: Report) -> str:
    period = "from the first step to the last" if report.steps.curve.y else "while any GPU was busy"
    return f"Power and utilisation are means {period}."


def power_caption(report: Report) -> str:
    return "Only the mean of each GPU was recorded." if all(len(one.ends) == 1 for one in report.traces) else ""


def step_caption(report: Report) -> str:
    steps = report.steps
    spread = f"from {figures.energy(min(steps.curve.y))} to {figures.energy(max(steps.curve.y))}"
    outliers = figures.counted(len(steps.outliers), "outlier") if steps.outliers else "no outliers"
    return f"Median {figures.energy(steps.median_j)}, {spread}, with {outliers}."


def outlier_table(report: Report, most: int) -> Table:
    rows = [
        Row(
            [
                f"step {one.step:.0f}" if one.step_count == 1 else f"{one.step_count} steps to {one.step:.0f}",
                figures.energy(one.energy_per_step_j),
                f"{figures.significant(one.energy_per_step_j / one.usual_j, 2)}x",
                figures.duration(one.seconds_per_step or None),
            ]
        )
        for one in report.steps.outliers[:most]
    ]
    return Table(["outlier", "per step", "vs usual", "time"], rows, len(report.steps.outliers) - len(rows))


def kernel_caption(kernels: Kernels) -> str:
    return " ".join(_kernel_facts(kernels))


def _kernel_facts(kernels: Kernels) -> Iterator[str]:
    steps = figures.counted(kernels.steps, "profiled step")
    yield f"Summed over {steps}, each rank's counted apart." if kernels.by_name else f"No kernels from {steps}."
    if kernels.empty_steps:
        yield f"In {figures.counted(kernels.empty_steps, 'step')} the profiler recorded no GPU kernel."
    if kernels.cut_steps:
        yield f"The capture of {figures.counted(kernels.cut_steps, 'step')} was cut short."
    if not kernels.by_name:
        return
    if kernels.is_incomplete:
        yield "Some kernels are missing, since the GPU had not finished when the profiler stopped."
    if kernels.busy_share is not None:
        yield f"The GPU was busy for {figures.percent(kernels.busy_share)} of the profiled time."
    if all(kernel.apportioned_energy_j is None for kernel in kernels.by_name.values()):
        yield "No energy was apportioned, which takes a window of half a second and a reading of its GPUs alone."
        return
    yield "Energy is apportioned by time, not measured: a sensor is far slower than a kernel."
    others = {"to the gaps between kernels": kernels.idle_energy_j, "to copies": kernels.copy_energy_j}
    if shares := [f"{figures.energy(joules)} {use}" for use, joules in others.items() if joules]:
        yield f"That leaves {figures.listed(shares)}."
    if kernels.unapportioned_steps:
        yield f"It leaves out {figures.counted(kernels.unapportioned_steps, 'step')}, for which none was apportioned."
    if kernels.has_shared_gpus:
        yield "Ranks that share a GPU each get an equal part of its energy."


def kernel_table(kernels: Kernels, most: int, name_width: int) -> Table:
    total_us, rows = kernels.total_us, []
    for name, kernel in list(kernels.by_name.items())[:most]:
        share = kernel.total_us / total_us if total_us and kernel.total_us is not None else None
        cells = [
            figures.clip(name if len(name) <= name_width else _QUALIFIER.sub("", name), name_width),
            UNKNOWN if kernel.count is None else f"{kernel.count:,.0f}",
            figures.duration(None if kernel.total_us is None else kernel.total_us / 1e6),
            UNKNOWN if share is None else f"{share:.1%}",
            figures.energy(kernel.apportioned_energy_j),
        ]
        rows.append(Row(cells, share, full_name=figures.clip(name, 2000)))
    return Table(["kernel", "calls", "time", "share", "apportioned"], rows, len(kernels.by_name) - len(rows)).without()


def states(reports: Sequence[Report]) -> list[str]:
    """What a reader must know before trusting the figures, and of how many runs it is true if not of all."""
    counts = {
        "simulated": sum(report.run.energy_source == "simulated" for report in reports),
        "unfinished": sum(not report.run.finished for report in reports),
    }
    return [state if count == len(reports) else f"{count} {state}" for state, count in counts.items() if count]


def comparison(reports: Sequence[Report], name_width: int) -> Table:
    highest_j = max(report.run.total_energy_j or 0.0 for report in reports)
    rows = []
    for report in reports:
        run, change = report.run, Change.between(reports[0].run, report.run)
        shown = {total.label: total.value for total in totals(report)}
        is_compared = report is not reports[0] and change.energy_per_step_pct is not None
        loss = next(iter(report.losses.values()), None)
        cells = [
            figures.clip(report.name, name_width),
            *(shown.get(label, UNKNOWN) for label in ("Energy", "Duration", "Mean power", "Per step")),
            figures.change(change.energy_per_step_pct) + "~" * (not change.stands_out) if is_compared else UNKNOWN,
            figures.significant(loss.y[-1], 4) if loss else UNKNOWN,
            *(shown.get(label, UNKNOWN) for label in ("Cost", "Carbon")),
        ]
        rows.append(Row(cells, run.total_energy_j and run.total_energy_j / highest_j))
    headings = ["", "energy", "duration", "power", "per step", "change", "last loss", "cost", "carbon"]
    return Table(headings, rows).without()


def comparison_caption(table: Table) -> str:
    if "change" not in table.headings:
        return ""
    is_unsure = any(row.cells[table.headings.index("change")].endswith("~") for row in table.rows)
    return "The change is per step, against the first run." + " ~ is within noise, or has too few steps." * is_unsure
