"""The page's charts, as traces and axes for plotly.js. page.js gives them their common look."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._analysis.report.curves import Curve
from ..._analysis.report.model import Report
from .. import figures
from . import content

Chart = dict[str, Any]

RUN_COLOURS = ("#3d8b4f", "#3b78c4", "#d9922b", "#8e5bbf", "#2aa3a3", "#c75b8f", "#8a7a55", "#667085")
_GREEN, _RED, _BLUE = RUN_COLOURS[0], "#d6453d", RUN_COLOURS[1]
_ALERTS = (_RED, "#e58a1f", "#b0439b")
_CALM = ("#3d8b4f", "#3b78c4", "#5aa7a0", "#8fb04a", "#2f6f73", "#7aa2d6", "#6bb87a", "#5b6fa8")
_DASHES = ("solid", "dash", "dot", "dashdot")
_MOST_GPU_LINES = 32
_MOST_OUTLIERS = 100
_PAGE_POINTS = 100_000  # in all, at some 20 bytes each
_MOST_POINTS = 2000  # in one line, which is more than it has pixels
_MARKED_POINTS = 30
_SMOOTH_POINTS = 120


class Charts:
    def __init__(self, reports: Sequence[Report]) -> None:
        lines = sum(min(len(report.gpus), _MOST_GPU_LINES) + 6 for report in reports)
        self._points = min(_MOST_POINTS, _PAGE_POINTS // lines)

    def power(self, report: Report, marked: Mapping[str, str]) -> Chart | None:
        start, end = report.span
        unit, size = _time_unit(end - start)
        calm, alerts, lines = itertools.cycle(_CALM), itertools.cycle(_ALERTS), []
        for order, gpu in enumerate(content.notable_gpus(report, marked, _MOST_GPU_LINES)):
            if gpu.trace:
                mark = marked.get(gpu.key)
                name = figures.clip(gpu.label, 28) + (f" ({mark})" if mark else "")
                line = _line(name, gpu.trace.curve(start, self._points), next(alerts if mark else calm), size)
                line["line"]["width"] = 2.4 if mark else 1.2
                lines.append(line | {"legendrank": order, "zorder": int(bool(mark))})
        chart = _chart(lines, f"time ({unit})", "W", from_zero=True)
        if chart:
            chart["layout"]["xaxis"]["range"] = [0, (end - start) / size]
        return chart

    def steps(self, report: Report) -> Chart | None:
        steps = report.steps
        if not any(steps.curve.y):
            return None
        lines = _with_trend("per step", self._shortened(steps.curve), _GREEN)
        if outliers := steps.outliers[:_MOST_OUTLIERS]:
            points = Curve([one.step for one in outliers], [one.energy_per_step_j for one in outliers])
            lines.append(_line("outlier", points, _RED) | {"mode": "markers", "marker": {"size": 7, "color": _RED}})
        return _chart(lines, "step", "J", from_zero=True)

    def losses(self, report: Report) -> Chart | None:
        unit, size = figures.energy_unit(report.run.total_energy_j or 0.0)
        lines = []
        for (name, curve), colour in zip(report.losses.items(), (_GREEN, _BLUE), strict=False):
            lines += _with_trend(
                figures.clip(name, 40), map(report.against_energy, self._shortened(curve)), colour, size
            )
        return _chart(lines, f"energy used ({unit})", "")

    def overlaid_power(self, reports: Sequence[Report]) -> Chart | None:
        unit, size = _time_unit(max(report.span[1] - report.span[0] for report in reports))
        curves = [self._total_power(report) for report in reports]
        return _chart(_overlay(reports, curves, size), f"time ({unit})", "W", from_zero=True)

    def overlaid_steps(self, reports: Sequence[Report]) -> Chart | None:
        curves = [report.steps.curve.thinned(self._points) for report in reports]
        return _chart(_overlay(reports, curves), "step", "J", from_zero=True)

    def overlaid_losses(self, reports: Sequence[Report]) -> Chart | None:
        unit, size = figures.energy_unit(max(report.run.total_energy_j or 0.0 for report in reports))
        losses = [next(iter(report.losses.values()), Curve([], [])) for report in reports]
        points = min(self._points, 2 * _SMOOTH_POINTS)
        curves = [report.against_energy(loss.averaged(points)) for report, loss in zip(reports, losses, strict=True)]
        return _chart(_overlay(reports, curves, size), f"energy used ({unit})", "")

    def _shortened(self, curve: Curve) -> list[Curve]:
        """With its spikes, and if it is long also as means."""
        means = [curve.averaged(min(self._points, _SMOOTH_POINTS))] if len(curve.y) > 5 * _SMOOTH_POINTS else []
        return [curve.thinned(self._points), *means]

    def _total_power(self, report: Report) -> Curve:
        if not (traces := report.traces):
            return Curve([], [])
        start, end = min(trace.span[0] for trace in traces), max(trace.span[1] for trace in traces)
        count = min(self._points, 5 * _SMOOTH_POINTS, max(2, *(len(trace.ends) for trace in traces)))
        windows = list(itertools.pairwise(start + (end - start) * edge / count for edge in range(count + 1)))
        watts = [sum(trace.mean_w([window]) or 0.0 for trace in traces) or math.nan for window in windows]
        return Curve([sum(window) / 2 - report.span[0] for window in windows], watts)


def run_colour(position: int) -> str:
    return RUN_COLOURS[position % len(RUN_COLOURS)]


def _with_trend(name: str, curves: Iterable[Curve], colour: str, x_size: float = 1.0) -> list[Chart]:
    lines = [_line(one, curve, colour, x_size) for one, curve in zip((name, f"{name}, mean"), curves, strict=False)]
    if len(lines) > 1:
        lines[0] |= {"opacity": 0.35, "line": {"color": colour, "width": 1}}
    return lines


def _overlay(reports: Sequence[Report], curves: Sequence[Curve], x_size: float = 1.0) -> list[Chart]:
    lines = []
    for position, (report, curve) in enumerate(zip(reports, curves, strict=True)):
        if curve.y:
            lines.append(_line(figures.clip(report.name, 40), curve, run_colour(position), x_size))
            lines[-1]["line"]["dash"] = _DASHES[position // len(RUN_COLOURS) % len(_DASHES)]
    return lines


def _line(name: str, curve: Curve, colour: str, x_size: float = 1.0) -> Chart:
    return {
        "type": "scatter",
        "mode": "lines+markers" if len(curve.y) <= _MARKED_POINTS else "lines",
        # plotly.js reads tags and entities in a name. This is the one place where users' text reaches it.
        "name": html.escape(name, quote=False),
        "x": [_short(x / x_size, 9 if float(x / x_size).is_integer() else 6) for x in curve.x],
        "y": [None if math.isnan(y) else _short(y, 6) for y in curve.y],
        "line": {"color": colour, "width": 1.6},
        "marker": {"size": 5},
    }


def _chart(lines: list[Chart], x_title: str, y_unit: str, *, from_zero: bool = False) -> Chart | None:
    if not lines:
        return None
    axes = {
        "xaxis": {"title": {"text": x_title}},
        "yaxis": {"ticksuffix": f" {y_unit}".rstrip(), "rangemode": "tozero" if from_zero else "normal"},
    }
    return {"data": lines, "layout": axes}


def _time_unit(seconds: float) -> tuple[str, float]:
    return ("h", 3600.0) if seconds > 3 * 3600 else ("min", 60.0) if seconds > 300 else ("s", 1.0)


def _short(value: float, digits: int) -> float:
    rounded = float(f"{value:.{digits}g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e15 else rounded
