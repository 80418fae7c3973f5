"""A document is a result laid out as blocks, each of which can draw itself for a terminal and for a web page.

A view is a function from a result to a `Document`:

    def usage_document(usage: Usage) -> Document:
        rows = [Row([team.name, figures.energy(team.energy_j)]) for team in usage.teams]
        return Document(Section("Teams", Table(["team", "energy"], rows), Caption("GPUs only.")))

Whatever a block is given stays text. It is never read as rich's markup or as HTML, and its control characters are spelt
out. rich is imported only to wrap, align or colour, so a command that prints JSON or plain lines does not wait for it.
"""

from __future__ import annotations

import abc
import functools
import html
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from .._messages import printable
from .figures import UNKNOWN

if TYPE_CHECKING:
    from rich.console import Console

# Styles in rich's words. They use the terminal's own colours, which suit a light theme as well as a dark one.
STRONG, FAINT, GOOD, ALARM = "bold", "dim", "green", "bold red"

_GAP = "  "  # between columns, and before the body of a section
_SHORTEST_BAR = 5  # in less room, bars of different shares would look alike


class Span(NamedTuple):
    """A piece of a terminal's line that has one style."""

    text: str
    style: str = ""


Line = list[Span]


class Markup(str):
    """Text that is already HTML. Any other text is escaped on its way into an element."""

    __slots__ = ()


def tag(element: str, *children: str | None, **attributes: str) -> Markup:
    """Builds an element from a name with any classes, as in `td.number`. Empty attributes are left out."""
    name, *classes = element.split(".")
    pairs = {"class": " ".join(filter(None, classes)), **attributes}
    opening = name + "".join(f' {key}="{_escaped(value)}"' for key, value in pairs.items() if value)
    return Markup(f"<{opening}>{joined(*children)}</{name}>")


def joined(*children: str | None) -> Markup:
    """Puts elements and text one after another."""
    return Markup("".join(child if isinstance(child, Markup) else _escaped(child) for child in children if child))


def dot(colour: str) -> Markup:
    """Builds the coloured square that ties a name to its line or bar."""
    return tag("i.dot", style=f"background:{colour}")


def _escaped(text: str) -> str:
    return html.escape(printable(text))


class Block(abc.ABC):
    """A part of a document. One with nothing to show has no lines and no HTML."""

    @abc.abstractmethod
    def lines(self, width: int) -> Iterable[Line]:
        """Draws it for a terminal that is `width` columns wide."""

    @abc.abstractmethod
    def html(self) -> Markup:
        """Draws it for a page."""

    def text(self, width: int, *, colour: bool = False) -> str:
        """Returns its lines as one string, with the terminal's escape codes for their styles if `colour` is true."""
        return "\n".join(_line_text(line, colour=colour) for line in self.lines(width))


class Group(Block):
    """Blocks that follow each other with no blank line. None stands for a block that is left out.

    A page keeps them together in `element` if there is one, such as `div.pair`, for its style sheet to arrange.
    """

    def __init__(self, *blocks: Block | None, element: str = "") -> None:
        self.blocks, self.element = [block for block in blocks if block], element

    def lines(self, width: int) -> Iterator[Line]:
        for block in self.blocks:
            yield from block.lines(width)

    def html(self) -> Markup:
        body = joined(*(block.html() for block in self.blocks))
        return tag(self.element, body) if self.element else body


class Document(Group):
    """Blocks with a blank line between each and the next."""

    def lines(self, width: int) -> Iterator[Line]:
        drawn = filter(None, (list(block.lines(width)) for block in self.blocks))
        for position, lines in enumerate(drawn):
            yield from [[], *lines] if position else lines


class Indented(Group):
    """Blocks that a terminal sets in by two columns."""

    def lines(self, width: int) -> Iterator[Line]:
        return ([Span(_GAP), *line] for line in super().lines(width - len(_GAP)))


class Section(Group):
    """A heading and the blocks under it, left out if they show nothing.

    On a page it is a card, unless it has an `element` of its own, which takes the place of the card and the heading.
    """

    def __init__(self, heading: str, *blocks: Block | None, element: str = "") -> None:
        super().__init__(*blocks, element=element)
        self.heading = heading

    def lines(self, width: int) -> Iterator[Line]:
        if body := list(Indented(*self.blocks).lines(width)):
            yield from Heading(self.heading).lines(width)
            yield from body

    def html(self) -> Markup:
        body = Group(*sorted(self.blocks, key=lambda block: not isinstance(block, Caption))).html()
        if self.element:
            return body and tag(self.element, body)
        return body and tag("section.card", Heading(self.heading).html(), body)


@dataclass(frozen=True)
class Custom(Block):
    """A block that differs between the media, and is absent from one for which it has nothing.

    Each is given as a block, or as a function that draws it when it is needed.
    """

    terminal: Block | Callable[[int], Iterable[Line]] | None = None
    page: Block | Markup | Callable[[], Markup] | None = None

    def lines(self, width: int) -> Iterable[Line]:
        return self.terminal(width) if callable(self.terminal) else Group(self.terminal).lines(width)

    def html(self) -> Markup:
        if isinstance(self.page, Markup):
            return self.page
        return self.page() if callable(self.page) else Group(self.page).html()


class Lines(Block):
    """Lines that are shown as they are, however long."""

    def __init__(self, *texts: str, style: str = "") -> None:
        self._texts, self._style = texts, style

    def lines(self, width: int) -> Iterator[Line]:
        return ([Span(text, self._style)] for text in self._texts)

    def html(self) -> Markup:
        return tag("pre", Markup("\n".join(map(joined, self._texts)))) if self._texts else Markup()


@dataclass(frozen=True)
class Paragraph(Block):
    """Prose that is wrapped to the width."""

    words: str
    style: str = ""
    element: str = "p"

    def lines(self, width: int) -> Iterator[Line]:
        from rich.text import Text

        wrapped = Text(printable(self.words)).wrap(_console(), width) if self.words else ()
        return ([Span(line.plain.rstrip(), self.style)] for line in wrapped)

    def html(self) -> Markup:
        return tag(self.element, self.words) if self.words else Markup()


@dataclass(frozen=True)
class Heading(Paragraph):
    """The title of what follows."""

    style: str = STRONG
    element: str = "h2"


@dataclass(frozen=True)
class Caption(Paragraph):
    """Small print that explains a section. A page puts it straight under the heading."""

    style: str = FAINT
    element: str = "p.caption"


@dataclass(frozen=True)
class Fields(Block):
    """Labelled values. A value is prose or any block, and all its lines begin `label_width` columns in."""

    pairs: Sequence[tuple[str, str | Block]]
    label_width: int

    def lines(self, width: int) -> Iterator[Line]:
        for label, value in self.pairs:
            lead = f"{printable(label)} ".ljust(self.label_width)
            for position, line in enumerate(list(_block(value).lines(width - len(lead))) or [[]]):
                yield [Span(" " * len(lead) if position else lead), *line]

    def html(self) -> Markup:
        pairs = [joined(tag("dt", label), tag("dd", _block(value).html())) for label, value in self.pairs]
        return tag("dl", *pairs) if pairs else Markup()


class Row(NamedTuple):
    """One row of a table."""

    cells: Sequence[str]
    bar: float | None = None  # from 0 to 1
    mark: str = ""  # a word or two on what is wrong with this row
    full_name: str = ""  # of its first cell, which a page shows under the pointer
    colour: str = ""  # of its dot and its bar on a page
    remark: str = ""  # follows it in a terminal, faintly
    role: Literal["", "inner", "sum"] = ""  # an inner row is a part of the one above


@dataclass(frozen=True)
class Table(Block):
    """Rows in aligned columns, under headings if it has any. A cell is never wrapped or cut."""

    headings: Sequence[str]
    rows: Sequence[Row]
    left: Collection[int] = (0,)  # the columns that are set left, where -1 is the last; the others are set right
    left_out: int = 0  # how many more rows there are
    optional: Sequence[str] = ()  # the columns that give way, in this order, where a terminal is too narrow
    bar_after: str = ""  # the column that the bars follow on a page
    bars_in_terminal: bool = False
    element: str = ""  # on a page, if not a plain table that scrolls sideways

    def without(self, *headings: str) -> Table:
        """Returns the table less those columns."""
        kept = [column for column, heading in enumerate(self.headings) if heading not in headings]
        rows = [row._replace(cells=[row.cells[column] for column in kept]) for row in self.rows]
        return replace(self, headings=[self.headings[column] for column in kept], rows=rows)

    def without_unknown(self) -> Table:
        """Returns the table less the columns in which nothing is known."""
        columns = enumerate(self.headings)
        return self.without(*(name for at, name in columns if all(row.cells[at] == UNKNOWN for row in self.rows)))

    def lines(self, width: int) -> Iterator[Line]:
        if not self.rows:
            return
        cells = [[_GAP * (row.role == "inner") + row.cells[0], *row.cells[1:]] for row in self.rows]
        texts = aligned([self.headings, *cells] if self.headings else cells, self.left)
        marks = [f"{_GAP}< {row.mark}" if row.mark else "" for row in self.rows]
        room = width - cell_width(texts[0]) - max(map(len, marks))
        if room < 0 and (spare := next((name for name in self.optional if name in self.headings), None)):
            yield from self.without(spare).lines(width)
            return
        if self.headings:
            yield [Span(texts.pop(0), FAINT)]
        bar_room = room - len(_GAP) if self.bars_in_terminal and room - len(_GAP) >= _SHORTEST_BAR else 0
        for text, row, mark in zip(texts, self.rows, marks, strict=True):
            bar = "▇" * round((row.bar or 0) * bar_room)
            if mark:
                yield [Span(text + mark, ALARM)]
            elif row.role == "inner":
                yield [Span(text + _GAP + bar, FAINT)]
            else:
                yield [Span(text + _GAP), Span(row.remark, FAINT) if row.remark else Span(bar, GOOD)]
        yield from self._more().lines(width)

    def html(self) -> Markup:
        if not self.rows:
            return Markup()
        headings = self._with_bar([tag("th", heading) for heading in self.headings], tag("th.bar"))
        rows = joined(tag("tr", *headings) if headings else None, *map(self._row_html, self.rows))
        table = tag(self.element, rows) if self.element else tag("div.scroll", tag("table", rows))
        return joined(table, self._more().html())

    def _row_html(self, row: Row) -> Markup:
        name, *others = row.cells
        mark = row.mark and tag("span.mark", row.mark)
        first = tag("td", row.colour and dot(row.colour), name, mark, title=row.full_name)
        background = row.colour and f";background:{row.colour}"
        bar = tag("td.bar", tag("i", style=f"width:{row.bar:.1%}{background}") if row.bar else None)
        cells = self._with_bar([first, *(tag("td", cell) for cell in others)], bar)
        return tag(f"tr.{'marked' if row.mark else row.role}", *cells)

    def _with_bar(self, cells: list[Markup], bar: Markup) -> list[Markup]:
        if self.bar_after and self.bar_after in self.headings:
            cells.insert(self.headings.index(self.bar_after) + 1, bar)
        return cells

    def _more(self) -> Caption:
        return Caption(f"and {self.left_out:,} more" if self.left_out else "")


def aligned(rows: Sequence[Sequence[str]], left: Collection[int] = (0,)) -> list[str]:
    """Sets cells in columns, and returns a line for each row. The lines are all of one width."""
    # Not rich's Table, which takes 0.2 ms for each cell, and so seconds for the kernels of one library.
    columns = []
    for position, column in enumerate(zip(*rows, strict=True)):
        cells = [printable(cell) for cell in column]
        width = max(map(cell_width, cells))
        pad = str.ljust if position in left or position - len(rows[0]) in left else str.rjust
        columns.append([pad(cell, len(cell) + width - cell_width(cell)) for cell in cells])
    return [_GAP.join(row) for row in zip(*columns, strict=True)]


def cell_width(text: str) -> int:
    """Returns how many of a terminal's columns a text takes, which is two for each wide character."""
    if text.isascii() and text.isprintable():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _block(value: str | Block) -> Block:
    return Paragraph(value) if isinstance(value, str) else value


def _line_text(line: Line, *, colour: bool) -> str:
    if not colour:
        return "".join(printable(span.text) for span in line).rstrip()
    from rich.style import Style

    return "".join(Style.parse(style).render(printable(text)) for text, style in line).rstrip()


@functools.cache
def _console() -> Console:
    """Returns the console that rich asks for to wrap text. Nothing is printed through it."""
    from rich.console import Console

    return Console(file=io.StringIO(), force_jupyter=False)
