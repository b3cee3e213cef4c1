"""Builds an index under a temporary name, so that its real name never holds half of one."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.errors import EsfusionError

# One replica where there is a node for it, so a single node stays green.
REPLICAS = {"index.auto_expand_replicas": "0-1"}


def describe(cluster: Cluster, index: str) -> dict[str, Any] | None:
    """The aliases, mappings and settings of the index of exactly this name, or None if the name is free."""
    if not index or index != index.lower() or index[0] in "_-+" or set(index) & set('\\/*?"<>|,#: '):
        raise EsfusionError(
            f"{index!r} is not an index name. Use lower-case letters, digits, - and _, starting with a letter"
        )
    try:
        found: dict[str, dict[str, Any]] = cluster.call("GET", index_path(index))
    except EsfusionError as error:
        if error.kind == "index_not_found_exception":
            return None
        raise
    if list(found) != [index]:
        raise EsfusionError(f"{index} is an alias or data stream of {', '.join(found)}. Choose another name")
    return found[index]


def check_free(cluster: Cluster, index: str, *, replace: bool) -> dict[str, Any] | None:
    """Refuses a name that is taken, unless asked to replace its index. Returns that index's description."""
    existing = describe(cluster, index)
    if existing is not None and not replace:
        raise EsfusionError(
            f"the index {index} already exists. Choose another name, or pass --replace to replace it",
            kind="resource_already_exists_exception",
        )
    return existing


@contextmanager
def staged_index(cluster: Cluster, index: str, definition: dict[str, Any], *, replace: bool) -> Iterator[str]:
    """Yields a new index to fill. On success it becomes `index`; on failure it is removed."""
    staging = f"{index}-loading-{secrets.token_hex(4)}"
    try:
        settings = definition["settings"] | REPLICAS
        cluster.call("PUT", index_path(staging), definition | {"settings": settings})
        yield staging
        cluster.call("PUT", index_path(staging, "_settings"), {"index.blocks.write": True})
        # Asked again, because the name may have been taken during a long load.
        existing = check_free(cluster, index, replace=replace)
    except BaseException:
        with suppress(EsfusionError):  # the first failure is the one to report
            cluster.call("DELETE", index_path(staging))
        raise

    # The engines cannot rename an index. A clone links its files, which is as quick.
    clone = {"settings": REPLICAS | {"index.blocks.write": None}, "aliases": existing["aliases"] if existing else {}}
    try:
        if existing:
            cluster.call("DELETE", index_path(index))
        if not cluster.call("POST", index_path(staging, "_clone", index), clone)["shards_acknowledged"]:
            raise EsfusionError("its shards did not start in time", status=504)
    except EsfusionError as error:
        raise EsfusionError(
            f"the documents are loaded and kept in {staging}, but could not be moved to {index}: {error}",
            status=error.status,
            kind=error.kind,
        ) from error
    cluster.call("DELETE", index_path(staging))
