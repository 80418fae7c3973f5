"""The report as one page, which holds its own style, charting library and data."""

from __future__ import annotations

import importlib.resources
import json
from collections.abc import Mapping, Sequence

from ..._analysis.report.findings import Finding, findings_of
from ..._analysis.report.model import Report
from ..._hints import install_extra
from ..._messages import CommandError
from ..._version import __version__
from .. import figures
from ..document import Markup, dot, joined, tag
from . import content
from .charts import Chart, Charts, run_colour
from .content import Row, Table
from .stacks import Stacks

MOST_RUNS = 40  # more could not be told apart, and would take the page past 10 MB
_MOST_OPEN_RUNS = 3
_MOST_GPUS, _MOST_OUTLIERS, _MOST_KERNELS, _MOST_TRACES = 64, 5, 10, 3
# With this, the browser itself lets nothing in the page reach a network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"


def charting_library() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise CommandError(f"--html needs plotly; run `{install_extra('report')}`") from error
    return str(get_plotlyjs())


def as_html(reports: Sequence[Report], library: str) -> str:
    page = _Page(reports)
    body = page.one_run(reports[0]) if len(reports) == 1 else page.several_runs(reports)
    footer = tag("footer", f"Made by matcha {__version__}. The figures are for the GPUs alone.")
    scripts = [library, _resource("page.js")]
    data = json.dumps(page.charts, separators=(",", ":")).replace("<", "\\u003c")
    title = figures.listed([figures.clip(report.name, 60) for report in reports], 3)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            tag("title", f"{title}: GPU energy report"),
            tag("style", Markup(_resource("page.css"))),
            "</head>\n<body>",
            tag("main", body, footer),
            tag("script", Markup(data), type="application/json", id="charts"),
            *(tag("script", Markup(script)) for script in scripts),
            "</body>\n</html>\n",
        ]
    )


def _resource(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


class _Page:
    def __init__(self, reports: Sequence[Report]) -> None:
        self.charts: dict[str, Chart] = {}  # by the id of the element that each is drawn in
        self._draw = Charts(reports)
        self._stacks = Stacks(reports)

    def one_run(self, report: Report) -> Markup:
        findings = findings_of(report)
        return joined(
            _header(figures.clip(report.name, 256), _badges(report), _identity(report)),
            tag("section.findings", *map(_finding, findings)) if findings else _all_clear(content.all_clear(report)),
            self._details(report, findings),
        )

    def several_runs(self, reports: Sequence[Report]) -> Markup:
        findings = [findings_of(report) for report in reports]
        runs = list(enumerate(zip(reports, findings, strict=True)))
        cards = [_finding(one, _run_name(at, report)) for at, (report, found) in runs for one in found]
        table = content.comparison(reports, 48)
        is_open = "open" * (len(reports) <= _MOST_OPEN_RUNS)
        return joined(
            _header(f"{len(reports)} runs compared", _badges(*reports)),
            tag("section.findings", *cards) if cards else _all_clear("Nothing stands out in any run."),
            _card("Totals", content.comparison_caption(table), _table(table, "energy", coloured=True)),
            _card("Where the energy went", "", self._stacks.several_runs(reports)),
            self._chart("Power over time", "Summed over each run's GPUs.", self._draw.overlaid_power(reports)),
            tag(
                "div.pair",
                self._chart("Energy per step", "", self._draw.overlaid_steps(reports)),
                self._chart(
                    "Loss against energy", "Lower and further left is better.", self._draw.overlaid_losses(reports)
                ),
            ),
            *(
                tag(
                    "details",
                    tag("summary", _run_name(at, report), *_badges(report)),
                    _identity(report),
                    self._details(report, found),
                    open=is_open,
                )
                for at, (report, found) in runs
            ),
        )

    def _details(self, report: Report, findings: Sequence[Finding]) -> Markup:
        marked = content.marks(findings)
        totals = [
            tag("div", tag("span.label", one.label), tag("strong", one.value), tag("span.aside", one.aside))
            for one in content.totals(report)
        ]
        steps = self._draw.steps(report)
        outliers = _table(content.outlier_table(report, _MOST_OUTLIERS)) if report.steps.outliers else None
        notes = [tag("li", note) for note in content.notes(report)]
        return joined(
            tag("section.totals", *totals),
            tag(
                "div.pair.uneven",
                _card("Where the energy went", "", self._stacks.one_run(report)) if report.parts else None,
                self._chart("Power over time", content.power_caption(report), self._draw.power(report, marked)),
            ),
            _gpus(report, marked),
            tag(
                "div.pair",
                self._chart("Energy per step", content.step_caption(report), steps, outliers) if steps else None,
                self._chart("Loss against energy", "", self._draw.losses(report)),
            ),
            _kernels(report),
            tag("ul.notes", *notes) if notes else None,
        )

    def _chart(self, title: str, caption: str, chart: Chart | None, below: Markup | None = None) -> Markup | None:
        if not chart:
            return None
        self.charts[name := f"chart{len(self.charts)}"] = chart
        return _card(title, caption, tag("div.chart", id=name), below)


def _header(title: str, badges: Sequence[Markup], below: Markup | None = None) -> Markup:
    return tag("header", tag("p.brand", "matcha · GPU energy report"), tag("h1", title, *badges), below)


def _badges(*reports: Report) -> list[Markup]:
    return [tag("span.badge", state) for state in content.states(reports)]


def _identity(report: Report) -> Markup:
    command = content.command(report)
    chips = [tag("code", command) if command else None, *(tag("span", label) for label in content.labels(report))]
    return joined(tag("p.facts", *(tag("span", fact) for fact in content.facts(report))), tag("p.chips", *chips))


def _run_name(position: int, report: Report) -> Markup:
    return tag("span.run", dot(run_colour(position)), figures.clip(report.name, 48))


def _finding(finding: Finding, run: Markup | None = None) -> Markup:
    return tag(
        f"div.finding.{'hardware' * bool(finding.gpus)}", run, tag("h3", finding.headline), tag("p", finding.evidence)
    )


def _all_clear(text: str) -> Markup:
    return tag("section.findings", tag("div.finding.clear", tag("h3", text)))


def _card(title: str, caption: str, *body: Markup | None) -> Markup:
    return tag("section.card", tag("h2", title), tag("p.caption", caption) if caption else None, *body)


def _gpus(report: Report, marked: Mapping[str, str]) -> Markup | None:
    if not report.gpus:
        return None
    table = _table(content.gpu_table(report, marked, _MOST_GPUS), "power")
    return _card("GPUs and ranks" if report.ranks else "GPUs", content.gpu_caption(report) * bool(report.traces), table)


def _kernels(report: Report) -> Markup | None:
    if not (kernels := report.kernels):
        return None
    table = _table(content.kernel_table(kernels, _MOST_KERNELS, 72), "share") if kernels.by_name else None
    traces = [
        tag("p.caption", "Trace, for Perfetto: ", tag("code", figures.clip(trace, 400)))
        for trace in kernels.traces[-_MOST_TRACES:]
    ]
    return tag("div.kernels", _card("Kernels", content.kernel_caption(kernels), table, *traces))


def _table(table: Table, bar_after: str = "", *, coloured: bool = False) -> Markup:
    """With each row's bar after the column of that heading."""
    cut = table.headings.index(bar_after) + 1 if bar_after in table.headings else None

    def line(cells: list[Markup], bar: Markup) -> list[Markup]:
        return cells if cut is None else [*cells[:cut], bar, *cells[cut:]]

    def body(row: Row, colour: str) -> Markup:
        name, *others = row.cells
        first = tag("td", colour and dot(colour), name, row.mark and tag("span.mark", row.mark), title=row.full_name)
        bar = tag("i", style=f"width:{row.bar:.1%}" + (colour and f";background:{colour}")) if row.bar else None
        cells = line([first, *(tag("td", cell) for cell in others)], tag("td.bar", bar))
        return tag(f"tr.{'marked' * bool(row.mark)}", *cells)

    head = tag("tr", *line([tag("th", heading) for heading in table.headings], tag("th.bar")))
    rows = [body(row, run_colour(position) * coloured) for position, row in enumerate(table.rows)]
    more = tag("p.caption", f"and {table.left_out:,} more") if table.left_out else None
    return joined(tag("div.scroll", tag("table", head, *rows)), more)
