"""The history graphs. Each runs from zero to a fixed top, so that a level means the same at any time."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._views.cells import scaled_energy
from . import text
from .snapshot import Series, Snapshot, mean
from .text import FAINT, STRONG, Line, Span, figure, memory, percent, watts

LEAST_HEIGHT = 4
_TWO_ROWS_HEIGHT, _SPACED_HEIGHT = 10, 15
_NARROWEST, _THREE_ACROSS_WIDTH = 18, 120
_SCALE_WIDTH = 4
_FINE_CELLS = 60  # a graph this wide has a cell for each second, and a narrower one for every two
_MARKS_S = (20, 30, 60)
_MOST_MARKS = 4


class _Graph(NamedTuple):
    title: str
    latest: str
    remark: str  # where there is room
    series: Series
    style: str
    top: float = 1.0
    top_label: str = "100%"


def graphs(snapshot: Snapshot, width: int, height: int) -> list[Line]:
    """In one row, or two where there is the height. The less important are left out where there is not the width."""
    found = _graphs(snapshot)
    if height < LEAST_HEIGHT or not found:
        return []
    if height >= _TWO_ROWS_HEIGHT and len(found) > 1:
        across = 3 if width >= _THREE_ACROSS_WIDTH and len(found) > 4 else 2 if len(found) > 2 else 1
        chosen = found[: 2 * across]
        hosts = [graph for graph in chosen if graph.style == text.HOST]
        chosen = [graph for graph in chosen if graph not in hosts] + hosts
        rows = [chosen[:across], chosen[across:]]
    else:
        rows = [found[: max(1, min(4, width // _NARROWEST))]]
    spacing: list[Line] = [[]] if height >= _SPACED_HEIGHT or height % 2 else []
    each_height = (height - len(spacing)) // 2 if rows[1:] else height
    lines: list[Line] = []
    for row in rows:
        each_width = (width - len(text.GAP) * (len(row) - 1)) // len(row)
        drawn = [_draw(graph, each_width, each_height, snapshot.second) for graph in row]
        lines += [*(spacing if lines else []), *map(text.joined, zip(*drawn, strict=True))]
    return lines


def recent(series: Series, seconds: int) -> list[float | None]:
    return [*[None] * (seconds - len(series)), *series[-seconds:]]


def round_up(series: Series) -> float:
    """A top for what has no limit: the least of 1, 2, 5, 10 ... that holds it all."""
    most = max(filter(None, series), default=1.0)
    decade = 10.0 ** math.floor(math.log10(most))
    return next(step * decade for step in (1, 2, 5, 10, 20) if step * decade >= most)


def _graphs(snapshot: Snapshot) -> list[_Graph]:
    """Those that have had a value, the most important first."""
    history, host, run = snapshot.history, snapshot.host, snapshot.run
    power, tensor, steps = (history.get(name, ()) for name in ("power", "tensor", "step"))
    limit_w = max(filter(None, history.get("limit", ())), default=snapshot.power_limit_w)  # a lost GPU moves no scale
    top_w, top_j = limit_w or round_up(power), round_up(steps)
    step_j = run and run.energy_per_step_j
    cores = f"of {host.cpu_count} cores" + (f", load {host.load_average:.1f}" if host.load_average is not None else "")
    used = memory(snapshot.memory_used_bytes, snapshot.memory_total_bytes)
    # fmt: off
    candidates = [
        _Graph("Power", watts(snapshot.power_w), f"of {watts(limit_w)}" if limit_w else "", power, text.POWER,
               top_w, _short(top_w)),
        _Graph("Duty cycle" if snapshot.kind == "TPU" else "Utilisation", percent(snapshot.utilization), "",
               history.get("utilization", ()), text.UTILIZATION),
        _Graph("TensorCore", percent(tensor[-1] if tensor else None), "", tensor, text.POWER),
        _Graph("CPU", percent(host.cpu_utilization), cores, history.get("cpu", ()), text.HOST),
        _Graph("RAM", memory(host.memory_used_bytes, host.memory_total_bytes), "", history.get("ram", ()),
               text.HOST),
        _Graph("Energy per step", scaled_energy(step_j) if step_j else figure(None, ""), "", steps, text.STEP,
               top_j, _short(top_j)),
        _Graph(f"{snapshot.kind} memory", used, "", history.get("memory", ()), text.MEMORY),
    ]
    # fmt: on
    return [graph for graph in candidates if graph.series.count(None) < len(graph.series)]


def _draw(graph: _Graph, width: int, height: int, second: int) -> list[Line]:
    cells = max(1, width - _SCALE_WIDTH - 1)
    seconds_per_cell = 1 if cells >= _FINE_CELLS else 2
    values = recent(graph.series, cells) if seconds_per_cell == 1 else _in_pairs(graph.series, cells, second)
    rows = text.columns_of((value and value / graph.top for value in values), height - 2)
    scale = [f"{graph.top_label:>{_SCALE_WIDTH}}┤", *[f"{'':{_SCALE_WIDTH}}│"] * (len(rows) - 2)]
    scale.append(f"{0:{_SCALE_WIDTH}}┤")
    title = [Span(graph.title, f"bold {graph.style}"), Span(f" {graph.latest}", STRONG)]
    if text.width_of(title) + len(graph.remark) < width:
        title.append(Span(f" {graph.remark}", FAINT))
    return [
        text.fit(title, width),
        *([Span(label, FAINT), Span(row, graph.style)] for label, row in zip(scale, rows, strict=True)),
        [Span(" " * (_SCALE_WIDTH + 1) + _time_marks(cells, seconds_per_cell), FAINT)],
    ]


def _in_pairs(series: Series, cells: int, second: int) -> list[float | None]:
    """A second always has the same partner, so that the shape does not shimmer as it moves."""
    values = recent([*series, *[None] * (second % 2)], 2 * cells)
    return [mean(pair) for pair in zip(values[::2], values[1::2], strict=True)]


def _time_marks(cells: int, seconds_per_cell: int) -> str:
    """Each label begins with a tick under the cell that it names."""
    every_s = next((s for s in _MARKS_S if cells * seconds_per_cell <= s * _MOST_MARKS), _MARKS_S[-1])
    axis = "now".rjust(cells, "─")[-cells:]
    for ago_s in range(every_s, cells * seconds_per_cell, every_s):
        label = f"┴{ago_s // 60}m" if ago_s % 60 == 0 else f"┴{ago_s}s"
        start = cells - 1 - ago_s // seconds_per_cell
        axis = axis[:start] + label + axis[start + len(label) :]
    return axis


def _short(top: float) -> str:
    """In the width of the scale."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if top >= size:
            return f"{top / size:.{1 if top < 9.95 * size else 0}f}".removesuffix(".0")[:3] + suffix
    return f"{top:.3g}"[:_SCALE_WIDTH]
