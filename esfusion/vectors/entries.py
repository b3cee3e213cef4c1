"""Writes the vector index: entries for documents, and the record that `embed` has finished. Only this writes there."""

import re
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from esfusion.config.settings import TextRule
from esfusion.engines.dialect import Engine
from esfusion.errors import EsfusionError
from esfusion.request.queries import all_of
from esfusion.vectors.index import GONE, LIVE, Entry, NoVectors, digest, digest_at, entries_search
from esfusion.vectors.layout import Layout
from esfusion.vectors.making import PLAIN_TEXT, DocumentEmbedder, Embedded, embedded_in, is_of_this_model
from esfusion.vectors.recipe import Recipe, Texts, has_text, vector_index_of
from esfusion.wire import Embed, Json, Plan, Refused, Reply, Request, ask, dump_lines, dumps, loads

FORMAT_VERSION = 1
EVERYTHING = ("vector", "passages", "details")
_BULK_BYTES = 8 * 2**20  # the smallest hosted clusters take 10 MiB
_VERSIONS = 3  # of a document, whose passages are used again
_BINARY = {"type": "binary", "doc_values": True}


class DocumentEntry(NamedTuple):
    """The entry that a document should have."""

    entry: Entry
    details: Json
    texts: Texts
    source: Json

    @classmethod
    def of(cls, layout: Layout, recipe: Recipe, hit: Json) -> "DocumentEntry | None":
        """Returns None for a document without text."""
        source = hit.get("_source") or {}
        if not has_text(texts := recipe.texts(source)):
            return None
        filters = {column.name: column.values_in(source) for column in layout.columns.values()}
        details = {"text": recipe.text_key(texts), "filters": filters}
        about = (hit["_id"], digest_at(source, recipe.paths), recipe.paths)
        return cls(Entry(digest(32, dumps([about, details]).decode()), *about), details, texts, source)


@dataclass
class BatchResult:
    embedded: int = 0  # by the model
    copied: int = 0  # from a vector of the same text
    characters: int = 0  # of the embedded
    without_text: int = 0
    problems: dict[str, str] = field(default_factory=dict)  # by the document's id
    outage: Reply | None = None  # of a model


def bring_up_to_date(
    layout: Layout, hits: Sequence[Json], *, refresh: bool = False, dry_run: bool = False
) -> Plan[BatchResult]:
    """Gives each of these documents a live entry in each of its rule's vector indices."""
    outcome = BatchResult(problems={hit["_id"]: hit["_problem"] for hit in hits if "_problem" in hit})
    for recipe in layout.recipes:
        writer = Writer(layout.engine, recipe.rule, {column.name: column.mapping for column in layout.columns.values()})
        documents = [DocumentEntry.of(layout, recipe, hit) for hit in hits if "_problem" not in hit]
        wanted, outcome.without_text = {each.entry.key: each for each in documents if each}, documents.count(None)
        search = entries_search({"ids": {"values": list(wanted)}}, len(wanted))
        found = (yield from writer.read(search)) if wanted else []
        present = {entry.key for entry in found if not entry.gone_at}
        if not (due := [each for key, each in wanted.items() if key not in present]):
            continue
        known, passages = yield from _known_vectors(writer, recipe, due)
        new = {each.details["text"]: each.texts for each in due if each.details["text"] not in known}
        outcome.characters += sum(len(text) for texts in new.values() for text in texts.values())
        if dry_run:
            outcome.embedded, outcome.copied = outcome.embedded + len(new), outcome.copied + len(due) - len(new)
            continue
        embedder = DocumentEmbedder(recipe)
        made = dict(zip(new, (yield from embedder.embed(list(new.values()), passages)), strict=True))
        results = [(each, (known | made)[each.details["text"]]) for each in due]
        outcome.problems |= {each.entry.id: result for each, result in results if isinstance(result, str)}
        ready = [(each.entry, each.details, result) for each, result in results if isinstance(result, Embedded)]
        outcome.problems |= yield from writer.write(ready, refresh=refresh)
        embedded = sum(isinstance(each, Embedded) for each in made.values())
        outcome.embedded, outcome.copied = outcome.embedded + embedded, outcome.copied + len(ready) - embedded
        outcome.outage = outcome.outage or embedder.outage
    return outcome


def _known_vectors(
    writer: "Writer", recipe: Recipe, due: Sequence[DocumentEntry]
) -> Plan[tuple[dict[str, Embedded], dict[str, Any]]]:
    """Returns the vectors that need no model: of whole texts by their keys, and of single passages by theirs."""
    texts = list({each.details["text"] for each in due})
    searches = [entries_search({"terms": {"text": texts}}, len(texts), EVERYTHING) | {"collapse": {"field": "text"}}]
    if recipe.rule.passages:
        ids = [each.entry.id for each in due]
        earlier = entries_search(all_of({"terms": {"id": ids}}), _VERSIONS * len(ids), EVERYTHING)
        searches.append(earlier | {"sort": [{"at": "desc"}]})
    stored = [(entry.details["text"], embedded_of(entry)) for entry in (yield from writer.read(*searches))]
    own = [(each, found) for each in due if (found := embedded_in(recipe, each.source, each.texts))]
    if own and (yield from is_of_this_model(recipe, own[0][0].texts, own[0][1])):
        stored += [(each.details["text"], found) for each, found in own]
    passages = {part[-1]: row for _, each in stored for part, row in zip(each.parts, each.vectors, strict=False)}
    return dict(stored), passages


def embedded_of(entry: Entry) -> Embedded:
    return Embedded(entry.vectors(), entry.details["parts"])


@dataclass(frozen=True)
class Writer:
    """Makes the index, and maps its columns, when a write first needs that."""

    engine: Engine
    rule: TextRule
    columns: Mapping[str, Json] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return vector_index_of(self.rule).name

    def uuid(self) -> Plan[str | None]:
        """Returns None if there is no such index, or none that this user may know of."""
        request = Request("GET", f"/{self.name}/_settings/index.uuid", {"flat_settings": "true"})
        reply = yield from ask(request, 403, 404)
        return str(reply.body[self.name]["settings"]["index.uuid"]) if reply.ok else None

    def check(self) -> Plan[bool]:
        """Tells whether the index exists. Raises if this user or this release cannot write it."""
        try:
            yield from self.send([[{"delete": {"_id": "nothing"}}]])
        except Refused as refusal:
            reason, status = refusal.reply.cause["reason"], refusal.reply.status
            raise EsfusionError(f"cannot write to {self.name}: {reason}", status=status) from None
        reply = yield from ask(Request("GET", f"/{self.name}/_mapping"), 404)
        meta = reply.body[self.name]["mappings"].get("_meta", {}) if reply.ok else {}
        if reply.ok and meta.get("esfusion", {}).get("format") != FORMAT_VERSION:
            problem = f"{self.name} is not a vector index of format {FORMAT_VERSION}"
            raise EsfusionError(f"{problem}. Upgrade esfusion, or delete it")
        return reply.ok

    def refresh(self) -> Plan[None]:
        yield from ask(Request("POST", f"/{self.name}/_refresh"), 404)

    def read(self, *searches: Json) -> Plan[list[Entry]]:
        """Returns the entries that these searches find, which are none while there is no index."""
        try:
            found = yield from vector_index_of(self.rule).entries(searches, self.engine.primary_preference)
        except NoVectors as error:
            if error.status != 404:
                raise
            return []
        return [entry for entries in found for entry in entries]

    def write(self, entries: Sequence[tuple[Entry, Json, Embedded]], refresh: bool = False) -> Plan[dict[str, str]]:
        """Returns why the cluster refused any entry, by its document's id."""
        actions = [[{"index": {"_id": each[0].key}}, self._document(*each)] for each in entries]
        errors = yield from self.send(actions, refresh)
        kinds = {error["type"] for error in errors.values()}
        if kinds & {"index_not_found_exception", "strict_dynamic_mapping_exception"}:
            yield from self.create(entries[0][2].vectors.shape[1])
            errors = yield from self.send(actions, refresh)
        for reason in (each["reason"] for each in errors.values()):
            if re.search("dimension|no such index", reason):
                raise EsfusionError(f"{self.name} does not take the vectors of [{self.rule.embedder.name}]: {reason}")
        return {entry.id: errors[entry.key]["reason"] for entry, _, _ in entries if entry.key in errors}

    def send(self, actions: Sequence[Sequence[Json]], refresh: bool = False) -> Plan[dict[str, Json]]:
        """Sends a bulk, and returns the causes of its errors by key. Raises unless they are about single entries."""
        # Through an alias, which goes with the index, a write cannot make a plain index in its place.
        params, errors = {"require_alias": "true", "refresh": str(refresh).lower()}, {}
        for body in _in_parts(map(dump_lines, actions)):
            reply = yield from ask(Request("POST", f"/{self.name}-writes/_bulk", params, body, is_for_vectors=True))
            for outcome in (each for item in reply.body["items"] for each in item.values() if "error" in each):
                if (failure := Reply(outcome["status"], outcome)).status not in (400, 404, 409):
                    raise Refused(failure)
                errors[outcome["_id"]] = failure.cause
        return errors

    def create(self, dimensions: int) -> Plan[None]:
        rule, vector = self.rule, self.engine.vector_mapping(dimensions)
        vector = {"type": "nested", "properties": {"vector": vector}} if rule.passages else vector
        fields: Json = {name: {"type": "keyword"} for name in ("key", "id", "text", "done")}
        fields["at"] = {"type": "double"}
        fields |= dict.fromkeys(("about", *EVERYTHING), _BINARY) | {LIVE: vector, GONE: vector} | dict(self.columns)
        meta = {"format": FORMAT_VERSION, "model": rule.embedder.model, "dimensions": dimensions}
        replicas = rule.vector_index.replicas
        settings = {
            "index.hidden": True,
            "index.number_of_shards": rule.vector_index.shards,
            "index.refresh_interval": "1s",  # if it is not stated, a search after a quiet time waits for a refresh
            **({"index.auto_expand_replicas": "0-1"} if replicas is None else {"index.number_of_replicas": replicas}),
            **self.engine.vector_settings,
        }
        mappings = {"dynamic": "strict", "_source": {"enabled": False}, "properties": fields}
        mappings["_meta"] = {"esfusion": meta}
        body = {"settings": settings, "mappings": mappings, "aliases": {f"{self.name}-writes": {"is_hidden": True}}}
        (reply,) = yield [Request("PUT", f"/{self.name}", body=dumps(body), is_for_vectors=True)]
        if not reply.ok and reply.cause["type"] != "resource_already_exists_exception":
            raise Refused(reply)
        if not reply.ok and self.columns:
            columns = dumps({"properties": self.columns})
            yield from ask(Request("PUT", f"/{self.name}/_mapping", body=columns, is_for_vectors=True))

    def record_done(self, name: str, slice_: tuple[int, int], layouts: Sequence[Layout]) -> Plan[None]:
        """Records that a slice of the documents behind a name have entries, and which columns all of those have."""
        columns = {(field, column.name) for layout in layouts for field, column in layout.columns.items()}
        fields = [field for field, _ in columns]
        paths = sorted({path for each in layouts for path in each.recipes[0].paths})
        record = {"name": name, "slices": slice_[1], "at": time.time(), "paths": paths}
        record["columns"] = {field: column for field, column in sorted(columns) if fields.count(field) == 1}
        action: list[Json] = [{"index": {"_id": f"done-{digest(32, name, *slice_)}"}}, {"done": dumps(record).decode()}]
        if not (yield from self.uuid()):  # no document has had text
            (vector,) = (yield from ask(Embed(self.rule.embedder, [PLAIN_TEXT], "document"))).body
            yield from self.create(len(loads(vector)))
        if mappings := {column.name: column.mapping for layout in layouts for column in layout.columns.values()}:
            yield from ask(Request("PUT", f"/{self.name}/_mapping", body=dumps({"properties": mappings})))
        for error in (yield from self.send([action], refresh=True)).values():
            raise EsfusionError(f"cannot write to {self.name}: {error['reason']}", status=503)

    def _document(self, entry: Entry, details: Json, embedded: Embedded) -> Json:
        rows = embedded.vectors.astype("<f2")  # the graph gets the same numbers, so that a copy scores as its original
        listed = rows.astype(np.float64).round(6).tolist()
        binary = {"about": dumps(entry[:5]), "details": dumps(details | {"parts": embedded.parts})}
        binary["vector"] = rows.mean(axis=0, dtype=np.float32).astype("<f2").tobytes()
        binary |= {"passages": rows.tobytes()} if self.rule.passages else {}
        searched = [{"vector": row} for row in listed] if self.rule.passages else listed[0]
        named = {"key": entry.key, "id": entry.id, "text": details["text"], "at": time.time(), **details["filters"]}
        encoded = {name: b64encode(data).decode() for name, data in binary.items()}
        return named | encoded | {GONE if entry.gone_at else LIVE: searched}


def _in_parts(actions: Iterator[bytes]) -> Iterator[bytes]:
    part = bytearray()
    for action in actions:
        if part and len(part) + len(action) > _BULK_BYTES:
            yield bytes(part)
            part.clear()
        part += action
    if part:
        yield bytes(part)
