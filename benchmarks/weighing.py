"""Fits `auto`'s constants from scratch, and tries them on each collection with the fit that left it out.

It takes BEIR folders that have their vectors. Folders of one name are one collection under several models, and are
left out together. So are those whose names differ only after a dash, such as xquad-de and xquad-ru.
"""

import argparse
import random
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.catalogue import most_words
from benchmarks.common import judged_queries, print_table
from benchmarks.tuning import better_leg
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.fusion import weighing
from esfusion.fusion.weighing import Votes
from esfusion.local.engine import run_engine
from esfusion.ranking.recording import Documents
from esfusion.relevance.inputs.judgments import grade_of
from esfusion.relevance.inputs.searches import Searches
from esfusion.tuning.record import Recorder
from esfusion.tuning.study import AUTO, Choice, Study

DEPTH, HEAD = 50, 40  # the hits of a leg that are fused, and the most that are weighed
STEPS, SHARPNESS = 130, 15.0
# Among the fitting data are copies of collections in which the lexical leg gets this share of wrong words. Without
# them, only one collection shows what a search looks like whose words mislead.
WRONG_WORDS = 0.4
# What a collection and its copy count for. XQuAD is there twice, and only the shop has short texts and numbers.
USUAL_WEIGHTS, WEIGHTS = (1, 2), {"xquad": (1, 0), "shop": (3, 0)}
Constants = Mapping[str, float]


def family_of(folder: Path) -> str:
    return folder.name.partition("-")[0]


def studies_of(cluster: Cluster, folder: Path) -> list[tuple[Study, int]]:
    """Returns a collection's searches and any copies of them with wrong words, each with its weight in the fit."""
    index, judged, rng = f"benchmark-weighing-{folder.name.lower()}", judged_queries(folder), random.Random(0)
    words = [word for query, _ in judged for word in query.text.split()]

    def garbled(text: str) -> str:
        return " ".join(rng.choice(words) if rng.random() < WRONG_WORDS else word for word in text.split())

    load(cluster, index, folder, replace=True)
    try:
        fields, template = read_fields(cluster, index), None
        if folder.name == "shop":  # as shops search
            knn = {"field": fields.vector, "query_vector": "{{vector}}", "k": 100}
            template = {"query": most_words("{{query}}"), "knn": knn}
        recorder, documents = Recorder(cluster, index, Searches(fields, template)), Documents()
        real = [query for query, _ in judged]
        versions = real, [replace(query, text=garbled(query.text)) for query in real]
        recorded = [
            ([cluster.run(recorder.prepared(query).record(DEPTH, documents)) for query in queries], weight)
            for queries, weight in zip(versions, WEIGHTS.get(family_of(folder), USUAL_WEIGHTS), strict=True)
            if weight
        ]
    finally:
        delete_index(cluster, index)
    return [(Study(recordings, [grades for _, grades in judged]), weight) for recordings, weight in recorded]


@dataclass
class Table:
    """The legs' votes for many queries, with a row for each query and a column for each hit."""

    legs: Sequence[Votes]
    is_hit: Any
    gains: Any  # as a share of the query's ideal DCG, and of all queries of the collection

    @classmethod
    def of(cls, study: Study, weight: int) -> "Table":
        rows, profile = [], Choice(AUTO).profile()
        for recording, grades in zip(study.recordings, study.grades, strict=True):
            with patch.object(Votes, "tally", autospec=True, side_effect=Votes.tally) as tally:
                recording.ranking(profile)
            ideal = sum(grade / np.log2(2 + at) for at, grade in enumerate(sorted(grades.values())[:-11:-1]))
            if tally.call_count == 2 and ideal:
                keys = dict.fromkeys(key for leg in recording.children for key in islice(leg.scores, HEAD // 2))
                gains = [weight * grade_of(key, grades) / ideal / len(study.grades) for key in keys]
                rows.append((gains, *(call.args[0] for call in tally.call_args_list)))

        def stacked(columns: Sequence[Any]) -> Any:
            return np.array([np.pad(column, (0, HEAD - len(column))) for column in columns], np.float32)

        def leg(votes: Sequence[Votes]) -> Votes:
            def signals(part: str, missing: Any) -> dict[str, list[Any]]:
                names = {name for each in votes for name in getattr(each, part)}
                return {name: [getattr(each, part).get(name, missing) for each in votes] for name in names}

            sureness = {name: np.array(each, np.float32)[:, None] for name, each in signals("sureness", 0).items()}
            moves, bonus = (
                {name: stacked(each) for name, each in signals(part, [0]).items()} for part in ("moves", "bonus")
            )
            return Votes("", stacked([each.values for each in votes]), sureness, moves, bonus)

        gains, *legs = zip(*rows, strict=True)
        return cls(list(map(leg, legs)), stacked([np.ones(len(each)) for each in gains]), stacked(gains))

    def scores(self, by: Constants) -> Any:
        """Returns them as shares of the sum of the legs' weights, so that the fit gains nothing by scaling them."""
        weights, gains = zip(*(leg.tally(by) for leg in self.legs), strict=True)
        return sum(gains) / sum(weights)

    def slopes(self, by: Constants) -> Any:
        """Returns the gradient of a smooth nDCG, in which a hit's rank is a sum of sigmoids (Qin et al. 2010)."""
        scores, (queries, hits) = self.scores(by), np.nonzero(self.gains)
        centred = (scores - scores.sum(1, keepdims=True) / self.is_hit.sum(1, keepdims=True)) * self.is_hit
        spread = np.sqrt((centred**2).sum(1, keepdims=True) / self.is_hit.sum(1, keepdims=True)) + 1e-9
        standard = centred / spread
        gaps = np.clip(SHARPNESS * (standard[queries] - standard[queries, hits, None]), -30, 30)
        ahead = self.is_hit[queries] / (1 + np.exp(-gaps))
        ranks = 0.5 + ahead.sum(1)
        by_rank = -self.gains[queries, hits] / (np.log2(1 + ranks) ** 2 * (1 + ranks))
        pulls, total = by_rank[:, None] * ahead * (1 - ahead), np.zeros_like(scores)
        np.add.at(total, queries, pulls)
        np.subtract.at(total, (queries, hits), pulls.sum(1))
        total -= standard * (total * standard).sum(1, keepdims=True) / self.is_hit.sum(1, keepdims=True)
        nudged = (self.scores({**by, name: value + 0.003}) for name, value in by.items())
        return np.array([((each - scores) * total / spread).sum() for each in nudged])


def fit(tables: Sequence[Table], without: str = "") -> Constants:
    """Starts from a plain sum of the legs, and climbs by Adam."""
    names = list(weighing.FITTED)
    values, mean, square = np.zeros((3, len(names)))
    pace = np.array([0 if name == without else 0.004 if name in ("words", "pairs") else 0.05 for name in names])
    for step in range(1, STEPS + 1):
        slopes = sum(table.slopes(dict(zip(names, values.tolist(), strict=True))) for table in tables)
        mean, square = 0.8 * mean + 0.2 * slopes, 0.95 * square + 0.05 * slopes**2
        values += pace * min(1, 3 * (1 - step / STEPS)) * mean / (np.sqrt(square / (1 - 0.95**step)) + 1e-12)
    return dict(zip(names, values.tolist(), strict=True))


def score_with(study: Study, constants: Constants) -> float:
    with patch.object(weighing, "FITTED", constants):
        fresh = Study(study.recordings, study.grades)  # which remembers no scores
        return float(fresh.score(Choice(AUTO), np.arange(len(study.recordings))).mean())


def left_out(
    studies: Mapping[Path, Study], tables: Mapping[Path, Sequence[Table]], without: str = ""
) -> dict[Path, float]:
    """Returns each collection's nDCG@10 with the constants of the others."""
    fits = {
        name: fit([table for folder in studies if family_of(folder) != name for table in tables[folder]], without)
        for name in set(map(family_of, studies))
    }
    return {folder: score_with(study, fits[family_of(folder)]) for folder, study in studies.items()}


def report(versions: Mapping[Path, Sequence[tuple[Study, int]]], try_without: bool) -> None:
    tables = {folder: [Table.of(*version) for version in each] for folder, each in versions.items()}
    studies = {folder: each[0][0] for folder, each in versions.items()}
    scores, rows = left_out(studies, tables), []
    for folder, study in studies.items():
        leg, shipped = better_leg(study), score_with(study, weighing.FITTED)
        figures = f"{leg:.4f}", f"{scores[folder]:.4f}", f"{scores[folder] - leg:+.4f}", f"{shipped:.4f}"
        rows.append([f"{folder.parent.name}/{folder.name}", *figures])
    print_table(["Collection", "Better leg", "`auto`, left out", "Gain", "`auto` as shipped"], rows)
    rows = []
    for name, value in fit([table for each in tables.values() for table in each]).items():
        loss = fmean(scores.values()) - fmean(left_out(studies, tables, name).values()) if try_without else None
        rows.append([name, f"{value:.3f}", "" if loss is None else f"{loss:+.4f}"])
    print_table(["Constant", "Fitted to all", "Its gain where left out"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="BEIR folders, each model's in a folder of their own")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    parser.add_argument("--each", action="store_true", help="also fit without each signal in turn")
    args = parser.parse_args()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        studies = {folder.absolute(): studies_of(cluster, folder) for folder in args.folders}
    report(studies, args.each)


if __name__ == "__main__":
    main()
