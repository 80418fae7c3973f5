"""The report for a terminal. It needs nothing but the standard library."""

from __future__ import annotations

import bisect
import itertools
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from ..._analysis.report.curves import Curve, batches
from ..._analysis.report.findings import Finding, findings_of
from ..._analysis.report.model import Report
from .. import figures
from . import content
from .content import Table

_LEVELS = "▁▂▃▄▅▆▇█"
_BOLD, _DIM, _RED, _GREEN = "1", "2", "1;31", "32"
_MOST_GPUS, _MOST_OUTLIERS, _MOST_KERNELS = 16, 5, 10
_CHART_ROWS = 4
_LEAST_BAR = 6
# The columns that give way, in this order, where a table is too wide.
_SPARE_COLUMNS = ("peak", "max temp", "carbon", "util", "per step", "last loss", "cost", "step time", "rank")


class Screen:
    def __init__(self, width: int, *, colour: bool) -> None:
        self._width = width
        self._colour = colour

    def render(self, reports: Sequence[Report]) -> str:
        lines = list(self._overlay(reports)) if len(reports) > 1 else []
        for report in reports:
            lines += ["", self._styled("=" * self._width, _DIM)] if lines else []
            lines += self._run(report)
        return "\n".join(line.rstrip() for line in lines)

    def _run(self, report: Report) -> Iterator[str]:
        findings = findings_of(report)
        yield from self._title(figures.clip(report.name, 256), [report])
        for items in (content.facts(report), content.labels(report), [content.command(report)]):
            for line in self._packed(items):
                yield from self._wrapped(line, _DIM, indent="")
        yield from self._section("Findings", self._findings(report, findings))
        yield from self._section("Totals", self._totals(report))
        yield from self._section("Where the energy went", self._parts(report))
        yield from self._section("GPUs and ranks" if report.ranks else "GPUs", self._gpus(report, findings))
        yield from self._section("Power over time", self._power(report, findings))
        yield from self._section("Energy per step", self._steps(report))
        yield from self._section("Loss against energy", self._losses(report))
        yield from self._section("Kernels", self._kernels(report))
        yield from self._section("Notes", (line for note in content.notes(report) for line in self._wrapped(note)))

    def _overlay(self, reports: Sequence[Report]) -> Iterator[str]:
        table = content.comparison(reports, 22)
        yield from self._title(f"{len(reports)} runs", reports)
        headlines = [
            f"! {figures.clip(one.name, 40)}: {found.headline}" for one in reports for found in findings_of(one)
        ]
        yield from self._section("Findings", (line for one in headlines for line in self._wrapped(one, _RED)))
        yield from self._section(
            "Totals", [*self._table(table), *self._wrapped(content.comparison_caption(table), _DIM)]
        )
        curves = [(figures.clip(one.name, 22), one.steps.curve) for one in reports if one.steps.curve.y]
        if len(curves) > 1:
            room = self._width - max(len(name) for name, _ in curves) - 4
            peaks = [(name, _peaks(curve.y, room)) for name, curve in curves]
            top = max(max(values) for _, values in peaks)
            rows = self._aligned([[name, self._styled(_spark(values, top), _GREEN)] for name, values in peaks], left=2)
            yield from self._section(f"Energy per step, from 0 to {figures.energy(top)}", rows)

    def _title(self, name: str, reports: Sequence[Report]) -> list[str]:
        states = ", ".join(content.states(reports))
        return self._wrapped(f"{name} ({states})" if states else name, _BOLD, indent="")

    def _findings(self, report: Report, findings: Sequence[Finding]) -> Iterator[str]:
        for finding in findings:
            yield from self._wrapped(f"! {finding.headline}", _RED)
            yield from self._wrapped(finding.evidence, indent="    ")
        if not findings:
            yield from self._wrapped(content.all_clear(report), _GREEN)

    def _totals(self, report: Report) -> Iterator[str]:
        totals = content.totals(report)
        rows = [[one.label, one.value] for one in totals]
        for line, total in zip(self._aligned(rows), totals, strict=True):
            yield f"{line}  {self._styled(total.aside, _DIM)}"

    def _parts(self, report: Report) -> Iterator[str]:
        rows = content.part_rows(report)
        names = ["  " * row.depth + f"{figures.clip(row.part.name, 30)} {row.error}".rstrip() for row in rows]
        cells = [[name, row.energy, row.percent] for name, row in zip(names, rows, strict=True)]
        for line, row in zip(self._aligned(cells), rows, strict=True):
            bar = _bar(row.part.energy_j / (report.run.total_energy_j or 1), self._width - _cells(line) - 2)
            yield self._styled(f"{line}  {bar}", _DIM) if row.depth else f"{line}  {self._styled(bar, _GREEN)}"
        yield from self._wrapped(content.parts_caption(rows), _DIM)

    def _gpus(self, report: Report, findings: Sequence[Finding]) -> Iterator[str]:
        if report.gpus:
            yield from self._table(content.gpu_table(report, content.marks(findings), _MOST_GPUS), bars=False)
            if report.traces:
                yield from self._wrapped(content.gpu_caption(report), _DIM)

    def _power(self, report: Report, findings: Sequence[Finding]) -> Iterator[str]:
        marked = content.marks(findings)
        traces = [(gpu, gpu.trace) for gpu in content.notable_gpus(report, marked, _MOST_GPUS) if gpu.trace]
        if not any(len(trace.ends) > 1 for _, trace in traces):
            return
        margin = max(_cells(figures.clip(gpu.label, 28)) for gpu, _ in traces)
        room, (start, end) = self._width - margin - 4, report.span
        columns = list(itertools.pairwise(start + (end - start) * edge / room for edge in range(room + 1)))
        watts = [[trace.mean_w([column]) for column in columns] for _, trace in traces]
        top = max(value or 0.0 for values in watts for value in values)
        for (gpu, _), values in zip(traces, watts, strict=True):
            spark = self._styled(_spark(values, top), _RED if gpu.key in marked else _GREEN)
            yield f"  {_padded(figures.clip(gpu.label, 28), margin)}  {spark}"
        yield self._axis(margin + 4, "0 s", f"0 to {figures.power(top)}", figures.duration(end - start))

    def _steps(self, report: Report) -> Iterator[str]:
        curve = report.steps.curve
        if not any(curve.y):
            return
        if len(curve.y) > 1:
            peaks = _peaks(curve.y, self._width - 12)
            yield from self._chart(peaks, 0.0, (figures.energy(max(peaks)), "0 J"))
            yield self._axis(12, f"step {curve.x[0]:.0f}", "", f"{curve.x[-1]:.0f}")
        yield from self._wrapped(content.step_caption(report))
        if report.steps.outliers:
            yield from self._table(content.outlier_table(report, _MOST_OUTLIERS))

    def _losses(self, report: Report) -> Iterator[str]:
        room = self._width - 12
        for position, (name, whole) in enumerate(report.losses.items()):
            ends = report.against_energy(Curve([whole.x[0], whole.x[-1]], [whole.y[0], whole.y[-1]]))
            first_j, last_j = ends.x
            if not position and last_j > first_j:
                curve = report.against_energy(whole.averaged(4 * room))
                values = [curve.at(first_j + (last_j - first_j) * column / (room - 1)) for column in range(room)]
                yield from self._chart(
                    values, min(values), (figures.significant(max(values)), figures.significant(min(values)))
                )
                yield self._axis(12, figures.energy(first_j), "", figures.energy(last_j))
            points = [f"{figures.significant(y, 4)} at {figures.energy(x)}" for x, y in zip(*ends, strict=True)]
            yield from self._wrapped(f"{figures.clip(name, 40)}: {', then '.join(dict.fromkeys(points))}.")

    def _kernels(self, report: Report) -> Iterator[str]:
        if kernels := report.kernels:
            if kernels.by_name:
                shown = content.kernel_table(kernels, _MOST_KERNELS, 1)
                room = self._width - len(self._aligned([shown.headings[1:], *(one.cells[1:] for one in shown.rows)])[0])
                yield from self._table(content.kernel_table(kernels, _MOST_KERNELS, max(room - 2, 12)), bars=False)
            yield from self._wrapped(content.kernel_caption(kernels), _DIM)
            for trace in kernels.traces[-1:]:
                yield self._styled(f"  Latest trace, for Perfetto: {figures.clip(trace, 400)}", _DIM)

    def _section(self, heading: str, body: Iterable[str]) -> list[str]:
        return ["", self._styled(heading, _BOLD), *lines] if (lines := list(body)) else []

    def _table(self, table: Table, *, bars: bool = True) -> Iterator[str]:
        marks = max(len(row.mark) + 4 if row.mark else 0 for row in table.rows)
        for spare in (*_SPARE_COLUMNS, ""):
            heading, *lines = self._aligned([table.headings, *(row.cells for row in table.rows)])
            if (room := self._width - _cells(heading) - marks) >= 0:
                break
            table = table.without(spare) if spare else table
        yield self._styled(heading, _DIM)
        for line, row in zip(lines, table.rows, strict=True):
            if row.mark:
                yield self._styled(f"{line}  < {row.mark}", _RED)
            elif bars and row.bar and room > _LEAST_BAR:
                yield f"{line}  {self._styled(_bar(row.bar, room - 2), _GREEN)}"
            else:
                yield line
        if table.left_out:
            yield self._styled(f"  and {table.left_out:,} more", _DIM)

    def _chart(self, values: Sequence[float], bottom: float, scale: tuple[str, str]) -> Iterator[str]:
        height, span = _CHART_ROWS * len(_LEVELS), (max(values) / 2 - bottom / 2) or 1.0
        eighths = [max(1, round((value / 2 - bottom / 2) / span * height)) for value in values]
        for row in reversed(range(_CHART_ROWS)):
            label = scale[0] if row == _CHART_ROWS - 1 else "" if row else scale[1]
            line = "".join(f" {_LEVELS}"[min(max(level - row * len(_LEVELS), 0), len(_LEVELS))] for level in eighths)
            yield f"{self._styled(f'{label:>11}', _DIM)} {self._styled(line, _GREEN)}"

    def _axis(self, margin: int, first: str, middle: str, last: str) -> str:
        room = self._width - margin - len(first) - len(last)
        return self._styled(" " * margin + first + middle.center(room) + last, _DIM)

    def _aligned(self, rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
        """The first `left` columns are set left, and the others right."""
        widths = [max(map(_cells, column)) for column in zip(*rows, strict=True)]
        return [
            "".join(
                f"  {_padded(cell, width) if column < left else cell.rjust(width)}"
                for column, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in rows
        ]

    def _packed(self, items: Iterable[str]) -> list[str]:
        lines: list[str] = []
        for item in items:
            if lines and len(longer := f"{lines[-1]} · {item}") <= self._width:
                lines[-1] = longer
            else:
                lines.append(item)
        return lines

    def _wrapped(self, text: str, style: str = "", indent: str = "  ") -> list[str]:
        lines = textwrap.wrap(text, self._width - len(indent), break_on_hyphens=False)
        return [indent + self._styled(line, style) for line in lines]

    def _styled(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and style and text else text


def _cells(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _cells(text))


def _bar(share: float, room: int) -> str:
    return "▇" * round(share * room)


def _spark(values: Iterable[float | None], top: float) -> str:
    steps = [top * (level + 1.5) / len(_LEVELS) for level in range(len(_LEVELS) - 1)]
    return "".join(" " if value is None else _LEVELS[bisect.bisect_left(steps, value)] for value in values)


def _peaks(values: Sequence[float], columns: int) -> list[float]:
    """The highest value in each column, so that no spike is lost."""
    peaks = [max(values[start:end]) for start, end in batches(len(values), columns)]
    return [peaks[column * len(peaks) // columns] for column in range(columns)]
