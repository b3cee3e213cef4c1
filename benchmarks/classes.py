"""Measures what a greater lexical weight does for navigational and transactional queries.

The judged collections have hardly any, so they are generated. A navigational query is three adjacent words of a
document, one of them a code or a year, and its answers are the documents that hold them. A transactional query is a
short judged query with a word such as "download" added, and keeps its judgments.
"""

import argparse
import random
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.corpus.fields import read_fields
from esfusion.corpus.load import load
from esfusion.corpus.records import read_records
from esfusion.corpus.staging import delete_index
from esfusion.fusion.adaptive import CLASSES, classify
from esfusion.local.engine import run_engine
from esfusion.models.embedder import Embedder
from esfusion.stats.metrics import ndcg
from esfusion.stats.significance import difference

INDEX, OF_A_CLASS, FACTORS, PROFILES = "benchmark-classes", 60, (1, 1.5, 3), ("auto", "rrf")


def generated(folder: Path) -> dict[str, Mapping[str, float]]:
    """Returns queries of both classes, each with its judgments."""
    rng, records = random.Random(0), read_records(next(folder.glob("corpus.jsonl*")), ("title", "text"))
    texts = {each.values["_id"]: " ".join(each.values["text"].split()) for each in records}
    names: dict[str, Mapping[str, float]] = {}
    for text in rng.sample(list(texts.values()), len(texts)):
        words = text.split()
        runs = [" ".join(words[start : start + 3]) for start in range(len(words) - 2)]
        if runs := [run for run in runs if classify(run, CLASSES) == "navigational"]:
            run = rng.choice(runs)
            names[run] = {key: 1 for key, other in texts.items() if run in other}
        if len(names) == OF_A_CLASS:
            break
    deals = {
        f"{query.text} {rng.choice(['download', 'buy', 'price'])}": grades for query, grades in judged_queries(folder)
    }
    return names | dict([each for each in deals.items() if classify(each[0], CLASSES) == "transactional"][:OF_A_CLASS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="BEIR folders with the model's vectors")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--url", help="an OpenSearch (default: start a local one)")
    args = parser.parse_args()
    embedder, scores = Embedder(args.model), dict[tuple[str, str], dict[float, list[float]]]()
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")))
        stack.callback(delete_index, cluster, INDEX)
        for folder in args.folders:
            load(cluster, INDEX, folder, replace=True)
            fields, queries = read_fields(cluster, INDEX), generated(folder)
            for (text, grades), vector in zip(queries.items(), embedder.embed(list(queries)), strict=True):
                body = {"query": fields.match(text), "knn": fields.knn(vector, 10) | {"num_candidates": 100}}
                for profile, factor in ((profile, factor) for profile in PROFILES for factor in FACTORS):
                    hits = cluster.search(INDEX, body | {"fusion": {"profile": profile, "weights": [factor, 1]}})
                    gain = ndcg([hit["_id"] for hit in hits["hits"]["hits"]], grades, 10)
                    scores.setdefault((classify(text, CLASSES), profile), {}).setdefault(factor, []).append(gain)
    rows = []
    for key, by_factor in sorted(scores.items()):
        gains = [difference(by_factor[1], by_factor[factor]) for factor in FACTORS[1:]]
        rows.append([*key, len(by_factor[1]), *(f"{each.mean:+.3f}, p = {each.p:.3f}" for each in gains)])
    print_table(["Class", "Profile", "Queries", *(f"Lexical times {factor}" for factor in FACTORS[1:])], rows)


if __name__ == "__main__":
    main()
