"""Measures what the cut-off of an added kNN leg keeps out and what it costs, live, on BEIR folders with vectors."""

import argparse
import random
import string
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import judged_queries, print_table
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.corpus.fields import read_fields
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index
from esfusion.local.engine import run_engine
from esfusion.stats.metrics import ndcg

INDEX = "benchmark-cutoff"
NONSENSE_OF_A_KIND, OFF_TOPIC_OF_A_COLLECTION = 100, 40
HEADING = ("Collection", "Nonsense: no hit", "Off-topic: no kNN hit", "Own: no kNN hit", "nDCG@10", "Change")


def nonsense() -> list[str]:
    """Returns random letters, runs along a keyboard's row and made-up words. None of them is a probe."""
    rng = random.Random(0)

    def letters() -> str:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(5, 12)))

    def keys() -> str:
        return "".join(rng.choices(rng.choice(["qwertyuiop", "asdfghjkl", "zxcvbnm"]), k=rng.randint(5, 9)))

    def syllables() -> str:
        return "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(rng.randint(3, 4)))

    kinds = [letters, keys, syllables] * NONSENSE_OF_A_KIND
    return [" ".join(word() for _ in range(rng.randint(1, 3))) for word in kinds]


def share(facts: Iterable[bool]) -> str:
    listed = list(facts)
    return f"{listed.count(True) / len(listed):.1%}" if listed else ""


def measure(cluster: Cluster, folder: Path, off_topic: Sequence[str]) -> list[str]:
    index = f"{INDEX}-{folder.name.lower()}"
    with ExitStack() as stack:
        load(cluster, index, folder, replace=True)
        stack.callback(delete_index, cluster, index)
        fields = read_fields(cluster, index)

        def search(text: str, floor: str = "auto") -> Any:
            body = {"query": fields.match(text), "_source": False, "fusion": {"floor": floor, "explain": True}}
            return cluster.search(index, body)

        def leg(response: Any) -> Any:
            return response["fusion"]["legs"][1]

        judged = judged_queries(folder)
        cut, whole = ([search(query.text, floor) for query, _ in judged] for floor in ("auto", "none"))

        def quality(responses: Sequence[Any]) -> float:
            rankings = ([hit["_id"] for hit in response["hits"]["hits"]] for response in responses)
            return fmean(ndcg(ids, grades, 10) for ids, (_, grades) in zip(rankings, judged, strict=True))

        return [
            folder.name,
            share(not search(text)["hits"]["hits"] for text in nonsense()),
            share(not leg(search(text))["hits"] for text in off_topic),
            share(not leg(response)["hits"] for response in cut),
            f"{quality(cut):.4f}",
            f"{quality(cut) - quality(whole):+.4f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cutoff", description=__doc__)
    parser.add_argument(
        "folders", type=Path, nargs="+", help="BEIR folders; each one's queries are off-topic elsewhere"
    )
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2", help="the one that made their vectors")
    parser.add_argument("--query-prefix", default="")
    parser.add_argument("--url", help="a cluster (default: start a local OpenSearch)")
    args = parser.parse_args()
    embedder = {"model": args.model, "query_prefix": args.query_prefix, "timeout": 60}
    rule = {"index": f"{INDEX}-*", "text_fields": ["text"], "vector_field": "embedding", "embedder": "model"}
    config = read_config({"embedders": {"model": embedder}, "rules": [rule]})
    samples = {
        folder: [query.text for query, _ in random.Random(0).sample(judged_queries(folder), OFF_TOPIC_OF_A_COLLECTION)]
        for folder in args.folders
    }
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine("opensearch")), config)
        rows = []
        for folder in args.folders:
            off_topic = [text for other, texts in samples.items() if other != folder for text in texts]
            rows.append(measure(cluster, folder, off_topic))
    print_table(HEADING, rows)


if __name__ == "__main__":
    main()
