"""The demo's documents: docstrings of the standard library, which every user already has."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from esfusion.errors import EsfusionError

# Well-known modules, for about 2,000 docstrings: few enough to embed while the user watches.
MODULES = """
    argparse ast asyncio base64 bisect bz2 calendar cmd codecs collections colorsys concurrent configparser
    contextlib copy csv dataclasses difflib dis doctest email enum filecmp fileinput fnmatch fractions ftplib
    functools getpass gettext glob graphlib gzip hashlib heapq hmac html http imaplib inspect ipaddress json
    keyword linecache locale logging lzma mimetypes os pickle pkgutil platform poplib pprint queue random re
    sched secrets selectors shelve shlex shutil smtplib socket socketserver ssl stat statistics string
    subprocess tarfile tempfile textwrap threading timeit tokenize traceback tracemalloc unittest urllib uuid
    warnings weakref webbrowser zipfile
"""
SHORTEST, LONGEST = 40, 400  # characters


def docstrings() -> list[dict[str, str]]:
    """A document for each public function, class and method. The modules are parsed, never imported."""
    library = Path(sysconfig.get_path("stdlib"))
    found: dict[str, str] = {}
    for module in MODULES.split():
        for file in sorted([*library.glob(f"{module}.py"), *library.glob(f"{module}/*.py")]):
            name = ".".join(file.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
            if "._" not in name:
                found.update(_documented(name, ast.parse(file.read_bytes())))
    if not found:
        raise EsfusionError(f"the demo indexes the standard library's source, and {library} has none")
    # The tokenizer would keep a dotted name as one word.
    return [{"_id": name, "title": name.replace(".", " "), "text": text} for name, text in found.items()]


def _documented(name: str, parent: ast.Module | ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node in parent.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and node.name[0] != "_":
            text = " ".join((ast.get_docstring(node) or "").split())
            if len(text) >= SHORTEST:
                yield (f"{name}.{node.name}", text if len(text) <= LONGEST else text[:LONGEST].rpartition(" ")[0])
            if isinstance(node, ast.ClassDef):
                yield from _documented(f"{name}.{node.name}", node)


def judgments() -> dict[str, dict[str, float]]:
    """Returns queries with their model-labelled grades: 2 answers the query, and 1 comes close.

    They were written from the docstrings before any ranking of them was seen. Do not change one to suit a result.
    """
    return dict(json.loads(Path(__file__).with_name("demo_judgments.json").read_bytes()))
