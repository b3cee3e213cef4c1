"""The demo's documents: docstrings of the standard library, which every user already has."""

import ast
import hashlib
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from esfusion.errors import EsfusionError
from esfusion.local.install import cache_folder
from esfusion.models.embedder import Embedder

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
_BATCH = 128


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


def cached_vectors(texts: list[str], embedder: Embedder, progress: Callable[[int, int], None]) -> NDArray[np.float32]:
    """Returns the texts' vectors, and keeps them in the user's cache so that only the first demo waits for them."""
    digest = hashlib.sha256("\0".join([embedder.name, *texts]).encode()).hexdigest()[:16]
    file = cache_folder() / "demo" / f"{digest}.npy"
    if file.exists():
        return np.asarray(np.load(file), dtype=np.float32)

    vectors = np.empty((len(texts), embedder.dimensions), dtype=np.float32)
    for start in range(0, len(texts), _BATCH):
        progress(start, len(texts))
        vectors[start : start + _BATCH] = embedder.embed(texts[start : start + _BATCH])
    progress(len(texts), len(texts))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place when whole, so that an interrupted or simultaneous run never sees half a file.
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            np.save(Path(scratch, file.name), vectors)
            Path(scratch, file.name).replace(file)
    except OSError as error:
        raise EsfusionError(f"cannot keep the demo's vectors in {file.parent}: {error}") from error
    return vectors
