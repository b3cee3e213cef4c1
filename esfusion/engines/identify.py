"""Which engine a cluster runs, and whether a target can be searched, asked with the caller's own rights."""

import re
from collections.abc import Mapping

from esfusion.engines.dialect import Engine
from esfusion.engines.elasticsearch import Elasticsearch
from esfusion.engines.memory import LONG, Fact, Facts
from esfusion.engines.opensearch import OpenSearch
from esfusion.wire import Plan, Refused, Reply, Request, dumps, path_to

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
