"""Puts a copy with `index.knn` in the place of an OpenSearch index that was made without it.

The copy is a clone, which the cluster makes by linking the index's files. It has every document, with its version
and routing. Writes are refused meanwhile, so none that was acknowledged can be left behind.
"""

from contextlib import suppress

from esfusion.clients.cluster import Cluster, index_path
from esfusion.corpus.definition import WRITE_BLOCK
from esfusion.errors import EsfusionError
from esfusion.vectors.layout import Layout
from esfusion.wire import Json

_NOT_CLONED = ("index.number_of_replicas", "index.auto_expand_replicas")


def swap_in_copy(cluster: Cluster, layout: Layout, *, is_named_itself: bool) -> tuple[str, str]:
    """Returns the names of the copy, and of the index that keeps the old documents and refuses writes.

    An index that its rule names itself must make way for an alias of that name, so a second clone keeps it.
    """
    old, definition = layout.index, layout.definition
    if layout.is_in_data_stream:
        raise EsfusionError(f"{old} belongs to a data stream. Set `index.knn` in its template, and roll it over")
    new, kept = f"{old}-knn", f"{old}-before-knn" if is_named_itself else old
    clones: dict[str, Json] = {new: {"index.knn": True, WRITE_BLOCK: None}} | ({kept: {}} if is_named_itself else {})
    for name in clones:
        if cluster.answer("GET", index_path(name)).ok:
            reason = f"{name} exists already. If an unfinished copy left it, delete it"
            raise EsfusionError(f"{reason}, and set {WRITE_BLOCK} of {old} to null")
    if definition["settings"].get(WRITE_BLOCK) == "true":
        raise EsfusionError(f"{old} refuses writes. To give it vectors, first set its {WRITE_BLOCK} to null")

    cluster.call("POST", index_path(old, "_flush"))  # which keeps the pause short
    is_swapping = False
    try:
        if not cluster.call("PUT", index_path(old, "_block", "write"))["acknowledged"]:  # it waits for writes under way
            raise EsfusionError(f"could not pause the writes to {old}", status=504)
        cluster.call("POST", index_path(old, "_refresh"))  # so that a search of the kept index shows all that it has
        for name, settings in clones.items():
            _clone(cluster, layout, name, settings)
        aliases: Json = cluster.call("GET", index_path(old))[old]["aliases"]
        if is_named_itself:
            aliases, removals = {old: {}} | aliases, [{"remove_index": {"index": old}}]
        else:
            removals = [{"remove": {"index": old, "alias": name}} for name in aliases]
        additions = [{"add": {"index": new, "alias": name, **options}} for name, options in aliases.items()]
        is_swapping = True
        cluster.call("POST", "/_aliases", {"actions": [*removals, *additions]})
    except BaseException as error:
        if is_swapping and not (isinstance(error, EsfusionError) and error.status < 500):
            error.add_note(f"If GET /{new}/_alias lists any alias, the copy is in place. Run the command again.")
        else:
            _undo(cluster, old, list(clones), error)
        raise
    return new, kept


def _clone(cluster: Cluster, layout: Layout, name: str, settings: Json) -> None:
    stated = layout.definition["settings"]
    body = {"settings": {key: stated[key] for key in _NOT_CLONED if key in stated} | settings}
    params = {"wait_for_active_shards": "1", "timeout": "240s"}
    if not cluster.call("POST", index_path(layout.index, "_clone", name), body, params)["shards_acknowledged"]:
        raise EsfusionError(f"the shards of {name} did not start in time", status=504)


def _undo(cluster: Cluster, old: str, clones: list[str], cause: BaseException) -> None:
    with suppress(EsfusionError):
        cluster.call("PUT", index_path(old, "_settings"), {WRITE_BLOCK: None})
        cluster.call("DELETE", index_path(",".join(clones)), params={"ignore_unavailable": "true"})
        return cause.add_note(f"{old} is as it was.")
    return cause.add_note(f"Set {WRITE_BLOCK} of {old} to null, and delete {' and '.join(clones)}.")
