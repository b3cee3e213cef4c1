"""The files that a comparison writes as it runs: an HTML page, and rankings in TREC's format."""

import base64
import gzip
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote

from esfusion.errors import EsfusionError
from esfusion.pages.page import Markup, bullets, heading, joined, side_by_side, table, tag, write_page
from esfusion.pages.plots import Point, Tone, scatter
from esfusion.relevance.compare.comparison import Comparison, Listener, Result
from esfusion.relevance.inputs.judgments import index_and_id, judged_names, name_of, readable
from esfusion.relevance.inputs.searches import Hit
from esfusion.wire import dumps

BLOCK = 100  # queries whose hits are packed together. The browser unpacks only the block that it shows
SNIPPET = 400  # characters of a hit's text
_QUOTED = re.compile(r"""(?<= )('[^']*'|"[^"]*")""")


class HtmlReport:
    """Takes each result as it comes, and then the comparison."""

    def __init__(self, path: Path, blocks: TextIO, arms: Sequence[str], cutoff: int) -> None:
        self._path, self._blocks, self._arms, self._cutoff = path, blocks, arms, cutoff
        self._rows: list[Any] = []
        self._indices: set[str] = set()
        self._documents: dict[tuple[str, ...], int] = {}  # those of the open block, each with its place
        self._lists: list[Any] = []

    def add(self, result: Result) -> None:
        values = [(value := result.values[name]) and round(value, 5) for name in self._arms]
        shown = [{hit[:2] for hit in result.answers[name].hits[: self._cutoff]} for name in self._arms]
        self._rows.append([result.query.id, result.query.text, values, [len(shown[0] - each) for each in shown]])
        lists = []
        for answer in (result.answers[name] for name in self._arms):
            top = answer.hits[: self._cutoff]
            grades = map(result.grades.get, judged_names(top, result.grades))
            lists.append(answer.error or [self._entry(hit, grade) for hit, grade in zip(top, grades, strict=True)])
        self._lists.append(lists)
        if len(self._lists) == BLOCK:
            self._pack()

    def _entry(self, hit: Hit, grade: float | None) -> list[float | None]:
        self._indices.add(hit.index_name)
        document = hit.index_name, hit.id, _start_of(hit.title), _start_of(hit.text)
        place = self._documents.setdefault(document, len(self._documents))
        return [place, hit.score and float(f"{hit.score:.4g}"), grade]

    def _pack(self) -> None:
        block = dumps({"documents": list(self._documents), "lists": self._lists})
        packed = base64.b64encode(gzip.compress(block, 6)).decode()
        self._blocks.write(f"{tag('script', packed, type='text/plain', class_='block')}\n")
        self._documents, self._lists = {}, []

    def finish(self, comparison: Comparison) -> None:
        self._pack()
        write_page(self._path, "esfusion comparison", self._body(comparison), _asset("explorer.css"))

    def _body(self, comparison: Comparison) -> Iterator[Markup]:
        yield from _summary(comparison)
        yield Markup(_asset("explorer.html"))
        data = {key: getattr(comparison, key) for key in ("judged", "metric")} | {"rival": comparison.verdict.rival}
        data |= {"arms": self._arms, "rows": self._rows, "block": BLOCK, "severalIndices": len(self._indices) > 1}
        # Without a "<", no text can end the element.
        escaped = dumps(data).decode().replace("<", "\\u003c")
        yield tag("script", Markup(escaped), type="application/json", id="data")
        self._blocks.seek(0)
        yield from (Markup(line.rstrip()) for line in self._blocks)
        yield tag("script", Markup(_asset("explorer.js")))


@contextmanager
def open_page(path: Path, arms: Sequence[str], cutoff: int) -> Iterator[HtmlReport]:
    with tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as blocks:
        yield HtmlReport(path, blocks, arms, cutoff)


def _asset(name: str) -> str:
    return (files("esfusion.relevance.compare") / name).read_text("utf-8")


def _start_of(text: str) -> str:
    return text if len(text) <= SNIPPET else f"{text[:SNIPPET]}…"


def _summary(comparison: Comparison) -> Iterator[Markup]:
    about = f"esfusion comparison · index {comparison.index} · {comparison.queries:,} queries · seed {comparison.seed}"
    verdict = comparison.verdict
    yield heading(about, verdict.headline, *verdict.reasons)
    method = f"Overlap and rank-biased overlap (RBO) are with {comparison.baseline}: 1 is the same list."
    if comparison.judged:
        yield verdict.markup(comparison.metric)
        method = "p is from a paired t-test, corrected for the number of arms (Holm). Intervals are uncorrected."
    yield table("Each arm's figures", comparison.table(), id="summary")
    yield tag("p", method, " Latency is at the client, warm, one search at a time, in shuffled order.", class_="soft")
    tones: dict[str, Tone] = dict.fromkeys(comparison.legs, "faint")
    points = [
        Point(arm.p50_ms, arm.means[comparison.metric], name, arm.interval, tones.get(name, "accent"))
        for name, arm in comparison.arms.items()
        if arm.p50_ms is not None
    ]
    plot = scatter(f"{comparison.metric} against latency", "Median latency in ms", comparison.metric, points)
    notes = bullets(map(_with_quotes_apart, comparison.diagnoses or ["Nothing stands out."]), id="diagnoses")
    figure = plot.figure("Bars are 95% intervals of the mean.")
    yield side_by_side(tag("div", figure, id="plot"), tag("section", tag("h2", "Diagnoses"), notes))


def _with_quotes_apart(note: str) -> Markup:
    """Isolates the queries that a note quotes, so that right-to-left words keep their order in the English sentence."""
    return joined(tag("bdi", part) if place % 2 else part for place, part in enumerate(_QUOTED.split(note)))


def trec_id(id_: str) -> str:
    """Columns end at any white space, so it is percent-encoded, and so is the percent sign."""
    return re.sub(r"[\s%]", lambda match: quote(match[0]), id_)


def _names(hits: Sequence[Hit], grades: Mapping[str, float]) -> list[str]:
    """Returns each hit's name in the judgments, or with its index if they lack it."""
    named = zip(judged_names(hits, grades), hits, strict=True)
    return [name if name in grades else name_of(hit.index_name, hit.id) for name, hit in named]


def _trec_ids(names: Sequence[str]) -> dict[str, str]:
    """Returns how to write each of one query's documents: by its id, and with its index only where the id is shared."""
    ids = {name: index_and_id(name)[1] for name in names}
    counts = Counter(ids.values())
    return {name: trec_id(readable(name) if counts[id_] > 1 else id_) for name, id_ in ids.items()}


def _scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Returns a place to write until a run has ended well, so that a failed run leaves the last one's files whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".esfusion-", dir=folder)
    except OSError as error:
        raise EsfusionError(f"cannot write in {folder}: {error.strerror}") from error


@contextmanager
def run_files(folder: Path, arms: Sequence[str]) -> Iterator[Listener]:
    """Writes `ARM.run` for each arm, and the judgments as `judgments.qrels`."""
    tags = {name: quote(name, safe=" ").replace("-alone", "%2Dalone").replace(" ", "-") for name in arms}
    with _scratch_in(folder) as scratch:
        with ExitStack() as stack:
            names = [*(f"{run}.run" for run in tags.values()), "judgments.qrels"]
            *runs, qrels = (stack.enter_context(Path(scratch, name).open("w", encoding="utf-8")) for name in names)

            def write(result: Result) -> None:
                query = trec_id(result.query.id)
                rankings = {name: _names(result.answers[name].hits, result.grades) for name in tags}
                written = _trec_ids([*result.grades, *chain(*rankings.values())])
                qrels.writelines(f"{query} 0 {written[name]} {grade}\n" for name, grade in result.grades.items())
                for (name, run), file in zip(tags.items(), runs, strict=True):
                    ids = [written[each] for each in rankings[name]]
                    # trec_eval sorts by score and breaks ties its own way. These scores keep the served order.
                    for rank, id_ in enumerate(ids, start=1):
                        file.write(f"{query} Q0 {id_} {rank} {len(ids) + 1 - rank} {run}\n")

            yield write
        for path in Path(scratch).iterdir():
            if path.suffix == ".run" or path.stat().st_size:
                path.replace(folder / path.name)
