"""How well passages find a meeting, and the place in it that answers a question.

The folder holds QMSum's test split in BEIR's layout. Each query names its `meeting`, and the `spans` of characters
that answer it.
"""

import argparse
import json
import statistics
import uuid
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import delete_with_vectors, print_table
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.corpus.load import load
from esfusion.local.engine import ENGINES, run_engine
from esfusion.models.embedder import Embedder
from esfusion.vectors.best_passages import meaning_scores, passages_of, word_scores
from esfusion.vectors.entries import EVERYTHING
from esfusion.vectors.index import entries_search, entry_of
from esfusion.vectors.recipe import vector_index_of

RULE = {"text_fields": ["text"], "vector_field": "embedding", "embedder": "minilm"}
CONFIG = {
    "embedders": {"minilm": {"model": "Xenova/all-MiniLM-L6-v2", "timeout": 60}},
    "rules": [RULE | {"index": "*-passages", "passages": True}, RULE | {"index": "*-whole"}],
}


def _hits_a_span(passages: Iterable[tuple[int, int]], query: dict[str, Any]) -> bool:
    return any(start < last and first < end for start, end in passages for first, last in query["spans"])


def measure(cluster: Cluster, name: str, queries: list[dict[str, Any]]) -> None:
    index, whole = f"{name}-passages", f"{name}-whole"
    rule = cluster.config.text_rule_for(index)
    assert rule
    stored = cluster.search(index, {"size": 100, "_source": ["text"]})["hits"]["hits"]
    search = entries_search({"terms": {"id": [hit["_id"] for hit in stored]}}, 1000, EVERYTHING)
    (entries,) = cluster.run(vector_index_of(rule).entries([search]))
    meetings = {hit["_id"]: passages_of(rule, hit["_source"], entry_of(hit["_source"], entries)) for hit in stored}
    vectors = Embedder(rule.embedder).embed([query["text"] for query in queries]).tolist()
    found, ranks = defaultdict(list), defaultdict(list)
    for query, vector in zip(queries, vectors, strict=True):
        passages, match = meetings[query["meeting"]], {"match": {"text": query["text"]}}
        for way, scores in {
            "Words alone": word_scores(query["text"], [each.text for each in passages]),
            "Vectors alone": meaning_scores(vector, [each.vector for each in passages]),
        }.items():
            best = [passages[place] for place in np.argsort(-scores, kind="stable")[:3]]
            found[way].append(_hits_a_span([(each.start, each.end) for each in best], query))
        within = {"bool": {"must": match, "filter": {"ids": {"values": [query["meeting"]]}}}}
        hits = cluster.search(index, {"query": within, "_source": False})["hits"]["hits"]
        spans = [(each["start"], each["end"]) for hit in hits for each in hit["_passages"]]
        found["`_passages`"].append(_hits_a_span(spans, query))
        ways = {"Words alone": (whole, "native"), "One vector each": (whole, "auto"), "Passages": (index, "auto")}
        for way, (searched, profile) in ways.items():
            # Ids alone, since the passages of ten long hits would take most of the time.
            body = {"query": match, "_source": False, "fusion": profile}
            hits = cluster.call("POST", f"/{searched}/_search", body, {"filter_path": "hits.hits._id"})
            ids = [hit["_id"] for hit in hits.get("hits", {}).get("hits", [])]
            ranks[way].append(ids.index(query["meeting"]) + 1 if query["meeting"] in ids else np.inf)
    print_table(["Best three by", "Hit a span"], [(way, f"{statistics.mean(each):.1%}") for way, each in found.items()])
    rows = [
        (way, f"{np.mean(1 / np.log2(1 + np.array(each))):.3f}", f"{each.count(1) / len(each):.1%}")
        for way, each in ranks.items()
    ]
    print_table(["Meeting found by", "nDCG@10", "First"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--engine", choices=ENGINES, default="opensearch")
    parser.add_argument("--url", help="a running engine, in place of a local one")
    args = parser.parse_args()
    queries = [json.loads(line) for line in (args.folder / "queries.jsonl").read_text().splitlines()]
    with ExitStack() as stack:
        cluster = Cluster(args.url or stack.enter_context(run_engine(args.engine)), read_config(CONFIG))
        name = f"bench-{uuid.uuid4().hex[:8]}"
        for index in (f"{name}-passages", f"{name}-whole"):
            load(cluster, index, args.folder, embedder="minilm")
            stack.callback(delete_with_vectors, cluster, index, "passages-")
        measure(cluster, name, queries)


if __name__ == "__main__":
    main()
