"""The manual's pages, and the examples in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}

# The examples that the suite cannot run: how each starts, why, and what covers it instead.
NOT_RUN = {
    r"make (quick|test|lint)\b|pytest ": "It is this suite. `.ci/run` runs it",
    r"make demo": "It builds .venv and takes port 9200. tests/live/test_demo.py runs the demo",
    r"pip install ": "It would change the suite's own environment. test_pages.py checks the extras",
    r"make benchmark|python -m benchmarks\.": "It takes minutes, on outside data. test_pages.py checks the arguments",
}

_NUMBER = re.compile(r"[-+<]?\.?\d+([.,]\d+)*|(?<!\S)(-|yes|no)(?!\S)")


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block."""

    where: str
    language: str
    marks: dict  # the words after the language, such as `varies` or `title=help.csv`
    text: str
    shown: str | None = None  # what a `console` block shows under the command

    @property
    def kind(self):
        """The method of `Reader` that runs it, or None if there is none."""
        if "output" in self.marks or (self.language == "text" and "title" not in self.marks):
            return "output"
        if "title" in self.marks and self.language != "yaml":
            return "file"
        kinds = {"sh": "command", "console": "command", "python": "python", "diff": "python"}
        return (kinds | {"yaml": "config", "json": "request"}).get(self.language)

    @property
    def is_excused(self):
        return any(re.match(start, self.text) for start in NOT_RUN)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def examples(page):
    for token in tokens(page):
        if token.type in ("fence", "code_block"):
            language, *words = shlex.split(token.info) or [""]
            common = f"{page.name}:{token.map[0] + 1}", language, dict(word.partition("=")[::2] for word in words)
            parts = _commands(token.content, language) if language in ("sh", "console") else [(token.content, None)]
            assert parts, f"{common[0]} has no command"
            yield from (Example(*common, *part) for part in parts)


def _commands(text, language):
    """Each command, and the output under it. A backslash or an open quote carries a command on to the next line."""
    found, lines = [], iter(text.splitlines(keepends=True))
    for line in lines:
        if language == "console" and not line.startswith("$ "):
            found[-1][1] = (found[-1][1] or "") + line
        elif line.strip() and not line.startswith("#"):
            while line.endswith("\\\n") or not _is_whole(line):
                line = line.removesuffix("\\\n") + next(lines)
            found.append([line.removeprefix("$ ").strip(), None])
    return found


def _is_whole(command):
    try:
        shlex.split(command, comments=True)
    except ValueError:
        return False
    return True


def shows(shown, printed, varies=False):
    """Whether `printed` has the lines of `shown`, in which `...` stands for any text or any lines.

    With `varies` the output depends on timings or data, so its figures may differ and it may have further lines.
    """

    def lines(text):
        text = _NUMBER.sub("0", re.sub(r"\b[0-9a-f]{12,}\b", "0", text)) if varies else text
        return [" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip()]

    any_lines = r"(?:.*\n)*"
    patterns = [any_lines if line == "...\n" else ".*".join(map(re.escape, line.split("..."))) for line in lines(shown)]
    return bool(re.fullmatch((any_lines if varies else "").join(["", *patterns, ""]), "".join(lines(printed))))


def holds(answer, shown):
    """Whether a JSON answer has `shown` in it at any depth. An object may show only some of its keys."""
    inner = answer.values() if isinstance(answer, dict) else answer if isinstance(answer, list) else ()
    return _fits(answer, shown) or any(holds(each, shown) for each in inner)


def _fits(answer, shown):
    if isinstance(shown, dict):
        return isinstance(answer, dict) and all(key in answer and _fits(answer[key], shown[key]) for key in shown)
    if isinstance(shown, list):
        return isinstance(answer, list) and len(answer) == len(shown) and all(map(_fits, answer, shown))
    return answer == shown
