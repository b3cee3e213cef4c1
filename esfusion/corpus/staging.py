"""Builds an index under another name, so that its real name never holds half of one.

The engines cannot rename an index. A new one is cloned to its name. An index that is in use is swapped for an
alias of its replacement, since that is the only way to do it in one step, which a crash or a writer cannot split.
"""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.definition import REPLICAS, WRITE_BLOCK, chosen_settings
from esfusion.errors import EsfusionError
from esfusion.wire import Json

_REPLACEMENT = r"-\d{8}-\d{6}-[0-9a-f]{4}"  # what follows the name in an index that replaced another
_BLOCKED_BY_LOAD = "blocks_writes_of"  # a key of `_meta.esfusion`, with the old index's uuid


def describe(cluster: Cluster, index: str) -> Json | None:
    """Returns the `name`, `aliases`, `mappings` and flat `settings` of an index, or None if its name is free.

    An alias is refused, unless it is one that an earlier replacement left.
    """
    if not index or index != index.lower() or index[0] in "_-+" or set(index) & set('\\/*?"<>|,#: '):
        fix = "Use lower-case letters, digits, - and _, starting with a letter"
        raise EsfusionError(f"{index!r} is not an index name. {fix}")
    try:
        found: dict[str, Json] = cluster.call("GET", index_path(index), params={"flat_settings": "true"})
    except EsfusionError as error:
        if error.kind == "index_not_found_exception":
            return None
        raise
    if not re.fullmatch(f"{re.escape(index)}({_REPLACEMENT})?", ",".join(found)):
        raise EsfusionError(f"{index} is an alias or data stream of {', '.join(found)}. Choose another name")
    [(name, description)] = found.items()
    return description | {"name": name}


def delete_index(cluster: Cluster, index: str) -> None:
    """Deletes a loaded index if it exists, whether or not it has replaced another."""
    if found := describe(cluster, index):
        cluster.call("DELETE", index_path(found["name"]))


@dataclass(frozen=True)
class OldIndex:
    """An index that is to be replaced, as it was when the load began."""

    description: Json
    last_writes: dict[str, int]  # each shard's highest sequence number

    @property
    def name(self) -> str:
        return str(self.description["name"])

    @property
    def is_blocked(self) -> bool:
        return bool(self.description["settings"].get(WRITE_BLOCK) == "true")

    def require_no_writes(self, cluster: Cluster) -> None:
        if _last_writes(cluster, self.name) != self.last_writes:
            problem = f"{self.name} was written to during the load, and replacing it would lose those writes"
            raise EsfusionError(f"{problem}. Stop its writers and load again", status=409)

    def require_same_definition(self, cluster: Cluster, index: str) -> None:
        now = describe(cluster, index)
        if now is None or _essentials(now) != _essentials(self.description):
            problem = f"the aliases, settings or mappings of {index} changed during the load"
            raise EsfusionError(f"{problem}. Load again", status=409)


def check_free(cluster: Cluster, index: str, *, replace: bool) -> OldIndex | None:
    """Refuses a name that is taken, unless asked to replace its index. Returns that index."""
    existing = describe(cluster, index)
    if existing is None:
        return None
    if not replace:
        problem = f"the index {index} already exists. Choose another name, or pass --replace to replace it"
        raise EsfusionError(problem, kind="resource_already_exists_exception")
    for name, value in existing["settings"].items():
        if name.startswith("index.blocks.") and name != WRITE_BLOCK and value == "true":
            raise EsfusionError(f"{index} is protected by {name}. To replace it, set that to null first", status=409)
    return OldIndex(existing, _last_writes(cluster, existing["name"]))


def _last_writes(cluster: Cluster, name: str) -> dict[str, int]:
    stats = cluster.call("GET", index_path(name, "_stats", "docs"), params={"level": "shards"})
    shards = stats.get("indices", {}).get(name, {}).get("shards", {})
    return {shard: max(each["seq_no"]["max_seq_no"] for each in copies) for shard, copies in shards.items()}


def _essentials(description: Json) -> Json:
    return description | {"settings": chosen_settings(description), "uuid": description["settings"]["index.uuid"]}


@contextmanager
def new_index(cluster: Cluster, index: str, definition: Json) -> Iterator[str]:
    """Yields an index to fill. On success it becomes `index`; on failure it is removed."""
    staging = f"{index}-loading-{secrets.token_hex(4)}"
    try:
        _create(cluster, staging, definition)
        yield staging
        cluster.call("PUT", index_path(staging, "_settings"), {WRITE_BLOCK: True})
        # Asked again, because the name may have been taken during a long load.
        if describe(cluster, index):
            raise EsfusionError(f"the index {index} was made by someone else during the load", status=409)
    except BaseException as error:
        _remove(cluster, staging, error)
        raise

    try:
        clone = {"settings": REPLICAS | {WRITE_BLOCK: None}}
        if not cluster.call("POST", index_path(staging, "_clone", index), clone)["shards_acknowledged"]:
            raise EsfusionError("its shards did not start in time", status=504)
    except BaseException as error:
        # A clone that is under way needs its source.
        error.add_note(f"The documents are loaded and kept in {staging}. Delete that once {index} has them.")
        raise
    try:
        cluster.call("DELETE", index_path(staging))
    except BaseException as error:
        error.add_note(f"{index} is loaded.")
        _remove(cluster, staging, error)
        raise


@contextmanager
def replacement(cluster: Cluster, index: str, definition: Json, old: OldIndex) -> Iterator[str]:
    """Yields an index to fill. On success it takes the name and the aliases of `old`; on failure it is removed."""
    new = f"{index}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"
    uuid = old.description["settings"]["index.uuid"]
    stays_blocked = old.is_blocked and not _blocked_by_a_killed_load(cluster, index, uuid)
    if not old.is_blocked:
        definition["mappings"]["_meta"]["esfusion"][_BLOCKED_BY_LOAD] = uuid
    blocking = swapping = False
    try:
        _create(cluster, new, definition)
        yield new
        if stays_blocked:
            cluster.call("PUT", index_path(new, "_settings"), {WRITE_BLOCK: True})
        if not old.is_blocked:
            # This waits for the writes under way, so none can be accepted between the check and the swap.
            blocking = True
            if not cluster.call("PUT", index_path(old.name, "_block", "write"))["acknowledged"]:
                raise EsfusionError(f"could not pause the writes to {index}", status=504)
        old.require_no_writes(cluster)
        old.require_same_definition(cluster, index)
        swapping = True
        _swap(cluster, index, old, new)
    except BaseException as error:
        refused = isinstance(error, EsfusionError) and error.status < 500
        # Without an answer the swap may have happened, or may yet, so the new index must stay.
        unsure = swapping and not refused
        if unsure and _finish_swap(cluster, index, old, new):
            if isinstance(error, EsfusionError):
                return
            error.add_note(f"{index} was replaced, since the last step had begun.")
            raise
        if blocking:
            _unblock(cluster, old.name, error)
        if unsure:
            error.add_note(f"{index} holds either all the old documents or all the new ones, which are in {new}.")
            error.add_note(f"GET /{index}/_alias tells which. If it does not name {new}, delete that and load again.")
        else:
            error.add_note(f"{index} was not replaced.")
            _remove(cluster, new, error)
        raise


def _create(cluster: Cluster, name: str, definition: Json) -> None:
    cluster.call("PUT", index_path(name), definition)
    # An index template can give it aliases, whose readers would see it fill and whose writers would write to it.
    aliases = cluster.call("GET", index_path(name))[name]["aliases"]
    if aliases:
        cluster.call("POST", "/_aliases", {"actions": [{"remove": {"index": name, "aliases": list(aliases)}}]})


def _swap(cluster: Cluster, index: str, old: OldIndex, new: str) -> None:
    aliases: dict[str, Any] = {index: {}} | old.description["aliases"]
    additions = [{"add": {"index": new, "alias": name, **options}} for name, options in aliases.items()]
    cluster.call("POST", "/_aliases", {"actions": [{"remove_index": {"index": old.name}}, *additions]})


def _finish_swap(cluster: Cluster, index: str, old: OldIndex, new: str) -> bool:
    """Sends the swap again, which fails harmlessly if it has happened, and tells whether it has."""
    with suppress(EsfusionError):
        _swap(cluster, index, old, new)
        return True
    with suppress(EsfusionError):
        return bool((describe(cluster, index) or {}).get("name") == new)
    return False


def _blocked_by_a_killed_load(cluster: Cluster, index: str, uuid: str) -> bool:
    """Tells such a block from the user's own, by the replacement that the load left behind."""
    found = cluster.call("GET", index_path(f"{index}-*", "_mapping"), params={"filter_path": "*.mappings._meta"})
    return any(each["mappings"]["_meta"].get("esfusion", {}).get(_BLOCKED_BY_LOAD) == uuid for each in found.values())


def _unblock(cluster: Cluster, name: str, cause: BaseException) -> None:
    try:
        cluster.call("PUT", index_path(name, "_settings"), {WRITE_BLOCK: None})
    except EsfusionError:
        cause.add_note(f"If {name} refuses writes, set its {WRITE_BLOCK} to null.")


def _remove(cluster: Cluster, name: str, cause: BaseException) -> None:
    try:
        cluster.call("DELETE", index_path(name), params={"ignore_unavailable": "true"})
    except EsfusionError:  # the first failure is the one to report
        cause.add_note(f"Delete the index {name}, which may be left over.")
