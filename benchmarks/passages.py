"""How often the best three passages of all meetings hold the answer, what a reranker keeps out, and what length costs.

The folder holds QMSum's test split in BEIR's layout. Each query names its `meeting`, and the `spans` of characters
that answer it.
"""

import argparse
import json
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.common import delete_with_vectors, print_table
from esfusion.clients.cluster import Cluster
from esfusion.config.settings import read_config
from esfusion.corpus.backfill import Backfill, Options
from esfusion.corpus.records import read_records
from esfusion.local.engine import ENGINES, run_engine
from esfusion.vectors.index import entries_search
from esfusion.vectors.recipe import vector_index_of

Json = dict[str, Any]
RULE = {"text_fields": ["text"], "embedder": "minilm"}
RERANKED, THRESHOLDS, UNRELATED_OF_A_FOLDER = (
    {"passages": 3, "rerank": {"with": "marco", "top": 5}},
    (0.001, 0.003, 0.01),
    40,
)


def config_for(name: str) -> Any:
    rules = [RULE | {"index": f"{name}-chunks"}, RULE | {"index": f"{name}-*", "passages": True}]
    models = {"embedders": {"minilm": {"model": "Xenova/all-MiniLM-L6-v2", "timeout": 60}}}
    rerankers = {"marco": {"model": "cross-encoder/ms-marco-MiniLM-L6-v2", "timeout": 60}}
    return read_config(models | {"rerankers": rerankers, "rules": rules})


def fill(cluster: Cluster, index: str, documents: dict[str, Json]) -> None:
    cluster.call("PUT", f"/{index}", {"mappings": {"properties": {"text": {"type": "text", "analyzer": "english"}}}})
    lines = [line for id_, source in documents.items() for line in ({"index": {"_id": id_}}, source)]
    assert not cluster.call("POST", f"/{index}/_bulk", lines, {"refresh": "true"})["errors"]
    Backfill(cluster, Options(index), print, lambda *_: None).run()


def search(cluster: Cluster, index: str, text: str, fusion: Any, **more: Any) -> Json:
    return cluster.search(index, {"query": {"match": {"text": text}}, "_source": False, "fusion": fusion} | more)


def hits_a_span(passages: Sequence[Json], query: Json) -> bool:
    own = [each for each in passages if each["_id"] == query["meeting"]]
    return any(each["start"] < end and start < each["end"] for each in own for start, end in query["spans"])


def against_chunks(cluster: Cluster, name: str, texts: dict[str, str], queries: list[Json]) -> None:
    """The other index has each of the same passages as a document."""
    rule = cluster.config.text_rule_for(f"{name}-meetings")
    (entries,) = cluster.run(
        vector_index_of(rule).entries([entries_search({"exists": {"field": "id"}}, 99, ["details"])])
    )
    spans = [{"_id": each.id, "start": a, "end": z} for each in entries for _, a, z, _ in each.details["parts"]]
    chunks = {str(at): {"text": texts[each["_id"]][each["start"] : each["end"]]} for at, each in enumerate(spans)}
    fill(cluster, f"{name}-chunks", chunks)

    def best_chunks(text: str) -> list[Json]:
        return [
            spans[int(hit["_id"])] for hit in search(cluster, f"{name}-chunks", text, "auto", size=3)["hits"]["hits"]
        ]

    def best_passages(text: str) -> list[Json]:
        return search(cluster, f"{name}-meetings", text, {"passages": 3})["passages"]

    rows = []
    for way, best in {"`auto` on chunks": best_chunks, "`passages: 3`": best_passages}.items():
        found = [best(query["text"]) for query in queries]
        length = fmean(sum(each["end"] - each["start"] for each in own) for own in found)
        rows.append([way, f"{fmean(map(hits_a_span, found, queries)):.1%}", f"{length:,.0f}"])
    print_table(["The best three by", "Hit a span", "Characters"], rows)


def with_reranker(cluster: Cluster, name: str, queries: list[Json], unrelated: list[str]) -> None:
    def passages(text: str) -> list[Json]:
        return search(cluster, f"{name}-meetings", text, RERANKED, min_score=THRESHOLDS[0])["passages"]

    own, others, rows = [passages(query["text"]) for query in queries], list(map(passages, unrelated)), []
    for least in THRESHOLDS:
        kept, stray = ([[each for each in found if each["score"] >= least] for found in side] for side in (own, others))
        shares = fmean(map(bool, kept)), fmean(map(hits_a_span, kept, queries)), 1 - fmean(map(bool, stray))
        rows.append([least, *(f"{share:.1%}" for share in shares)])
    print_table(["`min_score`", "Answerable: get a passage", "Hit a span", "Unrelated: get nothing"], rows)


def by_length(cluster: Cluster, name: str, texts: dict[str, str], queries: list[Json]) -> None:
    """Times searches of each meeting's first tenth, and of that repeated ten times, which has the same matches."""
    lengths, plain = (1, 10), Cluster(cluster.url)
    for times in lengths:
        fill(
            cluster, f"{name}-{times}", {id_: {"text": text[: len(text) // 10] * times} for id_, text in texts.items()}
        )
    ways = {
        "`passages: 3`": lambda index, text: search(cluster, index, text, {"passages": 3}),
        "The engine alone, with ten hits' text": lambda index, text: search(
            plain, index, text, "lexical", _source=True
        ),
    }
    taken = {(way, times): list[float]() for way in ways for times in lengths}
    for query in queries:
        for (way, times), own in taken.items():
            started = time.perf_counter()
            ways[way](f"{name}-{times}", query["text"] + " " * times)  # which no cache has
            own.append(1000 * (time.perf_counter() - started))
    rows = [[way, *(f"{median(taken[way, times]):.1f}" for times in lengths)] for way in ways]
    print_table(["Median ms", "Short documents", "Ten times as long"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "unrelated", type=Path, nargs="*", help="BEIR folders, whose queries the meetings do not answer"
    )
    parser.add_argument("--engine", choices=ENGINES, default="opensearch")
    parser.add_argument("--url", help="a running engine, in place of a local one")
    args = parser.parse_args()

    def queries_in(folder: Path) -> list[Json]:
        return [json.loads(line) for line in (folder / "queries.jsonl").read_text().splitlines()]

    records = read_records(next(args.folder.glob("corpus.jsonl*")), ("title", "text"))
    texts, queries = {each.values["_id"]: each.values["text"] for each in records}, queries_in(args.folder)
    with ExitStack() as stack:
        name = f"bench-{uuid.uuid4().hex[:8]}"
        cluster = Cluster(args.url or stack.enter_context(run_engine(args.engine)), config_for(name))
        stack.callback(delete_with_vectors, cluster, f"{name}-*", name)
        fill(cluster, f"{name}-meetings", {id_: {"text": text} for id_, text in texts.items()})
        against_chunks(cluster, name, texts, queries)
        by_length(cluster, name, texts, queries)
        unrelated = [query["text"] for each in args.unrelated for query in queries_in(each)[:UNRELATED_OF_A_FOLDER]]
        if unrelated:
            with_reranker(cluster, name, queries, unrelated)


if __name__ == "__main__":
    main()
