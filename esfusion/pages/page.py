"""Builds a page as one HTML file that needs nothing else. Any string that was not built here stays text."""

import os
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from itertools import chain
from pathlib import Path

from esfusion.errors import EsfusionError
from esfusion.writing import write_atomically

_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
"""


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


def shared_style() -> str:
    return (files("esfusion.pages") / "page.css").read_text("utf-8")


def check_page_path(path: Path) -> None:
    """Makes the page's folder, and fails before the slow work if `write_page` would after it."""
    if path.is_dir():
        raise EsfusionError(f"{path} is a folder. Name the report's file, such as {path / 'report.html'}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EsfusionError(f"cannot write in {path.parent}: {error.strerror}") from error
    if not os.access(path.parent, os.W_OK):
        raise EsfusionError(f"cannot write in {path.parent}: it is not writable")


def write_page(path: Path, title: str, body: Iterable[Markup], style: str = "") -> None:
    """Writes the page, with `style` after the shared styles. An older file is replaced only by a whole new one."""
    check_page_path(path)
    head = f"{_HEAD}{tag('title', title)}\n<style>\n{shared_style()}{style}</style>\n</head>\n<body>"
    write_atomically(path, (f"{part}\n".encode(errors="replace") for part in chain([head], body, ["</body>\n</html>"])))
