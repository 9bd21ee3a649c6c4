"""HTML as a tree, in which text stays text whatever it holds."""

import base64
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str


def tag(name: str, /, *children: Child, **attributes: str) -> Element:
    """In an attribute's name, a last underscore is dropped and the others become hyphens."""
    named = {key.rstrip("_").replace("_", "-"): value for key, value in attributes.items()}
    element = Element(name, named)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element


def table(header: Sequence[Child], rows: Iterable[Sequence[Child]]) -> Element:
    """A row's first cell is its heading."""
    lines = (tag("tr", tag("th", row[0]), *(tag("td", cell) for cell in row[1:])) for row in rows)
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    return tag("div", tag("table", head, tag("tbody", *lines)), class_="wide")


def embedded(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
