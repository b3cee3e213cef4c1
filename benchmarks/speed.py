"""Times fused searches against the other ways to get them. Contenders are shuffled within one run."""

import argparse
import asyncio
import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, serving
from benchmarks.contenders import IN_TURN, NATIVE, Case, Query, Search, contenders
from benchmarks.corpora import Generated
from benchmarks.proxy import running_proxy
from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load
from esfusion.corpus.staging import delete_index, describe
from esfusion.local.engine import run_engine
from esfusion.relevance.inputs.dataset import beir_queries

SMALL = Generated()
CASES = [
    Case("1 shard", everyone=True),
    Case("3 shards", shards=3),
    Case("Elasticsearch", "elasticsearch"),
    Case("Elasticsearch, 3 shards", "elasticsearch", shards=3),
    Case("OpenSearch 3.5", "opensearch-3"),
    Case("page of 100", size=100),
    Case("depth 1,000", depth=1000),
    Case("hits 91 to 100", body={"from": 90}),
    Case("16 callers", callers=16),
    Case("2 ms of network delay", delay_ms=2),
    Case("highlights", body={"highlight": {"fields": {"text": {}}}}),
    Case("generated, 5,000 documents", corpus=SMALL),
    Case("collapse", corpus=SMALL, body={"collapse": {"field": "product"}}),
    Case("dedup_by", corpus=SMALL, fusion={"dedup_by": "product"}),
    Case("1,024 dimensions", corpus=Generated(dimensions=1024)),
    Case("20 kB sources", corpus=Generated(extra_bytes=20_000)),
]


@dataclass
class Result:
    times: list[float] = field(default_factory=list)
    block_seconds: float = 0.0
    block_searches: int = 0
    cpu_ms: float = 0.0

    def percentile(self, share: float = 50) -> float:
        return float(np.percentile(self.times, share)) * 1000

    @property
    def per_second(self) -> float:
        return self.block_searches / self.block_seconds


def _run_block(
    search: Search, queries: list[Query], callers: int, loop: asyncio.AbstractEventLoop, waits: bool
) -> list[float]:
    """Each search's seconds."""

    def timed(query: Query) -> float:
        started = time.perf_counter()
        search(query)
        return time.perf_counter() - started

    async def caller(share: list[Query]) -> list[float]:
        times = []
        for query in share:
            started = time.perf_counter()
            await search(query)
            times.append(time.perf_counter() - started)
        return times

    async def all_callers() -> list[float]:
        return list(itertools.chain(*await asyncio.gather(*(caller(queries[n::callers]) for n in range(callers)))))

    if waits:
        return loop.run_until_complete(all_callers())
    if callers == 1:
        return list(map(timed, queries))
    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(timed, queries))


def measure(case: Case, cluster: Cluster, index: str, stream: Iterator[Query], rounds: int) -> dict[str, Result]:
    def cpu_ms() -> float:
        """From /proc, since the cluster's own figure is a second old."""
        fields = Path(f"/proc/{node['process']['id']}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) * 1000 / os.sysconf("SC_CLK_TCK")

    (node,) = cluster.call("GET", "/_nodes/process")["nodes"].values()
    rng = random.Random(0)
    with ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner()).get_loop()
        url = (
            stack.enter_context(serving("benchmarks.delay", cluster.url, case.delay_ms))
            if case.delay_ms
            else cluster.url
        )
        proxy = stack.enter_context(running_proxy("--upstream", url)).url
        everyone = contenders(case, index, url, proxy, stack, loop)
        results = {name: Result() for name in everyone}

        def shuffled(times: int, block: int) -> Iterator[tuple[Result, list[float], float]]:
            for name in (name for _ in range(times) for name in rng.sample(list(everyone), len(everyone))):
                queries, started = list(itertools.islice(stream, block)), time.perf_counter()
                seconds = _run_block(everyone[name], queries, case.callers, loop, name.endswith("async"))
                yield results[name], seconds, time.perf_counter() - started

        for _ in shuffled(rounds // 2, 1):  # warms the JVM
            pass
        for result, seconds, _ in shuffled(rounds if case.callers == 1 else 0, 1):
            result.times += seconds
        # Throughput and the cluster's CPU time need a run of searches.
        before = cpu_ms()
        if case.everyone or case.callers > 1:
            for result, seconds, wall in shuffled(4, 40 if case.callers == 1 else 4 * case.callers):
                result.times += seconds if case.callers > 1 else []
                result.block_seconds, result.block_searches = (
                    result.block_seconds + wall,
                    result.block_searches + len(seconds),
                )
                result.cpu_ms, before = result.cpu_ms + (now := cpu_ms()) - before, now
    return results


def limit(results: dict[str, Result]) -> Result:
    return max(results["lexical leg alone"], results["kNN leg alone"], key=Result.percentile)


def print_in_full(case: Case, results: dict[str, Result]) -> None:
    leg, native = limit(results), results.get(NATIVE, results[IN_TURN])
    print(f"{case.name}. Ratios are to the slower leg alone, and how many times faster than native hybrid.\n")
    print_table(
        ["Contender", "p50 ms", "p50 ratio", "p95 ratio", "Throughput ratio", "Cluster CPU ms", "Faster than native"],
        [
            [
                *(name, f"{each.percentile():.1f}", f"{each.percentile() / leg.percentile():.2f}"),
                *(f"{each.percentile(95) / leg.percentile(95):.2f}", f"{each.per_second / leg.per_second:.2f}"),
                *(f"{each.cpu_ms / each.block_searches:.1f}", f"{native.percentile() / each.percentile():.2f}"),
            ]
            for name, each in results.items()
        ],
    )


def summary(case: Case, results: dict[str, Result]) -> list[str]:
    def ratio(slow: Result | None, fast: Result) -> str:
        return f"{slow.percentile() / fast.percentile():.2f}" if slow else ""

    auto, native, in_turn = results["auto, sync"], results.get(NATIVE), results[IN_TURN]
    against_auto = [
        ratio(auto, limit(results)),
        ratio(native, auto),
        ratio(native, results["auto, proxy"]),
        ratio(in_turn, auto),
    ]
    others = [ratio(in_turn, results["rrf, sync"]), ratio(results[f"{IN_TURN}, shallow"], results["compat, sync"])]
    return [case.name, f"{auto.percentile():.1f}", *against_auto, *others]


def chart(results: dict[str, Result]) -> str:
    """Bars of the median time, as SVG."""
    rows = sorted((each.percentile(), name) for name, each in results.items())
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{44 + 22 * len(rows)}" '
        'font-family="sans-serif" font-size="13">'
    ]
    parts += [
        '<rect width="100%" height="100%" fill="white"/>'
        '<text x="10" y="20" font-weight="bold">Median milliseconds for a page of 10</text>'
    ]
    for place, (ms, name) in enumerate(rows):
        y, width, ours = 34 + 22 * place, 420 * ms / rows[-1][0], name.endswith(("sync", "proxy"))
        parts += [
            f'<text x="230" y="{y + 13}" text-anchor="end">{escape("esfusion " * ours + name)}</text>'
            f'<rect x="238" y="{y}" width="{width:.0f}" height="17" fill="{"#1f6feb" if ours else "#9aa4af"}"/>'
            f'<text x="{244 + width:.0f}" y="{y + 13}">{ms:.1f}</text>'
        ]
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a BEIR folder with vectors, such as SciFact")
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="default: all")
    parser.add_argument(
        "--url", action="append", default=[], metavar="ENGINE=URL", help="an engine that runs on this machine"
    )
    parser.add_argument("--rounds", type=int, default=150, help="timed searches for each contender")
    parser.add_argument("--chart", type=Path, help="write an SVG of the first case here")
    parser.add_argument("--keep", action="store_true", help="keep the indices, and use those that are there")
    args = parser.parse_args()
    urls, rows = dict(each.split("=", 1) for each in args.url), []
    with ExitStack() as stack:
        scratch, made = Path(stack.enter_context(tempfile.TemporaryDirectory())), set()

        def prepared(case: Case) -> tuple[Cluster, str, Iterator[Query]]:
            urls[case.engine] = urls.get(case.engine) or stack.enter_context(run_engine(case.engine))
            cluster, folder = Cluster(urls[case.engine]), scratch / case.corpus.name if case.corpus else args.data
            if case.corpus and not folder.exists():
                case.corpus.write(scratch)
            index = f"benchmark-{folder.name.lower()}-{case.shards}"
            if (case.engine, index) not in made and not (args.keep and describe(cluster, index)):
                started = time.perf_counter()
                count = load(cluster, index, folder, shards=case.shards, replace=True).documents
                print(f"load: {count / (time.perf_counter() - started):,.0f} documents a second into {index}\n")
                made.add((case.engine, index))
                if not args.keep:
                    stack.callback(delete_index, cluster, index)
                while cluster.call("GET", f"/{index}/_stats/merge")["_all"]["total"]["merges"]["current"]:
                    time.sleep(1)
            # Each search takes the next query, so none comes again until a thousand others have.
            queries = [(each.text, np.asarray(each.vector, float).round(6).tolist()) for each in beir_queries(folder)]
            return cluster, index, itertools.cycle(queries)

        for case in (case for case in CASES if not args.case or case.name in args.case):
            results = measure(
                case, *prepared(case), args.rounds * (2 if case.everyone else 1) * 100 // max(100, case.depth // 3)
            )
            rows.append(summary(case, results))
            if case.everyone or case.callers > 1:
                print_in_full(case, results)
            if case.everyone and args.chart:
                args.chart.write_text(chart(results))
        heading = [
            "Case",
            "`auto` ms",
            "`auto` / slower leg",
            "Native / `auto`",
            "Native / `auto` by proxy",
            "In turn / `auto`",
        ]
        print_table([*heading, "In turn / `rrf`", "In turn, shallow / `compat`"], rows)


if __name__ == "__main__":
    main()
