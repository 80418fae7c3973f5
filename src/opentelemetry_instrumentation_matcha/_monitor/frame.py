"""Shares the screen out between the title, the run, the devices, the graphs and the processes."""

from __future__ import annotations

import collections
from datetime import datetime

from .._views.cells import scaled_energy, words
from . import text
from .device_table import device_table, energy, reasons
from .graphs import graphs
from .process_table import lines_wanted, process_table
from .snapshot import Run, Snapshot
from .text import BANNER, FAINT, STRONG, WARNING, Line, Span, clock_time

_USEFUL_GRAPH_HEIGHT, _ROOMY_GRAPH_HEIGHT = 5, 10
_ROOMY_HEIGHT = 32
_TABLE_FRAME = 2  # its heading and its total
_MOST_METRICS = 3


def screen(snapshot: Snapshot, width: int, height: int, *, shows_graphs: bool = True) -> list[Line]:
    """Exactly that size."""
    space: list[Line] = [[]] if height >= _ROOMY_HEIGHT else []
    keys = [Span("  p", STRONG), Span(" processes" if shows_graphs else " graphs", FAINT)] if width >= 100 else []
    keys += [Span("  q", STRONG), Span(" quit", FAINT)]
    lines = [text.ends(_title(snapshot), [Span(clock_time(snapshot.elapsed_s)), *keys], width), *_run(snapshot.run)]
    lines += [*space, *(_alerts(snapshot, width) or [[]]), *space]  # its line is kept, so that nothing jumps
    if snapshot.gpus:
        lines += device_table(snapshot, width, height - len(lines) - _TABLE_FRAME, trends=True)
    left = height - len(lines) - 2 * len(space)
    room, wanted = left, lines_wanted(snapshot)
    if shows_graphs and left - wanted < _ROOMY_GRAPH_HEIGHT:
        room = max(left - _USEFUL_GRAPH_HEIGHT, min(left, 3)) if left < 20 else left // 2
    processes = process_table(snapshot, width, room)
    if shows_graphs:
        lines += [*space, *graphs(snapshot, width, left - len(processes))]
    lines += [*space, *processes]
    return [text.fit(line, width) for line in [*lines, *[[]] * height][:height]]


def page(snapshot: Snapshot, width: int) -> list[Line]:
    """For a pipe or a single look: every device and process, and the host's figures in place of graphs."""
    stamp = datetime.fromtimestamp(snapshot.time).isoformat(" ", "seconds")
    title = text.joined([_title(snapshot), [Span(stamp)], [Span(f"elapsed {clock_time(snapshot.elapsed_s)}")]])
    devices = device_table(snapshot, width, len(snapshot.gpus), trends=False) if snapshot.gpus else []
    lines = [title, *_run(snapshot.run), *_alerts(snapshot, 0), *devices]
    if (host := snapshot.host).memory_total_bytes:
        ram = text.memory(host.memory_used_bytes, host.memory_total_bytes)
        lines.append([Span(f"CPU {text.percent(host.cpu_utilization)} of {host.cpu_count} cores  RAM {ram}")])
    return [*lines, *process_table(snapshot, width, lines_wanted(snapshot))]


def farewell(snapshot: Snapshot) -> list[Line]:
    """As usematcha's, with the figures that are known."""
    seconds, joules = snapshot.elapsed_s, snapshot.energy_j
    figures = {
        "duration": clock_time(seconds),
        "energy": joules and energy(joules, incomplete=snapshot.incomplete),
        "avg power": joules and seconds and not snapshot.incomplete and f"{joules / seconds:.1f}W",
        "peak": snapshot.peak_power_w and f"{snapshot.peak_power_w:.1f}W",
    }
    return [[Span("  stopped")], *([Span(f"  {name:<11}{value}")] for name, value in figures.items() if value)]


def _title(snapshot: Snapshot) -> Line:
    known = [gpu.identity for gpu in snapshot.gpus if gpu.identity]
    models = collections.Counter(identity.model for identity in known)
    drivers = dict.fromkeys(f"{identity.backend} {identity.driver_version or ''}".strip() for identity in known)
    parts = [
        Span("matcha monitor", f"bold {text.POWER}"),
        Span(words(snapshot.hostname.partition(".")[0]), STRONG),
        *(Span(words(f"{count}x {model}")) for model, count in models.items()),
        *(Span(words(driver), FAINT) for driver in drivers),
    ]
    return text.joined([part] for part in parts)


def _run(run: Run | None) -> list[Line]:
    if run is None:
        return []
    if run.state == "waiting":
        return [[Span(f"Waiting for a run{f' ({words(run.problem)})' if run.problem else ''}", WARNING)]]
    parts = [[Span("no step yet", FAINT)] if run.step is None else [Span("step ", FAINT), Span(str(run.step), STRONG)]]
    if joules := run.energy_per_step_j:
        amount = f"{joules:.1f} J" if 1 <= joules < 10_000 else scaled_energy(joules)
        gpus = f" on {run.step_gpus} GPU{'s' * (run.step_gpus != 1)}"
        parts.append([Span(f"{amount}/step", f"bold {text.STEP}"), Span(gpus, FAINT)])
    if seconds := run.step_duration_s:
        parts.append([Span(f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.2f} s")])
    if run.state != "running":
        silence = f"no record for {clock_time(run.age_s or 0)}"
        parts.append([Span("finished" if run.state == "finished" else silence, WARNING)])
    metrics = sorted(run.train_metrics.items(), key=lambda metric: "loss" not in metric[0])[:_MOST_METRICS]
    parts += [[Span(f"{words(name)} ", FAINT), Span(f"{value:.4g}")] for name, value in metrics]
    if run.problem:
        parts.append([Span(words(run.problem), WARNING)])
    if run.run_id:
        parts.append([Span(f"run {words(run.run_id)}", FAINT)])
    return [text.joined(parts, " · ", FAINT)]


def _alerts(snapshot: Snapshot, width: int) -> list[Line]:
    """The banner is filled out to `width`."""
    lines = [[Span(words(snapshot.problem), WARNING)]] if snapshot.problem else []
    alerts = []
    if stragglers := [gpu for gpu in snapshot.gpus if gpu.straggler]:
        first, *others = stragglers
        if others:
            lags = ", ".join(f"{gpu.index} ({gpu.deviation:+.0%})" for gpu in stragglers)
            alerts.append(f"{snapshot.kind}s {lags} are stragglers")
        else:
            effort = "duty cycle" if first.kind == "TPU" else "power"
            why = f" (throttled: {', '.join(reasons(first))})" if first.throttled else ""
            deviation = first.deviation or 0.0
            lag = f"{effort} {abs(deviation):.0%} {'below' if deviation < 0 else 'above'} its peers"
            alerts.append(f"{first.kind} {first.index} is a straggler: {lag}{why}")
    for problem, meaning in (("lost", "lost"), ("no answer", "no answer from")):
        if indices := [str(gpu.index) for gpu in snapshot.gpus if gpu.problem == problem]:
            alerts.append(f"{meaning.capitalize()} {snapshot.kind} {', '.join(indices)}")
    if alerts:
        lines.append([Span(f" {'. '.join(alerts)}".ljust(width) if width else ". ".join(alerts), BANNER)])
    return lines
