"""Searches that the cluster answers by itself, also when the URL is an esfusion proxy's."""

from collections.abc import Mapping

from esfusion.clients.cluster import Cluster, index_path
from esfusion.errors import EsfusionError
from esfusion.wire import Json, Reply, Request, dumps


class NoNativeFusion(EsfusionError):
    """There is nothing to compare with."""


class NativeSearcher:
    """Sends searches of one index to the cluster as they are."""

    def __init__(self, cluster: Cluster, index: str) -> None:
        self._cluster, self._path = cluster, index_path(index, "_search")
        self._params: Mapping[str, str] = {}
        cluster.call("POST", self._path, {"size": 0})
        # A cluster refuses this parameter. An esfusion proxy takes it, and without it would do the fusing.
        if self.search({"size": 0}, {"fusion": "native"}).ok:
            self._params = {"fusion": "native"}

    def search(self, body: Json, params: Mapping[str, str] | None = None) -> Reply:
        return self._cluster.send(Request("POST", self._path, {**self._params, **(params or {})}, dumps(body)))

    def require_fusion(self) -> None:
        """Raises `NoNativeFusion` if the cluster cannot fuse."""
        fusion = self._cluster.engine.native_fusion
        reply = self.search(fusion.probe)
        reason = "" if reply.ok else reply.cause["reason"]
        if any(words in reason for words in ("unknown query", "unknown retriever", "license", "Unknown key")):
            why = f"{fusion.why_missing} ({reason})"
            raise NoNativeFusion(f"The cluster has no fusion of its own to compare with: {why}")
