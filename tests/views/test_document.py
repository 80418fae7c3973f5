"""The blocks that every view is made of, and how a result is printed."""

import html
import sys
from pathlib import Path

import pytest

from opentelemetry_instrumentation_matcha._messages import CommandError
from opentelemetry_instrumentation_matcha._views.document import (
    Caption,
    Document,
    Fields,
    Heading,
    Lines,
    Paragraph,
    Row,
    Section,
    Table,
)
from opentelemetry_instrumentation_matcha._views.stdout import print_document, print_json

BLOCKS = {
    "heading": Heading,
    "paragraph": Paragraph,
    "caption": Caption,
    "lines": Lines,
    "section": lambda text: Section(text, Lines("body")),
    "label": lambda text: Fields([(text, "value")], 8),
    "value": lambda text: Fields([("label", text)], 8),
    "column": lambda text: Table([text], [Row(["cell"])]),
    "cell": lambda text: Table([], [Row([text])]),
    "mark": lambda text: Table([], [Row(["cell"], mark=text)]),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_user_s_text_stays_text(kind):
    block = BLOCKS[kind]("[red]:smile:[/]<b>&amp;https://x.y/1\x1b[2J\x07\n\ud800")
    spelt_out = r"[red]:smile:[/]<b>&amp;https://x.y/1\x1b[2J\x07\n\ud800"
    assert spelt_out in block.text(200)
    assert spelt_out in block.text(200, colour=True)
    assert html.escape(spelt_out) in block.html()


def test_one_document_in_a_terminal_and_on_a_page():
    table = Table(["team", "energy"], [Row(["日本語", "5 J"]), Row(["a", "1,200 J"])], left_out=3)
    document = Document(
        Section("Teams", table, Caption("Only the GPUs are counted.")),
        Section("Empty", Table(["name"], []), Caption(""), None),
        Fields([("remedy", "Give the job a GPU of its own.")], 8),
    )
    assert document.text(24).splitlines() == [
        "Teams",
        "  team     energy",
        "  日本語      5 J",
        "  a       1,200 J",
        "  and 3 more",
        "  Only the GPUs are",
        "  counted.",
        "",
        "remedy  Give the job a",
        "        GPU of its own.",
    ]
    page = document.html()
    assert page.index("<h2>Teams") < page.index("Only the GPUs") < page.index("<td>1,200 J") < page.index("<dt>remedy")
    assert "Empty" not in page


@pytest.mark.parametrize(("width", "headings"), [(16, "name peak util"), (15, "name peak"), (3, "name")])
def test_optional_columns_give_way_in_their_order(width, headings):
    table = Table(["name", "peak", "util"], [Row(["a", "1", "2"])], optional=["util", "peak"])
    assert table.text(width).splitlines()[0].split() == headings.split()


def test_a_closed_standard_output_is_no_error(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    print_document(Lines("unseen"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_an_error(monkeypatch):
    with Path("/dev/full").open("w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        with pytest.raises(CommandError, match="cannot write the result: No space"):
            print_json({})
