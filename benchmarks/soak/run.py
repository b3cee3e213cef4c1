"""One soak: what happens when, what is watched meanwhile, and the verdict."""

import itertools
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event
from typing import NamedTuple

import psutil

from benchmarks.embedding_service import Service, running_service
from benchmarks.proxy import Proxy, running_proxy
from benchmarks.soak.load import RELOADED, Load
from benchmarks.soak.nodes import Node, two_nodes
from benchmarks.soak.twin import APP, TWIN, Application
from benchmarks.soak.vectors import KeptVectors
from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError

WORKERS = 2


class Sample(NamedTuple):
    megabytes: float  # of all the proxy's processes
    sockets: int
    pits: int  # points in time and scrolls that are open in the cluster


@dataclass
class Result:
    seconds: float = 0
    events: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)
    lost: int = 0
    twice: int = 0
    harm: dict[str, int] = field(default_factory=dict)  # to the documents whose vectors esfusion keeps
    samples: list[Sample] = field(default_factory=list)
    log: list[dict[str, object]] = field(default_factory=list)

    def during(self, fifth: int) -> Sample:
        """The medians of one fifth of the run. In the first the proxy warms up."""
        part = self.samples[len(self.samples) * (fifth - 1) // 5 : len(self.samples) * fifth // 5]
        return Sample(*(statistics.median(column) for column in zip(*part, strict=True)))

    @property
    def failures(self) -> list[str]:
        early, late = self.during(2), self.during(5)
        checks = {
            f"{self.lost} acknowledged writes were lost": self.lost,
            f"{self.twice} writes were applied twice": self.twice,
            f"{len(self.wrong)} responses were wrong": self.wrong,
            **{f"{count} {what}": count for what, count in self.harm.items()},
            "memory grew by more than a tenth": late.megabytes > early.megabytes * 1.1,
            # A node's return fills each worker's pool for it again.
            "sockets grew": late.sockets > early.sockets + 10 * WORKERS,
            "a point in time or a scroll was left open": any(sample.pits for sample in self.samples),
            "the proxy met a fault, or lost a worker": any(
                "stack" in each or "replaced" in str(each) for each in self.log
            ),
        }
        return [failure for failure, found in checks.items() if found]


def _sample(proxy: Proxy, nodes: tuple[Node, Node]) -> Sample:
    processes, pits = [parent := psutil.Process(proxy.pid), *parent.children()], 0
    for node in nodes:
        with suppress(EsfusionError):  # it is down
            answer = Cluster(node.url).call("GET", "/_nodes/_local/stats/indices/search", params={"level": "indices"})
            indices = (each.get("indices", {}).get("indices", {}) for each in answer["nodes"].values())
            # A delete by query has a scroll of its own.
            for stats in (
                it["search"] for each in indices for name, it in each.items() if not name.startswith((APP, TWIN))
            ):
                pits += stats.get("scroll_current", 0) + stats.get("point_in_time_current", 0)
    megabytes = sum(each.memory_info().rss for each in processes) / 2**20
    return Sample(megabytes, sum(len(each.net_connections()) for each in processes), pits)


def _configs(nodes: tuple[Node, Node], kept: KeptVectors) -> Iterator[dict[str, object]]:
    """Yields the proxy's first config, and then one for each reload."""
    for profile in itertools.cycle(RELOADED):
        yield {"upstream": [node.url for node in nodes], "profiles": {"reloaded": profile}, **kept.config}


def _wait_for_replicas(cluster: Cluster) -> None:
    wanted = {"wait_for_status": "green", "wait_for_nodes": "2", "timeout": "20s"}
    for _ in range(30):
        if cluster.answer("GET", "/_cluster/health", None, wanted).ok:
            return
        # A node that has lost its master may keep a shard locked for longer than the cluster tries by itself.
        cluster.answer("POST", "/_cluster/reroute", None, {"retry_failed": "true"})
    raise RuntimeError(f"the cluster did not recover: {cluster.answer('GET', '/_cluster/allocation/explain').body}")


def soak(engine: str, seconds: float, victims: list[str], seed: int = 1, pause: float = 0.02) -> Result:
    """Lasts `seconds`, or longer if the nodes named in `victims` need that to die and come back in turn.

    Each of four callers rests for `pause` seconds between its searches.
    """
    result = Result()
    with tempfile.TemporaryDirectory(prefix="esfusion-soak-") as name:
        (folder := Path(name)).chmod(0o755)  # as root, the nodes run as another user
        with two_nodes(engine, folder) as nodes, running_service() as service, ExitStack() as stack:
            cluster = Cluster(nodes[0].url)
            _wait_for_replicas(cluster)
            load = Load(cluster, seed)
            kept = KeptVectors(cluster, [node.url for node in nodes], service, folder, seed)
            stack.callback(kept.stop_follower)
            kept.restart_follower()
            configs = _configs(nodes, kept)
            with (
                running_proxy("--workers", WORKERS, folder=folder, config=next(configs)) as proxy,
                ThreadPoolExecutor(16) as pool,
            ):

                def watch() -> None:
                    while not load.stop.wait(min(2, seconds / 40)):
                        result.samples.append(_sample(proxy, nodes))

                def disturb_embedding() -> None:
                    _disturb_embedding(result, seconds, kept, service, load.stop)

                callers = (*load.callers(proxy.url, pause), *kept.writers(proxy.url, load.stop, 2 * pause))
                running = [pool.submit(each) for each in (*callers, watch, disturb_embedding)]
                application = Application(cluster.url, proxy.url, seed)
                running.append(pool.submit(application.run, load.stop, pause))
                by_name = {node.name: node for node in nodes}
                try:
                    _disturb(result, seconds, proxy, configs, [by_name[name] for name in victims], nodes[0])
                finally:
                    load.stop.set()
                for each in running:
                    each.result()
            audits = [load.audit(node.name) for node in nodes]
            result.harm = kept.audit()
        result.lost, result.twice = map(max, zip(*audits, strict=True))
        result.counts, result.wrong = load.counts + kept.counts + application.counts, load.wrong + application.wrong
        result.log = proxy.log
    return result


def _disturb_embedding(result: Result, seconds: float, kept: KeptVectors, service: Service, stop: Event) -> None:
    started = time.monotonic()
    for event, happen in (
        ("`embed --follow` is killed and started", kept.restart_follower),
        ("the embedder goes down", service.go_down),
        ("the embedder is back", service.reset),
        ("`embed --follow` is killed and started", kept.restart_follower),
    ):
        stop.wait(seconds / 5)
        happen()
        result.events.append(f"{time.monotonic() - started:4.0f} s  {event}")


def _disturb(
    result: Result,
    seconds: float,
    proxy: Proxy,
    configs: Iterator[dict[str, object]],
    victims: list[Node],
    master: Node,
) -> None:
    started, pause = time.monotonic(), seconds / (8 * len(victims) + 2)

    def happens(event: str, after: float = 1) -> None:
        time.sleep(pause * after)
        result.events.append(f"{time.monotonic() - started:4.0f} s  {event}")

    for node in victims:
        happens("the config is reloaded", after=2)
        proxy.reload(next(configs))
        happens(f"the {node.name} node is killed")
        node.kill()
        happens("a config with a mistake is reloaded", after=0.5)
        proxy.reload("profiles: [")
        happens("the node is started, and the config is reloaded", after=0.5)
        proxy.reload(next(configs))
        node.start()
        _wait_for_replicas(Cluster(master.url))
        happens("every shard has its replica again", after=0)
    time.sleep(max(2 * pause, started + seconds - time.monotonic()))
    result.seconds = time.monotonic() - started
