"""Where the energy went, on the page: stacked bars with their keys."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ..._analysis.report.model import Report
from ..._analysis.report.parts import Part
from .. import figures
from ..document import Markup, dot, joined, tag
from . import content

_PART_COLOURS = {
    "startup": "#d9a441",
    "steps": "#3d8b4f",
    "evaluation": "#3b78c4",
    "checkpoint": "#8e5bbf",
    "stepless_gpus": "#d6453d",
    "other": "#9aa39c",
}
_SPAN_COLOURS = ("#2aa3a3", "#c75b8f", "#8a7a55", "#7aa2d6", "#e08a5a", "#5b6fa8", "#b9a2d9", "#a8584f")
# Greens, so that together they still read as the steps.
_PHASE_COLOURS = ("#c2d96b", "#7cc487", "#27663a", "#a9dcc3", "#6b9a2f", "#17452b", "#4fb08a", "#dbe8b0")


class Stacks:
    """A name has one colour in all the runs of a page."""

    def __init__(self, reports: Sequence[Report]) -> None:
        spare = {"span": itertools.cycle(_SPAN_COLOURS), "phase": itertools.cycle(_PHASE_COLOURS)}
        shown = (part for report in reports for _, part in _segments(report))
        names = dict.fromkeys((part.kind, part.name) for part in shown if part.kind in spare)
        self._colours = {(kind, name): next(spare[kind]) for kind, name in names}

    def one_run(self, report: Report) -> Markup:
        parts, rows, parent = content.part_rows(report), [], ""
        for row in parts:
            parent = parent if row.depth else row.part.kind
            key = dot(self._colour(row.part, parent)) if not row.depth or parent == "steps" else None
            name = tag("td", key, f"{figures.clip(row.part.name, 100)} {row.error}".rstrip())
            rows.append(tag(f"tr.{'inner' * row.depth}", name, tag("td", row.energy), tag("td", row.percent)))
        total = tag("tr.sum", tag("td", "total"), tag("td", content.totals(report)[0].value), tag("td", "100%"))
        caption = tag("p.caption", text) if (text := content.parts_caption(parts)) else None
        return joined(self._bar(report, report.run.total_energy_j or 0.0), tag("table.parts", *rows, total), caption)

    def several_runs(self, reports: Sequence[Report]) -> Markup:
        highest_j = max(report.run.total_energy_j or 0.0 for report in reports)
        rows = [joined(tag("span", figures.clip(one.name, 48)), self._bar(one, highest_j)) for one in reports]
        keys = dict.fromkeys(
            (_label(parent, part), self._colour(part, parent)) for one in reports for parent, part in _segments(one)
        )
        legend = [tag("span", dot(colour), figures.clip(name, 48)) for name, colour in keys]
        return joined(tag("div.stacks", *rows), tag("p.key", *legend))

    def _bar(self, report: Report, whole_j: float) -> Markup:
        segments = [
            tag(
                "i",
                style=f"width:{part.energy_j / whole_j:.2%};background:{self._colour(part, parent)}",
                title=f"{figures.clip(_label(parent, part), 60)}: {figures.energy(part.energy_j)}",
            )
            for parent, part in _segments(report)
        ]
        return tag("div.stack", *segments)

    def _colour(self, part: Part, parent: str) -> str:
        kind = parent if part.kind == "other" else part.kind
        return _PART_COLOURS.get(kind) or self._colours[kind, part.name]


def _segments(report: Report) -> Iterator[tuple[str, Part]]:
    """Each part, or for the steps each of their phases, with the kind of the outer part."""
    for part in report.parts:
        for segment in part.parts if part.kind == "steps" and part.parts else [part]:
            yield part.kind, segment


def _label(parent: str, part: Part) -> str:
    if parent != "steps":
        return part.name
    return "steps" if part.kind in ("steps", "other") else f"steps: {part.name}"
