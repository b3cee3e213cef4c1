"""A comparison's rankings and judgments as TREC files, for trec_eval and its kin."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

from esfusion.errors import EsfusionError
from esfusion.relevance.compare.comparison import Listener, Result


def trec_id(id_: str) -> str:
    """Columns end at any white space, so it is percent-encoded, and so is the percent sign."""
    return re.sub(r"[\s%]", lambda match: quote(match[0]), id_)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """Yields a place to write until a run has ended well, so that a failed run leaves the last one's files whole."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".esfusion-", dir=folder))
    except OSError as error:
        raise EsfusionError(f"cannot write in {folder}: {error.strerror}") from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)


@contextmanager
def run_files(folder: Path, arms: Sequence[str]) -> Iterator[Listener]:
    """Writes `ARM.run` for each arm, and the judgments as `judgments.qrels`."""
    tags = {name: quote(name, safe=" ").replace("-alone", "%2Dalone").replace(" ", "-") for name in arms}
    with scratch_in(folder) as scratch:
        with ExitStack() as stack:
            names = [*(f"{tag}.run" for tag in tags.values()), "judgments.qrels"]
            *runs, qrels = (stack.enter_context((scratch / name).open("w", encoding="utf-8")) for name in names)

            def write(result: Result) -> None:
                query = trec_id(result.query.id)
                qrels.writelines(f"{query} 0 {trec_id(id_)} {grade}\n" for id_, grade in result.grades.items())
                for (name, tag), file in zip(tags.items(), runs, strict=True):
                    ids = result.answers[name].ids
                    # trec_eval sorts by score and breaks ties its own way. These scores keep the served order.
                    for rank, id_ in enumerate(ids, start=1):
                        file.write(f"{query} Q0 {trec_id(id_)} {rank} {len(ids) + 1 - rank} {tag}\n")

            yield write
        for path in scratch.iterdir():
            if path.suffix == ".run" or path.stat().st_size:
                path.replace(folder / path.name)
