"""Two real nodes of one cluster, either of which can be killed and started again."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from esfusion.local.engine import ENGINES, start_engine


class Node:
    def __init__(self, engine: str, name: str, data: Path, ports: tuple[int, int], master_port: int) -> None:
        self.name, self.url = name, f"http://127.0.0.1:{ports[0]}"
        is_opensearch = ENGINES[engine].is_opensearch
        master = "cluster_manager" if is_opensearch else "master"
        settings = {
            "node.name": name,
            # Of two nodes only one can have a vote.
            "node.roles": f"{master},data" if ports[1] == master_port else "data",
            "discovery.type": "zen" if is_opensearch else "multi-node",
            "discovery.seed_hosts": f"127.0.0.1:{master_port}",
            f"cluster.initial_{master}_nodes": "master",
            "transport.port": ports[1],
            # A search that the dead node had begun would keep a shard on the other from recovering for five minutes.
            "search.default_keep_alive": "30s",
            "search.keep_alive_interval": "5s",
        }
        self._start = lambda: start_engine(engine, ports[0], data / name, settings)
        self.running = ExitStack()

    def start(self) -> None:
        self._engine = self.running.enter_context(self._start())

    def kill(self) -> None:
        for process in psutil.Process(self._engine.process.pid).children(recursive=True)[::-1]:
            process.kill()
        self.running.close()


def _free_ports(count: int) -> list[int]:
    """From below the range that outgoing connections draw on, so that a node's ports are still free when it returns."""
    ports = []
    for port in range(19_200, 19_900):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) and len(ports) < count:
                ports.append(port)
    return ports


@contextmanager
def two_nodes(engine: str, data: Path) -> Iterator[tuple[Node, Node]]:
    """The master, which also holds data, and the other."""
    a, b, c, d = _free_ports(4)
    nodes = Node(engine, "master", data, (a, b), b), Node(engine, "data", data, (c, d), b)
    with nodes[0].running, nodes[1].running:
        with ThreadPoolExecutor() as pool:
            list(pool.map(Node.start, nodes))
        yield nodes
