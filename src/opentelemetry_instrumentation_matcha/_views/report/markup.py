"""HTML in which text stays text: whatever is not already `Markup` is escaped on its way in."""

from __future__ import annotations

import html


class Markup(str):
    __slots__ = ()


def tag(element: str, *children: str | None, **attributes: str) -> Markup:
    """`element` is a name with any classes, as in `td.number`. Empty attributes are left out."""
    name, *classes = element.split(".")
    pairs = {"class": " ".join(filter(None, classes)), **attributes}
    opening = name + "".join(f' {key}="{html.escape(value)}"' for key, value in pairs.items() if value)
    return Markup(f"<{opening}>{joined(*children)}</{name}>")


def dot(colour: str) -> Markup:
    return tag("i.dot", style=f"background:{colour}")


def joined(*children: str | None) -> Markup:
    return Markup("".join(child if isinstance(child, Markup) else html.escape(child) for child in children if child))
