"""Builds HTML and SVG. Any string that was not built here stays text."""

from collections.abc import Iterable, Sequence
from html import escape


class Markup(str):
    """Text that is already HTML or SVG."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Returns an element, as in `tag("p", "a < b", class_="soft", aria_label="x")`. A child of None is left out."""
    names = {key: key.rstrip("_").replace("_", "-") for key in attributes}
    written = "".join(f' {names[key]}="{escape(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{name}{written}>{joined(children)}</{name}>")


def joined(parts: Iterable[object]) -> Markup:
    present = (part for part in parts if part is not None)
    return Markup("".join(part if isinstance(part, Markup) else escape(str(part)) for part in present))


def heading(about: str, claim: str, *evidence: str) -> Markup:
    """Returns the top of a page: what it is about, its finding as the headline, and the sentences behind that."""
    sentences = (tag("p", sentence, class_="evidence") for sentence in evidence)
    return tag("header", tag("p", about, id="about", class_="soft"), tag("h1", claim, id="claim"), *sentences)


def table(label: str, rows: Sequence[Sequence[object]], **attributes: object) -> Markup:
    """Returns a table whose first row and first column are its headings. On a narrow screen it scrolls by itself."""
    head = tag("tr", *(tag("th", cell, scope="col") for cell in rows[0]))
    body = (tag("tr", tag("th", name, scope="row"), *(tag("td", cell) for cell in cells)) for name, *cells in rows[1:])
    whole = tag("table", head, *body, **attributes)
    return tag("div", whole, class_="scroll", role="region", aria_label=label, tabindex=0)


def bullets(items: Iterable[object], **attributes: object) -> Markup:
    return tag("ul", *(tag("li", item) for item in items), **attributes)


def side_by_side(*parts: Markup) -> Markup:
    """Lays parts out in two columns, or in one on a narrow screen."""
    return tag("div", *parts, class_="pair")
