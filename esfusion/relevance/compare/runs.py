"""A comparison's rankings and judgments as TREC files, for trec_eval and its kin."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from urllib.parse import quote

from esfusion.errors import EsfusionError
from esfusion.relevance.compare.comparison import Listener, Result
from esfusion.relevance.inputs.naming import index_and_id, judged_names, name_of, readable
from esfusion.relevance.inputs.searches import Hit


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
            names = [*(f"{tag}.run" for tag in tags.values()), "judgments.qrels"]
            *runs, qrels = (stack.enter_context(Path(scratch, name).open("w", encoding="utf-8")) for name in names)

            def write(result: Result) -> None:
                query = trec_id(result.query.id)
                rankings = {name: _names(result.answers[name].hits, result.grades) for name in tags}
                written = _trec_ids([*result.grades, *chain(*rankings.values())])
                qrels.writelines(f"{query} 0 {written[name]} {grade}\n" for name, grade in result.grades.items())
                for (name, tag), file in zip(tags.items(), runs, strict=True):
                    ids = [written[each] for each in rankings[name]]
                    # trec_eval sorts by score and breaks ties its own way. These scores keep the served order.
                    for rank, id_ in enumerate(ids, start=1):
                        file.write(f"{query} Q0 {id_} {rank} {len(ids) + 1 - rank} {tag}\n")

            yield write
        for path in Path(scratch).iterdir():
            if path.suffix == ".run" or path.stat().st_size:
                path.replace(folder / path.name)
