"""A row for each device and one for all, with as many columns as the width allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._views.cells import AT_LEAST, UNKNOWN, scaled_energy, words
from . import libtpu, text
from .graphs import recent, round_up
from .snapshot import Gpu, Snapshot, share
from .text import ALARM, BANNER, FAINT, GAP, STRONG, WARNING, Line, Span, figure, memory, percent, watts

_STATUS_WIDTH, _ROOMY_STATUS_WIDTH = 17, 22
_LONGEST_NAME = 32
_SHORTEST_TREND = 15
_REASONS = {
    "hardware_thermal": "thermal",
    "software_thermal": "thermal",
    "hardware_slowdown": "slowdown",
    "application_clocks": "set clocks",
    "other": "throttled",
}
_NORMAL_REASONS = ("power cap", "set clocks", "sync boost", "display clocks")
_HOT_C = 85


class _Column(NamedTuple):
    heading: str
    need: int  # the lowest go first when there is too little room
    cells: list[Line]
    of_all: str = ""
    least_width: int = 0  # so that it stays still as its figures change
    right: bool = True

    @property
    def width(self) -> int:
        return max(self.least_width, len(self.heading), len(self.of_all), *map(text.width_of, self.cells))


def device_table(snapshot: Snapshot, width: int, most_rows: int, *, trends: bool) -> list[Line]:
    """`most_rows` counts devices. Those that are in trouble are the last to be left out."""
    gpus, hidden = snapshot.gpus, 0
    if len(gpus) > most_rows:
        urgent = sorted(gpus, key=lambda gpu: not (gpu.straggler or gpu.problem))[: max(1, most_rows - 1)]
        gpus, hidden = sorted(urgent, key=lambda gpu: gpu.index), len(gpus) - len(urgent)
    status_width = _STATUS_WIDTH if width < 120 else _ROOMY_STATUS_WIDTH
    if any(gpu.details.hlo_ops for gpu in gpus):
        status_width = max(status_width, width // 3)
    trend_width = _SHORTEST_TREND + len(GAP) if trends and width >= 110 else 0
    columns = sorted(enumerate(_columns(snapshot, gpus, width)), key=lambda entry: -entry[1].need)
    kept: dict[int, _Column] = {}
    spare = width - status_width - trend_width
    for position, column in columns:
        if (needed := column.width + len(GAP)) <= spare or not kept:
            kept[position], spare = column, spare - needed
    shown = [kept[position] for position in sorted(kept)]
    if trend_width:
        shown.append(_trends(snapshot, gpus, min(_SHORTEST_TREND + max(0, spare), 120)))
    rows: list[list[Line]] = [[] for _ in range(len(gpus) + 2)]
    for column in shown:
        cells = [[Span(column.heading, FAINT)], *column.cells, [Span(column.of_all, STRONG)]]
        column_width = column.width
        for row, cell in zip(rows, cells, strict=True):
            row.append(text.fit(cell, column_width, right=column.right))
    heading = "STATUS, HLO OPS" if snapshot.kind == "TPU" else "STATUS"
    statuses = [[Span(heading, FAINT)], *map(_status, gpus), _status_of_all(snapshot)]
    lines = [text.joined([*row, status]) for row, status in zip(rows, statuses, strict=True)]
    if hidden:
        lines.insert(-1, [Span(f"  … and {hidden} more; choose with --gpus", FAINT)])
    return lines


def reasons(gpu: Gpu) -> list[str]:
    """Why it is throttled, the gravest first."""
    names = dict.fromkeys(_REASONS.get(reason, reason.replace("_", " ")) for reason in gpu.throttled)
    return sorted(names, key=lambda name: (name in _NORMAL_REASONS, name != "thermal"))


def energy(joules: float | None, *, incomplete: bool) -> str:
    return UNKNOWN if joules is None else AT_LEAST * incomplete + scaled_energy(joules)


def _columns(snapshot: Snapshot, gpus: Sequence[Gpu], width: int) -> list[_Column]:
    """Without those that no device has a figure for."""

    def each(cell: Callable[[Gpu], str], style: Callable[[Gpu], str] = _plain) -> list[Line]:
        return [[Span(shown := cell(gpu), FAINT if shown == UNKNOWN else style(gpu))] for gpu in gpus]

    def bars(fraction: Callable[[Gpu], float | None], style: str, cells: int) -> list[Line]:
        fractions = [fraction(gpu) for gpu in gpus]
        if set(fractions) == {None}:
            return each(lambda _: UNKNOWN)
        return [text.bar(f, cells, "red" if gpu.straggler else style) for f, gpu in zip(fractions, gpus, strict=True)]

    is_tpu, is_mixed = snapshot.kind == "TPU", len({gpu.identity.model for gpu in gpus if gpu.identity}) > 1
    wide_bar = 5 if width < 100 else 12
    all_memory = memory(snapshot.memory_used_bytes, snapshot.memory_total_bytes)
    all_energy = energy(snapshot.energy_j, incomplete=snapshot.incomplete)
    # fmt: off
    columns = [
        _Column(snapshot.kind, 99, each(lambda g: str(g.index), lambda g: ALARM if g.straggler else STRONG), "all"),
        _Column("NAME", 8 if is_mixed else 3, each(lambda g: _name(g, 14 if width < 100 else _LONGEST_NAME)),
                right=False),
        _Column("", 7, bars(lambda g: share(g.power_w, g.status.power_limit_w), text.POWER, wide_bar)),
        _Column("POWER", 20, each(lambda g: _power(g.power_w, g.status.power_limit_w)),
                _power(snapshot.power_w, snapshot.power_limit_w), 10),
        _Column("PEERS", 6, each(lambda g: _deviation(g.deviation) if gpus[1:] else UNKNOWN)),
        _Column("ENERGY", 16, each(lambda g: energy(g.energy_j, incomplete=g.incomplete)), all_energy, 9),
        _Column("", 7 if is_tpu else 4, bars(lambda g: g.status.utilization, text.UTILIZATION, 8)),
        _Column("DUTY" if is_tpu else "UTIL", 18, each(lambda g: percent(g.status.utilization)),
                percent(snapshot.utilization)),
        _Column("TENSOR", 17, each(lambda g: percent(g.status.tensor_utilization))),
        _Column("", 2, bars(lambda g: share(g.status.memory_used_bytes, g.status.memory_total_bytes), text.MEMORY, 8)),
        _Column("MEMORY", 14, each(lambda g: memory(g.status.memory_used_bytes, g.status.memory_total_bytes)),
                all_memory),
        _Column("TEMP", 12, each(lambda g: figure(g.status.temperature_c, "{:.0f}°C"), _heat)),
        _Column("FAN", 5, each(lambda g: percent(g.details.fan_speed)), least_width=4),
        _Column("MHz", 10, each(lambda g: figure(_core_hz(g), "{:.0f}", 1e6)), least_width=4),
        _Column("MEM MHz", 1, each(lambda g: figure(g.status.clocks_hz.get("memory"), "{:.0f}", 1e6))),
        _Column("PERF", 0, each(lambda g: figure(g.details.performance_state, "P{:.0f}"))),
    ]
    # fmt: on
    return [column for column in columns if any(cell[0].text != UNKNOWN for cell in column.cells)]


def _trends(snapshot: Snapshot, gpus: Sequence[Gpu], width: int) -> _Column:
    cells = []
    for gpu in gpus:
        values = recent(snapshot.history.get(gpu.index, ()), width)
        top = 1.0 if gpu.kind == "TPU" else gpu.status.power_limit_w or round_up(snapshot.history.get(gpu.index, ()))
        # The top eighth stays empty, which parts one device's row from the next.
        (row,) = text.columns_of((value and min(value / top, 1.0) * 7 / 8 for value in values), 1)
        cells.append([Span(row, "red" if gpu.straggler else text.POWER)])
    return _Column(f"{'DUTY' if snapshot.kind == 'TPU' else 'POWER'}, LAST {width}s", 0, cells, right=False)


def _status(gpu: Gpu) -> Line:
    if gpu.problem:
        return [Span(gpu.problem.upper(), BANNER)]
    notes = [Span(reason, FAINT if reason in _NORMAL_REASONS else WARNING) for reason in reasons(gpu)]
    if errors := gpu.status.errors.get("uncorrected"):
        notes.insert(0, Span(f"{errors} ECC error{'s' * (errors > 1)}", ALARM))
    elif gpu.status.degraded and not notes:
        notes.append(Span("degraded", WARNING))
    if gpu.idle:
        notes.append(Span("idle", WARNING))
    notes += [Span(words(op)) for op in gpu.details.hlo_ops]
    listed = text.joined(([note] for note in notes), ", ", FAINT)
    return text.joined([[Span("STRAGGLER", BANNER)], listed], " ") if gpu.straggler else listed


def _status_of_all(snapshot: Snapshot) -> Line:
    if snapshot.kind == "TPU" and not libtpu.is_loaded():
        return [Span("more: --tensorcore", FAINT)]
    return [Span("peak ", FAINT), Span(watts(snapshot.peak_power_w))] if snapshot.peak_power_w else []


def _plain(gpu: Gpu) -> str:
    return ALARM if gpu.straggler else ""


def _heat(gpu: Gpu) -> str:
    return _plain(gpu) or (WARNING if (gpu.status.temperature_c or 0) >= _HOT_C else "")


def _name(gpu: Gpu, most: int) -> str:
    name = words(gpu.identity.model if gpu.identity else None)
    if len(name) > most and gpu.identity:
        name = name.removeprefix(f"{gpu.identity.vendor} ").removeprefix("GeForce ")
    return name if len(name) <= most else f"{name[: most - 1]}…"


def _power(power_w: float | None, limit_w: float | None) -> str:
    return f"{power_w:.0f}/{limit_w:.0f}W" if power_w is not None and limit_w else watts(power_w)


def _deviation(fraction: float | None) -> str:
    """Blank with no peers, which keeps the column in place while jobs come and go."""
    return "" if fraction is None else f"{fraction:+.0%}" if round(fraction, 2) else "0%"


def _core_hz(gpu: Gpu) -> int | None:
    return next((hertz for domain, hertz in gpu.status.clocks_hz.items() if domain != "memory"), None)
