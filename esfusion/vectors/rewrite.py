"""Gives stored documents their vectors, without overwriting or undoing anybody's write.

An update would raise a document's version, and the application's next external version would then be refused. So the
document is written back whole under the version that it has, with `external_gte`. Any write or delete since it was read
has raised the version, and the cluster refuses ours. The index remembers a delete only for a minute, and a model may
take longer, so each document is looked up once more just before it is written.
"""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec import Raw

from esfusion.responses import members
from esfusion.vectors import paths
from esfusion.vectors.layout import Layout, path_in
from esfusion.vectors.making import Maker, Wanted
from esfusion.wire import Json, Plan, Refused, Reply, Request, ask, dump_lines, dumps

_TRIES = 3  # for a document that changes each time
_BULK_BYTES = 8 * 2**20


class Address(NamedTuple):
    id: str
    routing: str | None = None

    def as_metadata(self) -> Json:
        return {"_id": self.id} if self.routing is None else {"_id": self.id, "routing": self.routing}


@dataclass(frozen=True)
class Stored:
    """A document as it was read."""

    address: Address
    version: int
    position: tuple[int, int]  # its sequence number and primary term
    source: Json  # with its values unparsed
    earlier: Sequence[Json] = ()  # these two are as in `Wanted`
    trusts_vector: bool = False

    @classmethod
    def of(cls, hit: Json) -> "Stored":
        source = hit.get("_source")
        address, position = Address(hit["_id"], hit.get("_routing")), (hit["_seq_no"], hit["_primary_term"])
        return cls(address, hit["_version"], position, members(source) if isinstance(source, Raw) else {})


@dataclass
class Outcome:
    """What became of the documents that were not fresh."""

    embedded: int = 0
    written: list[tuple[Stored, Json]] = field(default_factory=list)  # each with the cluster's answer
    problems: dict[Address, str] = field(default_factory=dict)  # of those that are left without a vector
    unsettled: int = 0  # they changed at each try


def needs_work(layout: Layout, source: Json) -> bool:
    texts = layout.recipes[0].texts(source)
    return not all(recipe.is_fresh(source, texts) for recipe in layout.recipes)


def check_rights(layout: Layout) -> Plan[None]:
    """Raises `Refused` unless the caller may write, and sees documents whole.

    Under field-level security, a rewrite would wipe the hidden fields. The engines refuse such a caller any update, so
    this asks for one of a document that does not exist.
    """
    body = dump_lines([{"update": {"_id": f"esfusion-{secrets.token_hex(16)}", "routing": "0"}}, {"doc": {}}])
    (item,) = (yield from ask(Request("POST", path_in(layout.index, "_bulk"), body=body))).body["items"]
    if item["update"]["status"] != 404:
        raise Refused(Reply(item["update"]["status"], item["update"]))


def read(layout: Layout, addresses: Sequence[Address], source: Any) -> Plan[list[Stored | None]]:
    """Returns documents as they are now, refreshed or not, and None for each that does not exist."""
    if not addresses:
        return []
    body = dumps({"docs": [address.as_metadata() | {"_source": source} for address in addresses]})
    reply = yield from ask(Request("POST", path_in(layout.index, "_mget"), body=body, sources="exact"))
    if failed := next((each for each in reply.body["docs"] if "error" in each), None):
        raise Refused(Reply(503, failed))
    return [Stored.of(each) if each["found"] else None for each in reply.body["docs"]]


def bring_up_to_date(
    layout: Layout, maker: Maker, documents: Sequence[Stored], refresh: str | None = None
) -> Plan[Outcome]:
    """Embeds and rewrites those of the documents that need it. `refresh` is the bulk request's parameter."""
    outcome = Outcome()
    for _ in range(_TRIES):
        documents = [each for each in documents if needs_work(layout, each.source)]
        if not documents:
            return outcome
        changed = yield from _try_once(layout, maker, documents, refresh, outcome)
        again = yield from read(layout, [each.address for each in changed], layout.whole_source)
        documents = [replace(new, earlier=old.earlier) for old, new in zip(changed, again, strict=True) if new]
    outcome.unsettled = sum(1 for each in documents if needs_work(layout, each.source))
    return outcome


def _try_once(
    layout: Layout, maker: Maker, documents: Sequence[Stored], refresh: str | None, outcome: Outcome
) -> Plan[list[Stored]]:
    """Adds to the outcome. Returns the documents that have changed meanwhile, each with the vectors that were made."""
    made = yield from maker.make(layout.recipes, [Wanted(d.source, d.earlier, d.trusts_vector) for d in documents])
    due = []
    for document, (values, problem) in zip(documents, made, strict=True):
        outcome.problems.pop(document.address, None)
        if problem:
            outcome.problems[document.address] = problem
        if not problem or _changes_a_fingerprint(layout, document.source, values):
            due.append((document, paths.with_values(document.source, values)))
    changed = []
    for batch in _batches(due):
        answers = yield from _write(layout, batch, refresh)
        for (document, source, _), answer in zip(batch, answers, strict=True):
            if answer["status"] == 409:
                outcome.problems.pop(document.address, None)
                changed.append(replace(document, earlier=[*document.earlier, source]))
            elif "error" in answer:
                outcome.problems[document.address] = f"the cluster refused it: {Reply(400, answer).cause['reason']}"
                yield from _remove_stale(layout, document, refresh)
            else:
                outcome.written.append((document, answer))
                if document.address not in outcome.problems:
                    outcome.embedded += 1
    return changed


def _changes_a_fingerprint(layout: Layout, source: Json, values: Json) -> bool:
    recipes = [recipe for recipe in layout.recipes if recipe.fingerprint_field in values]
    return any(values[recipe.fingerprint_field] != recipe.stored(source)[1] for recipe in recipes)


def _remove_stale(layout: Layout, document: Stored, refresh: str | None) -> Plan[None]:
    """Takes the old vectors from a document whose new ones the cluster does not accept."""
    source, texts = document.source, layout.recipes[0].texts(document.source)
    for recipe in layout.recipes:
        if recipe.stored(source)[1] not in (None, recipe.fingerprint(texts)):
            source = paths.with_values(source, recipe.values(None, None))
    if source is not document.source:
        yield from _write(layout, [(document, source, paths.as_line(source))], refresh)


def _batches(due: list[tuple[Stored, Json]]) -> list[list[tuple[Stored, Json, bytes]]]:
    batches: list[list[tuple[Stored, Json, bytes]]] = []
    size = _BULK_BYTES
    for document, source in due:
        line = paths.as_line(source)
        if size + len(line) > _BULK_BYTES:
            batches.append([])
            size = 0
        batches[-1].append((document, source, line))
        size += len(line)
    return batches


def _write(layout: Layout, batch: list[tuple[Stored, Json, bytes]], refresh: str | None) -> Plan[list[Json]]:
    """Writes each document's line unless it has changed. Returns the answers, with status 409 for one that has."""
    now = yield from read(layout, [document.address for document, _, _ in batch], False)
    answers: list[Json] = [{"status": 409}] * len(batch)
    places = [place for place, found in enumerate(now) if found and found.position == batch[place][0].position]
    if not places:
        return answers
    body = b"".join(dump_lines([{"index": _condition(layout, batch[place][0])}]) + batch[place][2] for place in places)
    params = {"pipeline": "_none"} | ({} if refresh is None else {"refresh": refresh})
    (reply,) = yield [Request("POST", path_in(layout.index, "_bulk"), params, body)]
    if reply.status == 413 and len(places) == 1:
        answers[places[0]] = {"status": 413, "error": "with its vectors, it is larger than a request may be"}
        return answers
    if not reply.ok:
        raise Refused(reply)
    for place, item in zip(places, reply.body["items"], strict=True):
        answers[place] = item["index"]
        if item["index"].get("result") == "created":
            yield from _delete_again(layout, batch[place][0].address, item["index"])
            answers[place] = {"status": 409}
    # These are about the cluster and not about the document, so they are worth another try.
    if failed := next((each for each in answers if each["status"] in (403, 404, 429) or each["status"] >= 500), None):
        raise Refused(Reply(failed["status"], failed))
    return answers


def _condition(layout: Layout, document: Stored) -> Json:
    if layout.keeps_versions:
        return document.address.as_metadata() | {"version": document.version, "version_type": "external_gte"}
    return document.address.as_metadata() | {"if_seq_no": document.position[0], "if_primary_term": document.position[1]}


def _delete_again(layout: Layout, address: Address, written: Json) -> Plan[None]:
    """Undoes a write that came after a delete all the same, as it can if this process was suspended."""
    action = address.as_metadata() | {"if_seq_no": written["_seq_no"], "if_primary_term": written["_primary_term"]}
    yield from ask(Request("POST", path_in(layout.index, "_bulk"), body=dump_lines([{"delete": action}])))
