"""Writes a page as one HTML file that needs nothing else."""

import os
from collections.abc import Iterable
from importlib.resources import files
from itertools import chain
from pathlib import Path

from esfusion.errors import EsfusionError
from esfusion.pages.markup import Markup, tag
from esfusion.writing import write_atomically

_HEAD = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
"""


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
