"""A trace's summary as text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..._messages import printable
from ..._outputs.records import Fields
from ..._views.cells import UNKNOWN
from .terminal import clip, table

Columns = Mapping[str, Callable[[Fields], str]]

_NAME_WIDTH = 90
# What most C++ kernels' names have in common, and which would fill the column.
_BOILERPLATE = re.compile(r"^void |(?:\(anonymous namespace\)|\b\w{1,40})::(?!operator|\{)")
_ENERGY = "apportioned_energy_j"


def as_text(summary: Fields, top: int) -> str:
    if not summary["devices"]:
        return "The trace has no GPU activity."
    sums: Columns = {
        "Total ms": lambda row: _ms(row["total_us"]),
        "Share": lambda row: _percent(row["total_us"], summary["kernel_total_us"]),
        "Count": lambda row: f"{row['count']:,}",
        **({"Apportioned J": lambda row: f"{row[_ENERGY]:,.3f}"} if _ENERGY in summary["unassigned"] else {}),
    }
    spread = {f"{key} us": _microseconds(f"{key}_us") for key in ("p50", "p95", "max")}
    copies = {name: cell for name, cell in sums.items() if name != "Share"} | {"MB": _megabytes}
    kernels = [row | {"name": _BOILERPLATE.sub("", row["name"][:2000])} for row in summary["kernels"]]
    launched = [row for row in kernels if "launches" in row]
    sections = [
        _overview(summary),
        _energy(summary.get("energy")),
        _table("Kernel", kernels, {**sums, **spread}, top),
        _table("Kernel, by its main launch", launched, _LAUNCH, top),
        _table("Operator", _with_rest(summary, "operators"), sums, top),
        _table("Scope, with those inside it", summary["scopes"], sums, top),
        _table("Call site", _with_rest(summary, "call_sites"), sums, top),
        _table("Step", _with_rest(summary, "steps"), sums, top),
        _table("Collective", [row | {"name": _collective(row)} for row in summary["collectives"]], sums, top),
        _table("Copy", summary["copies"], copies, top),
    ]
    return "\n\n".join(text for section in sections if (text := "\n".join(section)))


def _overview(summary: Fields) -> Iterator[str]:
    devices, span_us = summary["devices"], summary["span_us"]
    yield f"{summary['kernel_count']:,} launches of {len(summary['kernels']):,} kernels in {_ms(span_us)} ms"
    for device in devices:
        yield printable(f"GPU {device['id']}" + (f": {device['name']}" if "name" in device else ""))
        for key in ("busy", "compute", "communication", "copy", "idle"):
            label, time_us = key if key in ("busy", "idle") else f"  {key}", device[f"{key}_us"]
            exposed = (
                f"  {_ms(device[f'exposed_{key}_us'])} ms exposed" if time_us and f"exposed_{key}_us" in device else ""
            )
            yield f"  {label:16}{_ms(time_us):>12} ms {_percent(time_us, span_us):>7}{exposed}"
    if count := summary["unassigned"]["count"]:
        yield (
            f"{count:,} kernels ({_ms(summary['unassigned']['total_us'])} ms) are unassigned: "
            "their launch is not in the trace, so they have no operator, scope or step."
        )


def _energy(energy: Fields | None) -> Iterator[str]:
    if energy and "withheld" in energy:
        yield f"Energy is withheld: {energy['withheld']}."
    elif energy:
        how = "simulated" if energy["simulated"] else "measured"
        yield f"Energy: {energy['measured_j']:,.3f} J {how} in {_ms(energy['window_us'])} ms, apportioned by time"
        yield from (f"  {part:16}{energy[f'{part}_j']:>12,.3f} J" for part in ("kernels", "copies", "idle"))
        yield "No kernel's own energy is measured, so this ranks kernels as their time does."


def _with_rest(summary: Fields, key: str) -> list[Fields]:
    """With a row for the kernels that belong to none, so that the table adds up."""
    rows: list[Fields] = summary[key]
    totals = {"count": summary["kernel_count"], "total_us": summary["kernel_total_us"]}
    if _ENERGY in summary["unassigned"]:
        totals[_ENERGY] = summary["energy"]["kernels_j"]
    rest = {name: total - sum(row[name] for row in rows) for name, total in totals.items()}
    if not (rows and rest["count"]):
        return rows
    rows = [*rows, rest | {"name": "(unassigned)"}]
    return rows if key == "steps" else sorted(rows, key=lambda row: -row["total_us"])


def _table(title: str, rows: Sequence[Fields], columns: Columns, top: int) -> Iterator[str]:
    """Names come last, where their length disturbs nothing."""
    if not rows:
        return
    body = [[*(cell(row) for cell in columns.values()), clip(row["name"], _NAME_WIDTH)] for row in rows[:top]]
    yield from table([[*columns, title], *body])
    if rest := rows[top:]:
        joules = f", {sum(row[_ENERGY] for row in rest):,.3f} J" if "Apportioned J" in columns else ""
        yield f"and {len(rest):,} more: {_ms(sum(row['total_us'] for row in rest))} ms{joules}"


def _collective(row: Fields) -> str:
    size = f" of {row['elements']:,} {row.get('dtype', 'elements')}" if "elements" in row else ""
    return f"{row['name']}{size}" + (f" on ranks {row['ranks']}" if "ranks" in row else "")


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1000:,.3f}"


def _microseconds(key: str) -> Callable[[Fields], str]:
    return lambda row: f"{row[key]:,.1f}"


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else UNKNOWN


def _megabytes(row: Fields) -> str:
    return f"{row['bytes'] / 1e6:,.3f}" if "bytes" in row else UNKNOWN


def _optional(key: str, show: Callable[..., str]) -> Callable[[Fields], str]:
    return lambda row: show(row[key]) if key in row else UNKNOWN


def _shape(sizes: Sequence[int]) -> str:
    return re.sub(r"(x1)+$", "", "x".join(map(str, sizes)))


_LAUNCH: Columns = {
    "Grid": _optional("grid", _shape),
    "Block": _optional("block", _shape),
    "Registers": _optional("registers", str),
    "Shared KiB": _optional("shared_memory_bytes", lambda size: f"{size / 1024:.1f}"),
    "Theoretical occupancy": _optional("theoretical_occupancy", "{:.1%}".format),
    "Limited by": _optional("occupancy_limited_by", lambda limits: ", ".join(limits).replace("_", " ")),
}
