"""Opens the files that users give, and names the place of a mistake in one."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec

from esfusion.errors import EsfusionError

# A list that has commas both inside and between its numbers, such as [1,5, 2,25]. It is valid JSON.
_NUMBER = r"-?\d++(?:[.,]\d++)?+"
DECIMAL_COMMAS = rf"\[(?=[^\[\]]*?\d,\d)\s*+{_NUMBER}(?:(?:,\s|;)\s*+{_NUMBER})++\s*+\]"
_JSON_VALUE_WITH_DECIMAL_COMMAS = re.compile(rf'"(?<!\\")\s*:\s*({DECIMAL_COMMAS})')


def bad_line(path: Path, line: int, problem: str) -> EsfusionError:
    return EsfusionError(f"{path}, line {line}: {problem}")


def format_of(path: Path) -> str:
    """Returns the name's suffix, less any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens a Unicode text file, which may be gzipped. A failure to read it names the file."""
    try:
        with (
            gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file,
        ):
            yield file
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise EsfusionError(f"{path} is not UTF-8 text (it holds the byte {byte:#x}). Save it as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise EsfusionError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_text(path: Path, most: int = -1) -> str:
    with open_text(path) as file:
        return file.read(most)


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the JSON values that follow one another in a file. They are streamed while each has one line."""
    with open_text(path) as file:
        for line, text in enumerate(file, start=1):
            try:
                value = msgspec.json.decode(text) if text.strip() else []
            except (msgspec.DecodeError, RecursionError):
                yield from _values_in(path, line, text + file.read())
                return
            yield line, value


def _values_in(path: Path, first_line: int, text: str) -> Iterator[tuple[int, Any]]:
    decoder, printed = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")  # files that were joined each have their mark
    line, start, end = first_line, 0, 0
    while found := printed.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise bad_line(path, first_line + error.lineno - 1, f"not JSON ({error.msg})") from error
        yield line, value


def decimal_commas_in(numbers: str) -> str:
    """Words the problem with a list that matches `DECIMAL_COMMAS`."""
    fix = "Write a fraction with a point, as in [1.5, 2.25], or put a space after every comma"
    return f"{numbers[:40]!r} seems to have decimal commas. {fix}"


def refuse_decimal_commas(path: Path, json_text: str, first_line: int = 1) -> None:
    """Raises an error if a value in some JSON is a list whose numbers would each be read as two."""
    if found := _JSON_VALUE_WITH_DECIMAL_COMMAS.search(json_text):
        raise bad_line(path, first_line + json_text.count("\n", 0, found.start(1)), decimal_commas_in(found[1]))


def read_json(path: Path, hint: str = "") -> Any:
    text = read_text(path)
    refuse_decimal_commas(path, text)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise bad_line(path, error.lineno, f"not valid JSON: {error.msg}{hint}") from error
