"""The index that holds esfusion's own vectors, and how it is read. docs/internals/vector-index.md has its format.

An entry says that a document with some id once had some text. It never says that such a document exists, or who may
see it. Only the application's index does, so nothing that is read here may reach a caller before it is checked there.
"""

import hashlib
from binascii import a2b_base64
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from esfusion.engines.dialect import Engine
from esfusion.engines.source import text_at
from esfusion.errors import EsfusionError
from esfusion.responses import gap_in
from esfusion.wildcards import covered
from esfusion.wire import Json, Plan, Refused, Request, dump_lines, loads

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The two fields that a kNN search reads. An entry whose document has gone moves to the second, where it takes no
# neighbour's place, but is still found by a point in time or after a rebuild.
LIVE, GONE = "live", "gone"
MOST_HITS = 10_000
BEAM = 100


class NoVectors(EsfusionError):
    """There are no vectors that this caller's search could use."""


def digest(length: int, *parts: object) -> str:
    """Returns up to 32 hexadecimal digits of the SHA-256 of the parts, as text joined by NUL. None is empty."""
    return text_digest(["" if part is None else str(part) for part in parts])[:length]


def text_digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="surrogatepass")).hexdigest()[:32]


def digest_at(source: Json, paths: Sequence[str]) -> str:
    """Returns the digest of a document's text with any markup, which a search has no time to remove."""
    return text_digest([text_at(source, path) for path in paths])


class Entry(NamedTuple):
    key: str  # its `_id`, a hash of all that it stands for
    id: str  # of the document
    digest: str  # of the text at its paths
    paths: Sequence[str]
    gone_at: float | None = None  # in seconds since 1970
    hit: Json = {}  # noqa: RUF012
    score: float = 0.0

    @classmethod
    def all_in(cls, hits: Sequence[Json]) -> list["Entry"]:
        about = loads(b"[%s]" % b",".join([_binary(hit, "about") for hit in hits]))
        return [cls._make((*each, hit, hit["_score"])) for each, hit in zip(about, hits, strict=True)]

    @property
    def details(self) -> Json:
        """Its `text` key, its `filters`, and its `parts`: each passage's path, start, end and key."""
        details: Json = loads(_binary(self.hit, "details"))
        return details

    def has(self, name: str) -> bool:
        return name in self.hit["fields"]

    def vector(self) -> "NDArray[Any]":
        """Returns its vector, or the mean of its passages'."""
        import numpy as np  # which is slow to import

        return np.frombuffer(_binary(self.hit, "vector"), "<f2").astype(np.float32)

    def vectors(self) -> "NDArray[Any]":
        """Returns a row for each passage, or its one vector as a row."""
        import numpy as np

        rows = np.frombuffer(_binary(self.hit, "passages" if self.has("passages") else "vector"), "<f2")
        return rows.astype(np.float32).reshape(-1, len(self.vector()))


def _binary(hit: Json, name: str) -> bytes:
    return a2b_base64(hit["fields"][name][0] + "==")  # OpenSearch leaves the padding out


def entry_of(source: Json, entries: Sequence[Entry]) -> Entry | None:
    """Returns the first of these entries that stands for the text that a document has."""
    paths, found = None, None
    for entry in entries:
        if entry.paths != paths:
            paths, found = entry.paths, digest_at(source, entry.paths)
        if found == entry.digest:
            return entry
    return None


def entries_search(query: Json, size: int, fields: Collection[str] = ()) -> Json:
    """Returns a search for entries, which reads doc values alone."""
    shown = {"stored_fields": "_none_", "docvalue_fields": ["about", *fields], "track_total_hits": False}
    return {"query": query, "size": min(size, MOST_HITS), **shown}


@dataclass(frozen=True, slots=True)
class VectorIndex:
    """A vector index, with what a search of some target may assume of it."""

    name: str
    has_passages: bool
    is_complete: bool = False  # `embed` has been through all of the target
    columns: Mapping[str, str] = field(default_factory=dict)  # where every entry has each of these filter fields
    paths: Collection[str] = ()  # of the embedded text
    alias_filters: Sequence[Json] = ()

    def nearest_searches(
        self, engine: Engine, vector: Any, k: int, filters: Sequence[Json], fields: Collection[str], beam: int = BEAM
    ) -> list[Json]:
        """Returns a search for the nearest live entries, and one for the nearest gone ones."""
        searches = []
        for name in (LIVE, GONE):
            query = engine.knn_query(f"{name}.vector" if self.has_passages else name, vector, max(k, beam))
            query = {"nested": {"path": name, "query": query, "score_mode": "max"}} if self.has_passages else query
            searches.append(entries_search(engine.prefilter(query, filters) if filters else query, k, fields))
        return searches

    def send(self, searches: Sequence[Json], preference: str | None = None) -> Plan[list[Json]]:
        """Runs searches in one trip, and returns the `hits` of each. Raises `NoVectors` if it is out of reach."""
        header = {"preference": preference} if preference else {}
        body = dump_lines([line for search in searches for line in (header, search)])
        (reply,) = yield [Request("POST", f"/{self.name}/_msearch", body=body, is_for_vectors=True)]
        for each in reply.items() if reply.ok else [reply]:
            if each.status in (401, 403, 404):
                raise NoVectors(f"cannot read the vector index [{self.name}]: {each.cause['type']}", status=each.status)
            if not each.ok:
                raise Refused(each)
            if gap_in(each.body):
                raise EsfusionError(f"the vector index [{self.name}] answered only in part", status=503)
        return [response["hits"] for response in reply.body["responses"]]

    def entries(self, searches: Sequence[Json], preference: str | None = None) -> Plan[list[list[Entry]]]:
        return [Entry.all_in(each["hits"]) for each in (yield from self.send(searches, preference))]


def find(index: VectorIndex, patterns: Sequence[str], target: Sequence[str]) -> Plan[VectorIndex | None]:
    """Returns what `embed` has recorded of a rule's patterns or of a target, or None if there is no such index."""
    search = {"query": {"exists": {"field": "done"}}, "size": MOST_HITS, "stored_fields": "_none_"}
    try:
        (found,) = yield from index.send([search | {"docvalue_fields": ["done"]}])
    except NoVectors:
        return None
    except (Refused, EsfusionError):  # so the search fails too, and says why
        return VectorIndex(index.name, index.has_passages, is_complete=True)
    slices: dict[tuple[str, int], list[Json]] = {}
    for record in sorted((loads(hit["fields"]["done"][0].encode()) for hit in found["hits"]), key=lambda it: it["at"]):
        slices.setdefault((record["name"], record["slices"]), []).append(record)
    finished = sorted((each for (_, count), each in slices.items() if len(each) == count), key=lambda it: it[-1]["at"])
    latest = {records[0]["name"]: records for records in finished}
    for names in (target, patterns):
        if covered(names, list(latest)):
            records = [each for name in latest if any(covered([one], [name]) for one in names) for each in latest[name]]
            columns = set.intersection(*(set(each["columns"].items()) for each in records))
            paths = {path for each in records for path in each["paths"]}
            return VectorIndex(index.name, index.has_passages, True, dict(columns), paths)
    return index
