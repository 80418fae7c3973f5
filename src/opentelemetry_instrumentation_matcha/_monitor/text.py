"""Lines of styled text, and figures as text. Nothing is ever read as markup.

A frame is laid out by hand because rich's tables take longer to draw than the whole monitor may use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._views.cells import UNKNOWN

cell_len: Callable[[str], int]
try:
    from rich.cells import cell_len
except ImportError:  # plain text is then aligned except after wide characters
    cell_len = len

HAS_RICH = cell_len is not len
GAP = "  "
# The terminal's own sixteen colours, which suit a light theme as well as a dark one.
FAINT, STRONG, WARNING, ALARM, BANNER = "dim", "bold", "yellow", "bold red", "bold reverse red"
POWER, UTILIZATION, MEMORY, HOST, STEP = "green", "cyan", "magenta", "blue", "yellow"

_LEVELS = " ▁▂▃▄▅▆▇█"
_PLAIN_SIGNS = str.maketrans("▁▂▃▄▅▆▇█━╸─┴┤│—…·°≥", "__..==##=--+||-~| >")


class Span(NamedTuple):
    text: str
    style: str = ""


Line = list[Span]


def width_of(line: Line) -> int:
    return sum(len(text) if text.isascii() else cell_len(text) for text, _ in line)


def fit(line: Line, width: int, *, right: bool = False) -> Line:
    """Padded or cut to exactly that many cells."""
    if (spare := width - width_of(line)) >= 0:
        return [Span(" " * spare), *line] if right else [*line, Span(" " * spare)]
    kept: Line = []
    room = width - 1
    for text, style in line if width > 0 else ():
        if cell_len(text) > room:
            text = text[:room]
            while cell_len(text) > room:
                text = text[:-1]
            return [*kept, Span(f"{text}…{' ' * (room - cell_len(text))}", style)]
        kept.append(Span(text, style))
        room -= cell_len(text)
    return kept


def joined(parts: Iterable[Line], separator: str = GAP, style: str = "") -> Line:
    return [span for part in parts if part for span in (Span(separator, style), *part)][1:]


def ends(left: Line, right: Line, width: int) -> Line:
    """One at each end of a line. The left is cut to make room."""
    return fit([*fit(left, max(0, width - width_of(right) - 1)), Span(" "), *right], width)


def in_ascii(text: str) -> str:
    """Of the same width."""
    text = text.translate(_PLAIN_SIGNS)
    return text if text.isascii() else "".join(c if c.isascii() else "?" * cell_len(c) for c in text)


def bar(fraction: float | None, width: int, style: str) -> Line:
    if fraction is None:
        return [Span(" " * width)]
    whole, half = divmod(round(2 * width * min(max(fraction, 0.0), 1.0)), 2)
    return [Span("━" * whole + "╸" * half, style), Span("─" * (width - whole - half), FAINT)]


def columns_of(fractions: Iterable[float | None], height: int) -> list[str]:
    """The rows of a column chart, from the top. Zero leaves a trace, and only what is unknown is blank."""
    eighths = [0 if f is None else max(1, round(8 * height * min(f, 1.0))) for f in fractions]
    rows = []
    for floor in range(8 * (height - 1), -1, -8):
        glyphs = " " * floor + _LEVELS + _LEVELS[-1] * (8 * height)
        rows.append("".join([glyphs[level] for level in eighths]))
    return rows


def figure(value: float | None, template: str, scale: float = 1.0) -> str:
    return UNKNOWN if value is None else template.format(value / scale)


def percent(fraction: float | None) -> str:
    return figure(fraction, "{:.0%}")


def memory(used: float | None, total: float | None = None) -> str:
    if used is None:
        return UNKNOWN
    if not total and used < 999.5 * 2**20:
        return f"{used / 2**20:.0f}M"
    amount = figure(used, "{:.1f}" if used < 99.95 * 2**30 else "{:.0f}", 2**30)
    return f"{amount}/{total / 2**30:.0f}G" if total else f"{amount}G"


def watts(value: float | None) -> str:
    return figure(value, "{:.1f}W" if value and value < 9.95 else "{:.0f}W")


def clock_time(seconds: float) -> str:
    minutes, seconds = divmod(math.floor(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
