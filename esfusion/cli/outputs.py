"""Checks the files that a command will write, before it starts."""

import argparse
import os
from collections.abc import Hashable, Iterator
from pathlib import Path

from esfusion.errors import EsfusionError
from esfusion.pages.page import check_page_path
from esfusion.tuning.config_text import paths_named_in

_BEIR_FILES = ("corpus.jsonl*", "queries.jsonl*", "*.npy", "qrels/*")


def plot_path(args: argparse.Namespace) -> Path:
    return Path(args.out.parent, f"{args.out.stem}.{args.fitted_profile}.svg")


def check_outputs(args: argparse.Namespace) -> None:
    """Raises an error if an output is one of the command's inputs, or another of its outputs."""
    uses = {_identity(path): use for use, path in _inputs(args)}
    for option, path in _outputs(args):
        use, own = uses.get(_identity(path)), f"written by {option}"
        edits_the_config = use == "--config" and option == "--out" and path is args.out
        adds_grades = option == "--grades" and use in ("DATA", "--judgments")
        if use not in (None, own) and not (edits_the_config or adds_grades):
            raise EsfusionError(f"{option} would overwrite {path}, which is {use}. Give {option} another path")
        uses[_identity(path)] = own
    if getattr(args, "html", None):
        check_page_path(args.html)


def _identity(path: Path) -> Hashable:
    """Returns what is the same for every spelling of a file, and for every link to it."""
    real = os.path.realpath(path)
    return (os.stat(real).st_dev, os.stat(real).st_ino) if os.path.exists(real) else real


def _inputs(args: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    given = vars(args)
    for config in filter(None, map(given.get, ("config", "out"))):
        for path in paths_named_in(Path(config)):  # a model is a folder
            yield from ((f"named in {config}", each) for each in (path, *path.rglob("*")))
    yield from ((f"--{name}", Path(given[name])) for name in ("config", "judgments", "template") if given.get(name))
    yield from (("one of the logs", path) for path in given.get("logs", ()))
    for data in given.get("data", ()):
        yield from (("part of DATA", path) for pattern in _BEIR_FILES for path in data.glob(pattern))
        if not data.is_dir():
            yield "DATA", data


def _outputs(args: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    out, runs, html, grades = map(vars(args).get, ("out", "runs", "html", "grades"))
    if grades:
        yield "--grades", grades
    if out:
        yield from (("--out", out), ("--out", plot_path(args)))
    if runs:  # the rankings' names are not known yet, so any NAME.run may be written
        names = [path.name for path in (*runs.glob("*.run"), html) if path and path.suffix == ".run"]
        yield from (("--runs", runs / name) for name in ("", "judgments.qrels", *names))
    if html:
        yield "--html", html
