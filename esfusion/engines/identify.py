"""What a cluster is: its engine, whether a target can be searched, and what it refuses.

Each is asked with the caller's own rights. A searcher may not read settings, so a refusal is learnt by meeting it.
"""

import re
from collections.abc import Mapping
from enum import Enum

from esfusion.engines.dialect import Engine
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.memory import LONG, SHORT, Fact, Facts
from esfusion.engines.opensearch import OpenSearch
from esfusion.request.queries import vector_fields
from esfusion.wire import Json, Plan, Refused, Reply, Request, dumps, path_to

_NO_INDEX = "esfusion-no-such-index*"  # a search of all indices would fail with any of them
ENGINE = Fact[Engine]("engine", LONG, of_target=False, is_hint=True)


def engine_of(facts: Facts, in_one_trip: bool = False) -> Plan[Engine]:
    """`in_one_trip` sends the search that tells the engines apart at once, and not only if the version is withheld."""
    return facts.recall(ENGINE, _identify(facts.target, in_one_trip))


def probe_search(target: str, params: Mapping[str, str]) -> Request:
    """Returns a cheap search that shows whether the caller may search the target."""
    return Request("POST", path_to(target, "_search"), params, dumps({"size": 1, "_source": False}))


def reached_an_index(probe: Reply) -> bool:
    """Tells whether a probe found an index. A pattern leaves out those that the caller may not read."""
    # OpenSearch Serverless counts no shards.
    return probe.ok and bool(probe.body["hits"]["hits"] or probe.body["_shards"]["total"])


def _identify(target: str, in_one_trip: bool) -> Plan[Engine]:
    # A caller who may only search cannot read the version. Only Elasticsearch parses a `knn` section.
    body = dumps({"size": 0, "knn": [], "query": {"match_none": {}}, "track_total_hits": False})
    probe = Request("POST", path_to(target or _NO_INDEX, "_search"), body=body)
    reply, *probed = yield [Request("GET", "/"), *[probe] * in_one_trip]
    if not reply.ok and reply.status not in (403, 404, 405):
        raise Refused(reply)
    about = reply.body.get("version") if reply.ok and isinstance(reply.body, dict) else None
    version = None
    if isinstance(about, dict) and (number := re.match(r"(\d+)\.(\d+)", str(about.get("number")))):
        version = int(number[1]), int(number[2])
        if about.get("distribution") == "opensearch":
            return OpenSearch(version)
        if about.get("build_flavor") == "serverless":  # always says 8.11, and runs the newest code
            return Elasticsearch(Elasticsearch.newest)
        if version != (7, 10):
            return Elasticsearch(version)
    (reply,) = probed or (yield [probe])
    if not reply.ok and reply.status != 400 and reply.cause["type"] != "index_not_found_exception":
        raise Refused(reply)
    if reply.status != 400 or "[knn]" not in reply.cause["reason"]:
        return Elasticsearch(None)
    return OpenSearch((2, 19) if version == (7, 10) else None)  # until 3.0, it could be set to call itself 7.10


class Quirk(Enum):
    """Something that a vector field refuses, with the words of that refusal."""

    NO_FILTER = "does not support filters"  # nmslib
    NO_BEAM = "Unknown parameter 'ef_search'"  # faiss IVF
    SPARSE = "using a sparse model"  # a `semantic` field that matches by tokens, and takes no k


QUIRKS_OF_FIELD = Fact[frozenset[Quirk]]("quirks of a field", SHORT, is_hint=True)
REFUSES_PREFERENCE = Fact[bool]("refuses preference", LONG, of_target=False, is_hint=True)
RESULT_WINDOW = Fact[int]("max_result_window", SHORT, is_hint=True)
_WINDOW_TOO_LARGE = re.compile(r"Result window is too large, from \+ size must be less than or equal to: \[(\d+)\]")


def learn_quirks(facts: Facts, query: Json | None, failure: Reply, chose_copies: bool) -> bool:
    """Remembers what a search's failure tells. Returns whether any of that is new, so that another try may work."""
    words = str(failure.body["_shards"]["failures"] if failure.ok else failure.body)
    if failure.status == 400 and chose_copies and re.search(r"\bpreference\b", failure.cause["reason"]):
        facts.put(REFUSES_PREFERENCE, True)
        return True
    window = min(map(int, _WINDOW_TOO_LARGE.findall(words)), default=None)
    if window and window < (facts.get(RESULT_WINDOW) or 10_000):
        facts.put(RESULT_WINDOW, window)
        return True
    told = frozenset(quirk for quirk in Quirk if quirk.value in words)
    known = {name: facts.get(QUIRKS_OF_FIELD, name) or frozenset() for name in vector_fields(query)}
    new = {name: quirks | told for name, quirks in known.items() if not told <= quirks}
    for name, quirks in new.items():
        facts.put(QUIRKS_OF_FIELD, quirks, name)
    return bool(new)
